"""The `[mel]` section of the settings, and the hooks that plug MEL into a run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from rlme.core import UserError
from rlme.core.settings import Method

if TYPE_CHECKING:
    from rlme.algorithms.batch import BatchStage
    from rlme.planning.plan import Plan
    from rlme.rollout.sampler import Sampler


class Mel(Method):
    weight: float = Field(0.0, ge=0, description="Weight of the loss on the analyses that are kept; 0 turns MEL off.")
    max_tokens: int = Field(512, ge=1, description="The most tokens in an analysis.")
    template: str = Field(
        "", description="Jinja template that asks for an analysis, over `problem`, `right` and `wrong`; else our own."
    )

    logs: ClassVar[tuple[str, ...]] = ("analyses",)

    @property
    def is_on(self) -> bool:
        return self.weight > 0

    def describe(self) -> str:
        return f"MEL, with analyses of up to {self.max_tokens} tokens"

    def check_plan(self, plan: "Plan") -> None:
        from rlme.methods.mel.templates import analysis_template

        if plan.config.is_interactive:
            raise UserError("MEL compares single replies, so it cannot have tools or an environment. Drop one.")
        has_labels = any(problem.answers for problem in plan.prompts.problems)
        if not plan.rewards.accuracy.reward or not has_labels:
            raise UserError(
                "MEL tells right replies from wrong ones by their labels, and this run measures none. "
                "Give training rows with an `answer` and leave eval.measure on, or choose another recipe."
            )
        analysis_template(self.template)
        if self.max_tokens + plan.prompts.longest > plan.max_length:
            raise UserError(f"mel.max_tokens leaves no room for a problem in {plan.max_length} tokens. Lower it.")

    def batch_stage(self, plan: "Plan", sampler: "Sampler") -> "BatchStage":
        from rlme.methods.mel.stage import MetaExperience

        return MetaExperience(plan, sampler, self.weight, self.max_tokens, self.template)

    def health_warning(self, recent_metrics: Sequence[Mapping[str, Any]], when: str) -> str:
        # `mel/passed` is None in a step where no analysis got as far as its replay.
        is_stuck = all(line["mel/pairs"] and line["mel/passed"] is None for line in recent_metrics)
        if not is_stuck:
            return ""
        return (
            f"MEL has had nothing to learn from {when}: every analysis was empty, too long or a leak. "
            "Read analyses.jsonl, then change mel.template or mel.max_tokens."
        )
