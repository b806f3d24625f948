"""Ranks the replies of many groups by comparing two at a time, for `Pairwise`.

Each group is merge-sorted, which takes at most n log2(n) comparisons and is exact for a consistent
judge. A sort is a generator that yields the pair that it needs next. So all the groups' sorts go
on side by side, and their comparisons reach the judge in batches.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence

Pair = tuple[int, int, int]  # a group's index, and those of two of its replies
Tiers = list[list[int]]  # replies that tie, from the best to the worst
Sort = Generator[tuple[int, int], float, Tiers]

_TIE = 1e-6  # a smaller margin is rounding


def rank_side_by_side(
    groups: Sequence[Sequence[str]], compare: Callable[[Sequence[Pair]], Sequence[float]]
) -> list[list[float]]:
    """For each reply, the share of the others in its group that rank below it. A tie counts half.

    `compare` gives each pair a margin, which is above 0 where its first reply is the better. A
    margin of NaN takes both replies out of the ranking, and their shares are NaN.
    """
    sorts = {index: _sort(_equal_texts_together(group)) for index, group in enumerate(groups)}
    margins: dict[int, float | None] = dict.fromkeys(sorts)  # None starts a generator
    rankings = {}
    while margins:
        pairs = []
        for index, margin in margins.items():
            try:
                pairs.append((index, *(next(sorts[index]) if margin is None else sorts[index].send(margin))))
            except StopIteration as finished:
                rankings[index] = finished.value
        waiting = [index for index, _, _ in pairs]
        margins = dict(zip(waiting, compare(pairs) if pairs else [], strict=True))
    return [_shares(rankings[index], len(group)) for index, group in enumerate(groups)]


def _equal_texts_together(texts: Sequence[str]) -> Tiers:
    indices_by_text = defaultdict(list)
    for index, text in enumerate(texts):
        indices_by_text[text].append(index)
    return list(indices_by_text.values())


def _sort(tiers: Tiers) -> Sort:
    if len(tiers) < 2:
        return tiers
    middle = len(tiers) // 2
    left = yield from _sort(tiers[:middle])
    right = yield from _sort(tiers[middle:])

    merged = []
    while left and right:
        margin = yield left[0][0], right[0][0]
        if math.isnan(margin):
            del left[0], right[0]
        elif margin > _TIE:
            merged.append(left.pop(0))
        elif margin < -_TIE:
            merged.append(right.pop(0))
        else:
            merged.append(left.pop(0) + right.pop(0))
    return merged + left + right


def _shares(tiers: Tiers, size: int) -> list[float]:
    shares = [math.nan] * size
    ranked = sum(map(len, tiers))
    if ranked < 2:
        return shares
    below = ranked
    for tier in tiers:
        below -= len(tier)
        for index in tier:
            shares[index] = (below + (len(tier) - 1) / 2) / (ranked - 1)
    return shares
