"""Measures the peak memory of a real learner or engine on the CPU, by counting the bytes of its live tensors."""

import random
import weakref
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlme.cluster.placement import Device, JudgeModel, Machine, place_workers
from rlme.core import LogprobQuery, Request, Sampling, TrainSequence
from rlme.engines.transformers_engine import TransformersEngine
from rlme.learner.learner import Learner
from rlme.planning.memory import PROCESS, estimate_memory

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class TensorPeak(TorchDispatchMode):
    """Counts the given tensors, and each that an operation returns, until it is freed."""

    def __init__(self, tensors):
        super().__init__()
        self.storages = weakref.WeakSet()
        self.live = self.peak = 0
        for tensor in tensors:
            self.count(tensor)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation in _PRODUCTS and arguments[0].dtype == torch.bfloat16:  # which most CPUs do very slowly
            result = operation(*(tensor.float() for tensor in arguments), **(options or {})).bfloat16()
        else:
            result = operation(*arguments, **(options or {}))
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor):
                self.count(value)
        return result

    def count(self, tensor):
        if tensor.is_mkldnn:  # a packed weight, which has no storage and is never freed
            self.live += tensor.numel() * tensor.element_size()
        elif (storage := tensor.untyped_storage()) not in self.storages:
            self.storages.add(storage)
            self.live += storage.nbytes()
            weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def free(self, size):
        self.live -= size


def estimated_and_measured(config, role, prompt_tokens):
    """The peak of a worker's tensors in a step whose prompts and replies are all of the full length."""
    judges = [JudgeModel(config.model.name, "transformers", 10_000)]
    placement = place_workers(config, [Machine("here", 1, 0)], 0, 10_000, judges)
    (job,) = [replace(job, is_guest=False) for job in placement.jobs if job.role == role]
    estimate = estimate_memory(job, Device("here", 0, 1), prompt_tokens).working - PROCESS

    rng = random.Random(0)
    rollout = config.rollout

    def tokens(count):
        return tuple(rng.randrange(3, 500) for _ in range(count))

    prompts = [tokens(prompt_tokens) for _ in range(rollout.prompts)]
    groups = {prompt: [tokens(rollout.max_tokens) for _ in range(rollout.samples)] for prompt in prompts}
    measure = _learner_peak if role == "learner" else _engine_peak
    return estimate, measure(job, groups)


def _learner_peak(job, groups):
    learner = Learner(job.config)
    sequences = [[_sequence(prompt, reply) for reply in replies] for prompt, replies in groups.items()]
    with TensorPeak([]):
        learner.update([[_sequence((3, 4), (5, 6))]], step=1)  # Adam makes its moments in its first step
    with TensorPeak(_tensors_of(learner)) as counter:
        learner.update(sequences, step=2)
    return counter.peak


def _sequence(prompt, reply):
    mask = (False,) * len(prompt) + (True,) * len(reply)
    return TrainSequence(tokens=prompt + reply, mask=mask, weight=1.0, engine_logprobs=(-6.0,) * len(reply))


def _engine_peak(job, groups):
    engine = TransformersEngine(job.config)
    rollout = job.config.rollout
    if job.role == "rollout":
        weights = Learner(job.config).weights()
        engine.load(weights)
    with TensorPeak(_tensors_of(engine)) as counter:
        if job.role == "rollout":
            requests = [Request(prompt, tuple(range(rollout.samples))) for prompt in groups]
            engine.generate(requests, Sampling(max_tokens=rollout.max_tokens, temperature=1.0, stop=()))
        engine.score([LogprobQuery(prompt, tuple(replies)) for prompt, replies in groups.items()])
    return counter.peak


def _tensors_of(worker):
    if isinstance(worker, Learner):
        moments = [tensor for state in worker.optimizer.state.values() for tensor in state.values()]
        return [*worker.policy.model.parameters(), *worker.policy._reference.parameters(), *moments]
    adapters = [tensor for layer in worker.layers.values() for tensor in layer.adapter or ()]
    return [*worker.model.parameters(), *(layer.weight for layer in worker.layers.values()), *adapters]


def save_sized_family(folder, name, *, hidden=128, layers=4, vocabulary=2048, inner=3):
    """A family's model in the proportions of a real one, where the tiny ones have narrow layers and few heads."""
    import copy

    from families import FAMILIES
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind, arguments = copy.deepcopy(FAMILIES[name])
    text = arguments.get("text_config", arguments)
    if kind == "gpt2":
        text |= {"n_embd": hidden, "n_layer": layers, "n_head": hidden // 32, "n_positions": 4096}
    else:
        text |= {"hidden_size": hidden, "intermediate_size": inner * hidden, "num_hidden_layers": layers}
        text |= {"num_attention_heads": hidden // 32, "num_key_value_heads": max(1, hidden // 128)}
    text |= {"vocab_size": vocabulary, "initializer_range": 0.02}
    for key in text.keys() & {"layer_types", "no_rope_layers"}:
        text[key] = (text[key] * layers)[:layers]
    if kind == "gemma4":
        text["vocab_size_per_layer_input"] = vocabulary
    if kind == "qwen3_5":
        text |= {"linear_num_key_heads": hidden // 128, "linear_num_value_heads": hidden // 64}
        text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    auto_class = AutoModelForImageTextToText if "vision_config" in arguments else AutoModelForCausalLM
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(kind, **arguments)).save_pretrained(folder)
    return str(folder)
