"""RLME: the log-probability that a judge model answers "yes" to a question about the reply."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean
from typing import Literal

from numpy import logaddexp

from rlme import Context, Group, Reward, Sample, Score, UserError

from .judge_prompt import TEMPLATE, JudgePrompt, facts

CORRECTNESS = "Does the response correctly answer the question?"
# No verdict scores below this, so a reply that is too long to judge cannot gain by it.
LOWEST = -20.0


@dataclass(eq=False)
class Judge(Reward):
    """Where `question` or `model` is None, it comes from the run's settings."""

    question: str | None = None
    _: KW_ONLY
    model: str | None = None
    sees: Literal["reply", "answer"] | None = None
    template: str = TEMPLATE
    normalise: bool = True
    yes: str = "yes"
    no: str = "no"
    any_spelling: bool = True
    min_mass: float = 0.02

    def __post_init__(self) -> None:
        self._given = (self.question, self.model, self.sees)

    def start(self, context: Context) -> None:
        options = context.options("judge")
        question, model, sees = self._given
        self.sees = sees or (options.get("sees", "reply") if question is None else "reply")
        self.question = options.get("question", CORRECTNESS) if question is None else question
        self.model = model or options.get("model", "self")
        if not self.question.strip():
            raise UserError('The question for the judge is empty. Give one, such as --question "Is the reply polite?".')
        if not self.yes.strip() or not self.no.strip() or self.yes.lower() == self.no.lower():
            raise UserError("rewards.judge.yes and rewards.judge.no must be two different words.")
        self._prompt, self._model, self._warn = JudgePrompt(self.template), context.model(self.model), context.warn
        self._yes, self._no = self._spellings(self.yes), self._spellings(self.no)
        self._is_first_batch = True
        for place, problem in context.problems:
            if (room := self._model.room(self._render(problem, place))) < 1:
                raise UserError(
                    f"{place} is {1 - room} tokens too long for the judge {self.model}, even with no reply. "
                    "Shorten or remove the row, or choose a --judge with a longer context."
                )

    def describe(self) -> str:
        model = {"self": "the model's frozen self", "live": "the model as it trains"}.get(str(self.model), self.model)
        shown = "only the extracted answer" if self.sees == "answer" else "the whole reply"
        shown = shown if self.template == TEMPLATE else "your template"
        return f'{model} sees {shown} and is asked "{self.question}"'

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        samples = [sample for group in groups for sample in group]
        results = self._model.logprobs([self._render(sample) for sample in samples], self._yes + self._no)
        scores = [self._to_score(logprobs) for logprobs in results]
        self._check(samples, scores)
        remaining = iter(scores)
        return [[next(remaining) for _ in group] for group in groups]

    def _render(self, sample: Sample, place: str = "a sample") -> str:
        asked = {"question": self.question, "yes": self.yes, "no": self.no}
        return self._prompt.render(facts(sample, str(self.sees)) | asked, place)

    def _spellings(self, word: str) -> list[str]:
        """Only those with the fewest tokens: a longer one may begin with a shorter one, and would count twice."""
        if not self.any_spelling:
            return [word]
        cases = (word, word.lower(), word.capitalize(), word.upper())
        sizes = {space + case: self._model.count_tokens(space + case) for space in ("", " ") for case in cases}
        return [spelling for spelling, size in sizes.items() if spelling == word or size == min(sizes.values())]

    def _to_score(self, logprobs: list[float] | None) -> Score:
        if logprobs is None:
            return Score(LOWEST, {"too_long": 1.0}, confidence=0.0)
        yes = float(logaddexp.reduce(logprobs[: len(self._yes)]))
        either = float(logaddexp.reduce(logprobs))
        parts = {"p_yes": math.exp(yes - either), "mass": math.exp(either), "too_long": 0.0}
        return Score(max(yes - either if self.normalise else yes, LOWEST), parts, confidence=parts["p_yes"])

    def _check(self, samples: list[Sample], scores: list[Score]) -> None:
        masses = [score.parts["mass"] for score in scores if "mass" in score.parts]
        if len(masses) < len(scores):
            self._warn("Some replies are too long for the judge, and get its lowest score. Lower rollout.max_tokens.")
        if not self._is_first_batch:
            return
        self._is_first_batch = False
        if masses and fmean(masses) < self.min_mass:
            raise UserError(
                f'The judge {self.model} is not answering: it gives "{self.yes}" and "{self.no}" together only '
                f"{fmean(masses):.2%} of its probability. Choose an instruction-tuned --judge that does not think "
                "first, change rewards.judge.template, or lower rewards.judge.min_mass to go on regardless."
            )
        if self.sees == "answer" and (share := fmean(sample.extracted is None for sample in samples)) > 0.5:
            self._warn(
                f"{share:.0%} of the replies hold no number, and the judge is shown only the extracted number. "
                "For answers in words, pass --set rewards.judge.sees=reply, or ask a --question of your own."
            )
