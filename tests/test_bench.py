"""Rehearses the benchmark's GPU part at its tiny size. Nothing here asserts a speed."""

import json
import re

import psutil
import pytest
import torch

from bench import gpu, trial
from rlme.models.loading import empty_model
from rlme.models.random_model import random_config


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs the trials here, since a fresh process would spend most of its time on imports. Some can be made to fail."""
    failing = set()

    def run(function, *arguments, seconds):
        if function in failing:
            raise trial.TrialFailed("Traceback\nRuntimeError: CUDA error")
        result = trial.call(function, json.loads(json.dumps(arguments)))
        return json.loads(json.dumps(result)) | {"peak_gb": 1.0}

    monkeypatch.setattr(gpu, "trial", run)
    monkeypatch.setattr(gpu, "gpu_names", list)
    return failing


@pytest.mark.slow
def test_both_sides_give_their_figures_and_trl_gets_the_micro_batch_that_fits(in_this_process, monkeypatch, tmp_path):
    from trl import GRPOTrainer

    compute_loss = GRPOTrainer.compute_loss

    def with_room_for_eight(trainer, model, inputs, **options):
        if len(inputs["completion_ids"]) > 8:
            raise torch.OutOfMemoryError
        return compute_loss(trainer, model, inputs, **options)

    monkeypatch.setattr(GRPOTrainer, "compute_loss", with_room_for_eight)
    text = "\n".join(gpu.GpuBench(tmp_path).run())
    assert "gave no figures" not in text
    assert "micro-batches of 8 replies" in text
    for phase in ("sample", "update"):
        assert len(re.findall(rf"{phase}: .* [1-9][\d,]* tokens/s, .*% of the matrix rate", text)) == 3
    assert "our estimate is" in text and "times as long as rlme's" in text


def test_a_side_that_fails_leaves_the_others_figures(in_this_process, tmp_path):
    in_this_process.add("bench.with_trl:train_as_large_as_fits")
    text = "\n".join(gpu.GpuBench(tmp_path).run())
    assert "rlme by transformers: step" in text
    assert "TRL by generate gave no figures" in text and "CUDA error" in text
    assert "times as long" not in text


def test_no_trial_starts_once_the_time_is_spent(in_this_process, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "_BUDGET_SECONDS", 0)
    assert "no time was left" in "\n".join(gpu.GpuBench(tmp_path).run())
    assert not list(tmp_path.iterdir())


def test_a_trial_gives_its_result_or_its_error_or_is_stopped():
    assert trial.trial("json:loads", '{"answer": 42}')["answer"] == 42
    with pytest.raises(trial.TrialFailed) as failure:
        trial.trial("json:loads", "{")
    assert "JSONDecodeError" in failure.value.cause

    earlier_children = set(psutil.Process().children())
    with pytest.raises(trial.TrialFailed, match="stopped after 1 s"):
        trial.trial("time:sleep", 600, seconds=1)
    assert set(psutil.Process().children()) <= earlier_children


@pytest.mark.parametrize(("name", "billions"), [("Qwen3-0.6B", 0.6), ("Qwen3-4B", 4.0)])
def test_the_real_sizes_have_as_many_weights_as_their_names_say(name, billions):
    model = empty_model(random_config(**gpu.SIZES[name].shape))
    assert model.num_parameters() == pytest.approx(billions * 1e9, rel=0.01)
