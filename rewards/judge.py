"""RLME: the log-probability that a judge model answers "yes" to a question about the reply."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean
from typing import Any, Literal

from rlme import Context, Group, LanguageModel, Reward, Sample, Score, UserError

from .anchors import Anchors
from .judge_prompt import TEMPLATE, JudgePrompt, Question
from .question_form import is_yes_or_no
from .verdicts import Verdict, read_verdicts

CORRECTNESS = "Does the response correctly answer the question?"
# No verdict scores below this, so a reply that is too long to judge cannot gain by it.
LOWEST = -20.0

_MODEL_NAMES = {"self": "the model's frozen self", "live": "the model as it trains"}


@dataclass(eq=False)
class Judge(Reward):
    """The sum, over judges and questions, of their weights times the log-probability of yes.

    A P(yes) above `enough` earns no more, so that overdoing what the question asks for does not pay. One below `floor`
    earns no less, since how surely a judge says no is mostly noise. Where either, or `shows_problem`, is `auto`, the
    audit measures what suits this judge and writes it into `chosen`.
    """

    question: str | Question | list[str | Question] | None = None
    _: KW_ONLY
    extra_questions: Sequence[str | Question] = ()
    model: str | list[str] | dict[str, float] | None = None
    sees: Literal["reply", "answer"] | None = None
    shows_problem: Literal["auto", "always", "never", "as_needed"] = "auto"
    enough: Literal["auto"] | float = 1.0
    floor: Literal["auto"] | float = "auto"
    template: str = TEMPLATE
    normalise: bool = True
    yes: str = "yes"
    no: str = "no"
    any_spelling: bool = True
    min_mass: float = 0.02
    anchor: float = 0.0

    def __post_init__(self) -> None:
        # What a setup shows the judge was chosen for the setup's question, not for this one.
        if self.question is not None and self.sees is None:
            self.sees = "reply"

    def start(self, context: Context) -> None:
        asked = self.question if isinstance(self.question, list) else [self.question]
        questions = [CORRECTNESS if question is None else question for question in (*asked, *self.extra_questions)]
        if not questions:
            raise UserError("rewards.judge.question is an empty list. Give at least one question.")
        shown = [self.sees or "reply"] * len(asked) + ["reply"] * len(self.extra_questions)
        self._prompts = [
            JudgePrompt(question, self.template, self.yes, self.no, sees)
            for question, sees in zip(questions, shown, strict=True)
        ]
        self._check_options(context)
        first_question = self._prompts[0].question.text
        self.own_question = "" if first_question == CORRECTNESS else first_question
        self.chosen: dict[str, Any] = {"shows_problem": self.shows_problem, "enough": self.enough, "floor": self.floor}
        if self.floor == "auto" and self.enough != "auto":
            self.chosen["floor"] = 0.0
        # Correctness cannot be judged without the problem, and a user's template shows what it shows.
        if self.shows_problem == "auto" and (CORRECTNESS in questions or self.template != TEMPLATE):
            self.chosen["shows_problem"] = "always"
        self.labels = "optional" if self.anchor else "hidden"
        self._anchors = Anchors(self.anchor, context)
        self._judges = [(context.model(name), weight) for name, weight in self._model_weights().items()]
        self._warn, self._is_first_batch = context.warn, True
        self._has_bare_rows = any(not problem.context for _, problem in context.problems)
        surely_fits = min(model.room("") for model, _ in self._judges) // 2  # bytes, since no token is shorter
        for place, problem in context.problems:
            self._check_fit(place, problem, surely_fits)

    def describe(self) -> str:
        names = [_MODEL_NAMES.get(model.name, model.name) for model, _ in self._judges]
        shown = "only the extracted answer" if self.sees == "answer" else "the whole reply"
        shown = shown if self.template == TEMPLATE else "your template"
        shown += self._describe_view()
        if self.anchor:
            shown += f" (and, for {self._anchors.share:.1%} of the rows, the reference)"
        questions = " and ".join(f'"{prompt.question.text}"' for prompt in self._prompts)
        if self.sees == "answer" and self.extra_questions:
            questions += " (the extra ones about the whole reply)"
        return f"{'each of ' if len(names) > 1 else ''}{', '.join(names)} sees {shown} and is asked {questions}"

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        samples = [sample for group in groups for sample in group]
        by_judge = [self._ask(model, samples) for model, _ in self._judges]
        if self._is_first_batch:
            self._check_first_batch(samples, by_judge)
            self._is_first_batch = False
        scores = iter(
            self._combine(sample, [[verdicts[index] for verdicts in by_question] for by_question in by_judge])
            for index, sample in enumerate(samples)
        )
        return [[next(scores) for _ in group] for group in groups]

    def _check_options(self, context: Context) -> None:
        if self.anchor and not any(prompt.shows_answer for prompt in self._prompts):
            raise UserError("rewards.judge.anchor has no effect, since the template never shows {{ answer }}. Add it.")
        if self.enough != "auto" and not 0 < self.enough <= 1:
            raise UserError(
                f"rewards.judge.enough cannot be {self.enough}. Give the P(yes) at which a reply is paid in full, "
                "such as 0.6, or auto; 1 turns the cap off."
            )
        if self.floor != "auto" and not 0 <= self.floor < (1 if self.enough == "auto" else self.enough):
            raise UserError(
                f"rewards.judge.floor cannot be {self.floor}. Give 0, or a P(yes) below the judge's enough."
            )
        for prompt in self._prompts:
            if {prompt.yes.lower(), prompt.no.lower()} == {"yes", "no"} and not is_yes_or_no(prompt.question.text):
                context.warn(
                    f'"{prompt.question.text}" does not read as a yes/no question, and the reward is only the '
                    'probability of "yes". Ask it so that yes is what you want, as in "Is the response polite?".'
                )

    def _describe_view(self) -> str:
        view = self.chosen["shows_problem"]
        if view == "auto":
            return ", with or without its prompt as the audit finds best,"
        hides_by_keyword = self._has_bare_rows and any(prompt.hides_by_keyword for prompt in self._prompts)
        if view == "never" or (view == "as_needed" and hides_by_keyword):
            return ", without its prompt (rewards.judge.shows_problem),"
        return ""

    def _render(self, prompt: JudgePrompt, sample: Sample, place: str = "a sample") -> str:
        return prompt.render(sample, self._anchors.reference(sample), self.chosen["shows_problem"], place)

    def _model_weights(self) -> dict[str, float]:
        """A list of judges is averaged."""
        model = "self" if self.model is None else self.model
        names = [model] if isinstance(model, str) else model
        weights = names if isinstance(names, dict) else dict.fromkeys(names, 1 / max(1, len(set(names))))
        if not weights or not all(name.strip() and 0 < weight < math.inf for name, weight in weights.items()):
            raise UserError("rewards.judge.model needs a name, a list of names, or a table of weights above 0.")
        return weights

    def _check_fit(self, place: str, problem: Sample, surely_fits: int) -> None:
        for prompt in self._prompts:
            text = self._render(prompt, problem, place)
            for model, _ in self._judges:
                if len(text.encode()) > surely_fits and (room := model.room(text)) < 1:
                    raise UserError(
                        f"{place} is {1 - room} tokens too long for the judge {model.name}, even with no reply. "
                        "Shorten or remove the row, or choose a --judge with a longer context."
                    )

    def _ask(self, model: LanguageModel, samples: list[Sample]) -> list[list[Verdict | None]]:
        """By question, then by sample. Questions go in one call where they can, so that they share their prefixes."""
        by_targets = defaultdict(list)
        for prompt in self._prompts:
            by_targets[prompt.yes, prompt.no].append(prompt)
        found: dict[JudgePrompt, list[Verdict | None]] = {}
        for (yes, no), prompts in by_targets.items():
            texts = [self._render(prompt, sample) for sample in samples for prompt in prompts]
            verdicts = read_verdicts(model, texts, yes, no, self.any_spelling)
            found |= {prompt: verdicts[index :: len(prompts)] for index, prompt in enumerate(prompts)}
        return [found[prompt] for prompt in self._prompts]

    def _combine(self, sample: Sample, verdicts: list[list[Verdict | None]]) -> Score:
        total, log_confidence, weights, masses, parts = 0.0, 0.0, 0.0, [], {}
        for j, ((_, judge_weight), by_question) in enumerate(zip(self._judges, verdicts, strict=True), 1):
            for k, (prompt, verdict) in enumerate(zip(self._prompts, by_question, strict=True), 1):
                if verdict and math.isnan(verdict.yes):
                    return Score(math.nan)
                weight = judge_weight * prompt.question.weight
                share = verdict.share(self.min_mass) if verdict else -math.inf
                log_yes = share if self.normalise or not verdict else verdict.yes
                total += weight * self._pay(log_yes)
                log_confidence, weights = log_confidence + weight * share, weights + weight
                masses += [verdict.mass] if verdict else []
                parts[f"p_yes/judge{j}/question{k}"] = math.exp(share)
        too_long = len(masses) < len(parts)
        if too_long:
            self._warn("Some replies are too long for the judge, and get its lowest score. Lower rollout.max_tokens.")
        confidence = math.exp(log_confidence / weights)
        summary = {"p_yes": confidence, "too_long": float(too_long)} | ({"mass": min(masses)} if masses else {})
        if self.anchor:
            summary["anchored"] = float(self._anchors.reference(sample) is not None)
        return Score(total, summary | (parts if len(parts) > 1 else {}), confidence)

    def _pay(self, log_yes: float) -> float:
        enough, floor = self.chosen["enough"], self.chosen["floor"]
        if enough not in ("auto", 1):
            log_yes = min(log_yes, math.log(enough))
        if floor not in ("auto", 0):
            log_yes = max(log_yes, math.log(floor))
        return max(log_yes, LOWEST)

    def _check_first_batch(self, samples: list[Sample], by_judge: list[list[list[Verdict | None]]]) -> None:
        for (model, _), by_question in zip(self._judges, by_judge, strict=True):
            for prompt, verdicts in zip(self._prompts, by_question, strict=True):
                masses = [verdict.mass for verdict in verdicts if verdict and not math.isnan(verdict.yes)]
                if masses and fmean(masses) < self.min_mass:
                    raise UserError(
                        f'The judge {model.name} is not answering: it gives "{prompt.yes}" and "{prompt.no}" together '
                        f"only {fmean(masses):.2%} of its probability. Choose an instruction-tuned --judge that does "
                        "not think first, change rewards.judge.template, or lower rewards.judge.min_mass to go on."
                    )
        if self.sees == "answer" and (share := fmean(sample.extracted is None for sample in samples)) > 0.5:
            self._warn(
                f"{share:.0%} of the replies hold no number, and the judge is shown only the extracted number. "
                "For answers in words, pass --set rewards.judge.sees=reply, or ask a --question of your own."
            )
