"""Audits a sound judge and a poor one on the small task."""

import rlme
from results.kept import keep, kept

_JUDGES = {"google/flan-t5-base": "flan-t5-base", "self": "SmolLM2-135M itself"}


def keep_figures() -> None:
    lines = []
    for judge in _JUDGES:
        [findings] = rlme.audit(judge=judge)["judges"]
        worst_junk = max(share["value"] for share in findings["junk_wins"].values())
        figures = {key: findings[key] for key in ("auc", "yes_no_mass", "status")}
        lines.append({"judge": _JUDGES[judge], "worst_junk": worst_junk} | figures)
    keep("audits", lines)


def table() -> list[list[str]]:
    rows = [["Judge", "AUC", "Junk above a right reply, at worst", "Probability on yes or no", "Conclusion"]]
    for line in kept("audits"):
        auc = "{value:.2f} ({low:.2f} to {high:.2f}, {prompts} prompts)".format(**line["auc"])
        shares = [f"{line['worst_junk']:.0%}", f"{line['yes_no_mass']:.0%}"]
        rows.append([line["judge"], auc, *shares, line["status"].capitalize()])
    return rows
