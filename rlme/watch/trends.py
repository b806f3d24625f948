"""Tells a real change in a run's figures from their noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

_EARLIER_SIZES = (1, 2, 4, 8, 16)
_RECENT_SIZES = (1, 2, 4, 8)  # the short ones catch a crash, the long ones a slide
_STANDARD_ERRORS = 3
_SMALLEST_FALL = 0.2  # in standard deviations of one reply's score: about 5 points at an accuracy of 0.93
_SMOOTHING = 3


@dataclass(frozen=True)
class Reading:
    """A monitor's scores at one step, or pooled over the steps from `first` to `last`."""

    first: int
    last: int
    mean: float
    variance: float
    count: int


@dataclass(frozen=True)
class Change:
    first: int  # the steps of the earlier stretch
    last: int
    before: float
    since: int  # the first step of the recent one
    now: float


def find_fall(readings: Sequence[Reading]) -> Change | None:
    """The clearest fall from an earlier stretch of readings to the latest ones, if it is beyond their noise.

    The best of many stretches is high by luck, so it is first lowered by about as much as luck could have raised it.
    """
    stretches = [_pool(readings[end - size : end]) for size in _EARLIER_SIZES for end in range(size, len(readings))]
    if not stretches:
        return None
    luck = math.sqrt(2 * math.log(len(stretches))) + 0.6

    def evidence(before: Reading, now: Reading) -> float:
        gap = before.mean - now.mean
        # Of both stretches' scores together, so that it is not zero where each is all right or all wrong.
        deviation = math.sqrt((before.variance + now.variance) / 2 + gap**2 / 4)
        if gap <= 0 or gap < _SMALLEST_FALL * deviation:
            return 0
        return (gap / deviation - luck / math.sqrt(before.count)) * math.sqrt(now.count)

    recent = [_pool(readings[-size:]) for size in _RECENT_SIZES if size < len(readings)]
    pairs = [(before, now) for now in recent for before in stretches if before.last < now.first]
    before, now = max(pairs, key=lambda pair: evidence(*pair))
    if evidence(before, now) <= _STANDARD_ERRORS:
        return None
    return Change(before.first, before.last, before.mean, now.first, now.mean)


def find_rise(values: Mapping[int, float], level: float, rise: float) -> Change | None:
    """Whether the last few steps' mean has reached `level`, from `rise` or more below at its lowest."""
    steps = list(values)
    windows = [steps[end - _SMOOTHING : end] for end in range(_SMOOTHING, len(steps) + 1)]
    means = [fmean(values[step] for step in window) for window in windows]
    if not means or means[-1] < level or means[-1] - min(means) < rise:
        return None
    lowest = windows[means.index(min(means))]
    return Change(lowest[0], lowest[-1], min(means), windows[-1][0], means[-1])


def reward_over(change: Change, rewards: Mapping[int, float]) -> tuple[float, float, bool] | None:
    """The trained reward around each of the change's two stretches, and whether it fell beyond its noise."""
    reach = _SMOOTHING - 1
    # The weights that are read at a step draw the next step's samples.
    before = [rewards[step] for step in range(change.first - reach, change.last + reach + 1) if step in rewards]
    now = [rewards[step] for step in rewards if step >= change.since - reach]
    if not before or not now:
        return None
    error = math.sqrt(sum(stdev(side) ** 2 / len(side) for side in (before, now) if len(side) > 1))
    return fmean(before), fmean(now), fmean(now) < fmean(before) - _STANDARD_ERRORS * error


def _pool(readings: Sequence[Reading]) -> Reading:
    count = sum(reading.count for reading in readings)
    mean = sum(reading.mean * reading.count for reading in readings) / count
    variance = sum((reading.variance + (reading.mean - mean) ** 2) * reading.count for reading in readings) / count
    return Reading(readings[0].first, readings[-1].last, mean, variance, count)
