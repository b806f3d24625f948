"""Shares work out evenly."""

from collections.abc import Sequence


def balance(loads: Sequence[int], workers: int) -> list[list[int]]:
    """Each worker's indices, in order. The heaviest item goes first, each to the worker with the least so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    totals = [0] * workers
    for index in sorted(range(len(loads)), key=lambda index: -loads[index]):
        lightest = totals.index(min(totals))
        shares[lightest].append(index)
        totals[lightest] += loads[index]
    return [sorted(share) for share in shares]
