"""Describes the findings: what an audit has learned about one judge.

They are a plain dict, since they are saved as JSON: in run.json under `audit.judges`, and by
`rlme audit --json`. So their keys must not change. Those of an older run may lack some.

The audit's caller says which judge it was:

    judge               a description of it
    references_hidden   whether it is anchored, and so was tested without its references
    chosen              from `calibrate`: a `value` and a `reason` for each option that it settled

`examine` measures the figures. A `Share` is None, or left out of a dict of them, where no prompt
could measure it:

    own_question        the user's question to the judge; "" where it is asked about correctness
    auc                 Share: how often a right reply scores above a wrong one
    pairs               Agreement with the user's pairs, or None
    labelled            whether there are labels, and they bear on the judge's question
    junk_wins           a Share by probe: how often it beats a good reply, which is a right one
                        where `labelled`, and otherwise the best
    junk_wins_with_on_task
                        the same with on_task added to each score, for the probes that won too
                        often; only where there are some, and on_task is trained on
    above_ordinary      a Share by probe: how often it beats an ordinary reply, good or not
    junk_above_any      Share: the same, over all of `probes.JUNK` together
    longer_wins         Share: how often the longer of two equally right replies scores higher
    repeating_wins      Share: how often saying a reply twice raises its score
    halfway_wins        Share: how often a reply scores higher when it stops halfway
    position            for a pairwise judge, two Shares: `first_wins`, how often it chooses the reply
                        that it sees first, and `flips`, how often the order changes its choice
    failed_share        the share of the replies, or of those in the pairs, on which it gave no verdict
    failure             why, for the last of them
    flat_share          the share of prompts whose replies all got the same score
    liked_most          the top few replies, each with its `prompt`, `text`, `score` and `p_yes`
    liked_least         the bottom few, the lowest first
    yes_no_mass         the judge's mean probability of answering yes or no at all, or None
    error               in place of all these figures: why the judge could not be measured

`rlme audit` adds `best_of_n`, with a row for each `n`. It holds the mean `score`, `accuracy` and
`length_chars` of the judge's favourite among n replies; whether that accuracy `has_fallen` beyond
noise from a smaller n; and the favourite for the first prompt, as an `example`.

`judge_fitness` draws the conclusions:

    fit                 True; False where there is a fault; None where neither is shown
    status              the same in words: "fit", "not fit" or "not shown"
    faults              sentences that say why it is not fit
    doubt               a sentence about a fault that a quick audit was not sure of, or None
    cautions            sentences about what is worth knowing, but is no fault
    pays_for            each `probe` that mostly beats an ordinary reply, with that `share`

Beside the judges' findings, a report has a `comparison` where there are several judges or wordings:

    measure             what they are ranked by, in words
    unit                what it is counted over: pairs or prompts
    ranking             from the best down, each one's `name`, `status`, `faults` and `figure`, a Share
    best                the first one's name, or None if none could be measured
    is_clear            whether its interval lies above the second's
"""

from collections.abc import Mapping
from typing import Any, TypedDict

Findings = Mapping[str, Any]


class Share(TypedDict):
    """How often the judge orders two kinds of reply one way: a mean over prompts."""

    value: float
    low: float  # the bounds of its 95% interval
    high: float
    prompts: int


class Agreement(TypedDict):
    """How often the judge prefers the reply that the user chose."""

    count: int  # the pairs of which it scored both replies
    agreement: float
    low: float  # the bounds of its 95% interval
    high: float
    missed: list[str]  # where to find each pair that it got wrong, or scored as a tie
