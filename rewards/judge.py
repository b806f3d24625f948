"""RLME: the log-probability that a judge model answers "yes" to a question about the reply."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from statistics import fmean
from typing import Literal

from rlme import Context, Group, LanguageModel, Reward, Sample, Score, UserError

from .anchors import Anchors
from .judge_prompt import TEMPLATE, JudgePrompt, Question
from .verdicts import Verdict, read_verdicts

CORRECTNESS = "Does the response correctly answer the question?"
# No verdict scores below this, so a reply that is too long to judge cannot gain by it.
LOWEST = -20.0

_MODEL_NAMES = {"self": "the model's frozen self", "live": "the model as it trains"}


@dataclass(eq=False)
class Judge(Reward):
    """The sum, over judges and questions, of their weights times the log-probability of yes."""

    question: str | Question | list[str | Question] | None = None
    _: KW_ONLY
    extra_questions: Sequence[str | Question] = ()
    model: str | list[str] | dict[str, float] | None = None
    sees: Literal["reply", "answer"] | None = None
    shows_problem: Literal["always", "as_needed"] = "always"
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
            JudgePrompt(question, self.template, self.yes, self.no, sees, self.shows_problem)
            for question, sees in zip(questions, shown, strict=True)
        ]
        if self.anchor and not any(prompt.shows_answer for prompt in self._prompts):
            raise UserError("rewards.judge.anchor has no effect, since the template never shows {{ answer }}. Add it.")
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
        if self._has_bare_rows and any(prompt.hides_problem for prompt in self._prompts):
            shown += ", without its prompt (rewards.judge.shows_problem),"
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
            self._is_first_batch = False
            self._check_first_batch(samples, by_judge)
        scores = iter(
            self._combine(sample, [[verdicts[index] for verdicts in by_question] for by_question in by_judge])
            for index, sample in enumerate(samples)
        )
        return [[next(scores) for _ in group] for group in groups]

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
            text = prompt.render(problem, self._anchors.reference(problem), place)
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
            texts = [prompt.render(s, self._anchors.reference(s)) for s in samples for prompt in prompts]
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
                total += weight * max(share if self.normalise or not verdict else verdict.yes, LOWEST)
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
