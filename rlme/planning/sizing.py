"""Divides a card's memory among its workers, by choosing the sizes that the settings leave at `auto`.

The workers of a card take turns, so it must hold two peaks. In the update, the learner works and the
engines rest. In sampling and scoring, the engines work and the learner rests.

The numbers follow from the card's whole memory, and never from what is free at the moment. So a run
that resumes on the same kind of card gets the same numbers, and with them the same rounding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from rlme.cluster.placement import Device, Job
from rlme.planning.memory import GB, Memory, estimate_memory, outside_vllm_share, sequences_at_once, vllm_needs
from rlme.planning.model_size import ModelSize, ModelSizes

USABLE = 0.92  # of a card. The rest is for gaps between torch's blocks, and for errors of the estimate
_HOPELESS = 1.1  # of a card. What needs less may yet fit, by an error of the estimate or with short replies

_MICRO_BATCH = "learner.micro_batch_tokens"
_BATCH = "rollout.batch_tokens"
_SEQUENCES = "rollout.max_sequences"
_SHARE = "rollout.gpu_memory"

# The candidates of each size, from the largest down. Larger ones would make a GPU no faster.
_MICRO_BATCH_TOKENS = range(16384, 0, -512)
_BATCH_TOKENS = [quarters * 2**power for power in range(19, 8, -1) for quarters in (7, 6, 5, 4)]  # down to 2048
_SEQUENCE_COUNTS = (1024, 512, 256, 128, 64, 32, 16, 8)
_USUAL_SEQUENCES = 256  # vLLM's own default on most cards
_JUDGE_SEQUENCES = 64  # a judge reads its prompts and decodes next to nothing
_USUAL_FILL = 0.25  # of a sequence's most tokens: replies end early, and share their prompts


@dataclass(frozen=True)
class Peaks:
    """A device's memory in each of the two turns, in bytes."""

    update: float
    sampling: float

    @property
    def highest(self) -> float:
        return max(self.update, self.sampling)


@dataclass(frozen=True)
class Shortfall:
    """A card on which the workers have no room to spare, even at their smallest sizes."""

    device: Device
    needed: float
    parts: dict[str, float]  # of `needed`, by the job's name
    # The `auto` settings of a turn that clearly cannot fit. A user who gives them numbers may try.
    overrides: list[str]

    @property
    def is_refused(self) -> bool:
        return bool(self.overrides)

    def describe(self) -> str:
        verdict = "cannot" if self.is_refused else "may not"
        parts = ", ".join(f"{name} {memory / GB:.1f}" for name, memory in self.parts.items())
        return (
            f"The models {verdict} fit on {self.device.name}, which has {self.device.memory / GB:.1f} GB. "
            f"They need about {self.needed / GB:.1f} GB ({parts})."
        )


def peaks(device: Device, estimate: Callable[[Job], Memory]) -> Peaks:
    update = sampling = 0.0
    for job in device.jobs:
        memory = estimate(job)
        if job.role == "learner":
            update += memory.working
            # Only on a GPU does a learner give back what it worked with.
            sampling += memory.resting if device.gpus else memory.working
        else:
            update += memory.resting
            sampling += memory.working
    return Peaks(update, sampling)


class CardSizer:
    """Sizes the jobs of one device. It reads nothing but its arguments.

    Each job starts at its smallest sizes. What is then left of the card goes to the learner in the
    update, and in sampling it is divided among the engines.
    """

    def __init__(self, device: Device, sizes: ModelSizes, prompt_tokens: int) -> None:
        self.device = device
        self.sizes = sizes
        self.prompt_tokens = prompt_tokens
        self.least = peaks(device, self._least_memory)

    def sized_device(self) -> Device:
        """The device, with numbers in its jobs' configs."""
        usable = USABLE * self.device.memory
        # How much more than its least each engine could use. Each gets the same part of that.
        wishes = {}
        for job in self.device.jobs:
            if job.role != "learner":
                wishes[job.name] = self._memory(self._sized(job, math.inf)).working - self._least_memory(job).working
        granted = min(1.0, max(0.0, usable - self.least.sampling) / max(1.0, sum(wishes.values())))

        jobs = []
        for job in self.device.jobs:
            spare = usable - self.least.update if job.role == "learner" else granted * wishes[job.name]
            sized = self._sized(job, self._least_memory(job).working + spare + 1)  # a byte, against rounding
            if job.is_vllm and _setting(job, _SHARE) == "auto":  # even where it needs more, it can have no more
                sized = _with_set(sized, _SHARE, min(USABLE, _setting(sized, _SHARE)))
            jobs.append(sized)
        return replace(self.device, jobs=jobs)

    def shortfall(self) -> Shortfall | None:
        if self.least.highest <= USABLE * self.device.memory:
            return None
        is_update = self.least.update >= self.least.sampling
        parts = {}
        for job in self.device.jobs:
            memory = self._least_memory(job)
            is_working = is_update == (job.role == "learner")
            parts[job.name] = memory.working if is_working else memory.resting
        return Shortfall(self.device, self.least.highest, parts, self._overrides())

    def doubts(self) -> list[str]:
        """A warning for each share that a user gave to vLLM, and that seems too small for it to start."""
        doubts = []
        for job in self.device.jobs:
            share = _setting(job, _SHARE)
            if job.is_vllm and share != "auto":
                needed = self._least_share(_with_auto_set(job, _SEQUENCES, _SEQUENCE_COUNTS[-1]))
                if share < needed:
                    doubts.append(
                        f"{_SHARE} is {share:g}, and vLLM needs about {needed:.2f} of this card for "
                        f"{job.config.model.name}. Raise it, or set it to auto."
                    )
        return doubts

    def _overrides(self) -> list[str]:
        if any(self._size(job).is_quantized for job in self.device.jobs):
            return []  # the estimate counts such weights at their full size, which they may not have
        learners = [job for job in self.device.jobs if job.role == "learner"]
        engines = [job for job in self.device.jobs if job.role != "learner"]
        overrides = []
        for peak, jobs in ((self.least.update, learners), (self.least.sampling, engines)):
            if peak > _HOPELESS * self.device.memory:
                overrides += [_main_size(job) for job in jobs if _setting(job, _main_size(job)) == "auto"]
        return list(dict.fromkeys(overrides))

    def _size(self, job: Job) -> ModelSize:
        return self.sizes[job.config.model.name]

    def _memory(self, job: Job) -> Memory:
        return estimate_memory(job, self.device, self.prompt_tokens, self._size(job))

    def _least_memory(self, job: Job) -> Memory:
        return self._memory(self._sized(job, allowance=0))

    def _sized(self, job: Job, allowance: float) -> Job:
        """The job with the largest sizes at which it works within `allowance` bytes, or else the smallest."""
        if job.is_vllm:
            return self._sized_vllm(job, allowance)
        if job.role == "judge":
            return job  # it scores in passes of a fixed size
        if job.role == "learner":
            key, candidates = _MICRO_BATCH, list(_MICRO_BATCH_TOKENS)
        else:
            key, candidates = _BATCH, _from_enough_down(_BATCH_TOKENS, self._tokens_at_once(job))
        return _first_that_fits(job, key, candidates, lambda trial: self._memory(trial).working <= allowance)

    def _sized_vllm(self, job: Job, allowance: float) -> Job:
        size = self._size(job)
        card = self.device.memory
        own_share = _setting(job, _SHARE)
        if own_share == "auto":
            room = min(USABLE * card, allowance - outside_vllm_share(job, size))
        else:
            room = own_share * card

        def needs(trial: Job, fill: float) -> float:
            episode_tokens = self.prompt_tokens + trial.config.episode_tokens
            cached_tokens = fill * episode_tokens * _setting(trial, _SEQUENCES)
            return vllm_needs(trial, self.device, size, cached_tokens)

        enough = _JUDGE_SEQUENCES if job.role == "judge" else max(_USUAL_SEQUENCES, sequences_at_once(job))
        candidates = _from_enough_down(_SEQUENCE_COUNTS, enough)
        job = _first_that_fits(job, _SEQUENCES, candidates, lambda trial: needs(trial, _USUAL_FILL) <= room)

        # It takes no more than it can fill, which leaves the rest to whatever else uses the card.
        share = math.floor(1000 * min(room, needs(job, fill=1)) / card) / 1000
        return _with_auto_set(job, _SHARE, max(share, self._least_share(job)))

    def _least_share(self, job: Job) -> float:
        needed = vllm_needs(job, self.device, self._size(job), cached_tokens=0)
        return math.ceil(1000 * needed / self.device.memory) / 1000

    def _tokens_at_once(self, job: Job) -> int:
        return sequences_at_once(job) * (self.prompt_tokens + job.config.episode_tokens)


def _main_size(job: Job) -> str:
    if job.role == "learner":
        return _MICRO_BATCH
    return _SHARE if job.is_vllm else _BATCH


def _setting(job: Job, key: str) -> Any:
    return attrgetter(key)(job.config)


def _with_set(job: Job, key: str, number: float) -> Job:
    return replace(job, config=job.config.changed({key: number}))


def _with_auto_set(job: Job, key: str, number: float) -> Job:
    """The job with this number for a setting, unless the user gave it one."""
    return _with_set(job, key, number) if _setting(job, key) == "auto" else job


def _from_enough_down(candidates: Sequence[int], enough: int) -> list[int]:
    """The smallest candidate that is enough, or the largest if none is, and then all those below it."""
    start = min((number for number in candidates if number >= enough), default=candidates[0])
    return [number for number in candidates if number <= start]


def _first_that_fits(job: Job, key: str, candidates: Sequence[int], fits: Callable[[Job], bool]) -> Job:
    """The job with the first candidate that fits, or else with the last."""
    trials = (_with_auto_set(job, key, number) for number in candidates)
    smallest = _with_auto_set(job, key, candidates[-1])
    if not fits(smallest):
        return smallest
    return next(filter(fits, trials))
