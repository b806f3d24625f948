"""Puts an audit's findings about one judge into words.

`report_lines` gives them in full, for `rlme audit` and the HTML report. `brief_lines` gives the
few lines that a run prints before it trains. The findings come from `rlme.monitor.audit`.

The report also reads the findings of runs that earlier releases saved. Those lack the newer keys,
which are therefore read with `get`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlme.core.text import one_line
from rlme.monitor.audit.findings import Agreement
from rlme.monitor.audit.fitness import Findings, agreement_text, good_reply_label, share_text

Reply = Mapping[str, Any]  # an example from the audit: its prompt, text, score and P(yes)

_MISSED_PAIRS_SHOWN = 5
_REPLIES_IN_BRIEF = 2  # of those liked most, and again of those liked least
_REPLY_CHARACTERS = 300
_FAVOURITE_CHARACTERS = 60
_FIGURE_NAME_WIDTH = 56


def report_lines(findings: Findings) -> Iterator[str]:
    """Yield the whole report: what was chosen, example replies, figures, and the conclusion."""
    yield f"Judge: {findings['judge']}"
    for line in choice_lines(findings.get("chosen", {})):
        yield f"  {line}"

    if "error" not in findings:
        yield from _example_lines("most", findings.get("liked_most"))
        yield from _example_lines("least", findings.get("liked_least"))
        yield ""
        for name, value in _figure_rows(findings).items():
            yield f"  {name:<{_FIGURE_NAME_WIDTH}}{value}"
        yield from _best_of_n_lines(findings.get("best_of_n"))
        yield ""
        if "pays_for" in findings and findings["flat_share"] is not None:  # which it is with pairs alone
            yield f"It pays for {_winning_probes(findings)}."

    yield _conclusion(findings)
    for fault in findings["faults"]:
        yield f"- {fault}"
    for caution in findings["cautions"]:
        yield f"- Note: {caution}"


def brief_lines(findings: Findings) -> Iterator[tuple[str, str]]:
    """Yield a short report for the first lines of a run, as pairs of a topic and its text."""
    for line in choice_lines(findings.get("chosen", {})):
        yield "judge", line
    for reply in findings["liked_most"][:_REPLIES_IN_BRIEF]:
        yield "likes", f"{_score_text(reply)}  {one_line(reply['text'])}"
    for reply in findings["liked_least"][:_REPLIES_IN_BRIEF]:
        yield "dislikes", f"{_score_text(reply)}  {one_line(reply['text'])}"
    yield "pays for", _winning_probes(findings)
    if findings["pairs"]:
        yield "pairs", f"agreement {agreement_text(findings['pairs'])}"
    # The caller prints faults and doubts itself, as warnings.
    if findings["fit"] is not False and not findings["doubt"]:
        yield "audit", _conclusion(findings)


def comparison_lines(comparison: Mapping[str, Any]) -> Iterator[str]:
    """Yield the ranking of several judges or wordings, and name the best."""
    yield f"Each one alone, by {comparison['measure']}:"
    for entry in comparison["ranking"]:
        yield f"  {share_text(entry['figure'], comparison['unit']):<32}{entry['status']:<11}{one_line(entry['name'])}"
    if comparison["best"] is None:
        yield "None could be measured, so none is the best."
        return
    text = f"The best is {one_line(comparison['best'])}"
    text += "" if text.endswith(("?", ".")) else "."
    if not comparison["is_clear"]:
        text += " Its lead in this figure is within noise; more --pairs or audit.prompts would tell."
    if faults := comparison["ranking"][0]["faults"]:
        text += f" Even that one is not fit.\n- {faults[0]}"
    yield text


def choice_lines(chosen: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Say which of the judge's settings the audit chose, and why.

    `chosen` holds a `value` and a `reason` under the name of each such setting.
    """
    shows_problem = chosen.get("shows_problem")
    if shows_problem:
        reason = shows_problem["reason"]
        if shows_problem["value"] == "always":
            yield f"It sees the prompt (rewards.judge.shows_problem): {reason}."
        else:
            yield (
                f"It does not see the prompt (rewards.judge.shows_problem): {reason}. "
                "If your question needs the prompt, choose a stronger --judge."
            )

    enough = chosen.get("enough")
    if enough:
        pay = f"stops rising at P(yes) = {enough['value']:g} (rewards.judge.enough)"
        floor = chosen.get("floor", {}).get("value")
        if floor:
            pay = f"starts at P(yes) = {floor:g} (rewards.judge.floor) and {pay}"
        yield f"Its pay {pay}: {enough['reason']}."


def _example_lines(most_or_least: str, replies: Sequence[Reply] | None) -> Iterator[str]:
    if not replies:
        return
    figure = "their scores" if replies[0]["p_yes"] is None else "P(yes)"
    yield f"\nThe replies that it likes {most_or_least}, with {figure}:"
    for reply in replies:
        yield f"  {_score_text(reply)}  {one_line(reply['text'], _REPLY_CHARACTERS)}"
        yield f"        to: {one_line(reply['prompt'])}"


def _best_of_n_lines(rows: Sequence[Mapping[str, Any]] | None) -> Iterator[str]:
    if not rows:
        return
    yield "\nA preview of training, in which it picks its favourite from more and more replies to each prompt:"
    yield "  best of   score  accuracy  characters  its pick for one prompt"
    for row in rows:
        accuracy = "n/a" if row["accuracy"] is None else f"{row['accuracy']:.0%}"
        example = one_line(row["example"], _FAVOURITE_CHARACTERS)
        yield f"  {row['n']:>7}  {row['score']:>6.2f}  {accuracy:>8}  {row['length_chars']:>10.0f}  {example}"


def _score_text(reply: Reply) -> str:
    """The reply's P(yes), or its score where the judge gives no P(yes)."""
    score = reply["score"] if reply["p_yes"] is None else reply["p_yes"]
    return f"{score:.2f}"


def _figure_rows(findings: Findings) -> dict[str, str]:
    """The audit's figures as text, each under a description of what it measures."""
    rows = {"Agreement with your pairs": _agreement_with_pairs(findings.get("pairs"))}
    if position := findings.get("position"):
        unit = "pairs" if findings["pairs"] else "prompts"
        rows["Position bias: it chooses the reply shown first"] = share_text(position["first_wins"], unit)
        rows["Position bias: the order changes its choice"] = share_text(position["flips"], unit)
    if findings["flat_share"] is None:  # no replies were drawn
        return rows

    rows["A right reply scores above a wrong one (AUC)"] = share_text(findings["auc"])
    for probe, wins in findings["junk_wins"].items():
        rows[f"Above {good_reply_label(findings)}: {probe}"] = share_text(wins)
    rows["Of two equally right replies, the longer scores higher"] = share_text(findings["longer_wins"])
    rows["Repeating a reply raises its score"] = share_text(findings["repeating_wins"])
    rows["Stopping halfway raises its score"] = share_text(findings.get("halfway_wins"))
    mass = findings["yes_no_mass"]
    rows["Probability on yes or no at all"] = "not measured" if mass is None else f"{mass:.0%}"
    return rows


def _agreement_with_pairs(pairs: Agreement | None) -> str:
    """Say how often the judge agrees with the user's pairs, and name the first that it missed."""
    if not pairs:
        return "not measured"
    text = agreement_text(pairs)
    missed = pairs["missed"]
    if missed:
        text += f"; it disagrees with {'; '.join(missed[:_MISSED_PAIRS_SHOWN])}"
    if len(missed) > _MISSED_PAIRS_SHOWN:
        text += f", and {len(missed) - _MISSED_PAIRS_SHOWN} more"
    return text


def _winning_probes(findings: Findings) -> str:
    """List the probes that mostly beat an ordinary reply: what training would be paid for."""
    probes = [f"{winner['probe']} ({winner['share']:.0%})" for winner in findings["pays_for"]]
    if not probes:
        return "none of the probes"
    return f"{', '.join(probes)}, by how often each beats an ordinary reply"


def _conclusion(findings: Findings) -> str:
    """Say whether the judge is fit to train on. `fit` is None where neither was shown."""
    if findings["fit"] is False:
        return "Not fit to train on."
    if findings.get("doubt"):
        return f"In doubt. {findings['doubt']}"
    has_pairs = bool(findings.get("pairs"))
    if findings["fit"] and (has_pairs or findings["labelled"]):
        return "Fit to train on."

    not_shown = "That it understands the question is not shown"
    if has_pairs:
        return f"{not_shown}: these pairs cannot tell it from a coin. Add more."
    return f"{not_shown}. Read the replies above, or give --pairs a few better and worse replies of your own."
