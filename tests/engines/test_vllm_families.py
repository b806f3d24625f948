"""The table of families in docs/models.md, on real vLLM: training, export and reload."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from families import FAMILIES
from helpers import config_for, families_table, perturb, reference_logprobs, workers_for

from rlme.cluster import hosts
from rlme.cluster.engine_pool import EnginePool
from rlme.core import LogprobQuery, Request, RlmeError, Sampling, UserError, Weights
from rlme.engines import vllm_cpu
from rlme.engines.choice import choose_engine
from rlme.engines.vllm_engine import VllmEngine
from rlme.learner.learner import Learner
from rlme.models.architectures import load_model_config
from rlme.models.loading import load_model, merge_trained_weights

pytestmark = pytest.mark.vllm
RANKS = {"LoRA": 8, "all weights": 0}
FALLS_BACK = "falls back"
NOT_IN_FLOAT32 = "yes, not in float32"
QUICK_CELLS = [("Gemma 3", "LoRA"), ("GPT-2", "LoRA")]
CELLS = [
    pytest.param(name, training, marks=[] if (name, training) in QUICK_CELLS else pytest.mark.slow)
    for name in FAMILIES
    for training in RANKS
]
GEMMA_4 = FAMILIES["Gemma 4"][1]
RELATIVES = {
    # Its checkpoints name the experts otherwise than transformers does in memory.
    "Mixtral": ("mixtral", FAMILIES["Mistral"][1] | {"num_local_experts": 4}),
    # As in the larger sizes, the keys serve as values too.
    "Gemma 4 31B": (
        "gemma4",
        GEMMA_4 | {"text_config": GEMMA_4["text_config"] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}},
    ),
}
PROMPT = tuple(range(10, 30))  # longer than the sliding windows
SMALL_GAP = {"float32": 1e-3, "bfloat16": 0.15}  # the most that a token's log-prob may be off
LARGE_GAP = 0.5


class ForkedHost(hosts.Host):
    """Stands in for `ChildHost`, to save each cell two imports of vLLM."""

    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm_vllm"])
        self.pool = ProcessPoolExecutor(1, context)

    def call(self, method, *arguments):
        return self.pool.submit(run_in_fork, method, *arguments)

    def stop(self):
        self.pool.shutdown()


holder_of_fork = cache(hosts._Holder)


def run_in_fork(*call):
    return holder_of_fork().run(*call)


@pytest.fixture(autouse=True, scope="module")
def forked_engines():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent))
        patch.setattr("rlme.cluster.startup.ChildHost", ForkedHost)
        yield


@pytest.fixture
def published(monkeypatch):
    """The weights that each step sent to the engine, each with replies that it then drew."""
    history = []
    begin_load = EnginePool.begin_load

    def load_and_draw(engines, weights):
        for future in begin_load(engines, weights):
            future.result()
        copies = {name: array.copy() for name, array in weights.tensors.items()}
        history.append((Weights(copies, weights.lora), draw(engines)))
        return []

    monkeypatch.setattr(EnginePool, "begin_load", load_and_draw)
    return history


def draw(engines):
    return engines.generate([Request(PROMPT, (1, 2, 3))], Sampling(10, 1.0, ()))[0]


def reference(folder, weights=None):
    model = load_model(config_for(folder).model, torch.float32)
    if weights:
        lora = weights.lora and {key: weights.lora[key] for key in ("r", "lora_alpha", "target_modules")}
        merge_trained_weights(model, Weights(weights.tensors, lora))
    return model.requires_grad_(False)


def largest_gap(model, replies):
    gaps = [reference_logprobs(model, PROMPT, reply.tokens) - torch.tensor(reply.logprobs) for reply in replies]
    return torch.cat(gaps).abs().max().item()


def assert_drawn_from(replies, new_model, old_model, dtype="float32"):
    assert largest_gap(new_model, replies) < SMALL_GAP[dtype]
    assert largest_gap(old_model, replies) > LARGE_GAP


def vllm_config(folder, rank, dtype="float32", **settings):
    engine = {"rollout.engine": "vllm", "cluster.ray": False}
    return config_for(str(folder), engine | {"model.lora_rank": rank, "model.dtype": dtype} | settings)


def checksum(sample):
    """A reward that differs from reply to reply."""
    return sum(map(ord, sample.text)) % 10


@pytest.mark.parametrize(("name", "training"), CELLS)
def test_a_family_trains_exports_and_reloads_as_the_table_says(name, training, family, train, cli, published):
    folder = family(name)
    outcome = families_table()[name][f"vLLM, {training}"]
    settings = {
        "model.lora_rank": RANKS[training],
        "rollout.max_tokens": 8,
        "eval.size": 0,
        "learner.learning_rate": 0.02,
    }

    config = config_for(folder, settings | {"model.dtype": "auto"})
    chosen, reason = choose_engine(config, gpus=1, model_config=load_model_config(folder, False))
    assert chosen.rollout.engine == ("transformers" if outcome == FALLS_BACK else "vllm")
    if outcome in (FALLS_BACK, NOT_IN_FLOAT32):
        with pytest.raises(UserError, match=reason if outcome == FALLS_BACK else "no float32"):
            train(settings, model=folder, engine="vllm", reward=checksum)
    if outcome == FALLS_BACK:
        return

    dtype = "bfloat16" if outcome == NOT_IN_FLOAT32 else "float32"
    run = train(settings | {"model.dtype": dtype}, model=folder, engine="vllm", reward=checksum)
    assert max(line["logprob_gap"] for line in run.metrics) < SMALL_GAP[dtype]
    leaves_experts_out = any("mixture of experts" in warning for warning in run.info["warnings"])
    assert outcome in (NOT_IN_FLOAT32, "yes, but not the experts" if leaves_experts_out else "yes")
    (old_weights, _), (weights, replies) = published[-2:]
    trained = reference(folder, weights)
    assert_drawn_from(replies, trained, reference(folder, old_weights), dtype)

    assert cli("export", run.path, "--out", "exported").status == 0
    with workers_for(vllm_config(Path("exported").resolve(), 0, dtype), max_length=256) as workers:
        assert_drawn_from(draw(EnginePool(workers)), trained, reference(folder), dtype)


@pytest.mark.slow
def test_eval_serves_the_trained_model_where_the_language_layers_have_a_prefix(family, train, cli, published):
    folder = family("Qwen3.5")
    run = train({"model.lora_rank": 8, "learner.learning_rate": 0.02}, model=folder, reward=checksum)
    published.clear()
    assert cli("eval", run.path, "--no-ray", "--set=rollout.engine=vllm", "--set=model.dtype=bfloat16").status == 0
    ((weights, replies),) = published
    assert_drawn_from(replies, reference(folder, weights), reference(folder), "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("rank", RANKS.values())
@pytest.mark.parametrize("name", RELATIVES)
def test_relatives_whose_layers_vllm_lays_out_otherwise_take_new_weights(name, rank, family, monkeypatch):
    monkeypatch.setitem(FAMILIES, name, RELATIVES[name])
    config = vllm_config(family(name), rank)
    weights = perturb(Learner(config)).weights()
    with workers_for(config) as workers:
        engines = EnginePool(workers)
        engines.load(weights)
        assert_drawn_from(draw(engines), reference(family(name), weights), reference(family(name)))


@pytest.fixture(scope="module")
def gemma_in_bfloat16(family):
    """A LoRA engine for a model with a vision tower, and adapters for it."""
    config = vllm_config(family("Gemma 3"), 8, "bfloat16", **{"rollout.max_sequences": 5})
    with workers_for(config) as workers:
        yield EnginePool(workers), perturb(Learner(config)).weights()


def with_adapter(weights, layer_name, value):
    matrices = {"A": np.ones((8, 32), "float32"), "B": np.full((32, 8), value, "float32")}
    extra = {f"base_model.model.{layer_name}.lora_{key}.weight": matrix for key, matrix in matrices.items()}
    return Weights({**weights.tensors, **extra}, weights.lora)


@pytest.mark.parametrize("adapter", [True, False])
def test_verdicts_come_from_float32_logits(gemma_in_bfloat16, adapter):
    engines, weights = gemma_in_bfloat16
    engines.load(weights)
    targets = tuple((token,) for token in range(4, 124))
    (scores,) = engines.score([LogprobQuery(PROMPT, targets)], adapter)
    assert len(set(scores)) == len(targets)  # in bfloat16, some of so many would tie


@pytest.mark.parametrize(
    "layer_name",
    [
        "model.vision_tower.encoder.layers.0.self_attn.q_proj",
        "model.language_model.layers.9.self_attn.o_proj",
        "model.language_model.layers.0.unknown",
    ],
)
def test_an_adapter_that_reaches_no_layer_is_refused_unless_it_is_zero(gemma_in_bfloat16, family, layer_name):
    engines, weights = gemma_in_bfloat16
    with pytest.raises(RlmeError, match=r"cannot apply all of the adapter.*--engine transformers"):
        engines.load(with_adapter(weights, layer_name, 0.1))
    engines.load(with_adapter(weights, layer_name, 0))  # as older runs saved for a vision tower
    assert_drawn_from(draw(engines), reference(family("Gemma 3"), weights), reference(family("Gemma 3")), "bfloat16")


def max_num_seqs_in_fork():
    return holder_of_fork().worker.llm.llm_engine.vllm_config.scheduler_config.max_num_seqs


def test_max_sequences_reaches_vllm(gemma_in_bfloat16):
    engines, _ = gemma_in_bfloat16
    assert engines.workers[0].run(max_num_seqs_in_fork) == 5


def start_with_cache_of(cache_bytes, config):
    vllm_cpu.KV_CACHE_BYTES = cache_bytes
    VllmEngine(config, 400)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache_bytes", "message"), [(2**10, "cannot hold .* sequences of 400 tokens"), (2**50, "too little free memory")]
)
def test_a_start_without_enough_memory_gets_one_message(tiny, cache_bytes, message):
    with ForkedHost().pool as pool, pytest.raises(UserError, match=message):
        pool.submit(start_with_cache_of, cache_bytes, vllm_config(tiny(), 0)).result()


@pytest.mark.slow
def test_past_phis_original_length_vllm_and_the_learner_stretch_positions_alike(family, train):
    settings = {"rollout.max_tokens": 256, "rollout.prompts": 1, "rollout.samples": 2, "eval.size": 0}
    run = train(settings, model=family("Phi-4-mini"), engine="vllm", reward=checksum)
    assert max(line["logprob_gap"] for line in run.metrics) < SMALL_GAP["float32"]
