"""`rlme audit`: shows what a judge likes, and whether it is fit to train on."""

from collections.abc import Iterable
from contextlib import closing

from rlme.config import Flags, resolve
from rlme.core import UserError
from rlme.planning.plan import Plan, make_plan
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.summary import show_example, summarise
from rlme.reporting.audit_text import comparison_lines, report_lines
from rlme.reporting.terminal import Display
from rlme.scoring.checked import CheckedReward
from rlme.training.judge_audit import Report, run_audit


def audit(flags: Flags, objects: PythonObjects) -> Report:
    """Print the findings, and return them."""
    with closing(Display()) as display:
        display.phase("read the data")
        with make_plan(resolve(flags), flags, objects, display, trains=False) as plan:
            if not plan.config.audit.prompts and not plan.pairs:
                raise UserError("With audit.prompts at 0, the audit reads only pairs. Pass --pairs FILE.")
            summary = summarise(plan)
            display.table({topic: summary[topic] for topic in ("model", "data", "columns", "prompt", "accuracy")})
            show_example(plan, display)
            with plan.load_models(display) as models:
                sampler = plan.sampler(models.engines)
                report = run_audit(plan, sampler, _rewards_to_audit(plan), display, quick=False)

        for findings in report["judges"]:
            _print_lines(display, report_lines(findings))
        if comparison := report.get("comparison"):
            _print_lines(display, comparison_lines(comparison))
        if plan.rewards.context.ledger.totals:
            display.say(f"\nEndpoints: {plan.rewards.context.ledger.describe()}.")
        display.say("\nIn brackets: 95% intervals. Ties count half.", "dim")
    return report


def _rewards_to_audit(plan: Plan) -> list[CheckedReward]:
    """The judges. If no reward asks a model anything, the rewards themselves."""
    rewards = [term.reward for term in plan.rewards.trained.terms]
    goals = [reward for reward in rewards if not reward.is_on_task]
    return plan.rewards.judges or goals or rewards


def _print_lines(display: Display, lines: Iterable[str]) -> None:
    """A line that is too long for the terminal keeps its indent as it wraps."""
    display.say("")
    for line in lines:
        text = line.lstrip(" ")
        display.paragraph(line.removesuffix(text), text)
