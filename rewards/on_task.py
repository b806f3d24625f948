"""Keeps a reply about its own prompt, with no labels and no second model."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from rlme import Context, Group, Reward, Sample, Score, UserError

from .stock import stock_shares

LOWEST = -5.0  # so that one stray reply cannot swamp its group
_CHARACTERS_READ = 600  # a reply shows its subject early, and each prompt costs a forward pass over what is read
_SPARE_PROMPTS = 64


@dataclass(eq=False, kw_only=True)
class OnTask(Reward):
    """log P(own prompt | reply): how surely the untrained model can tell which prompt a reply was written for.

    The reply's likelihood after its own prompt is set against that after `rivals` other prompts. A reply that would do
    for any prompt earns about log(1 / (rivals + 1)). One that is plainly about its own earns 0, the most there is.

    A canned reply that names the prompt's subject passes that test. So a reply also loses `stock_penalty` times the
    share of it that is in a reply to another prompt of the batch. The charge only ranks a group's replies, so a reply
    that is scored alone, as a held-out one is, does not pay it.
    """

    rivals: int = 2
    temperature: float = 4.0  # divides the log-likelihoods, so that a word or two on the subject is not enough
    stock_penalty: float = 8.0
    model: str = "self"

    def start(self, context: Context) -> None:
        if self.rivals < 1 or not 0 < self.temperature < math.inf:
            raise UserError("rewards.on_task.rivals and rewards.on_task.temperature must be above 0. Raise them.")
        if not 0 <= self.stock_penalty < math.inf:
            raise UserError(f"rewards.on_task.stock_penalty cannot be {self.stock_penalty}. Give 0 or more.")
        self._model = context.model(self.model)
        self._warn = context.warn
        stride = max(1, len(context.problems) // _SPARE_PROMPTS)
        self._spare_prompts = [_prompt_of(problem) for _, problem in context.problems[::stride]]

    def describe(self) -> str:
        charge = ", and pays rewards.on_task.stock_penalty for wording that they also get" if self.stock_penalty else ""
        return f"a reply fits its own prompt better than {self.rivals} others{charge}"

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        prompts = [_prompt_of(group[0]) for group in groups]
        fits = [
            self._score_group(group, prompt, self._choose_rivals(prompt, prompts))
            for group, prompt in zip(groups, prompts, strict=True)
        ]
        if all(len(group) == 1 for group in groups):
            return fits
        samples = [sample for group in groups for sample in group]
        stock = iter(stock_shares(list(map(_prompt_of, samples)), list(map(_opening_of, samples))))
        return [[self._penalise(fit, next(stock)) for fit in group] for group in fits]

    def _penalise(self, fit: Score | None, stock: float) -> Score | None:
        if fit is None:
            return None
        return Score(max(fit.value - self.stock_penalty * stock, LOWEST), {**fit.parts, "stock": stock}, fit.confidence)

    def _choose_rivals(self, prompt: str, batch: Sequence[str]) -> list[str]:
        """Other prompts of the batch, else of the data. The same batch always gets the same rivals."""
        others = set(batch) - {prompt}
        if len(others) < self.rivals:
            others |= set(self._spare_prompts) - {prompt}
        return random.Random(prompt).sample(sorted(others), min(self.rivals, len(others)))

    def _score_group(self, group: Group, prompt: str, rivals: list[str]) -> list[Score | None]:
        if not rivals:
            self._warn("on_task compares a prompt with others, and there are none, so it does not apply. Add rows.")
            return [None] * len(group)
        openings = list(map(_opening_of, group))
        replies = [text for text in dict.fromkeys(openings) if self._model.count_tokens(text)]
        scores: dict[str, Score] = {}
        if replies:
            after_own, *after_rivals = self._model.logprobs([prompt, *rivals], replies)
            readable_rivals = [logprobs for logprobs in after_rivals if logprobs is not None]
            if after_own is None or not readable_rivals:
                self._warn("Some prompts are too long for on_task, which leaves them out. Shorten those rows.")
                return [None] * len(group)
            for reply, *logprobs in zip(replies, after_own, *readable_rivals, strict=True):
                scores[reply] = self._contrast(logprobs)
        return [scores.get(text, _UNREADABLE) for text in openings]

    def _contrast(self, logprobs: list[float]) -> Score:
        """From one reply's log-likelihood after each prompt, its own first."""
        own, *rivals = logprobs
        if own == -math.inf:
            return _UNREADABLE
        top = max(logprobs)
        total = sum(math.exp((logprob - top) / self.temperature) for logprob in logprobs)
        log_posterior = (own - top) / self.temperature - math.log(total)
        return Score(
            max(log_posterior, LOWEST),
            {"fits": float(own > max(rivals))},
            math.exp(log_posterior),
        )


_UNREADABLE = Score(LOWEST, {"fits": 0.0}, 0.0)  # such as a blank reply, which is about nothing


def _prompt_of(sample: Sample) -> str:
    return "\n".join(filter(None, (sample.context, sample.question)))


def _opening_of(sample: Sample) -> str:
    return sample.text.strip()[:_CHARACTERS_READ]
