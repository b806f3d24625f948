"""RLVR: 1 where the reply's final answer equals the reference, else 0."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from rlme import Group, Reward, Sample, Score, UserError, final_answer, reference_answer

from .math_compare import Symbolic, same_answer
from .math_pool import MathPool
from .quantities import with_its_unit
from .text_match import stated_answer, words


@dataclass(eq=False, kw_only=True)
class Verifiable(Reward):
    require_box: bool = False
    timeout: float = 5.0
    memory_mb: int = 1024
    processes: int = 2

    labels = "required"

    def __post_init__(self) -> None:
        for name, least in (("timeout", 0.01), ("memory_mb", 256), ("processes", 1)):
            if not getattr(self, name) >= least:
                raise UserError(f"rewards.verifiable.{name} cannot be {getattr(self, name)}. Give {least} or more.")
        self._pool = MathPool(self.processes, self.timeout, self.memory_mb)

    def describe(self) -> str:
        return f"the {'boxed' if self.require_box else 'final'} answer against the reference"

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        symbolic = cache(self._pool.are_equal)
        with ThreadPoolExecutor(self.processes) as threads:
            pending = [[threads.submit(self._score, sample, symbolic) for sample in group] for group in groups]
            return [[future.result() for future in group] for group in pending]

    def close(self) -> None:
        self._pool.close()

    def _score(self, sample: Sample, symbolic: Symbolic) -> Score:
        answer = final_answer(sample.text, require_box=self.require_box)
        references = [reference_answer(str(text)) for text in sample.answers or [sample.answer]]
        try:
            is_right = any(self._matches(sample, answer, reference, symbolic) for reference in references)
        except TimeoutError:
            # Wrong, and not a failure: else an answer that hangs the verifier would dodge a low score.
            return Score(0.0, {"timed_out": 1.0})
        return Score(float(is_right), {"timed_out": 0.0})

    def _matches(self, sample: Sample, answer: str | None, reference: str, symbolic: Symbolic) -> bool:
        if not self.require_box and sample.text.strip() == reference != "":
            return True
        if answer is not None and same_answer(with_its_unit(answer, sample.text), reference, symbolic):
            return True
        is_in_words = not re.search(r"[\\+^=<>]|(?<![a-zA-Z]{2} )(?<!\d)\d", reference)  # "Apollo 11" is
        return is_in_words and not self.require_box and words(stated_answer(sample.text)) == words(reference) != []
