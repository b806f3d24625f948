"""Keeps in the run what the audit chose for its judges, so that resuming, `eval` and `score` use the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlme.api.plan import Plan
from rlme.audit.calibration import calibrate, choices_of
from rlme.audit.trial import Trial
from rlme.audit.wording import choice_lines
from rlme.config import Config
from rlme.core.names import plugin_names
from rlme.runs.display import Display


def record_choices(plan: Plan, display: Display) -> list[dict[str, Any]]:
    """For run.json: an entry for each judge, or none where nothing was left to the audit."""
    for judge in plan.context.judges:
        for line in choice_lines(calibrate(judge, Trial([], []))):  # still open where the audit is off
            display.table({"judge": line})
    entries = [{"name": judge.name, "options": dict(choices_of(judge))} for judge in plan.context.judges]
    return entries if plan.has_open_choices else []


def restore_choices(plan: Plan, entries: Sequence[Mapping[str, Any]]) -> Config:
    """Gives the judges those choices, and returns the settings with them written in."""
    for judge, entry in zip(plan.context.judges, entries, strict=False):
        choices_of(judge).update(entry["options"])
    for judge in plan.context.judges:
        calibrate(judge, Trial([], []))  # of a run that began before there were choices

    sections = dict(plan.config.rewards)
    names = [entry["name"] for entry in entries]
    for entry in entries:
        # Two Judge objects from Python share one section, which cannot speak for both.
        name = entry["name"]
        if entry["options"] and names.count(name) == 1 and name in {*sections, *plugin_names()}:
            sections[name] = sections.get(name, {}) | entry["options"]
    return plan.config.changed({"rewards": sections})
