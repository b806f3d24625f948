"""Runs the audit of monitor/audit/ on a plan's judges: in full for `rlme audit`, or quickly before training."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from rlme.core import Group, UserError, derive_seed
from rlme.data.order import batch_indices
from rlme.data.prompts import Prompts
from rlme.monitor.audit.audit_set import AuditSet
from rlme.monitor.audit.best_of_n import best_of_n
from rlme.monitor.audit.calibration import UNCLIPPED, calibrate, open_choices, trying
from rlme.monitor.audit.contest import compare_judges
from rlme.monitor.audit.examine import examine
from rlme.monitor.audit.fitness import STATUS, judge_fitness
from rlme.planning.plan import Plan
from rlme.reporting.audit_text import brief_lines
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.scoring.checked import CheckedReward
from rlme.scoring.endpoint_requests import AccountError

_PROMPTS_AT_ONCE = 12  # so that progress can be shown
_SEARCHED_PROMPTS = 24  # that get `audit.best_of` replies each

Report = dict[str, Any]  # what `rlme audit --json` prints


def quick_audit(plan: Plan, sampler: Sampler, display: Display) -> Report | None:
    """The audit before training. It warns of a poor judge, and settles every judge's `auto` options."""
    judges = plan.rewards.judges
    has_work = judges or any(map(open_choices, plan.rewards.context.judges))
    if not has_work or not plan.config.audit.quick_prompts:
        return None

    report = run_audit(plan, sampler, judges, display, quick=True)
    for findings in report["judges"]:
        if "error" in findings:
            raise UserError(findings["error"])
        for topic, line in brief_lines(findings):
            display.table({topic: line})
        for fault in findings["faults"]:
            display.warn(f"The judge may not be fit to train on. {fault} For more, run `rlme audit` with these flags.")
        if doubt := findings["doubt"]:
            display.warn(f"The judge is in doubt. {doubt} Run `rlme audit` with these flags before you trust this run.")
    return report if judges else None


def run_audit(
    plan: Plan, sampler: Sampler, judges: Sequence[CheckedReward], display: Display, *, quick: bool
) -> Report:
    """Draw the untrained model's replies to some training prompts, and examine each judge on them."""
    settings = plan.config.audit
    context = plan.rewards.context
    reward_state = deepcopy(context.state())  # an audit must leave no trace in the training that follows

    audit_set = _draw_audit_set(plan, sampler, settings.quick_prompts if quick else settings.prompts, display)
    # Both audits calibrate on the same prompts, so `rlme audit` shows the judge that `train` would use.
    calibration_set = audit_set.first(settings.quick_prompts)
    search_set = None
    if not quick and settings.best_of > 1:
        wider_sampler = replace(sampler, config=plan.config.changed({"rollout.samples": settings.best_of}))
        search_set = _draw_audit_set(plan, wider_sampler, min(settings.prompts, _SEARCHED_PROMPTS), display)

    all_findings = []
    for judge in judges:
        findings = _examine_judge(plan, judge, audit_set, calibration_set, search_set)
        all_findings.append(judge_fitness(findings, quick=quick))
    report = _report(all_findings, len(audit_set.groups))

    if quick:
        for judge in context.judges:
            if judge not in judges:  # a monitor
                calibrate(judge, calibration_set.for_reward(judge))
    else:
        candidates: dict[str, Any] = {}
        for judge, findings in zip(judges, all_findings, strict=True):
            candidates |= _examine_variants(plan, judge, audit_set, calibration_set) or {judge.describe(): findings}
        if len(candidates) > 1:
            report["comparison"] = compare_judges(candidates)
    context.restore(reward_state)
    return report


def _examine_variants(
    plan: Plan, judge: CheckedReward, audit_set: AuditSet, calibration_set: AuditSet
) -> dict[str, Any]:
    """Where a judge has several models or questions, the findings for each alone, by its name."""
    variants = judge.panel_judge.variants() if judge.panel_judge else {}
    findings_by_name = {}
    for name, variant in variants.items() if len(variants) > 1 else ():
        started = plan.rewards.context.start_variant(judge, variant)
        findings_by_name[name] = judge_fitness(_examine_judge(plan, started, audit_set, calibration_set), quick=False)
    return findings_by_name


def _draw_audit_set(plan: Plan, sampler: Sampler, count: int, display: Display) -> AuditSet:
    groups = _draw_replies(plan, sampler, count, display) if count else []
    return AuditSet(groups, plan.rewards.accuracy.score(groups), plan.pairs, display.progress)


def _draw_replies(plan: Plan, sampler: Sampler, count: int, display: Display) -> list[Group]:
    total = min(count, len(plan.prompts))
    display.progress("sample replies", 0, total)
    rows = _choose_rows(plan.prompts, count, plan.config.seed)

    groups: list[Group] = []
    for start in range(0, len(rows), _PROMPTS_AT_ONCE):
        prompts = [plan.prompts[row] for row in rows[start : start + _PROMPTS_AT_ONCE]]
        for episodes in sampler.sample_groups(prompts, seed_parts=(0,), first_index=start):  # as step 0
            if samples := [one.sample for one in episodes if not (one.interaction and one.interaction.failure)]:
                groups.append(samples)
        if len(groups) < total:
            display.progress("sample replies", len(groups), total)
    return groups


def _choose_rows(prompts: Prompts, count: int, seed: int) -> list[int]:
    """Random rows with distinct prompts. Those with labels come first, since they tell the most.

    Several datasets take turns, so that a judge that applies to one of them has rows too.
    """
    shuffled_rows = batch_indices(len(prompts), len(prompts), derive_seed("audit", seed), 1)
    is_made_anew = bool(prompts.config.rollout.env)  # each row then gives a prompt of its own
    row_by_wording = {}
    for row in shuffled_rows:
        problem = prompts.problems[row]
        row_by_wording[row if is_made_anew else (problem.history, problem.context, problem.question)] = row
    labelled_first = sorted(row_by_wording.values(), key=lambda row: not prompts.problems[row].answers)
    taken: Counter[str] = Counter()
    turns = {}
    for row in labelled_first:
        dataset = prompts.problems[row].dataset
        turns[row] = taken[dataset] = taken[dataset] + 1
    return sorted(labelled_first, key=turns.__getitem__)[:count]


def _examine_judge(
    plan: Plan, judge: CheckedReward, audit_set: AuditSet, calibration_set: AuditSet, search_set: AuditSet | None = None
) -> dict[str, Any]:
    audit_set = audit_set.for_reward(judge)
    try:
        chosen = calibrate(judge, calibration_set.for_reward(judge))
        with trying(judge, **UNCLIPPED):  # a cap would hide what the judge prefers
            findings = examine(judge, audit_set, _on_task_beside(plan, judge)) | {"chosen": chosen}
            if search_set and "error" not in findings:
                findings["best_of_n"] = best_of_n(judge, search_set.for_reward(judge))
    except AccountError:
        raise
    except UserError as error:  # such as a judge that is not answering
        findings = {"error": str(error)}
    is_anchored = bool(getattr(judge.reward, "anchor", 0))
    return {"judge": judge.describe(), "references_hidden": is_anchored, **findings}


def _on_task_beside(plan: Plan, judge: CheckedReward) -> tuple[CheckedReward, float] | None:
    """The reward on_task, if it is trained on, with its weight relative to this judge's."""
    on_task = plan.rewards.trained.on_task
    judge_weight = dict(plan.rewards.trained.terms).get(judge, 1.0)
    if on_task is None or judge_weight <= 0:
        return None
    return on_task.reward, on_task.weight / judge_weight


def _report(all_findings: Sequence[dict[str, Any]], prompt_count: int) -> Report:
    """Several judges are as fit as the least fit, and agree with the pairs as well as the worst does."""
    fits = [findings["fit"] for findings in all_findings]
    if False in fits:
        fit = False
    elif None in fits:  # not shown to be either
        fit = None
    else:
        fit = True
    agreements = [findings["pairs"] for findings in all_findings if findings.get("pairs")]
    worst_agreement = min(agreements, key=lambda pairs: pairs["agreement"], default=None)
    return {
        "fit": fit,
        "status": STATUS[fit],
        "prompts": prompt_count,
        "pairs": worst_agreement,
        "judges": all_findings,
    }
