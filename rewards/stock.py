"""Measures how much of a reply is stock wording, which the model also gives to other prompts."""

from collections import Counter, defaultdict
from collections.abc import Sequence

_PHRASE_CHARACTERS = 12  # about three words; counted in characters, since not every script has spaces
_FREE_CHARACTERS = 30  # a shared opening or a short answer may be just what is wanted


def stock_shares(prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """For each reply, the largest share of it that any one reply to another prompt also says."""
    phrases = [_phrases(reply) for reply in replies]
    said_by = defaultdict(list)
    for index, said in enumerate(phrases):
        for phrase in said:
            said_by[phrase].append(index)

    def share(prompt: str, reply: str, said: set[str]) -> float:
        in_common = Counter(index for phrase in said for index in said_by[phrase] if prompts[index] != prompt)
        shared_characters = max(in_common.values(), default=0) + _PHRASE_CHARACTERS - 1
        return max(0, shared_characters - _FREE_CHARACTERS) / max(1, len(reply))

    return list(map(share, prompts, replies, phrases))


def _phrases(text: str) -> set[str]:
    return {text[start : start + _PHRASE_CHARACTERS] for start in range(len(text) - _PHRASE_CHARACTERS + 1)}
