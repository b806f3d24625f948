"""Finds what would make the models fit on their cards, by trying changes through the estimate.

Each kind of change lists its steps, from the mildest. Single changes are tried first, then pairs, and so on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from operator import attrgetter
from typing import Any

from rlme.cluster.hardware import Hardware
from rlme.core import UserError
from rlme.models.architectures import automatic_dtype, load_model_config
from rlme.planning.memory import GB
from rlme.planning.model_size import ModelSizes
from rlme.planning.sizing import CardSizer
from rlme.planning.workload import Workload

_MOST_REMEDIES = 5  # in one message
_MOST_CHANGES = 3  # in one remedy
_FEWEST_TOKENS = 128  # of a reply
_JUDGE_BILLIONS = (32, 14, 8, 4, 2, 1, 0.5)  # of weights
_SHARDED_LEARNERS = (2, 4, 8, 16)
_ENGINE_WIDTHS = (2, 4, 8)  # GPUs
_CARD_GIGABYTES = (16, 24, 32, 40, 48, 80, 96, 141, 180)
_SIZES = ("learner.micro_batch_tokens", "rollout.batch_tokens", "rollout.max_sequences", "rollout.gpu_memory")


@dataclass(frozen=True)
class Change:
    """One thing that a user could do, in words and as its effect on the workload."""

    words: str
    settings: dict[str, Any] = field(default_factory=dict)
    gpus: int = 0  # in all, where the change needs more
    card_memory: int = 0  # where the change needs larger cards
    judge_weights: float = math.inf  # the most that a judge other than the policy may have; 0 leaves none


def describe_remedies(workload: Workload, sizes: ModelSizes) -> str:
    remedies = [" with ".join(change.words for change in changes) for changes in find_remedies(workload, sizes)]
    if not remedies:
        return "Choose a smaller model."
    return f"Choose a smaller model, or one of these, which would fit by the estimate: {'; '.join(remedies)}."


def find_remedies(workload: Workload, sizes: ModelSizes) -> list[Sequence[Change]]:
    """The sets of changes with which everything fits. None of them has a change that it could do without."""
    kinds = [steps for kind in _KINDS if (steps := list(kind(workload)))]
    remedies: dict[frozenset[int], Sequence[Change]] = {}  # by the kinds that they use
    for count in range(1, _MOST_CHANGES + 1):
        for chosen in combinations(range(len(kinds)), count):
            if any(known.issubset(chosen) for known in remedies):
                continue
            for changes in product(*(kinds[index] for index in chosen)):
                if _fits_after(changes, workload, sizes):
                    remedies[frozenset(chosen)] = changes
                    break
            if len(remedies) == _MOST_REMEDIES:
                return list(remedies.values())
    return list(remedies.values())


def _fits_after(changes: Sequence[Change], workload: Workload, sizes: ModelSizes) -> bool:
    for change in changes:
        workload, sizes = _apply(change, workload, sizes)
    if workload.config.model.quantize != "none" and workload.config.learner.shard:
        return False
    try:
        devices = workload.place().devices
    except UserError:  # these changes do not go together
        return False
    if card_memory := max(change.card_memory for change in changes):
        devices = [replace(device, memory=card_memory) for device in devices]
    return not any(CardSizer(device, sizes, workload.prompt_tokens).shortfall() for device in devices)


def _apply(change: Change, workload: Workload, sizes: ModelSizes) -> tuple[Workload, ModelSizes]:
    config = workload.config.changed(change.settings)
    hardware = workload.hardware
    if change.gpus:
        machine = next(machine for machine in hardware.machines if machine.cards)
        cards = tuple(card for machine in hardware.machines for card in machine.cards)
        hardware = Hardware([replace(machine, gpus=change.gpus, cards=cards)], change.gpus)

    saved_tokens = workload.config.episode_tokens - config.episode_tokens
    max_length = workload.max_length - saved_tokens

    judges = []
    for judge in workload.judges:
        if judge.is_policy:
            if "model.lora_rank" in change.settings:
                continue  # the policy's engine serves it, with the adapters off
        elif not change.judge_weights:
            continue
        elif sizes[judge.model].weights > change.judge_weights:
            smaller = f"a smaller {judge.model}"
            sizes = {**sizes, smaller: replace(sizes[judge.model], weights=int(change.judge_weights))}
            judge = replace(judge, model=smaller)
        judges.append(replace(judge, engine=change.settings.get("rollout.engine", judge.engine)))
    return replace(workload, config=config, hardware=hardware, max_length=max_length, judges=judges), sizes


# The kinds of change. Each yields its steps, or nothing where it does not apply.


def _automatic_sizes(workload: Workload) -> Iterator[Change]:
    given = [key for key in _SIZES if attrgetter(key)(workload.config) != "auto"]
    if given:
        yield Change(f"auto for {', '.join(given)}", dict.fromkeys(given, "auto"))


def _recompute(workload: Workload) -> Iterator[Change]:
    if workload.task == "train" and not workload.config.learner.recompute:
        yield Change("learner.recompute=true", {"learner.recompute": True})


def _lora(workload: Workload) -> Iterator[Change]:
    if workload.task == "train" and not workload.config.model.lora_rank:
        yield Change("LoRA (model.lora_rank=16)", {"model.lora_rank": 16})


def _half_precision(workload: Workload) -> Iterator[Change]:
    model = workload.config.model
    if model.dtype != "float32":
        return
    dtypes = set()  # that suit the policy and each judge, which share one
    for name in {job.config.model.name for job in workload.place().jobs}:
        model_config = load_model_config(name, model.trust_remote_code)
        dtypes.add(automatic_dtype(model_config, on_gpu=True, has_bfloat16=workload.hardware.has_bfloat16))
    if "float32" not in dtypes:
        (dtype,) = dtypes
        yield Change(f"model.dtype={dtype}", {"model.dtype": dtype})


def _quantized(workload: Workload) -> Iterator[Change]:
    config = workload.config
    can_quantize = config.model.lora_rank and not config.learner.shard and config.rollout.tensor_parallel == 1
    if workload.task == "train" and can_quantize and config.model.quantize != "4bit":
        yield Change("model.quantize=4bit", {"model.quantize": "4bit", "rollout.engine": "transformers"})


def _own_judge(workload: Workload) -> Iterator[Change]:
    others = [judge.model for judge in workload.judges if not judge.is_policy]
    if workload.task == "train" and others:
        name = "self" if workload.config.model.lora_rank else "live"  # the one that needs no second copy
        yield Change(f"the model as its own judge (`{name}` in place of {', '.join(others)})", judge_weights=0)


def _smaller_judge(workload: Workload) -> Iterator[Change]:
    if any(not judge.is_policy for judge in workload.judges):
        for billions in _JUDGE_BILLIONS:
            yield Change(f"a judge of up to {billions}B weights", judge_weights=billions * 1e9)


def _fewer_tokens(workload: Workload) -> Iterator[Change]:
    key = "rollout.episode_tokens" if workload.config.is_interactive else "rollout.max_tokens"
    tokens = workload.config.episode_tokens // 2
    while tokens >= _FEWEST_TOKENS and workload.task != "score":
        yield Change(f"{key}={tokens}", {key: tokens})
        tokens //= 2


def _transformers_engine(workload: Workload) -> Iterator[Change]:
    if workload.config.rollout.engine == "vllm" and workload.config.rollout.tensor_parallel == 1:
        yield Change("--engine transformers", {"rollout.engine": "transformers"})


def _own_gpus(workload: Workload) -> Iterator[Change]:
    if workload.task != "score":
        yield _on_gpus(workload, {})


def _split_models(workload: Workload) -> Iterator[Change]:
    """The learners' weights split over GPUs, and then the engines' too."""
    config = workload.config
    learner_steps: list[dict[str, Any]] = [{}]
    if workload.task == "train":
        for count in _SHARDED_LEARNERS:
            # Without recomputing, each learner would keep a rounded copy of the whole model.
            learner_steps.append({"learner.workers": count, "learner.shard": True, "learner.recompute": True})
    engine_steps: list[dict[str, Any]] = [{}]
    if workload.task != "score" and config.rollout.engine == "vllm":
        engine_steps += [{"rollout.tensor_parallel": width} for width in _ENGINE_WIDTHS]

    for engine_step, learner_step in product(engine_steps, learner_steps):
        if engine_step or learner_step:
            yield _on_gpus(workload, learner_step | engine_step)


def _on_gpus(workload: Workload, settings: dict[str, Any]) -> Change:
    """These settings, with a GPU for each worker."""
    config = workload.config.changed(settings)
    learners = config.learner.workers if workload.task == "train" else 0
    gpus = learners + config.rollout.workers * config.rollout.tensor_parallel + len(workload.judges)
    details = [f"{key}={str(value).lower()}" for key, value in settings.items()]
    if not config.cluster.ray:
        details.append("on Ray")
    words = f"{gpus} such GPUs ({', '.join(details)})" if details else f"{gpus} such GPUs"
    return Change(words, settings, gpus=gpus)


def _larger_card(workload: Workload) -> Iterator[Change]:
    for gigabytes in _CARD_GIGABYTES:
        yield Change(f"a card of {gigabytes} GB", card_memory=int(gigabytes * GB))


_KINDS = (
    _automatic_sizes,
    _recompute,
    _lora,
    _half_precision,
    _own_judge,
    _smaller_judge,
    _fewer_tokens,
    _transformers_engine,
    _own_gpus,
    _larger_card,
    _split_models,
    _quantized,
)
