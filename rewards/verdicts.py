"""Reads a yes or a no off a model's probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rlme import LanguageModel


@dataclass(frozen=True)
class Verdict:
    yes: float  # log P(yes); NaN where the model could not be reached
    either: float  # log (P(yes) + P(no))

    def share(self, min_mass: float) -> float:
        """log P(yes), normalised over yes and no. What they lack of `min_mass` counts as no: derailing cannot pay."""
        return self.yes if self.yes == -math.inf else self.yes - max(self.either, math.log(min_mass or 1e-300))

    @property
    def mass(self) -> float:
        return math.exp(self.either)


def read_verdicts(
    model: LanguageModel, prompts: Sequence[str], yes: str, no: str, any_spelling: bool
) -> list[Verdict | None]:
    """None for a prompt that is too long for the model."""
    yeses, noes = (_spellings(model, word) if any_spelling else [word] for word in (yes, no))
    return [
        None if logprobs is None else Verdict(_log_sum(logprobs[: len(yeses)]), _log_sum(logprobs))
        for logprobs in model.logprobs(prompts, yeses + noes)
    ]


def _log_sum(logprobs: list[float]) -> float:
    if any(map(math.isnan, logprobs)):
        return math.nan
    top = max(logprobs)
    return top if top == -math.inf else top + math.log(sum(math.exp(logprob - top) for logprob in logprobs))


def _spellings(model: LanguageModel, word: str) -> list[str]:
    """Only those with the fewest tokens: a longer one may begin with a shorter one, and would count twice."""
    cases = (word, word.lower(), word.capitalize(), word.upper())
    sizes = {space + case: model.count_tokens(space + case) for space in ("", " ") for case in cases}
    return [spelling for spelling, size in sizes.items() if spelling == word or size == min(sizes.values())]
