"""Sets a run's held-out replies from before and after training side by side.

The verdict measures how they changed. `rlme review` shows them to a person, whose answers are
read back here.

    replies = BeforeAndAfter.of(Run("runs/polite"))
    length = replies.change(lambda reply: len(reply["text"]))
    print(length.before, length.after, length.rose)
"""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlme.monitor.episode_metrics import shown_text
from rlme.monitor.intervals import Paired, paired
from rlme.store.folder import RunFolder

Reply = Mapping[str, Any]  # a line of eval_rollouts.jsonl; signs.py lists its fields
ReviewKey = tuple[str, str, str]  # a prompt, the untrained model's reply, and the trained one's

# A person's answers to "Which is better?"
AFTER = "after"
BEFORE = "before"
SAME = "same"

_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class BeforeAndAfter:
    """The replies of a run's first evaluation and of its last, both in the order of the prompts."""

    before: list[Reply]
    after: list[Reply]

    @classmethod
    def of(cls, run: RunFolder) -> "BeforeAndAfter":
        """Read them from a run. Both lists are empty where it has not made two like evaluations."""
        replies = run.eval_rollouts
        last_step = max((reply["step"] for reply in replies), default=0)
        before: list[Reply] = [reply for reply in replies if reply["step"] == 0]
        after: list[Reply] = [reply for reply in replies if reply["step"] == last_step]
        if last_step == 0 or len(before) != len(after):
            return cls([], [])
        return cls(before, after)

    @property
    def pairs(self) -> list[tuple[Reply, Reply]]:
        return list(zip(self.before, self.after, strict=True))

    @property
    def changed(self) -> list[tuple[Reply, Reply]]:
        """The pairs whose two replies differ. A row that is held out twice counts once."""
        pairs_by_key = {}
        for old, new in self.pairs:
            if shown_text(old).strip() != shown_text(new).strip():
                pairs_by_key[review_key(old, new)] = (old, new)
        return list(pairs_by_key.values())

    @property
    def examples(self) -> list[tuple[Reply, Reply]]:
        """The few pairs that a verdict shows. They are drawn at random, never for their scores."""
        pairs = self.pairs
        return random.Random(0).sample(pairs, min(_EXAMPLE_COUNT, len(pairs)))

    @property
    def example_texts(self) -> list[dict[str, str]]:
        """Those pairs as run.json holds them."""
        return [
            {"prompt": question_of(new), "before": shown_text(old, brief=True), "after": shown_text(new, brief=True)}
            for old, new in self.examples
        ]

    def of_dataset(self, name: str) -> "BeforeAndAfter":
        """The replies to one dataset of a mix."""
        before = [reply for reply in self.before if reply["data"] == name]
        return BeforeAndAfter(before, [reply for reply in self.after if reply["data"] == name])

    def preference(self, run: RunFolder) -> Paired | None:
        """Compare how often a person chose the untrained model's reply, and the trained one's."""
        answers = self.answers(run).values()
        chose_untrained = [float(answer == BEFORE) for answer in answers]
        chose_trained = [float(answer == AFTER) for answer in answers]
        return paired(chose_untrained, chose_trained)

    def change(self, read: Callable[[Reply], float | None]) -> Paired | None:
        """Measure how a figure changed in training. `read` takes that figure from one reply."""
        before = [read(reply) for reply in self.before]
        after = [read(reply) for reply in self.after]
        return paired(before, after)

    def answers(self, run: RunFolder) -> dict[ReviewKey, str]:
        """Read which reply of each pair a person chose in `rlme review`: AFTER, BEFORE or SAME.

        Answers about replies that further training has replaced no longer count.
        """
        current_keys = {review_key(old, new) for old, new in self.changed}
        answers = {}
        for review in run.reviews:
            key = (review["prompt"], review[BEFORE], review[AFTER])
            if key in current_keys:
                answers[key] = review["better"]
        return answers


def review_key(old: Reply, new: Reply) -> ReviewKey:
    """Identify a pair by its texts, so that a person's answer can be matched to it."""
    return old["prompt"], shown_text(old), shown_text(new)


def question_of(reply: Reply) -> str:
    """Give the user's own words: any context, then the question.

    A run that did not log them has only the whole prompt.
    """
    context = reply.get("context")
    question = reply.get("question", reply["prompt"])
    return "\n".join(part for part in (context, question) if part)
