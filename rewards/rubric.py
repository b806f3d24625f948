"""Rewards a reply by a checklist in plain words. The judge is asked about each criterion apart."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rlme import Context, Group, Sample, Score, UserError

from .criteria import Criterion, read_criteria
from .judge_prompt import TEMPLATE, JudgePrompt
from .panel import PanelJudge, failure_among
from .verdicts import Query, Verdict

_NAME_WORDS = 6


@dataclass(eq=False)
class Rubric(PanelJudge):
    """Pays the weighted share of the criteria that a reply meets, less its pitfalls. Needs no labels.

    The score is sum(weight * P(yes)) / sum(positive weights), as in Rubrics as Rewards (arXiv
    2507.17746). criteria.py shows how a criterion is written.

        Rubric(["[polite] Is it polite?", {"text": "Blames the customer.", "weight": -2}])
        Rubric("rubric.toml", model="google/flan-t5-base")

    Args:
        criteria: Those for every row: a list, or the name of a file, which the run reads.
        column: The column with a row's own criteria, which are added to those.
        must_cap: The most that a reply scores if it fails a must.
        met_from: The P(yes) from which a must counts as met, or as fallen into if it is a pitfall.
        dropout: The share of the criteria that is left out for each training group, so that the
            policy cannot lean on any one. Musts always stay.
        shows_problem: As for `Judge`. `PanelJudge` has the other options.
    """

    criteria: str | Path | list[str | dict[str, Any]] | None = None
    _: KW_ONLY
    column: str = "rubric"
    must_cap: float = 0.1
    met_from: float = 0.5
    dropout: float = 0.0
    shows_problem: Literal["auto", "always", "never", "as_needed"] = "auto"

    judge_options = (*PanelJudge.judge_options, "shows_problem")

    def start(self, context: Context) -> None:
        if not 0 <= self.dropout < 1:
            raise UserError(f"rewards.rubric.dropout cannot be {self.dropout}. Give a share from 0 to below 1.")
        if not self.must_cap < 1:
            raise UserError(f"rewards.rubric.must_cap cannot be {self.must_cap}. Give a score below 1.")
        if not 0 < self.met_from <= 1:
            raise UserError(f"rewards.rubric.met_from cannot be {self.met_from}. Give a P(yes) above 0, up to 1.")
        self._context = context
        self._shared = _with_names(read_criteria(self.criteria, "The rubric"))
        self._prompt = JudgePrompt("?", TEMPLATE, "yes", "no", sees="reply")
        self.chosen = {"shows_problem": self.shows_problem}
        self.own_question = self._shared[0].question if self._shared else "Does the response meet every criterion?"

        longest_by_row = []
        for source, problem in context.problems:
            criteria = self._criteria_of(problem, source)
            if not criteria:
                raise UserError(f"{source} has no criteria. Pass --rubric FILE, or give every row a `{self.column}`.")
            longest = max(criteria, key=lambda criterion: len(criterion.text))
            longest_by_row.append((source, self._query(problem, longest).prompt))
        if self.column != "rubric" and context.problems and not any(self._cells(row) for _, row in context.problems):
            raise UserError(f"No row has a column `{self.column}`. Mend rewards.rubric.column.")
        super().start(context)
        for source, prompt in longest_by_row:
            self.panel.check_fits(prompt, source)

    def describe(self) -> str:
        names = ", ".join(map(_describe, self._shared))
        own = f"a row's own `{self.column}`"
        return f"{self.panel.describe()} checks " + (f"{names}, and {own} if it has one" if names else own)

    def queries(self, group: Group) -> list[Query]:
        criteria = self._criteria_of(group[0])
        return [self._query(sample, criterion) for sample in group for criterion in criteria]

    def score(self, groups: Sequence[Group]) -> list[list[Score | None]]:
        asked: list[list[dict[Criterion, Query]]] = []  # by group, then by sample
        for group in groups:
            asked.append([])
            for sample in group:
                criteria = self._after_dropout(self._criteria_of(sample), group)
                asked[-1].append({criterion: self._query(sample, criterion) for criterion in criteria})

        all_queries = [query for group in asked for queries in group for query in queries.values()]
        verdicts_by_model = self.panel.ask(all_queries)
        return [[self._combine(queries, verdicts_by_model) for queries in group] for group in asked]

    def _criteria_of(self, sample: Sample, source: str = "A row") -> list[Criterion]:
        """The shared criteria and the row's own. Where both have the same text, the row's counts."""
        by_text = {criterion.text: criterion for criterion in self._shared}
        for criterion in read_criteria(self._cells(sample), source):
            shared_name = by_text[criterion.text].name if criterion.text in by_text else ""
            by_text[criterion.text] = replace(criterion, name=criterion.name or shared_name)
        return list(by_text.values())

    def _cells(self, sample: Sample) -> list[Any]:
        names = (self.column.lower(), f"{self.column.lower()}s")
        return [sample.row[column] for column in sample.row if str(column).strip().lower() in names]

    def _after_dropout(self, criteria: list[Criterion], group: Group) -> list[Criterion]:
        """A group's replies all meet the same criteria, or their scores could not be compared."""
        if not criteria or not self.dropout or not self._context.is_training:
            return criteria
        rng = random.Random(repr((self._context.seed, self._context.steps_done, group[0].prompt)))
        optional = [criterion for criterion in criteria if not criterion.must]
        count = int(self.dropout * len(optional) + rng.random())  # rounded at random, to be right on average
        dropped = rng.sample(optional, min(count, len(criteria) - 1))
        return [criterion for criterion in criteria if criterion not in dropped]

    def _query(self, sample: Sample, criterion: Criterion) -> Query:
        return self._prompt.asking(criterion.question).query(sample, None, self.chosen["shows_problem"])

    def _combine(self, queries: dict[Criterion, Query], verdicts_by_model: list[dict[Query, Verdict]]) -> Score | None:
        if not queries:
            self._context.warn(f"Some rows or pairs have no `{self.column}`, so the rubric gives them no score.")
            return None
        all_verdicts = [verdicts[query] for verdicts in verdicts_by_model for query in queries.values()]
        if failure := failure_among(all_verdicts):
            return failure

        p_yes_by_model = []
        for verdicts in verdicts_by_model:
            p_yes_by_model.append(
                {criterion: _p_yes(criterion, verdicts[query]) for criterion, query in queries.items()}
            )
        values = [self._value(p_yes) for p_yes in p_yes_by_model]
        weights = self.panel.weights_for(values)
        value = fmean(values, weights)

        parts = self.panel.diagnose(all_verdicts)
        for criterion in queries:
            if criterion.name:
                parts[f"p_yes/{criterion.name}"] = fmean([p_yes[criterion] for p_yes in p_yes_by_model], weights)
        if any(criterion.must for criterion in queries):
            parts["fails_a_must"] = fmean(map(self._fails_a_must, p_yes_by_model), weights)
        return Score(value, parts, confidence=max(0.0, value))

    def _value(self, p_yes: dict[Criterion, float]) -> float:
        """One model's score. A rubric of nothing but pitfalls starts from 1."""
        earned = sum(criterion.weight * p for criterion, p in p_yes.items())
        most = sum(criterion.weight for criterion in p_yes if criterion.weight > 0)
        value = earned / most if most else 1 + earned / sum(-criterion.weight for criterion in p_yes)
        return min(value, self.must_cap) if self._fails_a_must(p_yes) else value

    def _fails_a_must(self, p_yes: dict[Criterion, float]) -> bool:
        musts = [criterion for criterion in p_yes if criterion.must]
        return any((p_yes[must] >= self.met_from) != (must.weight > 0) for must in musts)


def _describe(criterion: Criterion) -> str:
    tags = [f"{criterion.weight:+g}", *["pitfall"] * (criterion.weight < 0), *["must"] * criterion.must]
    return f"{criterion.name} [{', '.join(tags)}]"


def _p_yes(criterion: Criterion, verdict: Verdict) -> float:
    """A reply that is too long to judge meets nothing, and falls into every pitfall."""
    return float(criterion.weight < 0) if verdict.is_too_long else verdict.p_yes


def _with_names(criteria: list[Criterion]) -> list[Criterion]:
    """Name the criteria that have no name after their first words, or all their words if those are not enough."""
    openings = Counter(_as_name(criterion.text, _NAME_WORDS) for criterion in criteria)
    named: list[Criterion] = []
    for criterion in criteria:
        is_distinct = openings[_as_name(criterion.text, _NAME_WORDS)] == 1
        name = criterion.name or _as_name(criterion.text, _NAME_WORDS if is_distinct else None)
        if any(other.name == name or other.text == criterion.text for other in named):
            raise UserError(f"The rubric has two criteria called {name}, or with its text. Remove one, or change it.")
        named.append(replace(criterion, name=name))
    return named


def _as_name(text: str, words: int | None) -> str:
    return "_".join(re.findall(r"\w+", text.lower())[:words])
