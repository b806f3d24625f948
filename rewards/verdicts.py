"""The last piece of a judge: reads a verdict from how likely a model is to answer yes, and how likely no.

The model writes nothing here: it only scores the two words. written_verdicts.py has the other reader.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlme import LanguageModel

_ALMOST_ZERO = 1e-300  # stands in for a probability of 0, which has no logarithm


class Query(NamedTuple):
    """One thing to ask a judge's model."""

    prompt: str
    yes: str  # the two words that it may answer with
    no: str
    # What the policy wrote. A written verdict must not be copied from the reply that gains by it.
    judged: str  # gains by a yes
    rival: str = ""  # gains by a no


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What one model makes of one query."""

    p_yes: float
    log_yes: float  # what RLME pays for it
    mass: float | None = None  # P(yes) + P(no) before normalising, where log-probs were read
    is_too_long: bool = False  # the prompt did not fit in the model's context
    failure: str = ""  # why there is no verdict, if there is none


# This counts as a certain no, so that a reply cannot gain by being too long to judge.
TOO_LONG = Verdict(p_yes=0.0, log_yes=-math.inf, is_too_long=True)


def no_verdict(reason: str) -> Verdict:
    return Verdict(p_yes=math.nan, log_yes=math.nan, failure=reason)


@dataclass(frozen=True, kw_only=True)
class LogprobReader:
    """Reads P(yes) from a model's log-probs. `Judge` describes the options."""

    any_spelling: bool
    normalise: bool
    min_mass: float
    max_tokens: int = 0  # that the model writes

    def read(self, model: LanguageModel, queries: Sequence[Query]) -> list[Verdict]:
        """Ask the model all these queries, which have the same two words, in one call."""
        yes_spellings = self._spellings(model, queries[0].yes)
        no_spellings = self._spellings(model, queries[0].no)
        prompts = [query.prompt for query in queries]

        verdicts = []
        for logprobs in model.logprobs(prompts, yes_spellings + no_spellings):
            if logprobs is None:
                verdicts.append(TOO_LONG)
            elif any(map(math.isnan, logprobs)):
                verdicts.append(no_verdict(f"the judge {model.name} gave no answer"))
            else:
                log_yes = _logsumexp(logprobs[: len(yes_spellings)])
                verdicts.append(self._verdict(log_yes, log_mass=_logsumexp(logprobs)))
        return verdicts

    def _verdict(self, log_yes: float, log_mass: float) -> Verdict:
        # Whatever yes and no together lack of `min_mass` counts as no, so that a reply cannot gain
        # by derailing the judge.
        normalised = log_yes - max(log_mass, math.log(self.min_mass or _ALMOST_ZERO))
        paid = normalised if self.normalise else log_yes
        return Verdict(p_yes=math.exp(normalised), log_yes=paid, mass=math.exp(log_mass))

    def _spellings(self, model: LanguageModel, word: str) -> list[str]:
        """List the ways in which the model might write a word: "yes", "Yes", " yes" and so on.

        Besides the word itself, only those with the fewest tokens are kept: a longer one may begin
        with a shorter one, and would count twice.
        """
        if not self.any_spelling:
            return [word]
        token_counts = {}
        for prefix in ("", " "):
            for cased in (word, word.lower(), word.capitalize(), word.upper()):
                token_counts[prefix + cased] = model.count_tokens(prefix + cased)
        fewest = min(token_counts.values())
        return [text for text, count in token_counts.items() if text == word or count == fewest]


def _logsumexp(logprobs: list[float]) -> float:
    highest = max(logprobs)
    if highest == -math.inf:
        return -math.inf
    return highest + math.log(sum(math.exp(logprob - highest) for logprob in logprobs))
