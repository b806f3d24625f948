"""Whole runs on tiny models."""

import json
import random
import re

import psutil
import pytest
import torch
from helpers import read_jsonl
from rlme.rewards import Concise, Judge
from safetensors.torch import load_file

import rlme
from rlme.engines.transformers_engine import TransformersEngine


def letters(sample):
    return sum(map(str.isalpha, sample.text)) / 20


def final_weights(run):
    return load_file(next((run.path / "model").glob("*.safetensors")))


def assert_same_training(first, second):
    for key in ("prompt", "text", "reward", "advantage"):
        assert [line[key] for line in first.rollouts] == [line[key] for line in second.rollouts]
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=0, atol=0)


def test_the_run_folder_keeps_its_contract(train, tiny, capfd):
    run = train(reward="concise", judge=tiny("t5"), steps=3, settings={"checkpoint.every": 1})
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    for line in run.metrics:
        assert {"reward", "accuracy", "length_chars", "length_tokens", "grad_norm", "entropy"} <= line.keys()
        assert {"truncated_share", "flat_share", "reward/concise/judge", "reward/concise/bonus"} <= line.keys()
        assert line["logprob_gap"] < 1e-4
        assert line["seconds"] >= sum(line[f"seconds/{phase}"] for phase in ("sample", "score", "update", "publish"))
        samples = [sample for sample in run.rollouts if sample["step"] == line["step"]]
        assert line["reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / 8)
        assert line["length_chars"] == sum(len(sample["text"]) for sample in samples) / 8
    assert [line["step"] for line in run.evals] == [0, 3]
    assert {"prompt", "text", "parts", "advantage", "extracted", "finish_reason"} <= run.rollouts[0].keys()
    assert (run.info["format_version"], run.info["status"], run.info["engine"]) == (1, "finished", "transformers")
    assert (run.path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-000002", "step-000003"]
    out, err = capfd.readouterr()
    assert re.search(r"^step 2/3  accuracy [\d.]+  length [\d.]+ chars  reward \S+  \d+:\d\d left$", out, re.MULTILINE)
    assert "\x1b" not in out and err.count("\n") <= 2  # the fixtures' own progress bars


def test_saved_settings_repeat_the_run(train, tiny, tmp_path):
    first = train(reward="concise", judge=tiny("t5"))
    assert_same_training(first, rlme.train(setup=first.path / "config.toml", out=tmp_path / "again"))


def test_on_ray_the_run_is_the_same_and_leaves_no_process(train, tiny, capfd):
    arguments = {"reward": [Judge(), lambda sample: letters(sample)], "judge": tiny("t5")}
    local = train(**arguments)
    earlier = set(psutil.Process().children(recursive=True))
    capfd.readouterr()
    on_ray = train(**arguments, ray=True)
    assert sorted(on_ray.info["actors"]) == ["judge", "learner", "rollout"]
    assert_same_training(local, on_ray)
    assert capfd.readouterr().err == ""
    assert psutil.wait_procs(set(psutil.Process().children(recursive=True)) - earlier, timeout=20)[1] == []


def test_samples_are_independent_across_workers_places_and_seeds(train):
    same_prompt = {"data": [{"question": "How many?"}], "reward": letters, "steps": 1}
    one, two, other_seed = (
        [line["text"] for line in train(**same_prompt, seed=seed, workers=workers).rollouts]
        for seed, workers in ((1, 1), (1, 2), (2, 2))
    )
    assert one == two
    assert len({*two, *other_seed}) == 16


@pytest.mark.parametrize("reward", ["judge", "concise"])
def test_scrambled_labels_change_no_sample_and_no_weight(train, tiny, rows, reward):
    answers = random.Random(0).sample([row["answer"] for row in rows], len(rows))
    scrambled = [row | {"answer": answer} for row, answer in zip(rows, answers, strict=True)]
    unlabelled = [{"context": row["context"], "question": row["question"]} for row in rows]
    settings = {"rewards.judge.template": "{{ row }} {{ response }} {{ question }}"}
    first, *others = (train(settings, reward=reward, judge=tiny("t5"), data=d) for d in (rows, scrambled, unlabelled))
    for other in others:
        assert_same_training(first, other)
    assert others[1].metrics[0]["accuracy"] is None
    assert any(tensor.any() for name, tensor in final_weights(first).items() if "lora_B" in name)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.lora_rank": 0, "learner.learning_rate": 0.003, "learner.kl": 0.01},
        {"learner.objective": "ppo", "learner.advantage": "leave_one_out", "learner.minibatches": 2},
    ],
    ids=["lora", "full with kl", "ppo"],
)
def test_a_users_function_is_learned(train, settings):
    rewards = [line["reward"] for line in train(settings | {"rollout.samples": 8}, reward=letters, steps=20).metrics]
    assert min(rewards[-3:]) > max(rewards[:3]) + 0.1


def test_the_python_example_of_a_wrapped_judge_beside_a_function(train):
    run = train(reward=[Concise(Judge("Is the answer correct?")), (letters, 0.5)])
    line = run.rollouts[0]
    assert line["reward"] == pytest.approx(line["parts"]["concise"] + 0.5 * line["parts"]["letters"])
    assert "frozen self sees the whole reply" in run.info["summary"]["reward"]


MIXTURE = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def test_a_mixture_of_experts_trains_only_what_its_engine_serves(train, tiny):
    run = train(model=tiny("qwen2_moe", **MIXTURE), reward=letters, steps=3)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4 and run.metrics[0]["grad_norm"] > 0


def test_ids_beyond_the_tokenizer_stop_nothing(train, tiny):
    drawn = []
    run = train(model=tiny(vocab_size=2000), reward=["judge", lambda sample: drawn.extend(sample.tokens)])
    assert max(drawn) > 1000
    assert run.info["status"] == "finished" and run.metrics[-1]["grad_norm"] > 0


def test_stale_weights_in_the_engine_stop_the_run(train, monkeypatch, tmp_path):
    monkeypatch.setattr(TransformersEngine, "load", lambda self, weights: None)
    with pytest.raises(rlme.RlmeError, match=r"At step 2 the engine's log-probs differ.*Stale weights"):
        train(reward=letters, steps=5)
    assert json.loads((tmp_path / "run0/run.json").read_text())["status"] == "failed"


def test_failures_are_counted_and_lasting_ones_stop_the_run(train, tmp_path):
    calls = iter(range(1000))
    run = train(reward=lambda sample: 1 / (next(calls) % 4))
    assert [line["failed_share"] for line in run.metrics] == [0.25, 0.25]
    with pytest.raises(rlme.UserError, match=r"failed on 100% of the samples in steps 1 to 3.*KeyError"):
        train(reward=lambda sample: sample.row["missing"], steps=9)
    assert len(read_jsonl(tmp_path / "run1/metrics.jsonl")) == 3


def test_truncated_replies_and_flat_groups_are_reported_with_the_setting_to_change(train):
    warnings = " ".join(train({"rollout.max_tokens": 2}, reward=lambda sample: 0.0, steps=3).info["warnings"])
    assert re.search(r"100% of the replies in steps 1 to 3 were cut off.*rollout.max_tokens", warnings)
    assert re.search(r"100% of the groups in steps 1 to 3 were flat.*rollout.samples", warnings)


def test_a_resumed_run_equals_an_unbroken_one(train, rows):
    arguments = {"reward": letters, "data": rows[:4], "eval_data": rows[4:]}
    whole, half = train(**arguments, steps=4), train(**arguments, steps=2)
    assert_same_training(whole, rlme.train(**arguments, resume=half, steps=4))


@pytest.mark.vllm
def test_vllm_without_ray_runs_beside_the_learner(train):
    """It starts from another run, and draws by top-p and top-k, so that one start of vLLM tries all of those."""
    first = train(reward=letters)
    truncation = {"rollout.top_p": 0.8, "rollout.top_k": 40}
    run = train(truncation, model=first, reward=[letters, "judge"], engine="vllm", steps=3)
    assert [line["text"] for line in run.eval_rollouts[:4]] == [line["text"] for line in first.eval_rollouts[-4:]]
    assert run.info["engine"] == "vllm"
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3
