"""`rlme audit`, and its quick form before training."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from rlme.api.plan import Objects, Plan
from rlme.audit.examine import examine
from rlme.audit.verdict import judge_fitness, report_lines
from rlme.config import Flags, resolve
from rlme.core import Engine, UserError
from rlme.runs.display import Display
from rlme.sampler import Sampler
from rlme.scoring.checked import CheckedReward


def audit_from_flags(flags: Flags, quiet: bool) -> dict[str, Any]:
    """Where no reward asks a model anything, the rewards themselves are audited."""
    with closing(Display(stderr=quiet)) as display:
        display.phase("read the data")
        with closing(Plan(resolve(flags), Objects(), display, flags, learn=False)) as plan:
            summary, count = plan.summary(), plan.config.audit.prompts
            display.table({topic: summary[topic] for topic in ("model", "data", "prompt", "accuracy")})
            display.phase("load the models")
            with plan.start() as (_, engines):
                display.phase("sample and judge")
                judges = plan.judges or [reward for reward, _ in plan.scorer.terms]
                report = _audit(plan, engines, judges, count, quick=False)
        for findings in report["judges"]:
            display.say("\n" + "\n".join(report_lines(findings)))
        display.say("\nIn brackets: 95% intervals. Ties count half.", "dim")
    return report


def quick_audit(plan: Plan, engine: Engine, display: Display) -> dict[str, Any] | None:
    if not plan.judges or not plan.config.audit.quick_prompts:
        return None
    display.phase("audit the judge")
    report = _audit(plan, engine, plan.judges, plan.config.audit.quick_prompts, quick=True)
    for findings in report["judges"]:
        if "error" in findings:
            raise UserError(findings["error"])
        for fault in findings["faults"]:
            display.warn(f"The judge may not be fit to train on. {fault} For more, run `rlme audit` with these flags.")
        if doubt := findings["doubt"]:
            display.warn(f"The judge is in doubt. {doubt} Run `rlme audit` with these flags before you trust this run.")
    if report["fit"] and not any(findings["doubt"] for findings in report["judges"]):
        display.table({"audit": f"no fault found on {report['prompts']} prompts; `rlme audit` looks harder"})
    return report


def _audit(plan: Plan, engine: Engine, judges: Sequence[CheckedReward], count: int, quick: bool) -> dict[str, Any]:
    rollouts = Sampler(plan.config, plan.codec, engine, plan.prompts).for_audit(count)
    state = plan.context.state()  # an audit must leave no trace in the training that follows
    verdicts = plan.accuracy.score([rollout.samples for rollout in rollouts])
    # The audit draws labelled rows first, and an anchored judge would look better on them than it is on the rest.
    anchored = [judge for judge in plan.judges if judge.labels == "optional"]
    findings = [judge_fitness(examine(judge, rollouts, verdicts, judge in anchored), quick=quick) for judge in judges]
    plan.context.restore(state)
    return {"fit": all(own["fit"] for own in findings), "prompts": len(rollouts), "judges": findings}
