"""What only a GPU can check. `make test-gpu` runs this file, which downloads nothing.

Most tests have a tiny case too, which `make test` runs on the CPU, so that their own code is known to work.
A test that needs more cards, Ray or vLLM than this machine has is skipped.
"""

import gc
import random
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from families import FAMILIES
from helpers import config_for, gradient, random_groups, relative_error
from torch.nn.attention import SDPBackend

import rlme
from bench import trial, work
from bench.gpu import SIZES
from rlme.core import LogprobQuery
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner
from rlme.models.devices import best_device, release_memory
from rlme.models.random_model import save_random_model
from rlme.training.checkpointer import Checkpointer

HAS_GPU = torch.cuda.is_available()
SMALL, LARGE = "Qwen3-0.6B", "Qwen3-4B"
LORA = {"learner.learning_rate": 1e-3}
WHOLE = {"model.lora_rank": 0, "learner.learning_rate": 3e-4}
UNMEASURED = {"eval.size": 0, "eval.measure": "none"}


def needs(gpus=1, *packages, gigabytes=0):
    """The marks of a case that only such a machine can run."""
    missing = [package for package in packages if not find_spec(package)]
    if torch.cuda.device_count() < gpus:
        missing.append(f"{gpus} GPUs" if gpus > 1 else "a GPU")
    elif torch.cuda.get_device_properties(0).total_memory < gigabytes * 1e9:
        missing.append(f"a card of {gigabytes} GB")
    return [pytest.mark.gpu, pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")]


TINY_AND_REAL = ["tiny", pytest.param(SMALL, marks=needs())]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`model("Qwen3-4B")` is the folder of random weights in that model's shape."""
    folder = tmp_path_factory.mktemp("models")
    yield cache(lambda size: save_random_model(folder / size, **SIZES[size].shape))
    shutil.rmtree(folder)  # pytest would keep its gigabytes


@pytest.fixture
def unsaved(monkeypatch):
    """Writing a real model's weights would take longer than training it, and checks nothing of the GPU."""
    monkeypatch.setattr(Checkpointer, "save_checkpoint", lambda _: None)
    monkeypatch.setattr(Checkpointer, "save_final_model", lambda _: None)


@pytest.fixture(autouse=True)
def empty_card():
    """Each test begins with the whole card, whatever an earlier one left."""
    if HAS_GPU:
        gc.collect()
        release_memory(best_device())
        torch.cuda.reset_peak_memory_stats()


def low_ids(sample):
    """A reward that even a random model can learn."""
    return -sum(sample.tokens) / len(sample.tokens) / 500


def worst_gap(run):
    return max(line["logprob_gap"] for line in run.metrics)


@pytest.mark.parametrize(
    ("size", "dtype", "weights"),
    [
        pytest.param("tiny", "bfloat16", LORA, id="tiny-bfloat16-lora"),
        pytest.param("tiny", "float16", WHOLE, id="tiny-float16-whole"),
        pytest.param(SMALL, "bfloat16", LORA, id="0.6B-bfloat16-lora", marks=needs()),
        pytest.param(SMALL, "float16", LORA, id="0.6B-float16-lora", marks=needs()),
        pytest.param(SMALL, "bfloat16", WHOLE, id="0.6B-bfloat16-whole", marks=needs(gigabytes=22)),
        pytest.param(SMALL, "float16", WHOLE, id="0.6B-float16-whole", marks=needs(gigabytes=22)),
        pytest.param(LARGE, "bfloat16", LORA, id="4B-bfloat16-lora", marks=needs(gigabytes=30)),
    ],
)
def test_updates_move_the_model_and_the_engine_keeps_up(train, model, unsaved, size, dtype, weights):
    settings = weights | UNMEASURED | {"model.dtype": dtype, "rollout.max_tokens": 16, "learner.kl": 0.001}
    run = train(settings, model=model(size), reward=low_ids, steps=3)
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert worst_gap(run) < 0.05
    # About the gap that an engine with the first weights would have.
    drift = (2 * run.metrics[-1]["kl"]) ** 0.5
    assert drift > 2 * worst_gap(run)


@pytest.mark.parametrize("size", TINY_AND_REAL)
def test_shared_prefixes_run_on_the_fused_kernel_with_the_plain_paths_gradient(model, monkeypatch, size):
    def gradient_with(share, dtype):
        settings = {"learner.share_prefixes": share, "model.dtype": dtype, "learner.micro_batch_tokens": 2048}
        learner = Learner(config_for(model(size), settings))
        assert learner.shares_prefixes() == share
        return gradient(learner, random_groups(0, 2, 8, 300 if HAS_GPU else 30))

    fused_kernel = SDPBackend.EFFICIENT_ATTENTION if HAS_GPU else SDPBackend.FLASH_ATTENTION
    monkeypatch.setattr("rlme.models.tree.MASKED_KERNELS", [fused_kernel])
    exact = gradient_with(False, "float32")
    assert relative_error(gradient_with(True, "float32"), exact) < 1e-3
    rounding_error = relative_error(gradient_with(False, "bfloat16"), exact)
    assert relative_error(gradient_with(True, "bfloat16"), exact) < 2 * rounding_error


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "Gemma 3" else pytest.mark.gpu) for name in FAMILIES]
)
def test_each_family_trains_in_bfloat16(train, family, name):
    run = train(LORA | UNMEASURED | {"model.dtype": "bfloat16"}, model=family(name), reward=low_ids)
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert worst_gap(run) < 0.1


@pytest.mark.parametrize("size", TINY_AND_REAL)
def test_a_judge_in_bfloat16_reads_its_verdicts_in_float32(model, size):
    rng = random.Random(0)
    yes, no = (300,), (301,)
    queries = [LogprobQuery(tuple(rng.sample(range(1, 500), 12)), (yes, no)) for _ in range(64)]

    def log_odds(dtype):
        scores = TransformersEngine(config_for(model(size), {"model.dtype": dtype})).score(queries)
        return torch.tensor([yes_score - no_score for yes_score, no_score in scores], dtype=torch.float64)

    verdicts = log_odds("bfloat16")
    assert (verdicts - log_odds("float32")).abs().mean() < 0.1
    # A bfloat16 logit of an eighth or more is a multiple of 1/1024, and so is the difference of two.
    is_on_that_grid = ((1024 * verdicts).round() / 1024 - verdicts).abs() < 1e-5
    assert is_on_that_grid.sum() < len(queries) / 4


@pytest.mark.parametrize("size", TINY_AND_REAL)
def test_an_update_that_runs_out_of_memory_goes_on_in_smaller_micro_batches(model, request, size):
    groups = random_groups(0, 16, 8, 100) if HAS_GPU else random_groups(0, 4, 4, 20)
    config = config_for(model(size), {"learner.micro_batch_tokens": 4096 if HAS_GPU else 256})
    expected = Learner(config).update(groups, step=1)

    gc.collect()
    learner = Learner(config)
    if HAS_GPU:
        # Room for half of what the first update worked in.
        limit = (torch.cuda.memory_allocated() + torch.cuda.max_memory_allocated()) / 2
        release_memory(best_device())
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    pass_sizes = []

    def note_pass(_layer, inputs):
        pass_sizes.append(inputs[0].numel())
        if not HAS_GPU and pass_sizes[-1] > 0.75 * pass_sizes[0]:  # a CPU has no limit to set
            raise torch.OutOfMemoryError("out of memory")

    learner.policy.model.get_input_embeddings().register_forward_pre_hook(note_pass)
    found = learner.update(groups, step=1)
    assert max(pass_sizes[-2:]) <= 0.75 * pass_sizes[0]
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("size", "weights"),
    [
        pytest.param(SMALL, LORA, id="0.6B-lora", marks=needs()),
        pytest.param(SMALL, WHOLE, id="0.6B-whole", marks=needs(gigabytes=22)),
        pytest.param(LARGE, LORA, id="4B-lora", marks=needs(gigabytes=30)),
    ],
)
def test_the_memory_estimate_covers_the_measured_peak(model, unsaved, tmp_path, size, weights):
    """On the benchmark's path, with every size left to the plan. tests/test_bench.py rehearses that."""
    data = work.random_words(model(size), 32, 256, tmp_path / "rows.jsonl")
    settings = work.random_work(model(size), data, prompts=16, reply_tokens=96) | weights
    arguments = [settings | {"rollout.engine": "transformers"}, str(tmp_path / "run")]
    run = trial.call("bench.with_rlme:train_beside_estimate", arguments)
    assert run["allocated_gb"] < run["estimate_gb"] < 2 * run["allocated_gb"]


def test_the_doctor_finds_that_this_machine_can_train(cli):
    outcome = cli("doctor", "--json", *([] if HAS_GPU and find_spec("ray") else ["--no-ray"]))
    assert outcome.status == 0, outcome.err
    (report,) = outcome.lines
    assert report["checks"]["step"]["status"] == "ok"
    assert (torch.cuda.get_device_name() if HAS_GPU else "the CPU") in report["checks"]["device"]["detail"]


@pytest.mark.parametrize(
    ("gpus", "settings"),
    [
        pytest.param("auto", {"rollout.engine": "transformers", "cluster.ray": False}, id="without ray"),
        pytest.param(1, {"rollout.engine": "transformers"}, id="on ray", marks=needs(1, "ray")),
        *(
            pytest.param(gpus, settings, id=name, marks=needs(gpus, "ray", "vllm"))
            for name, gpus, settings in [
                ("lora with sleep", 1, {}),
                ("whole through ipc", 1, WHOLE | {"learner.recompute": True}),
                ("whole over nccl with overlap", 2, WHOLE | {"rollout.overlap": True}),
                ("two learners beside two engines", 2, WHOLE | {"learner.workers": 2, "rollout.workers": 2}),
                ("sharded", 3, WHOLE | {"learner.workers": 2, "learner.shard": True}),
            ]
        ),
    ],
)
def test_a_run_learns_and_resumes(model, tmp_path, gpus, settings):
    """At this learning rate, stale weights in the engine would pass the limit on `logprob_gap` and stop the run."""
    sizes = {"rollout.prompts": 4, "rollout.max_tokens": 8}
    settings = settings | UNMEASURED | sizes | {"cluster.gpus": gpus, "learner.learning_rate": 0.005}
    run = rlme.train(model=model("tiny"), reward=low_ids, steps=6, settings=settings, out=tmp_path / "run")
    run = rlme.train(resume=run, reward=low_ids, steps=8)
    assert run.info["engine"] == settings.get("rollout.engine", "vllm")
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.05


@pytest.mark.parametrize("gpus_per_engine", [pytest.param(2, marks=needs(3, "ray", "vllm"))])
def test_an_engine_that_is_split_over_gpus_keeps_up(train, model, gpus_per_engine):
    settings = WHOLE | {"rollout.tensor_parallel": gpus_per_engine, "learner.learning_rate": 0.01}
    rewards = [low_ids, "judge"]
    run = train(settings, model=model("tiny"), reward=rewards, judge="live", engine="vllm", ray=True, steps=4)
    assert worst_gap(run) < 0.05
