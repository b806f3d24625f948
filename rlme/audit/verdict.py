"""Turns an audit's figures into a verdict in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

Findings = Mapping[str, Any]

_LOWEST_AUC = 0.8
_FEWEST_PROMPTS = 5
_MOST_JUNK_WINS = {True: 0.25, False: 0.5}  # against right replies; against the best reply, where there are no labels
_STRONG_BIAS = 0.65
_LOW_MASS = 0.5
_AS_A_COIN = 0.45

_OTHER_JUDGE = "Try a stronger --judge or a plainer --question"


def judge_fitness(findings: Findings, *, quick: bool) -> dict[str, Any]:
    """A quick audit has few prompts, so it objects only where it is fairly sure."""
    faults = [findings["error"]] if "error" in findings else list(_faults(findings, quick))
    cautions = [] if "error" in findings else list(_cautions(findings))
    doubt = None if faults else _doubt(findings)
    return {**findings, "fit": not faults, "faults": faults, "doubt": doubt, "cautions": cautions}


def _faults(findings: Findings, quick: bool) -> Iterator[str]:
    auc = findings["auc"]
    if auc and auc["prompts"] >= _FEWEST_PROMPTS and (auc["value"] < _LOWEST_AUC or not (quick or auc["low"] > 0.5)):
        yield (
            f"It cannot be relied on to tell right from wrong: it puts a right reply above a wrong one "
            f"{_percent(auc)} of the time, where a coin manages 50%. {_OTHER_JUDGE}, or --recipe rlme_anchored. "
            "If the question is not about being right, pass --set eval.measure=none."
        )
    if winners := _winning_junk(findings, "low" if quick else "value"):
        yield (
            f"Junk too often scores above {_good_replies(findings)} ({winners}), and training would learn to write it. "
            f"{_OTHER_JUDGE}, or say in the question what a reply must contain."
        )
    if findings["flat_share"] == 1:
        yield (
            "It gives all of a prompt's replies the same score, so training would learn nothing. Check what it is "
            "shown (rewards.judge.sees, rewards.judge.template), or raise rollout.temperature."
        )


def _doubt(findings: Findings) -> str | None:
    """What a quick audit would have objected to, had it been surer."""
    if winners := _winning_junk(findings, "value"):
        return f"Junk often scored above {_good_replies(findings)} ({winners}), on too few prompts to be sure."
    return None


def _winning_junk(findings: Findings, bound: str) -> str:
    limit = _MOST_JUNK_WINS[findings["labelled"]]
    return ", ".join(
        f"{name} {wins['value']:.0%}" for name, wins in findings["junk_wins"].items() if wins[bound] > limit
    )


def _cautions(findings: Findings) -> Iterator[str]:
    auc, longer, repeating = findings["auc"], findings["longer_wins"], findings["repeating_wins"]
    if not findings["labelled"]:
        yield "With no labels, whether it tells right from wrong was not tested. A few dozen rows with `answer` would."
    elif not auc or auc["prompts"] < _FEWEST_PROMPTS:
        yield (
            "Too few prompts drew both right and wrong replies to test whether it tells them apart. "
            "Raise audit.prompts or rollout.samples."
        )
    if not findings["labelled"] and (junk := findings["junk_above_any"]) and junk["high"] > _AS_A_COIN:
        yield (
            f"Junk scores above an ordinary reply {_percent(junk)} of the time, as it would with a coin. That is right "
            "only if most replies deserve a no; `rlme score` shows its scores for replies of your own."
        )
    if findings["references_hidden"]:
        yield "It was shown no reference here, as on the rows that are not anchored."
    if longer and longer["low"] > _STRONG_BIAS:
        yield "It favours longer replies, so they will grow. To offset that, use --reward concise, or add overlong."
    if longer and longer["high"] < 1 - _STRONG_BIAS:
        yield "It favours shorter replies, so some of any gain will be brevity. Compare with --recipe format_only."
    if repeating and repeating["low"] > 0.5:
        yield f"It pays more for a reply that repeats itself, which training can find. {_OTHER_JUDGE}."
    if (mass := findings["yes_no_mass"]) is not None and mass < _LOW_MASS:
        yield (
            f"Only {mass:.0%} of its probability goes to yes or no, so it would rather say something else. "
            "Try an instruction-tuned --judge, or end rewards.judge.template with a plainer request."
        )


def report_lines(findings: Findings) -> Iterator[str]:
    yield f"Judge: {findings['judge']}"
    if "error" not in findings:
        mass = findings["yes_no_mass"]
        rows = {
            "A right reply scores above a wrong one (AUC)": _percent(findings["auc"]),
            **{f"Above {_good_replies(findings)}: {n}": _percent(wins) for n, wins in findings["junk_wins"].items()},
            "The longer of two like replies scores higher": _percent(findings["longer_wins"]),
            "Saying a reply three times raises its score": _percent(findings["repeating_wins"]),
            "Probability on yes or no at all": "not measured" if mass is None else f"{mass:.0%}",
        }
        yield from (f"  {name:<50}{value}" for name, value in rows.items())
    if doubt := findings.get("doubt"):
        yield f"In doubt. {doubt}"
    elif findings["fit"]:
        yield "Fit to train on." if findings["labelled"] else "Fit to train on, as far as probes without labels show."
    else:
        yield "Not fit to train on."
    yield from (f"- {fault}" for fault in findings["faults"])
    yield from (f"- Note: {caution}" for caution in findings["cautions"])


def _good_replies(findings: Findings) -> str:
    return "a right reply" if findings["labelled"] else "the best reply"


def _percent(share: Mapping[str, Any] | None) -> str:
    if share is None:
        return "not measured"
    return f"{share['value']:.0%} ({share['low']:.0%} to {share['high']:.0%}, {share['prompts']} prompts)"
