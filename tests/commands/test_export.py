"""An export behaves as its model did in training, wherever it is loaded."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import config_for, load_reference
from tiny import CHAT_TEMPLATE
from transformers import AutoTokenizer

import rlme
from rlme.core import Message, Problem
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.exporting.template import export_template

WITH_DEFAULT_SYSTEM = (
    CHAT_TEMPLATE.replace(
        "{% for", "{% if messages[0].role != 'system' %}<|turn|>system\nYou are tiny.<|end|>{% endif %}{% for", 1
    )
    + "\n"
)
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
AWKWARD = "Say \"{{ 1 + 1 }}\" {% endset %} \\n 'é' 😀\n"


@pytest.mark.parametrize(
    "template",
    [CHAT_TEMPLATE, WITH_DEFAULT_SYSTEM, THINKING, CHAT_TEMPLATE.removeprefix("{{ bos_token or '' }}"), None],
    ids=range(5),
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"system": ""},
        {"system": AWKWARD, "opening": AWKWARD},
        {"chat": False, "system": "Be brief."},
        {"thinking": True},
        {"template": "Solve: {{ question }} Go."},
    ],
    ids=range(6),
)
def test_the_template_gives_the_prompts_of_training(tiny, template, settings):
    tokenizer = Tokenizer(tiny(bos=True))
    tokenizer.hf_tokenizer.chat_template = template
    config = config_for(
        tiny(bos=True), {f"prompt.{key}": value for key, value in settings.items()} | {"rollout.max_tokens": 8}
    )
    exported = export_template(config, tokenizer)
    earlier = (Message("user", "Solve: a Go."), Message("assistant", "b"))
    for history in ((), earlier, (Message("system", "Mine."), *earlier)):
        (prompt,) = Prompts([Problem(question="Why?", history=history)], config, tokenizer)
        text = tokenizer.template.render_with(exported, [*history, Message("user", "Why?")], "2026-01-31")
        assert tokenizer.encode(text) == prompt.tokens


def test_plain_transformers_gives_the_runs_own_replies_and_rlme_adds_nothing_twice(train, tiny, tmp_path):
    model = tiny(generation={"repetition_penalty": 3.0})
    rows = [{"question": f"Why {n}?", "system": "Be brief."} for n in range(16)]
    settings = {"prompt.opening": "Answer:", "rollout.stop": ["<|stop|>", "e"], "eval.on_task": False}
    run = train(settings, model=model, data=rows, question="Is it `kind`?\n```\n<b>", reward="judge")
    folder = rlme.export(run, tmp_path / "export")

    tokenizer, exported = AutoTokenizer.from_pretrained(folder), load_reference(folder)
    assert exported.generation_config.eos_token_id == [0, 1]
    for line in run.eval_rollouts[-4:]:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": line["question"]}], add_generation_prompt=True, return_tensors="pt"
        )
        assert tokenizer.decode(inputs.input_ids[0]) == line["prompt"]
        reply = exported.generate(**inputs, max_new_tokens=8, tokenizer=tokenizer)[0, inputs.input_ids.shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True).partition("e")[0] == line["text"]

    for models in ([folder], [run, folder]):
        replies = tmp_path / f"{len(models)}.jsonl"
        rlme.evaluate(models, data=rows[:1], samples=0, max_tokens=8, ray=False, replies=replies)
        assert json.loads(replies.read_text().splitlines()[-1])["prompt"].count("Answer:") == 1

    assert {path.stat().st_mode for path in folder.iterdir()} == {(run.path / "run.json").stat().st_mode}
    card = (folder / "README.md").read_text()
    assert "````text\nIs it `kind`?\n```\n<b>\n````" in card
    assert (
        f"Verdict: **{run.verdict['outcome']}**" in card and "(curves.png)" in card and (folder / "curves.png").exists()
    )
    assert str(tmp_path.parent) not in card and "Why " not in card


@pytest.fixture
def hub(monkeypatch):
    """The parts of the hub's API that an upload uses. It keeps what it is sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, answer = 200, {}
            if self.headers["Authorization"] != "Bearer good" or (server.is_down and "/commit/" in self.path):
                status = 403
            elif self.path == "/api/repos/create":
                server.created = json.loads(body)
                answer = {"url": f"{url}/me/mine"}
            elif "/preupload/" in self.path:
                answer = {
                    "files": [
                        {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for file in json.loads(body)["files"]
                    ]
                }
            elif "/commit/" in self.path:
                for entry in map(json.loads, body.splitlines()):
                    if entry["key"] == "file":
                        server.files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                answer = {"commitUrl": f"{url}/me/mine/commit/{'0' * 40}", "commitOid": "0" * 40}
            self.answer(status, answer)

        def do_GET(self):
            self.answer(404, {})

        def answer(self, status, answer):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.is_down = {}, False
        for name, value in {"HF_ENDPOINT": url, "HF_TOKEN": "good", "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_export_is_uploaded_whole_and_private_and_a_failure_loses_nothing(train, cli, hub, tmp_path, monkeypatch):
    run = train(reward="random", steps=1)
    outcome = cli("export", run.path, "--out=sent", "--push-to-hub=me/mine")
    assert outcome.status == 0, outcome.err
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "sent").iterdir()}
    assert hub.created["visibility"] == "private"

    hub.is_down = True
    outcome = cli("export", run.path, "--out=kept", "--push-to-hub=me/mine")
    assert outcome.status == 1 and "hf upload me/mine kept" in outcome.err
    assert (tmp_path / "kept/model.safetensors").exists()

    monkeypatch.setenv("HF_TOKEN", "bad")
    for name, message in (("me/mine", "Cannot make me/mine"), ("a/b/c", "Give OWNER/NAME")):
        outcome = cli("export", run.path, "--out=refused", f"--push-to-hub={name}")
        assert outcome.status == 2 and message in outcome.err and not (tmp_path / "refused").exists()


def test_the_card_of_a_warm_started_model_names_the_first_model(train, tiny, tmp_path):
    run = train(model=train(reward="random", steps=1), reward="random", steps=1)
    card = (rlme.export(run, tmp_path / "export") / "README.md").read_text()
    assert f"This is {tiny().rpartition('/')[2]} after earlier training and then reinforcement learning" in card
