"""The verdict on a run of `rlme sft`: whether its loss on the held-out replies fell, row by row."""

from typing import Any

from rlme.monitor.before_and_after import BeforeAndAfter
from rlme.monitor.intervals import FEWEST_PAIRS, paired
from rlme.store.folder import RunFolder

_ADVICE = {
    "better": "Read its replies with `rlme chat`. Then pass it to `rlme train --model`, or `rlme export` it.",
    "unchanged": "Train on with --resume and more --steps, or raise learner.learning_rate in a new run.",
    "worse": "Train for fewer steps, on more rows, or with a lower learner.learning_rate.",
    "unknown": "Train with more held-out rows: pass --eval-data, or give more --data and raise eval.size.",
}


def supervised_verdict(run: RunFolder) -> dict[str, Any]:
    """It has the keys of any run's verdict. With no reward, nothing can be gamed."""
    evals = run.evals
    replies = BeforeAndAfter.of(run)
    loss = paired(evals[0]["losses"], evals[-1]["losses"]) if len(evals) > 1 else None
    preference = replies.preference(run)

    if preference and (preference.rose or preference.fell):
        outcome, side = ("better", "trained") if preference.rose else ("worse", "untrained")
        reason = f"In a blind review you preferred the {side} model."
    elif not loss or loss.count < FEWEST_PAIRS:
        outcome, reason = "unknown", f"{loss.count if loss else 0} rows were held out, and a gain needs {FEWEST_PAIRS}."
    elif loss.fell:
        outcome, reason = "better", "The model finds the held-out replies likelier than it did."
    elif loss.rose:
        outcome, reason = "worse", "The model finds the held-out replies less likely than it did."
    else:
        outcome, reason = "unchanged", "The held-out loss did not move beyond its noise."

    reasons = [reason]
    if loss:
        reasons.append(f"A held-out row's loss for a token {loss.describe()}, on {loss.count} rows.")
        lowest = min(evals, key=lambda line: line["loss"])
        since_lowest = paired(lowest["losses"], evals[-1]["losses"])
        if since_lowest and since_lowest.rose and lowest["step"]:
            kept = " Those weights are in best/." if run.best else ""
            reasons.append(f"It was lowest at step {lowest['step']}, and has risen since: the model overfits.{kept}")
    return {"outcome": outcome, "reasons": reasons, "advice": _ADVICE[outcome], "examples": replies.example_texts}
