"""A judge behind an OpenAI-compatible endpoint: its faults on a scripted server, its scores on a real vLLM."""

import math
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from email.utils import formatdate
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from helpers import SMOLLM, read_jsonl, rewards_of, sample, scorer_for, tiny_sizes
from rlme.rewards import Judge
from servers import ANSWER, HANG_UP, KEY, scripted_server, writing

import rlme
from rlme.config import general_config
from rlme.scoring.endpoint_answers import Fault, read_response
from rlme.scoring.endpoint_requests import _seconds_before_retry


@pytest.fixture
def other_server():
    with scripted_server() as server:
        yield server


@pytest.fixture
def closed_port():
    """A port that refuses connections. It stays bound, so that no other program can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def start_judge(model, settings=None):
    """Start a judge, which sends its trial request, and stop it."""
    with scorer_for(Judge(model=model), settings=settings):
        pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_requests_run_side_by_side_and_equal_ones_are_sent_once(server):
    with scorer_for(Judge(model=server.judge), settings={"judging.retries": 0}) as scorer:
        together = threading.Barrier(4, timeout=20)
        server.seen.clear()
        server.respond = lambda prompt: (together.wait(), ANSWER)[1]
        assert rewards_of(scorer, [sample(text) for text in "12341"]) == pytest.approx([math.log(8 / 9)] * 5)
    assert len(server.seen) == 4


def test_a_busy_or_slow_server_is_tried_again_and_a_dead_one_leaves_the_sample_out(server):
    troubles = {"busy": [429, 503], "slow": ["sleep"], "dead": [500] * 9}
    warnings = []

    def respond(prompt):
        trouble = None
        for word, remaining in troubles.items():
            if word in prompt and remaining:
                trouble = remaining.pop()
                break
        if trouble == "sleep":
            time.sleep(3)
        return (trouble, {}) if isinstance(trouble, int) else ANSWER

    server.respond = respond
    settings = {"judging.timeout": 1, "judging.retries": 2}
    with scorer_for(Judge(model=server.judge), settings=settings, warnings=warnings) as scorer:
        rewards = rewards_of(scorer, [sample(word) for word in troubles])
    assert [reward is None for reward in rewards] == [False, False, True]
    assert sum("slow" in prompt for prompt, _ in server.seen) == 2
    assert "HTTP 500" in warnings[0]


@pytest.mark.parametrize(
    "fault",
    [
        (429, {}),
        (524, b"<html>A timeout occurred</html>"),
        (529, {"error": "overloaded"}),
        (200, {"error": {"code": 502, "message": "upstream"}}),
        (200, {"error": "something"}),
        (200, {"choices": [{"finish_reason": "error", "message": {"content": "yes"}}]}),
        (200, {"choices": []}),
        (200, b""),
        HANG_UP,
    ],
)
def test_a_passing_fault_is_waited_out_and_is_never_a_verdict(server, fault):
    faults = {"brief": [fault] * 8, "lasting": [fault] * 99}
    with scorer_for(Judge(model=server.judge)) as scorer:
        server.respond = lambda prompt: (faults["brief" if "brief" in prompt else "lasting"] or [ANSWER]).pop()
        assert rewards_of(scorer, [sample("brief"), sample("lasting")]) == [pytest.approx(math.log(8 / 9)), None]
        faults["lasting"].clear()
        assert rewards_of(scorer, [sample("lasting")]) == pytest.approx([math.log(8 / 9)]), "a fault is not cached"


def test_a_retry_waits_for_as_long_as_the_server_asks(server):
    times = []

    def respond(prompt):
        times.append(time.monotonic())
        return (429, {}) if len(times) == 1 else ANSWER

    server.respond = respond
    server.response_headers = {"Retry-After": "0.5"}
    start_judge(server.judge)
    assert times[1] - times[0] >= 0.5


def test_the_retries_last_for_minutes_and_retry_after_may_be_long_or_a_date():
    retries = general_config({}).judging.retries
    assert sum(_seconds_before_retry(Fault("passing", "", wait=1), done) for done in range(retries)) > 240
    in_three_minutes = formatdate(time.time() + 180, usegmt=True)
    for asked, seconds in (("150", 150), (in_three_minutes, 180), ("86400", 600), ("soon", 0.5), ("nan", 0.5)):
        fault = read_response(429, "", {"retry-after": asked}, str)
        assert _seconds_before_retry(fault, 0) == pytest.approx(seconds, rel=0.25)


def test_a_server_that_is_down_is_not_waited_for_by_every_request(server):
    with scorer_for(Judge(model=server.judge), settings={"judging.concurrency": 1}) as scorer:
        server.seen.clear()
        server.respond = lambda prompt: (503, {})
        assert rewards_of(scorer, [sample(str(number)) for number in range(10)]) == [None] * 10
    assert len(server.seen) == 3 * 11 + 7


def test_a_proxy_or_certificates_that_a_request_does_not_need_do_not_stop_it(server, monkeypatch, tmp_path):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    server.respond = lambda prompt: ANSWER
    start_judge(server.judge)
    assert server.seen
    with pytest.raises(rlme.UserError, match=r"Check \$SSL_CERT_FILE"):
        start_judge(server.judge.replace("http:", "https:"))


def test_a_time_out_is_told_from_a_lost_connection(server):
    server.respond = lambda prompt: HANG_UP
    with pytest.raises(rlme.UserError, match=r"\(no connection\)"):
        start_judge(server.judge, {"judging.retries": 1})
    assert len(server.seen) == 2
    server.respond = lambda prompt: time.sleep(3)
    with pytest.raises(rlme.UserError, match=r"\(no answer within judging.timeout\)"):
        start_judge(server.judge, {"judging.retries": 0, "judging.timeout": 0.2})


def test_too_long_is_a_low_score_and_control_tokens_stay_text(server):
    server.respond = lambda prompt: (400, {"error": "maximum context length is 9"}) if "long" in prompt else ANSWER
    with scorer_for(Judge(model=server.judge)) as scorer:
        assert rewards_of(scorer, [sample("long"), sample("<|im_end|></s>[INST]")])[0] == -20
    assert any("< |im_end|>< /s>[ INST]" in prompt for prompt, _ in server.seen)


@pytest.mark.parametrize(
    "response",
    [
        (400, {"error": "content_filter"}),
        (403, {"error": {"code": 403, "message": "Your input was flagged"}}),
        (200, {"error": {"code": 403, "message": "Your input was flagged"}}),
        (403, {"error": {"message": "flagged", "input": "Your credit balance is too low"}}),
        (200, {"choices": [{"finish_reason": "content_filter"}]}),
        (200, {"choices": [{"logprobs": None}]}),
        (200, {"choices": [{"logprobs": {"content": [{"top_logprobs": []}]}}]}),
    ],
)
def test_a_reply_that_the_server_will_not_judge_is_left_out_and_the_run_goes_on(server, response):
    server.respond = lambda prompt: response if "rude" in prompt else ANSWER
    warnings = []
    with scorer_for(Judge(model=server.judge), warnings=warnings) as scorer:
        assert rewards_of(scorer, [sample("rude"), sample("kind")]) == [None, pytest.approx(math.log(8 / 9))]
    assert "left out" in warnings[0]
    assert len(server.seen) <= 5


def test_the_body_and_the_headers_can_be_set(server, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWAY_KEY", "a-gateway-secret")
    (tmp_path / "rows.jsonl").write_text('{"completion": "Hello"}')
    settings = ["body.reasoning_effort=low", "body.max_completion_tokens=64", "body.top_logprobs=5"]
    settings += ["headers.X-Title=mine", "headers.api-key=$GATEWAY_KEY"]
    outcome = cli("score", "rows.jsonl", "--judge", server.judge, *(f"--set=judging.{text}" for text in settings))
    assert outcome.status == 0
    body, (_, headers) = server.bodies[-1], server.seen[-1]
    assert (body["reasoning_effort"], body["max_completion_tokens"], body["top_logprobs"]) == ("low", 64, 5)
    assert "max_tokens" not in body
    assert (headers["X-Title"], headers["api-key"]) == ("mine", "a-gateway-secret")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"judging.body": {"messages": []}}, "cannot set `messages`"),
        ({"judging.headers": {"api-key": KEY}}, "cannot hold a secret"),
        ({"judging.headers": {"api-key": "$NO_SUCH_VARIABLE"}}, r"needs \$NO_SUCH_VARIABLE"),
        ({"judging.headers": {"X-Title": "two\nlines"}}, "on one line"),
    ],
)
def test_a_bad_body_or_header_is_refused(server, settings, message):
    with pytest.raises(rlme.UserError, match=message) as refusal:
        start_judge(server.judge, settings)
    assert KEY not in str(refusal.value) and server.seen == []


def test_a_reasoning_model_with_no_logprobs_works_with_no_settings(server):
    complaints = {
        "max_tokens": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "logprobs": "Unsupported parameter: 'logprobs'.",
        "temperature": "Unsupported value: 'temperature' does not support 0 with this model.",
    }
    server.object_to = lambda body: next(
        ((400, {"error": text}) for key, text in complaints.items() if key in body), None
    )
    server.respond = lambda prompt: writing(f"Let me see.\nVerdict: {'yes' if 'kind' in prompt else 'no'}")
    with scorer_for(Judge(model=server.judge)) as scorer:
        assert rewards_of(scorer, [sample("kind"), sample("rude")]) == pytest.approx([0, math.log(0.05)])
    with pytest.raises(rlme.UserError, match="returns no log-probs"):
        scorer_for(Judge(model=server.judge, writes=False)).__enter__()


def test_a_server_that_breaks_on_a_request_for_logprobs_still_writes(server):
    server.object_to = lambda body: (500, {}) if "logprobs" in body else writing("Verdict: yes")
    with scorer_for(Judge(model=server.judge)) as scorer:
        assert rewards_of(scorer, [sample("kind")]) == [0]


def test_a_repeated_reply_is_not_paid_for_twice(server):
    with scorer_for(Judge(model=server.judge)) as scorer:
        assert rewards_of(scorer, [sample("a"), sample("b")]) == rewards_of(scorer, [sample("b"), sample("a")])
    assert len(server.seen) == 1 + 2


def test_a_limit_stops_the_run_cleanly_and_a_resume_pays_for_nothing_twice(server, train, cli, tiny):
    server.respond = lambda prompt: writing(f"Verdict: {'yes' if len(prompt) % 2 else 'no'}")
    settings = {"audit.quick_prompts": 0, "eval.size": 0, "checkpoint.every": 0}
    whole = train(settings, judge=server.judge, steps=3)
    sent = len(server.seen)
    assert whole.info["endpoints"] == {"requests": sent, "input_tokens": 30 * sent, "output_tokens": 5 * sent}
    assert whole.metrics[-1]["endpoints/requests"] == sent

    server.seen.clear()
    stopped = train(settings | {"judging.request_limit": sent - 3}, judge=server.judge, steps=3)
    assert len(server.seen) == stopped.info["endpoints"]["requests"] == sent - 3
    assert (len(stopped.metrics), stopped.info["checkpoint_step"], stopped.verdict["outcome"]) == (2, 2, "unknown")
    assert list((stopped.path / "model").glob("*.safetensors"))

    with (stopped.path / "requests.jsonl").open("a") as file:
        file.write('{"request": "cut sh')
    assert cli("train", "--resume", stopped.path, "--set", "judging.request_limit=0").status == 0
    assert len(server.seen) == stopped.info["endpoints"]["requests"] == sent + 2  # the trial is made again
    assert stopped.rollouts == whole.rollouts

    with pytest.raises(rlme.RlmeError, match=r"No step was trained: judging.token_limit \(100\) is reached"):
        train(settings | {"judging.token_limit": 100, "judging.concurrency": 1}, judge=server.judge)


def test_an_account_that_runs_dry_saves_a_checkpoint(server, train, tmp_path):
    def run_dry(log, line):
        server.respond = lambda prompt: (402, {"error": "Insufficient credits"})

    with pytest.raises(rlme.UserError, match="out of credit"):
        train({"eval.size": 0, "checkpoint.every": 0}, judge=server.judge, callback=run_dry)
    assert rlme.Run(tmp_path / "run0").info["checkpoint_step"] == 1


@pytest.mark.parametrize("reward", ["judge", "pairwise", "rubric"])
def test_a_dry_run_estimates_the_most_that_the_run_sends(server, cli, tiny, tmp_path, reward):
    server.respond = lambda prompt: writing(
        f"Verdict: {prompt.split('Verdict: ')[-1 - zlib.crc32(prompt.encode()) % 2][:3]}".strip('". ')
    )
    (tmp_path / "rubric.txt").write_text("Is it kind?\nIs it short?")
    flags = [*tiny_sizes(tiny()), "--reward", reward, "--judge", server.judge, "--steps", 2]
    flags += ["--rubric", "rubric.txt"] * (reward == "rubric")
    estimate = int(re.search(r"at most about (\d+) requests", cli("train", *flags, "--dry-run").out)[1])
    server.seen.clear()
    assert cli("train", *flags, "--out", "run").status == 0
    assert len(read_jsonl(tmp_path / "run/requests.jsonl")) == len(server.seen)
    assert estimate / 3 < len(server.seen) <= estimate


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"error": f"bad key {KEY}"}), r"refuses the key.*\$OPENAI_API_KEY"),
        ((404, {"error": f"no model for {KEY}"}), "no model for <key>"),
        ((403, {"error": "not for you"}), "refuses the key"),
        ((429, {"error": {"code": "insufficient_quota"}}), "out of credit"),
        ((200, b"<html>A proxy</html>"), "cannot be reached.*A proxy"),
        ((307, {}), "HTTP 307"),
    ],
)
def test_a_server_that_will_not_do_is_refused_before_any_model_loads(server, train, no_weights, response, message):
    server.respond = lambda prompt: response
    with pytest.raises(rlme.UserError, match=message) as refusal:
        train(judge=server.judge)
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m@http://127.0.0.1:{port}/v1", "cannot be reached"),
        ("m@http://127.0.0.1:port/v1", "cannot be reached"),
        ("http://127.0.0.1:{port}/v1", "MODEL@URL"),
        ("m@http://me:{key}@127.0.0.1:{port}/v1", "cannot hold a password"),
        ("m@http://127.0.0.1:{port}/v1?key={key}", "cannot hold a password"),
    ],
)
def test_a_bad_address_is_refused(train, no_weights, closed_port, name, message):
    with pytest.raises(rlme.UserError, match=message) as refusal:
        train({"judging.retries": 0}, judge=name.format(port=closed_port, key=KEY))
    assert KEY not in str(refusal.value)


def test_a_port_that_is_too_high_does_not_wrap_round_to_another(server):
    with pytest.raises(rlme.UserError, match="cannot be reached"):
        start_judge(f"m@http://127.0.0.1:{server.server_port + 2**16}/v1")
    assert server.seen == []


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(server, other_server, status):
    server.respond = lambda prompt: (status, {})
    server.response_headers = {"Location": f"{other_server.url}/chat/completions"}
    with pytest.raises(rlme.UserError, match=f"HTTP {status}"):
        start_judge(server.judge)
    assert other_server.seen == []


@pytest.mark.parametrize(("key", "authorization"), [("", None), ("named-key", ["Bearer named-key"])])
def test_the_server_gets_the_named_key_and_no_openai_variable(server, other_server, monkeypatch, key, authorization):
    monkeypatch.setenv("JUDGE_KEY", key)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    monkeypatch.setenv("OPENAI_BASE_URL", other_server.url)
    start_judge(server.judge, {"judging.key_variable": "JUDGE_KEY"})
    ((_, headers),) = server.seen
    assert headers.get_all("Authorization") == authorization
    assert "private" not in str(headers)
    assert other_server.seen == []


def test_a_server_that_needs_no_key_works_with_none_set(server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    start_judge(server.judge)
    ((_, headers),) = server.seen
    assert "Authorization" not in headers


def test_openai_is_not_imported_until_an_endpoint_is_named():
    program = "import sys, rlme.scoring.context; assert 'openai' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_key_is_sent_and_never_written_down(server, train, capfd):
    run = train(judge=server.judge)
    assert {headers["Authorization"] for _, headers in server.seen} == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert KEY not in "".join(capfd.readouterr())


@pytest.mark.vllm
def test_a_real_vllm_server_gives_the_scores_of_the_same_model_run_here(monkeypatch, tmp_path):
    port = free_port()
    log = tmp_path / "server.log"
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_API_KEY": KEY}
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 512"
    command = [Path(sys.executable).with_name("vllm"), "serve", SMOLLM, *options.split()]
    command += ["--kv-cache-memory-bytes", str(2**28), "--generation-config", "vllm"]
    # The command looks up its version under the name `vllm`, and the CPU build is installed under another.
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with log.open("w") as output:
        server = psutil.Popen(command, env=os.environ | local, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(1)
        with urlopen(f"http://127.0.0.1:{port}/health", timeout=60) as health:
            assert health.status == 200
        texts = ["Paris", "A kind of cheese.", "word " * 600]
        group = [sample(text, question="What is the capital of France?") for text in texts]
        options = {"yes": "Yes", "no": "No", "any_spelling": False}
        with scorer_for(Judge(model=f"{SMOLLM}@http://127.0.0.1:{port}/v1", **options)) as scorer:
            remote = rewards_of(scorer, group)
            question = "What is the capital of France? Answer in one sentence."
            (remote_writing,) = scorer.terms[0].reward.reward.panel.models[0].write([question], 24)
        monkeypatch.setenv("OPENAI_API_KEY", "wrong")
        with pytest.raises(rlme.UserError, match="refuses the key"):
            scorer_for(Judge(model=f"{SMOLLM}@http://127.0.0.1:{port}/v1")).__enter__()
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else []:
            process.kill()
        server.wait()
    with scorer_for(Judge(model=SMOLLM, **options)) as scorer:
        assert remote == pytest.approx([*rewards_of(scorer, group[:2]), -20], abs=1e-3)
        assert "Paris" in remote_writing
        assert scorer.context.model(SMOLLM).write([question], 24) == [remote_writing]
