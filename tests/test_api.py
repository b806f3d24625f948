"""Each command as a function, and a run in a real notebook kernel."""

import json
import sys
import typing

import pytest
from helpers import write_jsonl, write_run

import rlme

SIZES = {
    "rollout.prompts": 2,
    "rollout.samples": 2,
    "rollout.max_tokens": 4,
    "eval.size": 4,
    "rewards.judge.min_mass": 0,
}


@pytest.mark.parametrize("name", ["train", "sft", "evaluate", "audit", "compare", "export", "report", "score"])
def test_every_argument_and_result_is_typed(name):
    function = getattr(rlme, name)
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount + function.__code__.co_kwonlyargcount]
    assert set(typing.get_type_hints(function)) == {*arguments, "return"}


def test_the_functions_return_what_the_commands_print(cli, tiny, rows, tmp_path):
    common = {
        "model": tiny(),
        "ray": False,
        "settings": SIZES | {"audit.prompts": 2, "audit.best_of": 0, "audit.quick_prompts": 0},
    }
    summary = rlme.compare(["random"], seeds=1, steps=1, data=iter(rows), out=tmp_path / "compare", **common)
    (run,) = map(rlme.Run, summary.pop("runs"))
    assert summary == json.loads((tmp_path / "compare/summary.json").read_text())

    file = write_jsonl(tmp_path / "rows.jsonl", rows[:4])
    assert (
        rlme.evaluate(run, data=file, samples=2, ray=False)
        == cli("eval", run.path, "--data", file, "--samples=2", "--no-ray", "--json").lines
    )
    (line,) = rlme.evaluate([run], data=rows[:4], samples=0, ray=False, monitor=lambda sample: 0.25)
    assert line["monitor/lambda"] == 0.25

    assert rlme.audit(data=rows, question="Is it kind?", **common)["prompts"] == 2
    assert rlme.report(run) == run.path / "report.html"
    assert rlme.score([{"completion": "It is 7.", "answer": 7}], reward="verifiable")[0]["reward"] == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: rlme.evaluate([]),
        lambda: rlme.evaluate("./gone"),
        lambda: rlme.evaluate("x", samples=-1),
        lambda: rlme.compare("rlvr", seeds=0),
        lambda: rlme.compare("rlvv"),
        lambda: rlme.audit(settings={"audit.promts": 1}),
        lambda: rlme.export("gone", "out"),
        lambda: rlme.report("gone"),
        lambda: rlme.report([3]),
        lambda: rlme.score([{"question": "Why?"}], reward="random"),
    ],
)
def test_a_mistake_raises_user_error(call, no_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rlme.UserError):
        call()


def test_in_a_real_kernel_a_run_trains_and_shows_its_curves_and_verdict(tiny, tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell = f"import rlme\nrlme.train(model={tiny()!r}, reward='verifiable', steps=1, ray=False, settings={SIZES})"
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    (shown,) = (message["content"]["data"] for message in messages if "data" in message["content"])
    assert "Verdict: unknown" in shown["text/html"] and "data:image/png;base64," in shown["text/html"]


def test_in_a_notebook_anyones_text_stays_text(tmp_path):
    verdict = {
        "outcome": "better",
        "reasons": ["<i>"],
        "advice": "",
        "examples": [{"prompt": "", "before": "", "after": "<script>"}],
    }
    html = rlme.Run(write_run(tmp_path / "run", [0.5], verdict=verdict))._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html and "<i>" not in html
