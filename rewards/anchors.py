"""Chooses the rows whose reference a judge is shown."""

import hashlib

from rlme import Context, Sample, UserError


class Anchors:
    """`share` of all the rows, taken from those with labels. A hash of a row's text decides, so it never changes."""

    def __init__(self, share: float, context: Context) -> None:
        if not 0 <= share <= 1:
            raise UserError(f"rewards.judge.anchor cannot be {share}. Give a share from 0 to 1, such as 0.1.")
        self.share = self._highest_lot = share
        if not share or not (problems := [problem for _, problem in context.problems]):
            return
        lots = sorted(_lot(problem) for problem in problems if problem.answer is not None)
        if not lots:
            raise UserError(
                "rewards.judge.anchor needs answers, and no training row has one. Fill in `answer` for a few rows, "
                "or use --recipe rlme."
            )
        wanted = max(1, round(share * len(problems)))
        self._highest_lot, self.share = lots[:wanted][-1], len(lots[:wanted]) / len(problems)
        if len(lots) < wanted:
            context.warn(
                f"Only {len(lots)} of {len(problems)} training rows have an answer, so {self.share:.1%} are anchored "
                f"and not {share:.0%}. To draw those rows more often, pass --set data.labelled_share={share:g}."
            )

    def reference(self, sample: Sample) -> str | None:
        return sample.answer if self.share and _lot(sample) <= self._highest_lot else None


def _lot(sample: Sample) -> float:
    digest = hashlib.blake2b(repr((sample.context, sample.question)).encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
