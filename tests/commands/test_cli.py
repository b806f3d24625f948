import subprocess
import sys
from importlib import metadata

import pytest
import torch
from helpers import load_reference, write_jsonl
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import rlme

REWARD_FILE = "def size(sample, scale: float = 1.0):\n    return scale * len(sample.text)\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set learner.learning_rat=1e-6", "Did you mean learner.learning_rate?"),
        ("--set rollout.learning_rate=1e-6", "Did you mean learner.learning_rate?"),
        ("--set rewards.judge.questoin=Good?", "Did you mean question?"),
        ("--set rewards.jugde.model=x", "Did you mean judge?"),
        ("--set rewards.concise.weight=heavy", "rewards.concise.weight cannot be 'heavy'"),
        ("--set rollout.samples=1", "rollout.samples cannot be 1"),
        ("--set samples", "--set takes section.key=value"),
        ("--set rewards.judge.template={reply}", "never shows the reply"),
        ("--recipe rlme_consise", "Did you mean rlme_concise?"),
        ("--reward verifyable", "Did you mean verifiable?"),
        ("--reward mine.py:sise", "Did you mean size?"),
        ("--reward nothing.py:size", "There is no file nothing.py"),
        ("--reward verifiable --data open.jsonl", "open.jsonl, line 1 has no answer"),
        ("--reward verifiable --question Good?", "--question has no effect"),
        ("--data missing.jsonl", "There is no file missing.jsonl"),
        ("--engine vlm", "rollout.engine cannot be 'vlm'"),
        ("--judge ./missing", "There is no model folder ./missing"),
        ("--out .", "rlme overwrites nothing"),
        ("--resume .", "is not a run folder"),
    ],
)
def test_a_mistake_gets_one_message_before_any_model_loads(cli, tiny, tmp_path, no_weights, arguments, message):
    (tmp_path / "mine.py").write_text(REWARD_FILE)
    write_jsonl(tmp_path / "open.jsonl", [{"question": "Why?"}, {"question": "How?"}])
    outcome = cli("train", "--model", tiny(), "--set", "rollout.max_tokens=8", *arguments.split())
    assert outcome.status == 2
    assert message in outcome.err and outcome.err.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_a_dry_run_says_what_was_chosen_and_loads_no_weights(cli, no_weights):
    outcome = cli("train", "--recipe", "rlme_concise", "--dry-run")
    assert outcome.status == 0
    for choice in ("flan-t5-base sees only the extracted answer", 'begun with "Answer:"', "200 held out", "engine  "):
        assert choice in outcome.out


def test_the_version_is_the_packages(cli):
    outcome = cli("--version")
    assert (outcome.status, outcome.out) == (0, f"rlme {metadata.version('rlme')}\n")


def test_help_and_import_load_no_heavy_library():
    code = (
        "import sys, rlme, rlme.rewards, rlme.cli.app\n"
        "try: rlme.cli.app.app(['train', '--help'])\n"
        "finally: print('heavy:', sorted({'torch', 'ray', 'vllm', 'transformers'} & set(sys.modules)))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--question" in output and output.endswith("heavy: []\n")


def test_train_with_weighted_rewards_from_a_file_then_plot(cli, tiny, tmp_path):
    (tmp_path / "mine.py").write_text(REWARD_FILE)
    settings = ["rollout.max_tokens=4", "rollout.prompts=2", "eval.size=2", "rewards.size.scale=2"]
    common = ["--model", tiny(), "--steps", 1, "--no-ray", *(f"--set={setting}" for setting in settings)]
    assert (
        cli("train", "--reward", "mine.py:size=0.25", "--reward", "verifiable", "--out", "a $b$", *common).status == 0
    )
    for line in rlme.Run(tmp_path / "a $b$").rollouts:
        assert line["reward"] == len(line["text"]) / 2 + line["correct"]
    assert cli("plot", "a $b$", "a $b$", "--out", "both.svg").status == 0
    assert "size + verifiable (a $b$)" in (tmp_path / "both.svg").read_text()


def test_score_prints_a_line_for_each_row_in_order(cli, tmp_path):
    rows = [("a?", "It is 4.", 4), ("b?", "5", 6), ("a?", "4", 4)]
    write_jsonl(tmp_path / "f.jsonl", [dict(zip(("question", "completion", "answer"), r, strict=True)) for r in rows])
    assert [line["reward"] for line in cli("score", "f.jsonl", "--reward", "verifiable").lines] == [1, 0, 1]
    concise = cli("score", "f.jsonl", "--reward", "concise", "--set", "rewards.concise.reward=verifiable")
    assert [line["reward"] for line in concise.lines] == pytest.approx([1, 0, 1 + 3 * (1 - 2 / 9)])


def test_data_prints_the_prompts_that_training_sees(cli, train, tiny, rows, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    lines = cli("data", file, "--model", tiny(), "--set", "rollout.max_tokens=8").lines
    assert [line["answer"] for line in lines] == [row["answer"] for row in rows]
    assert {line["prompt"] for line in train(reward="verifiable", data=file).rollouts} < {x["prompt"] for x in lines}


def test_data_prints_other_scripts_as_readable_text(cli, tiny, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Сколько? 几个?", "answer": "café"}])
    printed = cli("data", file, "--model", tiny(), "--set", "rollout.max_tokens=8").out
    assert "Сколько? 几个?" in printed and "café" in printed


@pytest.mark.parametrize("rank", [4, 0])
def test_an_export_loads_in_transformers_as_the_trained_model(cli, train, tiny, tmp_path, rank):
    run, ids = train({"model.lora_rank": rank}, reward=lambda sample: len(sample.text)), torch.tensor([[5, 6, 7]])
    assert cli("export", run.path, "--out", "merged").status == 0
    saved = run.path / "model"
    trained = PeftModel.from_pretrained(load_reference(tiny()), saved) if rank else load_reference(saved)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    assert torch.allclose(logits, trained(ids).logits, atol=1e-4)
    assert not torch.allclose(logits, load_reference(tiny())(ids).logits, atol=0.05)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
    assert cli("export", run.path, "--out", "merged").status == 2
