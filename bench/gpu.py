"""The part for one GPU: rlme beside TRL, on random weights of Qwen3-0.6B's and Qwen3-4B's shapes.

It downloads nothing, and ends within its time budget whatever happens. With no GPU it rehearses
the same code at a tiny size.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from bench import work
from bench.arithmetic import Arithmetic, matrix_rate
from bench.trial import TrialFailed, trial
from rlme.engines.choice import gpu_names
from rlme.models.random_model import save_random_model

_BUDGET_SECONDS = 420  # with the install and the imports, that is under 8 minutes
_LONGEST_TRIAL_SECONDS = 140  # so that one that hangs leaves time for the others
_SHORTEST_TRIAL_SECONDS = 20  # none ends in less


@dataclass(frozen=True)
class Size:
    """A model's shape, and the work of one step on it."""

    shape: dict[str, Any] = field(default_factory=dict)  # where it differs from the tiny random model's
    prompts: int = 16  # with 8 replies each
    prompt_tokens: int = 128
    reply_tokens: int = 256


_QWEN3 = {
    "vocab_size": 151_936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "initializer_range": 0.02,
}
SIZES = {
    "tiny": Size(prompts=2, prompt_tokens=8, reply_tokens=8),
    "Qwen3-0.6B": Size(
        _QWEN3 | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    ),
    "Qwen3-4B": Size(
        _QWEN3 | {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32}
    ),
}


class Contender(NamedTuple):
    side: str  # "rlme" or "TRL"
    sampler: str  # one of rlme's engines, or of TRL's `SAMPLERS`


class GpuBench:
    """Its methods yield the lines to print, each as soon as its figures are known."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.deadline = time.monotonic() + _BUDGET_SECONDS
        self.prepared: dict[str, dict[str, Any]] = {}  # what `prepare` returned, by size
        self.step_seconds: dict[str, dict[Contender, float]] = {}  # by size

    def run(self) -> Iterator[str]:
        """Every size gets the plain comparison first. Other samplers follow while the time lasts."""
        names = ["Qwen3-0.6B", "Qwen3-4B"] if gpu_names() else ["tiny"]
        if not gpu_names():
            yield "There is no GPU, so this is a rehearsal at a tiny size. Its figures mean nothing."
        for name in names:
            yield from self._prepare(name)
            if name in self.prepared:
                yield from self._compare(name, [Contender("rlme", "transformers"), Contender("TRL", "generate")])

        if gpu_names() and find_spec("vllm"):
            later_contenders = [Contender("rlme", "vllm"), Contender("TRL", "vLLM")]
        else:
            later_contenders = [Contender("TRL", "continuous batching")]
        for name in self.prepared:
            yield from self._compare(name, later_contenders)

    def _prepare(self, name: str) -> Iterator[str]:
        try:
            prepared = self._trial("bench.gpu:prepare", name, str(self.folder))
        except TrialFailed as error:
            yield from _describe_failure(f"Making {name}", error)
            return
        self.prepared[name] = prepared
        self.step_seconds[name] = {}
        size = SIZES[name]
        yield (
            f"{name} with LoRA: {size.prompts} prompts of {size.prompt_tokens} tokens, "
            f"each with 8 replies of {size.reply_tokens}. The second step is timed. "
            f"Matrix products run at {prepared['matrix_rate'] / 1e12:.3g} TFLOP/s."
        )

    def _compare(self, name: str, contenders: list[Contender]) -> Iterator[str]:
        for contender in contenders:
            label = f"{name}, {contender.side} by {contender.sampler}"
            try:
                run = self._train(name, contender)
            except TrialFailed as error:
                yield from _describe_failure(label, error)
                continue
            step = run["steps"][-1]  # the first warms up
            self.step_seconds[name][contender] = step["seconds"]
            yield f"{label}: step {step['seconds']:.2f} s, with micro-batches of {run['micro_batch']}"
            yield from self._describe_phases(name, step)
            yield _describe_memory(run)
        yield from self._describe_ratio(name)

    def _train(self, name: str, contender: Contender) -> dict[str, Any]:
        settings = self.prepared[name]["settings"]
        out = str(self.folder / f"{name}-{contender.side}-{contender.sampler}")
        if contender.side == "TRL":
            return self._trial("bench.with_trl:train_as_large_as_fits", settings, contender.sampler, out)
        settings = settings | {"rollout.engine": contender.sampler}
        return self._trial("bench.with_rlme:train_beside_estimate", settings, out)

    def _trial(self, function: str, *arguments: Any) -> dict[str, Any]:
        seconds_left = self.deadline - time.monotonic()
        if seconds_left < _SHORTEST_TRIAL_SECONDS:
            raise TrialFailed("no time was left for it")
        return trial(function, *arguments, seconds=min(seconds_left, _LONGEST_TRIAL_SECONDS))

    def _describe_phases(self, name: str, step: dict[str, float]) -> Iterator[str]:
        """Sampling counts the replies' tokens. The update counts each reply with its prompt, shared or not."""
        prepared = self.prepared[name]
        reply_tokens = step["length_tokens"]
        tokens_by_phase = {"sample": reply_tokens, "update": SIZES[name].prompt_tokens + reply_tokens}
        for phase, tokens in tokens_by_phase.items():
            seconds = step[f"seconds/{phase}"]
            tokens_per_second = prepared["replies"] * tokens / seconds
            share = prepared["operations"][phase] / seconds / prepared["matrix_rate"]
            yield f"  {phase}: {seconds:.2f} s, {tokens_per_second:,.0f} tokens/s, {share:.1%} of the matrix rate"

    def _describe_ratio(self, name: str) -> Iterator[str]:
        fastest: dict[str, float] = {}
        for contender, seconds in self.step_seconds[name].items():
            fastest[contender.side] = min(seconds, fastest.get(contender.side, seconds))
        if len(fastest) == 2:
            ratio = fastest["TRL"] / fastest["rlme"]
            yield f"{name}: TRL's fastest step so far takes {ratio:.2f} times as long as rlme's. The aim is 2."


def prepare(name: str, folder: str) -> dict[str, Any]:
    """Make a size's model and prompts, and find what one step must compute and how fast that could go."""
    size = SIZES[name]
    model = save_random_model(Path(folder, name), **size.shape)
    data = work.random_words(model, 2 * size.prompts, size.prompt_tokens, Path(folder, f"{name}.jsonl"))
    settings = work.random_work(model, data, prompts=size.prompts, reply_tokens=size.reply_tokens)
    config = work.config_of(settings)

    # As in the real step, replies share their prompt and nothing else.
    pairs = []
    for prompt in range(size.prompts):
        for reply in range(config.rollout.samples):
            pairs.append(((prompt,) * size.prompt_tokens, (reply,) * size.reply_tokens))
    arithmetic = Arithmetic(config)
    return {
        "settings": settings,
        "replies": len(pairs),
        "operations": {"sample": arithmetic.sampling(pairs), "update": arithmetic.learning(pairs)},
        "matrix_rate": matrix_rate(config, seconds=0.25),
    }


def _describe_memory(run: dict[str, Any]) -> str:
    if "allocated_gb" in run:
        text = f"  peak memory: {run['allocated_gb']:.1f} GB allocated, {run['reserved_gb']:.1f} GB reserved"
    else:
        text = f"  peak memory: {run['peak_gb']:.1f} GB"
    if "estimate_gb" in run:
        text += f"; our estimate is {run['estimate_gb']:.1f} GB"
    return text


def _describe_failure(label: str, error: TrialFailed) -> Iterator[str]:
    """With the end of its traceback, since the GPU may be gone before anyone can run it again."""
    yield f"{label} gave no figures:"
    for line in str(error).strip().splitlines()[-12:]:
        yield f"  | {line}"
