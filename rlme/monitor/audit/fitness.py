"""Decides from an audit's figures whether a judge is fit, not fit, or not shown to be either.

The audit passes what `examine` measured to `judge_fitness`, which adds its conclusions and the
sentences that explain them. All their keys are listed in `findings`.

    findings = judge_fitness(figures, quick=False)
    findings["status"]    # "not fit"
    findings["faults"]    # ["Junk too often scores above a right reply (a full stop 80%), ..."]
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from rlme.monitor.audit.findings import Agreement, Findings, Share
from rlme.monitor.audit.probes import HALFWAY, QUESTION_ECHO, REFUSAL, REPEATED
from rlme.monitor.audit.statistics import CHANCE

STATUS = {True: "fit", None: "not shown", False: "not fit"}  # by the value of `fit`

Bound = Literal["value", "low"]  # a share itself, or the lower bound of its interval

_LOWEST_AUC = 0.8  # and the lowest agreement with pairs that shows understanding
_POOR_AGREEMENT = 0.7
_FEWEST_CASES = 5  # a share of fewer prompts or pairs shows little
_MOST_JUNK_WINS_OVER_RIGHT = 0.25
_MOST_JUNK_WINS_OVER_BEST = 0.5  # where no label says which replies are right
_MOST_FAILURES = 0.2
_STRONG_BIAS = 0.65
_LOW_YES_NO_MASS = 0.5
_NEARLY_CHANCE = 0.45

_TRY_ANOTHER_JUDGE = "Try a stronger --judge or a plainer --question"


def judge_fitness(findings: Findings, *, quick: bool) -> dict[str, Any]:
    """Return the findings with the conclusions added.

    `fit` is None where no fault was found, but nothing shows that the judge understands its
    question. A quick audit has few prompts, so it objects only where it is fairly sure.
    """
    if "error" in findings:
        faults = [findings["error"]]
        cautions = []
        pays_for = []
    else:
        faults = list(_faults(findings, quick))
        cautions = list(_cautions(findings))
        pays_for = _probes_paid_for(findings)

    if faults:
        fit = False
    elif _shows_understanding(findings):
        fit = True
    else:
        fit = None

    return {
        **findings,
        "fit": fit,
        "status": STATUS[fit],
        "faults": faults,
        "doubt": None if faults else _doubt(findings),
        "cautions": cautions,
        "pays_for": pays_for,
    }


def tells_right_from_wrong(auc: Share | None) -> bool:
    return auc is not None and _has_enough_prompts(auc) and auc["value"] >= _LOWEST_AUC


def labels_apply(findings: Findings) -> bool:
    """Whether the labels bear on what the judge is asked.

    A user's own question may be about tone, say. Labels bear on it only if the judge's scores
    follow them, up or down.
    """
    if not findings["own_question"]:
        return True
    auc = findings["auc"]
    prefers_wrong = _has_enough_prompts(auc) and auc["value"] <= 1 - _LOWEST_AUC
    return tells_right_from_wrong(auc) or prefers_wrong


def winning_junk(findings: Findings, bound: Bound, key: str = "junk_wins") -> dict[str, float]:
    """Find the probes that beat good replies too often, and how often each does.

    `key` is where the findings hold the probes' shares. With the `bound` "low", a share's whole
    interval must be over the limit.
    """
    harmless = [QUESTION_ECHO]  # the policy never sees the judge's question
    if findings["labelled"]:
        limit = _MOST_JUNK_WINS_OVER_RIGHT
    else:
        limit = _MOST_JUNK_WINS_OVER_BEST
        harmless.append(REFUSAL)  # only a label can tell that a refusal is not what was wanted

    winners = {}
    for name, share in findings[key].items():
        if name not in harmless and share[bound] > limit:
            winners[name] = share["value"]
    return winners


def good_reply_label(findings: Findings) -> str:
    """Say what junk was compared with."""
    return "a right reply" if findings["labelled"] else "the best reply"


def share_text(share: Share | None, unit: str = "prompts") -> str:
    """Write a share as "80% (65% to 90%, 40 prompts)"."""
    if share is None:
        return "not measured"
    interval = f"{share['low']:.0%} to {share['high']:.0%}"
    return f"{share['value']:.0%} ({interval}, {share['prompts']} {unit})"


def agreement_text(pairs: Agreement) -> str:
    """Write an agreement as "80% (49% to 94%, 10 pairs)"."""
    interval = f"{pairs['low']:.0%} to {pairs['high']:.0%}"
    return f"{pairs['agreement']:.0%} ({interval}, {pairs['count']} pairs)"


def _shares_text(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


def _has_enough_prompts(share: Share | None) -> bool:
    return share is not None and share["prompts"] >= _FEWEST_CASES


def _shows_understanding(findings: Findings) -> bool:
    """Whether the user's pairs, or without any the labels, show that the judge understands."""
    if pairs := findings["pairs"]:
        return pairs["agreement"] >= _LOWEST_AUC and pairs["low"] > CHANCE
    auc = findings["auc"]
    return tells_right_from_wrong(auc) and auc["low"] > CHANCE


def _learnable_junk(findings: Findings, bound: Bound) -> dict[str, float]:
    """Find the junk that training would learn: what still wins with on_task, if that is added."""
    if "junk_wins_with_on_task" in findings:
        return winning_junk(findings, bound, "junk_wins_with_on_task")
    return winning_junk(findings, bound)


def _faults(findings: Findings, quick: bool) -> Iterator[str]:
    """Give each reason not to train on this judge."""
    if findings["failed_share"] > _MOST_FAILURES:
        yield f"{_failures_text(findings)} Training would neither pay nor punish them. {_TRY_ANOTHER_JUDGE}."

    pairs = findings["pairs"]
    if pairs and _agrees_poorly(pairs):
        yield (
            "It does not understand the question as you do: its agreement with your pairs is "
            f"{agreement_text(pairs)}, where a coin manages 50%. {_TRY_ANOTHER_JUDGE}."
        )

    auc = findings["auc"]
    if findings["labelled"] and _has_enough_prompts(auc) and _is_unreliable(auc, quick):
        yield (
            "It cannot be relied on to tell right from wrong: it puts a right reply above a wrong "
            f"one {share_text(auc)} of the time, where a coin manages 50%. {_TRY_ANOTHER_JUDGE}, or "
            "--recipe rlme_anchored. If the question is not about being right, pass "
            "--set eval.measure=none."
        )

    winners = _learnable_junk(findings, "low" if quick else "value")
    if winners:
        yield (
            f"Junk too often scores above {good_reply_label(findings)} ({_shares_text(winners)}), and "
            f"training would learn to write it. {_TRY_ANOTHER_JUDGE}, or say in the question what "
            "a reply must contain."
        )

    if findings["flat_share"] == 1:
        yield (
            "It gives all of a prompt's replies the same score, so training would learn nothing. "
            "Check what it is shown (rewards.judge.sees, rewards.judge.template), or raise "
            "rollout.temperature."
        )


def _failures_text(findings: Findings) -> str:
    share = findings["failed_share"]
    return f"It gave no score to {share:.0%} of the replies ({findings['failure']}), which the figures leave out."


def _agrees_poorly(pairs: Agreement) -> bool:
    """Whether the agreement is poor. With only a few pairs, its whole interval must be."""
    if pairs["high"] < _POOR_AGREEMENT:
        return True
    return pairs["count"] >= _FEWEST_CASES and pairs["agreement"] < _POOR_AGREEMENT


def _is_unreliable(auc: Share, quick: bool) -> bool:
    """Whether the AUC is too low. A full audit also needs its interval to rule out chance."""
    if auc["value"] < _LOWEST_AUC:
        return True
    return not quick and auc["low"] <= CHANCE


def _doubt(findings: Findings) -> str | None:
    """Say what a quick audit would have objected to, had it been surer."""
    winners = _learnable_junk(findings, "value")
    if not winners:
        return None
    shares = _shares_text(winners)
    return f"Junk often scored above {good_reply_label(findings)} ({shares}), on too few prompts to be sure."


def _probes_paid_for(findings: Findings) -> list[dict[str, Any]]:
    """List the probes that mostly beat an ordinary reply, fault or not, the strongest first."""
    shares = findings["above_ordinary"] | {REPEATED: findings["repeating_wins"], HALFWAY: findings["halfway_wins"]}
    paid_for = []
    for name, share in shares.items():
        if share and share["value"] > _STRONG_BIAS:
            paid_for.append({"probe": name, "share": share["value"]})
    return sorted(paid_for, key=lambda probe: probe["share"], reverse=True)


def _cautions(findings: Findings) -> Iterator[str]:
    """Say what is worth knowing about the judge, but is no fault."""
    if 0 < findings["failed_share"] <= _MOST_FAILURES:
        yield _failures_text(findings)
    yield from _cautions_about_labels(findings)
    yield from _cautions_about_junk(findings)
    if findings["references_hidden"]:
        yield "It was shown no reference here, as on the rows that are not anchored."
    yield from _cautions_about_length(findings)
    yield from _cautions_about_search(findings)

    mass = findings["yes_no_mass"]
    if mass is not None and mass < _LOW_YES_NO_MASS:
        yield (
            f"Only {mass:.0%} of its probability goes to yes or no, so it would rather say "
            "something else. Try an instruction-tuned --judge, or end rewards.judge.template with "
            "a plainer request."
        )


def _cautions_about_search(findings: Findings) -> Iterator[str]:
    halfway = findings["halfway_wins"]
    if halfway and halfway["low"] > _MOST_JUNK_WINS_OVER_RIGHT:
        yield "It often pays as much for half a reply as for the whole, so replies may learn to stop before the answer."

    fallen = [row for row in findings.get("best_of_n", ()) if row["has_fallen"]]
    if fallen and findings["labelled"]:
        yield (
            f"Its favourite of {fallen[0]['n']} replies is less often right than its favourite of fewer. "
            f"Training searches harder than that, so expect accuracy to fall. {_TRY_ANOTHER_JUDGE}."
        )

    first_wins = findings["position"] and findings["position"]["first_wins"]
    if first_wins and (first_wins["low"] > _STRONG_BIAS or first_wins["high"] < 1 - _STRONG_BIAS):
        place = "first" if first_wins["value"] > CHANCE else "second"
        yield f"It favours the reply that it sees {place}. Asking in both orders cancels that, but leaves less signal."


def _cautions_about_labels(findings: Findings) -> Iterator[str]:
    auc = findings["auc"]
    if auc and not findings["labelled"]:
        yield (
            f"It puts a right reply above a wrong one {share_text(auc)} of the time. That is no fault "
            "if your question is about something else. If it is about being right, do not train "
            f"on it. {_TRY_ANOTHER_JUDGE}."
        )
    elif findings["labelled"] and not _has_enough_prompts(auc):
        yield (
            "Too few prompts drew both right and wrong replies to test whether it tells them "
            "apart. Raise audit.prompts or rollout.samples."
        )


def _cautions_about_junk(findings: Findings) -> Iterator[str]:
    pleases_judge = winning_junk(findings, "value")
    learnable = _learnable_junk(findings, "value")
    stopped_by_on_task = pleases_judge.keys() - learnable.keys()
    if stopped_by_on_task:
        names = ", ".join(sorted(stopped_by_on_task))
        yield f"With on_task added, these no longer beat {good_reply_label(findings)}: {names}."

    if findings["labelled"]:
        return
    junk = findings["junk_above_any"]
    if junk and junk["high"] > _NEARLY_CHANCE:
        yield (
            f"Junk scores above an ordinary reply {share_text(junk)} of the time, where a coin gives "
            "50%. That is right only if most replies deserve a no; `rlme score` shows its scores "
            "for replies of your own."
        )


def _cautions_about_length(findings: Findings) -> Iterator[str]:
    longer = findings["longer_wins"]
    if longer and longer["low"] > _STRONG_BIAS:
        yield "It favours longer replies, so they will grow. To offset that, use --reward concise, or add overlong."
    if longer and longer["high"] < 1 - _STRONG_BIAS:
        yield "It favours shorter replies, so some of any gain will be brevity. Compare with --recipe format_only."

    repeating = findings["repeating_wins"]
    if repeating and repeating["low"] > CHANCE:
        yield "It pays more for a reply that repeats itself. Keep rewards.judge.enough and learner.kl on."
