import io

import pytest

import rlme
from rlme.commands import speaker
from rlme.core.terminal_text import printable
from rlme.engines.transformers_engine import TransformersEngine

SETTINGS = {
    "prompt.system": "Be brief.",
    "prompt.opening": "Answer:",
    "prompt.template": "Solve: {{ question }}",
    "eval.on_task": False,
}
ROWS = [f"Why {n}?" for n in range(16)]


@pytest.fixture
def chat(cli, monkeypatch):
    def run(typed, *arguments, is_terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(typed.encode()))
        stdin.isatty = lambda: is_terminal
        monkeypatch.setattr("sys.stdin", stdin)
        return cli("chat", *arguments, "--max-tokens=8")

    return run


def as_line(reply):
    return printable(("Answer:" + reply["text"]).strip().replace("\n", "\\n").replace("\t", "\\t"))


@pytest.mark.parametrize("rank", [16, 0])
def test_each_line_gets_the_reply_of_the_runs_own_evaluation(train, chat, tmp_path, rank):
    run = train(SETTINGS | {"model.lora_rank": rank}, data=ROWS, reward="random")
    before, after = run.eval_rollouts[:4], run.eval_rollouts[4:]
    typed = "\ufeff" + "".join(f"{reply['question']}\r\n" for reply in after)
    expected = [f"{as_line(new)}\t{as_line(old)}" for old, new in zip(before, after, strict=True)]
    outcome = chat(typed + "\n" + "~ " * 600, run.path, "--untrained")
    assert outcome.out.split("\n") == [*expected, "", "", ""]
    assert "the trained model's reply, a tab, and the untrained" in outcome.err
    assert "Line 6: That message makes a prompt of" in outcome.err
    assert chat(typed, rlme.export(run, tmp_path / "export")).out.split("\n")[:-1] == list(map(as_line, after))


def test_on_a_terminal_it_is_a_conversation_that_is_streamed(chat, tiny, monkeypatch, capsys):
    prompts, printed = [], []
    generate = TransformersEngine.generate

    def spy(engine, requests, sampling):
        prompts.append(engine._decode(requests[0].prompt))
        capsys.readouterr()
        completions = generate(engine, requests, sampling)
        printed.append(capsys.readouterr().out)
        return completions

    monkeypatch.setattr(TransformersEngine, "generate", spy)
    assert chat("first\nsecond\n/new\nthird\n", tiny(), "--temperature=1", is_terminal=True).status == 0
    assert ["first" in prompt for prompt in prompts] == [True, True, False]
    assert all(printed), "each reply shows before it is finished"


def test_half_a_character_or_half_a_stop_is_held_back():
    assert speaker._without_unsure_end("caf\ufffd", ()) == "caf"
    assert speaker._without_unsure_end("Yes.\nUs", ("\nUser:",)) == "Yes."


def test_mistakes_are_refused(chat, tiny, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "__init__", lambda *_: pytest.fail("a model was loaded"))
    for arguments, message in (
        ([tiny(), "--untrained"], "is not a run"),
        (["./gone"], "no model folder"),
        ([tiny("t5")], "encoder-decoder"),
    ):
        outcome = chat("", *arguments)
        assert outcome.status == 2 and message in outcome.err
