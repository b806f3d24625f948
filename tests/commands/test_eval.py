import json
from statistics import fmean

import pytest
import torch
from helpers import load_reference, read_jsonl, sample, write_jsonl

from rlme import Score
from rlme.monitor.eval_metrics import ProblemResult, summarise_results
from rlme.monitor.intervals import Interval
from rlme.reporting import scoreboard

QUICK = ["--no-ray", "--json", "--samples", 0]


def size(sample):
    return len(sample.text)


def texts(lines, **where):
    return [line["text"] for line in lines if where.items() <= line.items()]


@pytest.mark.parametrize(
    ("rank", "engine"),
    [(4, "transformers"), (0, "transformers"), pytest.param(4, "vllm", marks=pytest.mark.vllm)],
)
def test_a_run_a_checkpoint_and_the_untrained_model_give_the_replies_that_training_logged(
    cli, train, tiny, tmp_path, rank, engine
):
    model = tiny(tie_word_embeddings=True)
    run = train({"model.lora_rank": rank, "eval.every": 1, "checkpoint.every": 1}, reward=size, model=model)
    steps = {str(run.path / "checkpoints/step-000001"): 1, str(run.path): 2, model: 0}
    steps = dict(list(steps.items())[: 1 if engine == "vllm" else 3])
    outcome = cli("eval", *steps, *QUICK, "--engine", engine, "--replies", "replies.jsonl")
    logged = [texts(run.eval_rollouts, step=step) for step in range(3)]
    assert logged[0] != logged[1] != logged[2]
    for line, (name, step) in zip(outcome.lines, steps.items(), strict=True):
        assert texts(read_jsonl(tmp_path / "replies.jsonl"), model=name) == logged[step]
        assert all(line[key] == run.evals[step][key] for key in ("accuracy", "length_chars", "truncated_share"))


def test_a_checkpoint_exports_as_the_weights_of_its_step(cli, train, tiny):
    model = tiny("gpt2")
    longer = train({"checkpoint.every": 1}, reward=size, model=model)
    assert cli("export", longer.path / "checkpoints/step-000001", "--out", "a").status == 0
    assert cli("export", train(reward=size, model=model, steps=1).path, "--out", "b").status == 0
    first, second, untrained = (
        load_reference(folder)(torch.tensor([[5, 6, 7]])).logits for folder in ("a", "b", model)
    )
    assert torch.equal(first, second) and not torch.allclose(first, untrained, atol=0.01)


def test_the_figures_of_two_problems_worked_by_hand():
    def attempts(verdicts, votes):
        replies = [sample("x" * (n + 1), truncated=n == 1) for n in range(5)]
        return ProblemResult(replies, list(map(Score, verdicts)), votes)

    found = summarise_results([attempts([1, 1, 0, 0, 0], [0, 1, 1, 0]), attempts([0, 1, 1, 0, 0], [1, 1, 1, 1])])
    expected = {"accuracy": 0.5, "avg@4": 3 / 8, "pass@2": (3 / 6 + 5 / 6) / 2, "pass@4": 1, "majority@4": 0.25}
    expected |= {"length_chars": 1, "truncated_share": 0, "sampled/length_chars": 3.5, "sampled/truncated_share": 0.25}
    assert {key: found[key].value for key in expected} == pytest.approx(expected)
    assert all(figure.low <= figure.value + 1e-9 and figure.value <= figure.high + 1e-9 for figure in found.values())


def test_several_models_on_several_datasets_give_a_table_and_a_radar_chart(cli, tiny, rows, tmp_path):
    (tmp_path / "even.py").write_text("def even(sample):\n    return float(len(sample.text) % 2 == 0)\n")
    files = [write_jsonl(tmp_path / f"$set {n}$.jsonl", rows[n::2]).name for n in range(2)]
    flags = [tiny(), tiny("qwen3"), *(f"--data={file}" for file in files), "--no-ray", "--max-tokens", 5]
    flags += ["--set", "eval.measure=even.py:even", "--samples", 3]
    outcome = cli("eval", *flags, "--json", "--replies", "replies.jsonl")
    replies = read_jsonl(tmp_path / "replies.jsonl")
    assert len(outcome.lines) == 4 and (tmp_path / "radar.png").exists()
    for line in outcome.lines:
        sampled = [len(text) % 2 == 0 for text in texts(replies, model=line["model"], data=line["data"], greedy=False)]
        assert 0 < line["avg@3"] == pytest.approx(fmean(sampled))
        assert line["pass@3"] == pytest.approx(fmean(any(sampled[n : n + 3]) for n in range(0, 24, 3)))
        assert line["intervals"]["avg@3"][0] < line["avg@3"] < line["intervals"]["avg@3"][1]
    printed = cli("eval", *flags, "--out", "radar.svg").out
    assert (
        f"{outcome.lines[0]['avg@3']:.3f} (" in printed and "majority@3" in printed and "Raise --max-tokens" in printed
    )
    assert "$set 1$.jsonl" in (tmp_path / "radar.svg").read_text()


@pytest.mark.parametrize(("datasets", "kind"), [("ab", "rectilinear"), ("abc", "polar")])
def test_a_chart_with_too_few_spokes_has_bars(datasets, kind, monkeypatch):
    monkeypatch.setattr(scoreboard, "save", lambda figure, _: figure)
    figures = {"accuracy": Interval(0.5, 0.4, 0.6)}
    entries = [scoreboard.Entry(model, data, figures, {}) for model in "mn" for data in datasets]
    (panel,) = scoreboard.draw_radar(entries, None).axes
    assert (panel.name, [label.get_text() for label in panel.get_xticklabels()]) == (kind, list(datasets))


def test_gsm8k_math500_and_xquad_by_path_and_by_name(cli, tiny, public_data, monkeypatch):
    asked = []

    def from_the_hub(name, config, split):
        asked.append((name, config, split))
        return read_jsonl(public_data / "math500/test.jsonl")

    monkeypatch.setattr("datasets.load_dataset", from_the_hub)
    sources = [public_data / name for name in ("gsm8k", "math500/test.jsonl", "xquad/xquad.en.json")]
    data = [f"--data={source}" for source in (*sources, "gsm8k", "MATH-500", "xquad")]
    lines = cli("eval", tiny(max_position_embeddings=4096), *data, *QUICK, "--size", 9, "--max-tokens", 2).lines
    assert [line["measure"] for line in lines[:3]] == ["verifiable", "verifiable", "exact_match"]
    assert "accuracy/f1" in lines[2] and {line["problems"] for line in lines} == {9}
    assert asked == [
        ("openai/gsm8k", "main", "test"),
        ("HuggingFaceH4/MATH-500", None, "test"),
        ("google/xquad", "xquad.en", "validation"),
    ]


def test_training_rows_changed_rows_and_missing_answers_are_pointed_out(cli, train, rows, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"ask": row["context"], "answer": row["answer"]} for row in rows])
    run = train({"data.question_column": "ask"}, reward=size, data=file)
    (run.path / "run.json").write_text(json.dumps(run.info | {"status": "interrupted"}))
    outcome = cli("eval", run.path, "--data", file, *QUICK)
    assert "12 of the 16 held-out rows are also training rows" in outcome.err and "step-000002" in outcome.err
    outcome = cli("eval", run.path, "--data", write_jsonl(tmp_path / "open.jsonl", [{"question": "Why?"}]), *QUICK)
    assert outcome.lines[0]["accuracy"] is None and "only lengths" in outcome.err
    resplit = cli("eval", run.path, train(reward=size).path, "--set", "data.seed=3", *QUICK).err
    assert "are also training rows" in resplit and "meet different problems" in resplit
    assert "checkpoints/step-000002" in cli("eval", run.path / "checkpoints/step-000001").err
    write_jsonl(file, read_jsonl(file)[1:])
    assert "has changed" in cli("eval", run.path, *QUICK).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("./missing", "There is no model folder"),
        ("adapters", "has no adapter_model.safetensors"),
        ("--data missing.jsonl", "There is no file missing.jsonl"),
        ("--temperature 0", "pass --samples 0"),
        ("--out radar.gif", "Cannot draw to radar.gif"),
        ("--replies adapters/adapter_config.json", "overwrites no rows"),
    ],
)
def test_a_mistake_is_refused_before_any_model_loads(cli, tiny, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr("rlme.planning.launch.start_workers", lambda *_, **__: pytest.fail("a model was loaded"))
    (tmp_path / "adapters").mkdir()
    (tmp_path / "adapters/adapter_config.json").write_text("{}")
    outcome = cli("eval", tiny(), *flags.split(), "--max-tokens", 4)
    assert outcome.status == 2 and message in outcome.err


@pytest.mark.parametrize("rank", [4, 0])
def test_with_no_labels_the_runs_judge_reads_the_replies_as_it_did_in_training(cli, train, tiny, rows, tmp_path, rank):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"question": row["context"]} for row in rows])
    run = train({"model.lora_rank": rank}, data=file, question="Is it polite?", monitor="judge")
    after, before = cli("eval", run.path, tiny(), "--monitor", "judge", *QUICK).lines
    logged = [line["monitors"]["judge"]["mean"] for line in run.evals]
    assert [before["monitor/judge"], after["monitor/judge"]] == pytest.approx(logged, rel=1e-3) != logged[::-1]
