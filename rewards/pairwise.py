"""Rewards a reply by its rank in its group, where a judge is only ever asked which of two is better."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import cycle, islice, pairwise
from statistics import fmean

from rlme import Context, Group, Sample, Score, UserError

from .judge_prompt import Question, shown_reply
from .panel import PanelJudge, failure_among
from .question_form import is_yes_or_no
from .ranking import Pair, rank_side_by_side
from .verdicts import Query, Verdict

WHICH_IS_BETTER = "Which response answers the question better?"
_LAYOUT = '{problem}Response A: "{first}"\n\nResponse B: "{second}"\n\n{question} Answer A or B.\n'


@dataclass(eq=False)
class Pairwise(PanelJudge):
    """Sorts each group's replies, and pays each the share of the others that rank below it. Needs no labels.

    Every pair is shown in both orders, which cancels a judge's liking for the first or the second
    place. A group of n replies takes at most 2 n log2(n) verdicts.

        Pairwise("Which response is kinder?", model="google/flan-t5-base")

    Args:
        question: What the judge is asked about two replies. A yes/no question about one reply
            serves too, and a list of them is asked as one.
        yes: The answer to a yes/no question that is wanted. `PanelJudge` has the other options.
    """

    question: str | Question | list[str | Question] | None = None
    _: KW_ONLY
    yes: str = "yes"

    judge_options = tuple({*PanelJudge.judge_options, "question", "yes"} - {"join"})
    compares_replies = True

    def start(self, context: Context) -> None:
        questions = self.question if isinstance(self.question, list) else [self.question]
        self._asked = " ".join(_about_two_replies(question, self.yes) for question in questions)
        if not self._asked.strip():
            raise UserError(f'The question for the judge is empty. Give one, such as "{WHICH_IS_BETTER}".')
        if self.join == "min":
            raise UserError("pairwise can only average several judges. Set rewards.pairwise.join to mean.")
        self.own_question = "" if self._asked == WHICH_IS_BETTER else self._asked
        super().start(context)
        self._warn = context.warn
        for source, problem in context.problems:
            self.panel.check_fits(self._query(problem, problem).prompt, source)

    def describe(self) -> str:
        return f'{self.panel.describe()} sees two replies, in both orders, and is asked "{self._asked}"'

    def queries(self, group: Group) -> list[Query]:
        levels = math.ceil(math.log2(len(group)))
        comparisons = len(group) * levels - 2**levels + 1  # merge sort's worst case
        return [self._query(*pair) for pair in islice(cycle(pairwise(group)), 2 * comparisons)]

    def variants(self) -> dict[str, PanelJudge]:
        if not isinstance(self.question, list):
            return super().variants()
        variants: dict[str, PanelJudge] = {}
        for name, variant in super().variants().items():
            for question in self.question:
                variants[f"{name}: {_about_two_replies(question, self.yes)}"] = replace(
                    self, model=variant.model, question=question
                )
        return variants

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        # For each reply, the verdicts of each comparison that it was in.
        seen: list[list[list[_Comparison]]] = [[[] for _ in group] for group in groups]

        def compare(pairs: Sequence[Pair]) -> list[float]:
            comparisons = self._compare([(groups[at][one], groups[at][other]) for at, one, other in pairs])
            for (at, one, other), comparison in zip(pairs, comparisons, strict=True):
                seen[at][one].append(comparison)
                seen[at][other].append(comparison)
            return [comparison.margin for comparison in comparisons]

        shares = rank_side_by_side([[shown_reply(sample.transcript) for sample in group] for group in groups], compare)
        scores: list[list[Score | None]] = []
        for group_shares, group_comparisons in zip(shares, seen, strict=True):
            if len(group_shares) == 1:
                self._warn("pairwise compares replies to one prompt, so it gives a lone reply no score.")
                scores.append([None])
            else:
                scores.append(list(map(self._to_score, group_shares, group_comparisons)))
        return scores

    def _compare(self, pairs: Sequence[tuple[Sample, Sample]]) -> list["_Comparison"]:
        orders = [(self._query(one, other), self._query(other, one)) for one, other in pairs]
        verdicts_by_model = self.panel.ask([query for both in orders for query in both])
        comparisons = []
        for (one, other), (forward, backward) in zip(pairs, orders, strict=True):
            comparisons.append(
                _Comparison(
                    forward=[verdicts[forward] for verdicts in verdicts_by_model],
                    backward=[verdicts[backward] for verdicts in verdicts_by_model],
                    weights=self.panel.weights,
                    shorter_by=len(other.transcript) - len(one.transcript),
                )
            )
        return comparisons

    def _query(self, first: Sample, second: Sample) -> Query:
        problem = f"{first.context}\n\n" if first.context else ""
        if first.question:
            problem += f'Question: "{first.question}"\n\n'
        prompt = _LAYOUT.format(
            problem=problem,
            first=shown_reply(first.transcript),
            second=shown_reply(second.transcript),
            question=self._asked,
        )
        return Query(prompt, yes="A", no="B", judged=first.written, rival=second.written)

    def _to_score(self, share: float, comparisons: Sequence["_Comparison"]) -> Score:
        verdicts = [verdict for comparison in comparisons for verdict in comparison.verdicts]
        if math.isnan(share):
            return failure_among(verdicts) or Score(math.nan, reason="no other reply could be compared with it")
        parts = self.panel.diagnose(verdicts)
        if judged := [comparison for comparison in comparisons if comparison.is_judged]:
            parts["first_wins"] = fmean(comparison.first_wins for comparison in judged)
            parts["flips"] = fmean(comparison.flips for comparison in judged)
        return Score(share, parts, confidence=share)


@dataclass(frozen=True, kw_only=True)
class _Comparison:
    """Each model's verdicts on one reply against another. A yes is a vote for the reply that is shown first."""

    forward: list[Verdict]  # with the one shown first
    backward: list[Verdict]  # with the other shown first
    weights: list[float]
    shorter_by: int  # in characters, of the one

    @property
    def verdicts(self) -> list[Verdict]:
        return self.forward + self.backward

    @property
    def is_judged(self) -> bool:
        return not any(verdict.failure or verdict.is_too_long for verdict in self.verdicts)

    @property
    def margin(self) -> float:
        """Above 0 where the one is better, and NaN where a verdict is missing."""
        if any(verdict.is_too_long for verdict in self.verdicts):
            return self.shorter_by  # so that a reply cannot gain by being too long to judge
        return self._p_first(self.forward) - self._p_first(self.backward)

    @property
    def first_wins(self) -> float:
        """The share of the two orders in which the judge chose the reply that it saw first."""
        return fmean(_as_vote(self._p_first(verdicts)) for verdicts in (self.forward, self.backward))

    @property
    def flips(self) -> bool:
        """Whether the judge chose the same place both times, and so another reply."""
        return self.first_wins in (0, 1)

    def _p_first(self, verdicts: list[Verdict]) -> float:
        return fmean([verdict.p_yes for verdict in verdicts], self.weights)


def _as_vote(p_first: float) -> float:
    return 0.5 if p_first == 0.5 else float(p_first > 0.5)


def _about_two_replies(question: str | Question | None, yes: str) -> str:
    if question is None:
        return WHICH_IS_BETTER
    if isinstance(question, str):
        question = Question(question)
    if "which" in question.text.lower().split()[:3] or not question.text.strip():
        return question.text
    if is_yes_or_no(question.text):
        return f'For which response is the answer to "{question.text}" more clearly {question.yes or yes}?'
    return f'Which response does better on this question: "{question.text}"'
