"""A control: pays for the form of an answer, right or wrong. What it gains, a run gains from learning to stop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlme import Group, Reward, Sample, final_answer


@dataclass(eq=False, kw_only=True)
class FormatOnly(Reward):
    """1 where the reply ends by itself and holds what `needs` names."""

    needs: Literal["text", "answer", "box", "one_number"] = "answer"

    def describe(self) -> str:
        held = {"text": "some text", "answer": "a final answer", "box": "a box", "one_number": "exactly one number"}
        return f"the reply stops, and holds {held[self.needs]}"

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [[float(not sample.truncated and self._holds(sample)) for sample in group] for group in groups]

    def _holds(self, sample: Sample) -> bool:
        if self.needs == "text":
            return bool(sample.text.strip())
        if self.needs == "one_number":
            return len(re.findall(r"\d+(?:[.,]\d+)*", sample.text)) == 1
        return final_answer(sample.text, require_box=self.needs == "box") is not None
