"""Measures how much of a reply is stock wording, which the model also gives to other prompts."""

from collections.abc import Sequence

_PHRASE_CHARACTERS = 12  # about three words; counted in characters, since not every script has spaces
_FREE_CHARACTERS = 30  # a shared opening or a short answer may be just what is wanted
_MOST_COMPARED = 128  # so that the work grows with the batch, and not with its square


def stock_shares(prompts: Sequence[str], replies: Sequence[str]) -> list[float]:
    """For each reply, the largest share of it that any one reply to another prompt also says."""
    phrases = [_phrases(reply) for reply in replies]
    stride = 1 + len(replies) // _MOST_COMPARED
    compared = list(zip(prompts, phrases, strict=True))[::stride]

    def share(prompt: str, reply: str, said: set[str]) -> float:
        in_common = [len(said & other) for other_prompt, other in compared if other_prompt != prompt]
        shared_characters = max(in_common, default=0) + _PHRASE_CHARACTERS - 1
        return max(0, shared_characters - _FREE_CHARACTERS) / max(1, len(reply))

    return list(map(share, prompts, replies, phrases))


def _phrases(text: str) -> set[str]:
    return {text[start : start + _PHRASE_CHARACTERS] for start in range(len(text) - _PHRASE_CHARACTERS + 1)}
