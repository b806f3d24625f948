"""Shares of pairs that a judge orders one way, with their intervals."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, pvariance
from typing import Any

_Z = 1.96


def win_share(pairs: Iterable[tuple[float, float]]) -> float | None:
    """How often the first of a pair is the higher; a tie counts half. Over right and wrong replies, the AUC."""
    wins = [0.5 if math.isclose(first, second, rel_tol=1e-4) else float(first > second) for first, second in pairs]
    return fmean(wins) if wins else None


def estimate(shares: Sequence[float | None]) -> dict[str, Any] | None:
    """The mean of the prompts' shares, with a 95% interval. Prompts are the units, since their pairs are related.

    It is Wilson's interval, at the number of coin tosses that would be as noisy. That counts two further prompts, at 0
    and at 1, so that a few prompts that all agree do not give a certainty.
    """
    known = [share for share in shares if share is not None]
    if not known:
        return None
    mean, padded = fmean(known), [*known, 0, 1]
    tosses = len(known) * fmean(padded) * (1 - fmean(padded)) / pvariance(padded)
    centre = (mean + _Z**2 / (2 * tosses)) / (1 + _Z**2 / tosses)
    reach = _Z * math.sqrt(mean * (1 - mean) / tosses + _Z**2 / (4 * tosses**2)) / (1 + _Z**2 / tosses)
    return {"value": mean, "low": max(0.0, centre - reach), "high": min(1.0, centre + reach), "prompts": len(known)}
