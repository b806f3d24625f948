"""Tells a real change in a run's figures, from step to step, from their noise.

The alarms ask whether a monitor has fallen (`find_fall`), whether a bad habit has grown
(`find_rise`), and what the trained reward did meanwhile (`reward_over`). The verdict asks whether
the trained reward rose over the whole run (`has_risen`).

    untrained = Reading(step=0, mean=1.0, variance=0.0, count=40)
    trained = Reading(step=5, mean=0.0, variance=0.0, count=40)
    find_fall([untrained, trained])    # Change(first=0, last=0, before=1.0, since=5, now=0.0)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist, fmean, median, pstdev
from typing import NamedTuple

import numpy

from rlme.monitor.intervals import are_shares, paired

# The sizes, in readings, of the stretches that are compared.
_EARLIER_SIZES = (1, 2, 4, 8, 16)
_RECENT_SIZES = (1, 2, 4, 8)  # the short ones catch a crash, the long ones a slide

# How many standard errors put a change beyond noise. A fall in the trained reward needs more,
# since a gamed reward that is called unstable gets the wrong advice.
_STANDARD_ERRORS = 3
_STANDARD_ERRORS_OF_REWARD = 4

# In standard deviations of one reply's score: about 5 points at an accuracy of 0.93.
_SMALLEST_FALL = 0.2
_LUCK_MARGIN = 0.6  # in standard errors, added to what the luckiest stretch is expected to gain
_SMALLEST_PAIRED_FALL = 0.05  # of a share; for other scores, a tenth of their standard deviation
_FALSE_FALLS = 0.005  # how often chance may pass for a fall, at one reading
_EPSILON = 1e-9  # keeps a division safe where all scores are equal

_SMOOTHING_STEPS = 3  # a figure that is logged at every step is averaged over this many
# The median distance between two draws of normal noise whose standard deviation is 1.
_MEDIAN_JUMP_OF_UNIT_NOISE = 0.954


@dataclass(frozen=True)
class Reading:
    """A monitor's scores at one step."""

    step: int
    mean: float
    variance: float
    count: int
    scores: Sequence[float | None] = ()  # by problem; the logs of earlier releases lack them


@dataclass(frozen=True)
class Change:
    """How a figure moved from an earlier stretch of steps to a recent one."""

    first_step: int  # of the earlier stretch
    last_step: int
    before: float  # the figure's mean over it
    since: int  # the first step of the recent stretch, which runs to the present
    now: float  # the figure's mean over that


class RewardTrend(NamedTuple):
    """What the trained reward did while another figure changed."""

    before: float
    now: float
    fell: bool  # beyond its noise

    @property
    def rose_or_is_fixed(self) -> bool:
        """A reward that ranks a group's replies has the same mean at every step, however they change."""
        return self.now > self.before - _EPSILON


@dataclass(frozen=True)
class _Stretches:
    """The pooled scores of many stretches of readings. Each array has an entry for each stretch."""

    starts: numpy.ndarray  # the index of its first reading
    ends: numpy.ndarray  # one past the index of its last
    count: numpy.ndarray
    mean: numpy.ndarray
    variance: numpy.ndarray


def find_fall(readings: Sequence[Reading]) -> Change | None:
    """Find the clearest fall from earlier readings to the latest ones, if it is beyond noise."""
    if len(readings) < 2:
        return None
    return _find_paired_fall(readings) or _find_fall_of_means(readings)


def _find_paired_fall(readings: Sequence[Reading]) -> Change | None:
    """Compare the latest reading with the best one, problem by problem.

    Most problems keep their score from one reading to the next, and those add no noise. So this
    sees a much smaller fall than the means alone can show. Of 200 problems, 16 lost and 2 gained is a
    fall of 7 points with z = -14 / sqrt(18) = -3.3, where the two means are 1.5 standard errors apart.
    """
    latest = readings[-1]
    if not latest.scores or any(len(reading.scores) != len(latest.scores) for reading in readings):
        return None
    best = max(readings, key=lambda reading: reading.mean)
    change = paired(best.scores, latest.scores)
    if change is None or not change.fell:
        return None
    known = [score for score in (*best.scores, *latest.scores) if score is not None]
    scale = 1 if are_shares(known) else 2 * pstdev(known)
    if change.before - change.after < _SMALLEST_PAIRED_FALL * scale - _EPSILON:
        return None

    # The best of many readings is high by luck, but readings that differ on few problems are nearly
    # one. So they count by how far the scores moved through them, in units of this fall's own move.
    contenders = [reading for reading in readings if reading.mean >= latest.mean]
    path = sum(_squared_distance(*neighbours) for neighbours in pairwise(contenders))
    distinct_readings = 1 + max(1, path / _squared_distance(best, latest))
    comparisons = distinct_readings * (distinct_readings - 1) / 2
    if change.z > NormalDist().inv_cdf(_FALSE_FALLS / comparisons):
        return None
    return Change(first_step=best.step, last_step=best.step, before=change.before, since=latest.step, now=change.after)


def _squared_distance(one: Reading, other: Reading) -> float:
    """For scores of 0 and 1, the number of problems on which two readings differ."""
    pairs = zip(one.scores, other.scores, strict=True)
    return sum((first - second) ** 2 for first, second in pairs if first is not None and second is not None)


def _find_fall_of_means(readings: Sequence[Reading]) -> Change | None:
    """Compare stretches of readings by their means, which also finds a slow slide among noisy readings."""
    earlier = _earlier_stretches(readings)
    recent = _recent_stretches(readings)
    evidence = _evidence_of_fall(earlier, recent)
    if evidence.max() <= _STANDARD_ERRORS:
        return None

    row, column = numpy.unravel_index(evidence.argmax(), evidence.shape)
    return Change(
        first_step=readings[earlier.starts[column]].step,
        last_step=readings[earlier.ends[column] - 1].step,
        before=float(earlier.mean[column]),
        since=readings[recent.starts[row, 0]].step,
        now=float(recent.mean[row, 0]),
    )


def find_rise(values: Mapping[int, float], level: float, rise: float) -> Change | None:
    """Find whether a figure has reached `level`, from a low point at least `rise` below it now.

    `values` holds the figure by step. It is smoothed over a few steps first.
    """
    steps = list(values)
    windows = []
    means = []
    for end in range(_SMOOTHING_STEPS, len(steps) + 1):
        window = steps[end - _SMOOTHING_STEPS : end]
        windows.append(window)
        means.append(fmean(values[step] for step in window))
    if not means:
        return None

    lowest = min(means)
    now = means[-1]
    if now < level or now - lowest < rise:
        return None
    lowest_window = windows[means.index(lowest)]
    return Change(
        first_step=lowest_window[0],
        last_step=lowest_window[-1],
        before=lowest,
        since=windows[-1][0],
        now=now,
    )


def has_risen(rewards: Sequence[float]) -> bool:
    """Whether the last third of the steps earned more than the first, beyond a step's noise."""
    third = len(rewards) // 3
    if third < _SMOOTHING_STEPS:
        return False
    gain = fmean(rewards[-third:]) - fmean(rewards[:third])
    # Noise is read from the jumps between steps, since the rewards' spread would count a quick rise as noise.
    # Their median will not do: it is zero where most steps earn nothing.
    step_variance = fmean((following - previous) ** 2 for previous, following in pairwise(rewards)) / 2
    standard_error = math.sqrt(2 * step_variance / third)
    return gain > _STANDARD_ERRORS * standard_error


def reward_over(change: Change, rewards: Mapping[int, float]) -> RewardTrend | None:
    """Compare the trained reward around a change's earlier stretch with the reward now.

    `rewards` holds it by step. Return None where too few steps have one.
    """
    # The stretch is widened, since the weights read at one step draw the next step's samples.
    widening = _SMOOTHING_STEPS - 1
    first = change.first_step - widening
    last = change.last_step + widening
    earlier = [rewards[step] for step in range(first, last + 1) if step in rewards]
    ever_since = [reward for step, reward in rewards.items() if step >= first]
    if not earlier or len(ever_since) < 2:
        return None
    recent = ever_since[-_SMOOTHING_STEPS:]

    before = fmean(earlier)
    now = fmean(recent)
    standard_error = _noise_of(ever_since) * math.sqrt(1 / len(earlier) + 1 / len(recent))
    fell = now < before - _STANDARD_ERRORS_OF_REWARD * standard_error - _EPSILON
    return RewardTrend(before, now, fell)


def _noise_of(rewards: Sequence[float]) -> float:
    """Estimate the standard deviation of one step's reward, from the jumps between neighbours.

    The rewards' spread would count a fall itself as noise.
    """
    jumps = [abs(following - previous) for previous, following in pairwise(rewards)]
    return median(jumps) / _MEDIAN_JUMP_OF_UNIT_NOISE


def _earlier_stretches(readings: Sequence[Reading]) -> _Stretches:
    """Pool every stretch that ends before the latest reading. The arrays are rows."""
    starts = []
    ends = []
    for size in _EARLIER_SIZES:
        for end in range(size, len(readings)):
            starts.append(end - size)
            ends.append(end)
    return _pool(readings, numpy.array(starts), numpy.array(ends))


def _recent_stretches(readings: Sequence[Reading]) -> _Stretches:
    """Pool the stretches that end with the latest reading. The arrays are columns."""
    end = len(readings)
    starts = numpy.array([end - size for size in _RECENT_SIZES if size < end]).reshape(-1, 1)
    return _pool(readings, starts, numpy.full_like(starts, end))


def _pool(readings: Sequence[Reading], starts: numpy.ndarray, ends: numpy.ndarray) -> _Stretches:
    """Summarise all the scores behind `readings[start:end]`, for each start and its end."""

    def sum_by_stretch(values: numpy.ndarray) -> numpy.ndarray:
        running_sum = numpy.concatenate(([0], values.cumsum()))
        return running_sum[ends] - running_sum[starts]

    counts = numpy.array([reading.count for reading in readings])
    means = numpy.array([reading.mean for reading in readings])
    variances = numpy.array([reading.variance for reading in readings])

    count = sum_by_stretch(counts)
    mean = sum_by_stretch(counts * means) / count
    mean_square = sum_by_stretch(counts * (variances + means**2)) / count
    return _Stretches(starts, ends, count, mean, variance=numpy.maximum(0, mean_square - mean**2))


def _evidence_of_fall(earlier: _Stretches, recent: _Stretches) -> numpy.ndarray:
    """Measure in standard errors how far each recent stretch lies below each earlier one.

    The result has a row for each recent stretch, and a column for each earlier one.
    """
    gap = earlier.mean - recent.mean
    # The deviation is that of both stretches' scores together, so that it is not zero where each
    # is all right or all wrong.
    deviation = numpy.sqrt((earlier.variance + recent.variance) / 2 + gap**2 / 4)
    fall = gap / (deviation + _EPSILON)

    # The best of many stretches is high by luck, so each is lowered by about as much as luck
    # could have raised it. The largest of n normal draws is near sqrt(2 ln n).
    luck = math.sqrt(2 * math.log(len(earlier.starts))) + _LUCK_MARGIN
    evidence = (fall - luck / numpy.sqrt(earlier.count)) * numpy.sqrt(recent.count)

    overlaps = earlier.ends > recent.starts
    evidence[overlaps | (fall < _SMALLEST_FALL)] = 0
    return evidence
