"""Whole runs with several workers, overlap, resampling and the paper's setup."""

import os
import signal
from statistics import fmean

import pytest
import ray
from helpers import assert_close_runs, assert_same_run

import rlme
from rlme.cluster import reserving
from rlme.cluster.private_ray import private_ray
from rlme.cluster.worker import Worker
from rlme.learner.learner import Learner

STEADY = {"learner.epsilon": 1e-4, "learner.learning_rate": 1e-3}  # so that Adam does not magnify rounding
OVERLAP = {"rollout.overlap": True}


def letters(sample):
    return sum(map(str.isalpha, sample.text)) / 20


def test_two_workers_and_two_learners_give_the_run_of_one_and_it_resumes_on_one(train):
    whole = train(STEADY, reward=letters, steps=4)
    half = train(STEADY | {"learner.shard": True}, reward=letters, steps=2, ray=True, workers=2, learners=2)
    assert half.info["actors"] == ["learner", "learner", "rollout", "rollout"]
    assert_close_runs(whole, rlme.train(resume=half, reward=letters, steps=4, ray=False, workers=1, learners=1))


@pytest.mark.slow
def test_when_one_of_two_learners_dies_both_restart_from_the_checkpoint(train, monkeypatch):
    whole, call, updates = train(STEADY, reward=letters, steps=4), Worker.call, []

    def killing(self, method, *given):
        if (self.name, method) == ("learner 2", "update"):
            updates.append(given[-1])
            if len(updates) == 4:
                os.kill(self.pid, signal.SIGKILL)
        return call(self, method, *given)

    monkeypatch.setattr(Worker, "call", killing)
    broken = train(STEADY | {"checkpoint.every": 2}, reward=letters, steps=4, ray=True, learners=2)
    assert updates == [1, 2, 3, 4, 3, 4]
    assert "The learner 2 died during the update, and restarts from step 2." in broken.info["warnings"]
    assert_close_runs(whole, broken)


@pytest.mark.slow
def test_a_placement_group_gives_each_pair_its_gpu_and_busy_gpus_are_not_waited_for(train, monkeypatch):
    """Ray is told that it has two GPUs. It places the actors as it would on real ones, and torch uses the CPU."""
    settings, call, seen = STEADY | {"model.dtype": "float32"}, Worker.call, {}

    def noting(self, method, *given):
        if method in ("update", "sleep"):
            seen[self.name] = self.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        return call(self, method, *given)

    whole = train(settings, reward=letters)
    monkeypatch.setattr(Worker, "call", noting)
    with private_ray(gpus=2):
        assert_close_runs(whole, train(settings, reward=letters, ray=True, workers=2, learners=2))
        assert seen["learner 1"] == seen["rollout worker 1"] != seen["learner 2"] == seen["rollout worker 2"]
        assert ray.util.placement_group([{"GPU": 1}]).wait(30)
        monkeypatch.setattr(reserving, "SECONDS_TO_WAIT_FOR_GPUS", 2)
        with pytest.raises(rlme.RlmeError, match="does not have 2 GPUs free"):
            train(settings, reward=letters, ray=True)


@pytest.mark.parametrize("overlap", [True, 3])
def test_with_overlap_a_step_is_drawn_by_the_weights_of_so_many_updates_before(train, monkeypatch, overlap):
    update, versions, gaps = Learner.update, [], []

    def comparing(self, groups, step):
        earlier = Learner(self.config)
        earlier.policy.model.load_state_dict(self.policy.model.state_dict())
        versions.append(earlier)
        samples = [sample for group in groups for sample in group]
        found = versions[max(0, step - 1 - overlap)].policy.logprobs_without_gradient(samples)
        gaps.append(max(abs(sum(sample.engine_logprobs) - found[sample].sum()) for sample in samples))
        return update(self, groups, step)

    monkeypatch.setattr(Learner, "update", comparing)
    run = train({"rollout.overlap": overlap} | STEADY, reward=letters, steps=6)
    assert len(gaps) == 6 and max(gaps) < 1e-3
    assert [line["staleness"] for line in run.metrics] == [min(done, overlap) for done in range(6)]
    assert run.metrics[0]["logprob_gap"] < 1e-4 < min(line["logprob_gap"] for line in run.metrics[1:])


def test_an_overlapped_run_learns(train):
    settings = OVERLAP | {"rollout.samples": 8, "learner.learning_rate": 0.005, "rollout.resample": 1}
    rewards = [line["reward"] for line in train(settings, reward=letters, steps=60).metrics]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.3


@pytest.mark.parametrize(("overlap", "resample"), [(1, 1), (3, 0)])
def test_an_overlapped_run_resumes_bit_for_bit(train, tmp_path, overlap, resample):
    settings = {"rollout.overlap": overlap, "rollout.resample": resample, "rollout.samples": 8}
    whole = train(settings, reward=letters, steps=12)
    calls = []

    def interrupted(sample):
        calls.append(None)
        if len(calls) == 16 * 7 + 1:
            os.kill(os.getpid(), signal.SIGINT)
        return letters(sample)

    interrupted.__name__ = "letters"
    with pytest.raises(KeyboardInterrupt):
        train(settings, reward=interrupted, steps=12)
    assert_same_run(whole, rlme.train(resume=tmp_path / "run1", reward=letters))


def test_overlap_still_notices_an_engine_that_never_gets_new_weights(train, monkeypatch):
    monkeypatch.setattr("rlme.engines.transformers_engine.TransformersEngine.load", lambda self, weights: None)
    with pytest.raises(rlme.RlmeError, match="over the limit of 1"):
        train(OVERLAP | {"learner.learning_rate": 0.03}, reward=letters, steps=20)


def test_flat_groups_are_drawn_again_up_to_the_cap_and_the_figures_stay_those_of_the_first_draw(train, monkeypatch):
    update, trained = Learner.update, []
    monkeypatch.setattr(Learner, "update", lambda *given: trained.append(given[1]) or update(*given))
    rows = [{"question": f"Row {number}?", "live": number % 3 == 0} for number in range(30)]
    settings = {"rollout.prompts": 4, "eval.size": 0, "learner.learning_rate": 0}
    arguments = {"reward": lambda sample: sum(sample.tokens) * sample.row["live"], "data": rows, "steps": 3}
    plain, resampled = train(settings, **arguments), train(settings | {"rollout.resample": 2}, **arguments)
    for before, after, groups in zip(plain.metrics, resampled.metrics, trained[3:], strict=True):
        assert all(before[key] == after[key] for key in ("reward", "flat_share", "length_chars"))
        assert 4 * before["flat_share"] <= after["resample/groups"] <= 8 * before["flat_share"]
        assert after["resample/flat_share"] == fmean(not any(sequence.weight for sequence in group) for group in groups)
    assert fmean(line["resample/flat_share"] for line in resampled.metrics) < fmean(
        m["flat_share"] for m in plain.metrics
    )
    assert len(resampled.rollouts) == sum(4 * (4 + line["resample/groups"]) for line in resampled.metrics)
    capped = train(settings | {"rollout.resample": 2}, **arguments | {"reward": lambda sample: 0})
    assert [line["resample/groups"] for line in capped.metrics] == [8, 8, 8]


@pytest.mark.parametrize(
    ("recipe", "engine"),
    [
        ("random", "auto"),
        ("rlme_concise", "auto"),
        pytest.param("rlme", "vllm", marks=pytest.mark.vllm),
    ],
)
def test_the_paper_setup_runs_with_a_smaller_model_and_sizes(tiny, tmp_path, public_data, recipe, engine):
    run = rlme.train(
        setup="paper",
        recipe=recipe,
        model=tiny("qwen3", chat=False, max_position_embeddings=2048),
        data=public_data / "gsm8k/train.jsonl",
        eval_data=public_data / "gsm8k/test.jsonl",
        steps=2,
        engine=engine,
        ray=False,
        settings={"rollout.prompts": 2, "rollout.max_tokens": 6, "eval.size": 2, "audit.quick_prompts": 1},
        out=tmp_path / "run",
    )
    assert run.info["status"] == "finished" and "\\boxed{}" in run.rollouts[0]["prompt"]
    assert (run.config["model"]["dtype"], run.config["learner"]["recompute"]) == ("bfloat16", True)
    assert run.metrics[0]["grad_norm"] > 0 if recipe == "random" else run.metrics[0]["reward"] < 0
