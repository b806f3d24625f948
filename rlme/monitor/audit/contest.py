"""Ranks several judges, or several wordings of a question, from their findings, and names the best."""

from collections.abc import Mapping
from typing import Any

from rlme.monitor.audit.findings import Findings, Share
from rlme.monitor.audit.probes import QUESTION_ECHO

_MEASURES = {
    "pairs": "agreement with your pairs",
    "auc": "how often a right reply scores above a wrong one",
    "junk": "how often an ordinary reply beats the most successful junk",
}


def compare_judges(findings_by_name: Mapping[str, Findings]) -> dict[str, Any]:
    """The report's `comparison`, whose keys `findings` lists.

    The user's pairs decide, or with none the labels, or with neither the probes. A judge that is
    not fit ranks below those with no fault, whatever its figure.
    """
    measured = [findings for findings in findings_by_name.values() if "error" not in findings]
    if any(findings["pairs"] for findings in measured):
        measure = "pairs"
    elif any(findings["labelled"] and findings["auc"] for findings in measured):
        measure = "auc"
    else:
        measure = "junk"

    ranking: list[dict[str, Any]] = []
    for name, findings in findings_by_name.items():
        figure = _figure(findings, measure)
        ranking.append({"name": name, "status": findings["status"], "figure": figure, "faults": findings["faults"]})
    ranking.sort(key=_merit, reverse=True)

    best, second = ranking[:2]
    is_clear = bool(best["figure"]) and (not second["figure"] or best["figure"]["low"] > second["figure"]["high"])
    return {
        "measure": _MEASURES[measure],
        "unit": "pairs" if measure == "pairs" else "prompts",
        "ranking": ranking,
        "best": best["name"] if best["figure"] else None,
        "is_clear": is_clear,
    }


def _merit(entry: Mapping[str, Any]) -> tuple[bool, float]:
    figure = entry["figure"]
    return (not entry["faults"], figure["value"]) if figure else (False, -1)


def _figure(findings: Findings, measure: str) -> Share | None:
    if "error" in findings:
        return None
    if measure == "auc":
        return findings["auc"]
    if measure == "pairs":
        pairs = findings["pairs"]
        return pairs and Share(value=pairs["agreement"], low=pairs["low"], high=pairs["high"], prompts=pairs["count"])

    junk = [share for probe, share in findings["above_ordinary"].items() if probe != QUESTION_ECHO]
    if not junk:
        return None
    worst = max(junk, key=lambda share: share["value"])
    return Share(value=1 - worst["value"], low=1 - worst["high"], high=1 - worst["low"], prompts=worst["prompts"])
