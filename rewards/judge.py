"""RLME's reward: the log-probability that a judge model answers "yes" to a question about a reply.

Start at `Judge.score`. It makes a query for each reply and question (judge_prompt.py), has its
models give their verdicts (panel.py), and adds those up.

judge_checks.py catches bad options. anchors.py chooses the rows, if any, whose reference the judge
may see.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from typing import Any, Literal

from rlme import Context, Group, Sample, Score, UserError

from . import judge_checks as checks
from .anchors import Anchors
from .judge_prompt import TEMPLATE, JudgePrompt, Question
from .panel import Panel, PanelJudge, failure_among
from .verdicts import Query, Verdict

CORRECTNESS = "Does the response correctly answer the question?"
# No verdict scores below this, so a reply that is too long to judge cannot gain by it.
LOWEST_SCORE = -20.0


@dataclass(eq=False)
class Judge(PanelJudge):
    """Rewards a reply by how surely a model answers yes to a question about it. Needs no labels.

    The score is the sum, over models and questions, of their weights times log P(yes).
    `PanelJudge` has the options that choose the models.

        Judge("Is the response polite?")
        Judge(["Is it polite?", Question("Is it brief?", weight=0.5)], model="google/flan-t5-base")

    Args:
        question: One question or a list. By default it asks whether the reply is correct.
        extra_questions: More questions, which are always shown the whole reply.
        sees: Whether the judge is shown the whole "reply" or only the extracted "answer".
            A thinking model's reasoning is no part of its reply. "reasoning" shows both.
        shows_problem: Whether the judge is shown the prompt that the reply was written for.
            "as_needed" hides one with no context, unless the question seems to be about it.
        enough: A P(yes) above this earns no more, so that overdoing what the question asks for
            does not pay.
        floor: A P(yes) below this earns no less, since how surely a judge says no is mostly noise.
        template: The judge's prompt, in Jinja. `JudgePrompt.render` lists what it can use.
        normalise: Use P(yes) / (P(yes) + P(no)) in place of the raw P(yes).
        yes: The word that earns the reward.
        no: The word that does not.
        scale: The lowest and the highest grade, for a judge that writes a grade in place of a yes
            or a no. The grade's place on the scale stands for P(yes).
        anchor: The share of rows for which the judge is shown the reference.

    Attributes:
        chosen: The `shows_problem`, `enough` and `floor` that are in force. Where one is "auto",
            the audit measures what suits this judge and writes it here.
        own_question: The first question, or "" where that is the default one.
    """

    question: str | Question | list[str | Question] | None = None
    _: KW_ONLY
    extra_questions: Sequence[str | Question] = ()
    sees: Literal["reply", "answer", "reasoning"] | None = None
    shows_problem: Literal["auto", "always", "never", "as_needed"] = "auto"
    enough: Literal["auto"] | float = 1.0
    floor: Literal["auto"] | float = "auto"
    template: str = TEMPLATE
    normalise: bool = True
    yes: str = "yes"
    no: str = "no"
    scale: tuple[int, int] | None = None
    anchor: float = 0.0

    judge_options = ()  # they are its own

    def __post_init__(self) -> None:
        # What a setup shows the judge was chosen for the setup's question, not for this one.
        if self.question is not None and self.sees is None:
            self.sees = "reply"

    def start(self, context: Context) -> None:
        self._warn = context.warn
        self._is_first_batch = True

        self._prompts = self._compile_prompts()
        checks.check_anchor_is_shown(self.anchor, self._prompts)
        checks.check_pay_limits(self.enough, self.floor)
        if not self.scale:
            checks.warn_of_open_questions(self._prompts, context.warn)

        first_question = self._prompts[0].question.text
        self.own_question = "" if first_question == CORRECTNESS else first_question
        self.chosen = self._initial_choices()

        # This comes before `context.problems` is read, since it decides whether they hold answers.
        self.labels = "optional" if self.anchor else "hidden"
        self._anchors = Anchors(self.anchor, context)
        self._has_rows_without_context = any(not problem.context for _, problem in context.problems)

        self.panel = Panel(self, context, normalise=self.normalise, scale=self.scale)
        for source, problem in context.problems:
            for query in self._queries_about(problem, source):
                self.panel.check_fits(query.prompt, source)

    def queries(self, group: Group) -> list[Query]:
        return list(chain.from_iterable(map(self._queries_about, group)))

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        samples = list(chain.from_iterable(groups))
        queries = [self._queries_about(sample) for sample in samples]
        verdicts_by_model = self.panel.ask(list(chain.from_iterable(queries)))
        if self._is_first_batch and self.sees == "answer":
            checks.warn_of_missing_numbers(samples, self._warn)
        self._is_first_batch = False

        scores = []
        for sample, sample_queries in zip(samples, queries, strict=True):
            verdicts = [[by_query[query] for query in sample_queries] for by_query in verdicts_by_model]
            scores.append(self._combine(sample, verdicts))
        return _regroup(scores, groups)

    def variants(self) -> dict[str, PanelJudge]:
        """A judge for each model with each wording of the question."""
        if len(self._main_questions()) == 1:
            return super().variants()
        variants: dict[str, PanelJudge] = {}
        for model in self.panel.models:
            for question, prompt in zip(self._main_questions(), self._prompts, strict=False):
                variants[f"{model.name}: {prompt.question.text}"] = replace(self, model=model.name, question=question)
        return variants

    def _queries_about(self, sample: Sample, source: str = "a sample") -> list[Query]:
        reference = self._anchors.reference(sample)
        return [prompt.query(sample, reference, self.chosen["shows_problem"], source) for prompt in self._prompts]

    # From verdicts to a score.

    def _combine(self, sample: Sample, verdicts: list[list[Verdict]]) -> Score:
        """Add up one sample's verdicts, which are by model and then by question.

        The confidence is their weighted geometric mean P(yes).
        """
        all_verdicts = list(chain.from_iterable(verdicts))
        if failure := failure_among(all_verdicts):
            return failure

        values = [self._sum_over_questions(model_verdicts) for model_verdicts in verdicts]
        model_weights = self.panel.weights_for(values)
        total = sum(weight * value for weight, value in zip(model_weights, values, strict=True))

        weights = [weight * prompt.question.weight for weight in model_weights for prompt in self._prompts]
        confidence = 1.0
        for weight, verdict in zip(weights, all_verdicts, strict=True):
            confidence *= verdict.p_yes ** (weight / sum(weights))

        parts = {"p_yes": confidence, **self.panel.diagnose(all_verdicts)}
        if self.anchor:
            parts["anchored"] = float(self._anchors.reference(sample) is not None)
        return Score(total, parts | self._each_p_yes(verdicts), confidence)

    def _sum_over_questions(self, verdicts: list[Verdict]) -> float:
        total = 0.0
        for prompt, verdict in zip(self._prompts, verdicts, strict=True):
            total += prompt.question.weight * self._clip(verdict.log_yes)
        return total

    def _each_p_yes(self, verdicts: list[list[Verdict]]) -> dict[str, float]:
        """Each model's P(yes) to each question, for the log. A lone question with no name needs none."""
        parts = {}
        for model_number, model_verdicts in enumerate(verdicts, 1):
            for number, (prompt, verdict) in enumerate(zip(self._prompts, model_verdicts, strict=True), 1):
                name = prompt.question.name
                if name and len(verdicts) == 1:
                    parts[f"p_yes/{name}"] = verdict.p_yes
                elif len(verdicts) > 1 or len(self._prompts) > 1:
                    parts[f"p_yes/judge{model_number}/{name or f'question{number}'}"] = verdict.p_yes
        return parts

    def _clip(self, log_yes: float) -> float:
        """Keep what a verdict earns between `floor` and `enough`."""
        enough = self.chosen["enough"]
        if enough not in ("auto", 1):
            log_yes = min(log_yes, math.log(enough))
        floor = self.chosen["floor"]
        if floor not in ("auto", 0):
            log_yes = max(log_yes, math.log(floor))
        return max(log_yes, LOWEST_SCORE)

    # Reading the options, for `start`.

    def _main_questions(self) -> list[str | Question]:
        questions = self.question if isinstance(self.question, list) else [self.question]
        return [CORRECTNESS if question is None else question for question in questions]

    def _compile_prompts(self) -> list[JudgePrompt]:
        """Make a `JudgePrompt` of each question, the main ones first."""
        prompts = []
        sees = self.sees or "reply"
        for question in self._main_questions():
            prompts.append(JudgePrompt(question, self.template, self.yes, self.no, sees, grades=bool(self.scale)))
        for question in self.extra_questions:
            prompts.append(JudgePrompt(question, self.template, self.yes, self.no, "reply", grades=bool(self.scale)))
        if not prompts:
            raise UserError("rewards.judge.question is an empty list. Give at least one question.")
        checks.check_names_differ(prompts)
        return prompts

    def _initial_choices(self) -> dict[str, Any]:
        """Settle each "auto" that needs no measuring. The rest are left to the audit."""
        floor = self.floor
        if floor == "auto" and self.enough != "auto":
            floor = 0.0

        # Correctness cannot be judged without the problem, and a user's template decides for
        # itself what to show.
        shows_problem = self.shows_problem
        asks_correctness = CORRECTNESS in [*self._main_questions(), *self.extra_questions]
        if shows_problem == "auto" and (asks_correctness or self.template != TEMPLATE):
            shows_problem = "always"

        return {"shows_problem": shows_problem, "enough": self.enough, "floor": floor}

    # The judge in words, for the first lines of a run.

    def describe(self) -> str:
        questions = " and ".join(f'"{prompt.question.text}"' for prompt in self._prompts)
        if self.sees == "answer" and self.extra_questions:
            questions += " (the extra ones about the whole reply)"

        if self.scale:
            questions += f", for a grade from {self.scale[0]} to {self.scale[1]}"
        return f"{self.panel.describe()} sees {self._describe_view()} and is asked {questions}"

    def _describe_view(self) -> str:
        if self.template != TEMPLATE:
            view = "your template"
        elif self.sees == "answer":
            view = "only the extracted answer"
        elif self.sees == "reasoning":
            view = "the reasoning and the reply"
        else:
            view = "the whole reply"

        if self.chosen["shows_problem"] == "auto":
            view += ", with or without its prompt as the audit finds best,"
        elif self._hides_some_problems():
            view += ", without its prompt (rewards.judge.shows_problem),"

        if self.anchor:
            view += f" (and, for {self._anchors.share:.1%} of the rows, the reference)"
        return view

    def _hides_some_problems(self) -> bool:
        if self.chosen["shows_problem"] == "as_needed":
            can_hide = any(prompt.can_hide_problem for prompt in self._prompts)
            return can_hide and self._has_rows_without_context
        return self.chosen["shows_problem"] == "never"


def _regroup(scores: list[Score], groups: Sequence[Group]) -> list[list[Score]]:
    """Cut a flat list of scores into the shape of `groups`."""
    grouped = []
    start = 0
    for group in groups:
        grouped.append(scores[start : start + len(group)])
        start += len(group)
    return grouped
