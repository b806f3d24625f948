"""Rewards a reply by a trained reward model, or by any other Hugging Face sequence classifier."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from rlme import Context, Group, Reward, Sample, Score, UserError

LOWEST_SCORE = -20.0  # for a reply that is too long to judge, unless another in its group scores lower


@dataclass(eq=False)
class RewardModel(Reward):
    """Pays a classifier's one output as it is, or the log-probability of one of its labels. Needs no labels.

        RewardModel("cross-encoder/ms-marco-MiniLM-L6-v2")
        RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")

    Args:
        model: A hub name or a folder.
        label: The label to reward, where the model has several.
        shows_problem: Whether the model reads the prompt too. With "auto", one with a single output
            does, and one with labels reads the reply alone.
    """

    model: str = ""
    _: KW_ONLY
    label: str | int = ""
    shows_problem: Literal["auto", "always", "never"] = "auto"

    def start(self, context: Context) -> None:
        if not self.model.strip():
            raise UserError("reward_model needs a model. Pass --set rewards.reward_model.model=NAME.")
        self._warn = context.warn
        self._classifier = context.classifier(self.model)
        self._has_one_output = len(self._classifier.labels) == 1
        self._output = self._find_output(self._classifier.labels)
        self._sees_problem = self._has_one_output if self.shows_problem == "auto" else self.shows_problem == "always"
        # To the audit, a label is a user's own question: it may be about tone, and not about being right.
        self.own_question = "" if self._has_one_output else f"Is the response {self.label}?"

        for source, problem in context.problems:
            if self._sees_problem and (room := self._classifier.room(*self._texts(problem))) < 1:
                raise UserError(
                    f"{source} is {1 - room} tokens too long for the reward model {self.model}, even with no "
                    "reply. Shorten or remove the row, or set rewards.reward_model.shows_problem to never."
                )

    def describe(self) -> str:
        view = "the prompt and the reply" if self._sees_problem else "the reply alone"
        output = "its score" if self._has_one_output else f"log P({self._classifier.labels[self._output]})"
        return f"{self.model} reads {view}, and {output} is paid"

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        all_logits = iter(self._classifier.logits([self._texts(sample) for group in groups for sample in group]))
        scores = []
        for group in groups:
            group_logits = [next(all_logits) for _ in group]
            judged = [self._to_score(logits) if logits else None for logits in group_logits]
            if None in judged:
                self._warn(
                    "Some replies are too long for the reward model, and score lowest. Lower rollout.max_tokens."
                )
            lowest = min([LOWEST_SCORE, *(score.value - 1 for score in judged if score)])
            scores.append([score or Score(lowest, {"too_long": 1.0}, confidence=0.0) for score in judged])
        return scores

    def _texts(self, sample: Sample) -> tuple[str, str]:
        prompt = "\n".join(filter(None, (sample.context, sample.question))) if self._sees_problem else ""
        return prompt, sample.transcript.strip()

    def _to_score(self, logits: list[float]) -> Score:
        logit = logits[self._output]
        # A lone output, or a label that excludes no other, goes through a sigmoid: a softmax against 0.
        rivals = [logit, 0.0] if self._has_one_output or self._classifier.is_multi_label else logits
        highest = max(rivals)
        logprob = logit - highest - math.log(sum(math.exp(rival - highest) for rival in rivals))
        return Score(logit if self._has_one_output else logprob, {"too_long": 0.0}, confidence=math.exp(logprob))

    def _find_output(self, labels: Sequence[str]) -> int:
        if self.label == "" and len(labels) == 1:
            return 0
        for spell in (str, str.casefold):
            if spell(str(self.label)) in map(spell, labels):
                return list(map(spell, labels)).index(spell(str(self.label)))
        fault = "has several labels" if self.label == "" else f"has no label {self.label}"
        raise UserError(f"{self.model} {fault}. Set rewards.reward_model.label to one of: {', '.join(labels)}.")
