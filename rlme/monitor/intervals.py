"""Puts 95% intervals on means, and tests whether a figure changed on the same problems.

The audit, the verdict, `rlme eval` and `rlme compare` all take their statistics from here:

    of_values([3.0, 4.0, 5.0]).text(1)         # "4.0 (1.5 to 6.5)"
    of_shares([1.0, 0.0, 1.0, 1.0]).text(2)    # "0.75 (0.30 to 0.95)"
    paired([0.0] * 10, [1.0] * 10).rose        # True
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, pvariance, stdev
from typing import Any, NamedTuple

_Z_95 = 1.96  # 95% of a normal distribution lies within this many standard deviations
_Z_BEYOND_NOISE = 2.58  # chance passes it, in a given direction, once in 200 times

# The z of n pairs is at most sqrt(n), so with fewer pairs no change can be beyond noise.
FEWEST_PAIRS = math.ceil(_Z_BEYOND_NOISE**2)

# Rounding differs with a batch's make-up. Scores this close, relative to their size, are equal.
ROUNDING_TOLERANCE = 1e-4

_NEARLY_NORMAL = 1000  # with more degrees of freedom, Student's distribution is taken to be normal
_QUANTILE_BRACKET = (1.9, 13)  # Student's quantile lies between 1.96 and 12.71


class Interval(NamedTuple):
    """A figure, with the bounds of its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_known(self) -> bool:
        """Whether the bounds are finite. Those of a single value are not."""
        return math.isfinite(self.high - self.low)

    def minus(self, other: "Interval") -> "Interval":
        """Subtract an independent figure. The margins add as squares (Newcombe's method)."""
        difference = self.value - other.value
        margin_below = math.hypot(self.value - self.low, other.high - other.value)
        margin_above = math.hypot(self.high - self.value, other.value - other.low)
        return Interval(difference, difference - margin_below, difference + margin_above)

    def at_least(self, floor: float) -> "Interval":
        """Raise the lower bound to `floor`, for a figure such as a length, which cannot be less."""
        if not self.is_known:
            return self
        return self._replace(low=max(floor, self.low))

    def text(self, places: int) -> str:
        """Write it to this many decimal places, as in "0.50 (0.25 to 0.75)"."""
        style = f"z.{places}f"  # "z" writes -0.00 as 0.00
        if not self.is_known:
            return f"{self.value:{style}}"
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"


@dataclass(frozen=True)
class Paired:
    """How one figure changed, over problems that were measured both before and after."""

    before: float  # the mean over those problems
    after: float
    difference: Interval
    count: int
    # The statistic of the test that flips the sign of each problem's change at random.
    # For values of 0 and 1, that is McNemar's test.
    z: float

    @property
    def rose(self) -> bool:
        """Whether the figure rose by more than noise explains."""
        return self.z >= _Z_BEYOND_NOISE

    @property
    def fell(self) -> bool:
        """Whether the figure fell by more than noise explains."""
        return self.z <= -_Z_BEYOND_NOISE

    def describe(self) -> str:
        """Write it as "went from 0.20 to 0.50 (+0.30, 95% interval +0.10 to +0.50)"."""
        details = f"{self.difference.value:+.2f}"
        if self.difference.is_known:
            details += f", 95% interval {self.difference.low:+.2f} to {self.difference.high:+.2f}"
        return f"went from {self.before:.2f} to {self.after:.2f} ({details})"


def paired(before: Sequence[float | None], after: Sequence[float | None]) -> Paired | None:
    """Compare two measurements, problem by problem. Return None where no problem has both."""
    old_values = []
    new_values = []
    changes = []
    for old, new in zip(before, after, strict=True):
        if old is None or new is None:
            continue
        old_values.append(old)
        new_values.append(new)
        is_unchanged = math.isclose(old, new, rel_tol=ROUNDING_TOLERANCE)
        changes.append(0.0 if is_unchanged else new - old)
    if not changes:
        return None

    # With the signs flipped at random, this is the standard deviation of the changes' sum.
    deviation_by_chance = math.hypot(*changes)
    return Paired(
        before=fmean(old_values),
        after=fmean(new_values),
        difference=of_values(changes),
        count=len(changes),
        z=sum(changes) / (deviation_by_chance or 1),
    )


def as_json(figures: Mapping[str, Interval]) -> dict[str, Any]:
    """Lay out figures for JSON: each value by its name, and the known bounds under `intervals`."""
    values = {}
    bounds = {}
    for name, figure in figures.items():
        values[name] = figure.value
        if figure.is_known:
            bounds[name] = [figure.low, figure.high]
    return {**values, "intervals": bounds}


def are_shares(values: Sequence[float]) -> bool:
    return min(values) >= 0 and max(values) <= 1


def wilson(share: float, tosses: float) -> Interval:
    """Give a share of coin tosses Wilson's interval. The number of tosses need not be whole."""
    z_squared = _Z_95**2
    shrinkage = 1 + z_squared / tosses
    centre = (share + z_squared / (2 * tosses)) / shrinkage
    variance = share * (1 - share) / tosses + z_squared / (4 * tosses**2)
    margin = _Z_95 * math.sqrt(variance) / shrinkage
    return Interval(share, max(0.0, centre - margin), min(1.0, centre + margin))


def of_shares(shares: Sequence[float]) -> Interval:
    """Give the mean of some shares an interval that stays between 0 and 1.

    It is Wilson's interval, at the number of coin tosses that would be as noisy as these shares.
    """
    # Two further shares, at 0 and at 1, keep a few that all agree from giving a certainty.
    padded = [*shares, 0, 1]
    padded_mean = fmean(padded)
    tosses = len(shares) * padded_mean * (1 - padded_mean) / pvariance(padded)
    return wilson(fmean(shares), tosses)


def of_values(values: Sequence[float]) -> Interval:
    """Give the mean of some values Student's interval. That of a single value is endless."""
    mean = fmean(values)
    count = len(values)
    margin = math.inf
    if count > 1:
        margin = _student_quantile(count - 1) * stdev(values) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


@cache
def _student_quantile(degrees_of_freedom: int) -> float:
    """Find the t for which Student's distribution has 95% of its mass between -t and t."""
    if degrees_of_freedom > _NEARLY_NORMAL:
        return _Z_95

    # Not scipy's `stdtrit`: transformers imports scipy wherever it is installed, which slows the
    # start of every process that loads a model. mpmath comes with torch.
    import mpmath

    def excess_in_tails(t: float) -> float:
        x = degrees_of_freedom / (degrees_of_freedom + t * t)
        mass_in_tails = mpmath.betainc(degrees_of_freedom / 2, 0.5, 0, x, regularized=True)
        return mass_in_tails - 0.05

    root = mpmath.findroot(excess_in_tails, _QUANTILE_BRACKET, solver="bisect", verify=False)
    return float(root)
