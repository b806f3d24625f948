"""Tells a thinking model's reasoning from its reply.

`Sample.reasoning` and `Sample.reply` come from here, so that every reward divides a text alike.
"""

import re
from typing import NamedTuple

_NAMES = "(?:seed:)?(?:think|thinking|reasoning|thought|scratchpad)"
_TAG_PAIRS = [
    (f"<{_NAMES}>", f"</{_NAMES}>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    ("◁think▷", "◁/think▷"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
]

# gpt-oss and Muse write several messages, each under a heading that names its channel or its reader:
#
#     <|channel|>analysis<|message|>Perhaps 6?<|end|><|start|>assistant<|channel|>final<|message|>It is 7.
#
# The heading of the message to the user closes the reasoning. Any other heading opens it, even one
# that is cut off.
_START = r"(?:<\|end\|>|<\|eom\|>)?<\|start\|>(?:assistant)?"
_READER = r" ?to=[\w.]+"
_REST_OF_HEADING = r"(?:[ \w.=]|<\|constrain\|>){0,80}<\|message\|>"
_REPLY_HEADING = rf"(?:{_START})?(?:<\|channel\|>final\b{_REST_OF_HEADING}| ?to=user<\|message\|>)"
_OTHER_HEADING = rf"{_START}|(?:{_READER})?(?:<\|channel\|>(?:{_REST_OF_HEADING})?|<\|message\|>)"
_CHANNEL_PAIRS = [
    (_OTHER_HEADING, _REPLY_HEADING),
    (r"<\|channel>(?:thought)?", r"<channel\|>"),  # Gemma 4
    (r"<\|content_thinking\|>|<\|message_model\|>", r"<\|content_text\|>"),  # Inkling
]


def _compile(pairs: list[tuple[str, str]]) -> re.Pattern[str]:
    openings, closings = zip(*pairs, strict=True)
    return re.compile(f"{'|'.join(closings)}|(?P<opening>{'|'.join(openings)})", re.IGNORECASE)


REASONING_TAG = _compile(_TAG_PAIRS + _CHANNEL_PAIRS)
CHANNEL_TAG = _compile(_CHANNEL_PAIRS)
_LONGEST_TAG = 128  # characters


class Parts(NamedTuple):
    reasoning: str
    reply: str


def split_reasoning(text: str, *, starts_inside: bool = False) -> Parts:
    """Divide what a model wrote. A block that never closes takes all the rest of the text.

    `starts_inside` says that the prompt has opened a block already, as R1's chat template does.

    >>> split_reasoning("<think>Perhaps 6?</think> It is 7.")
    Parts(reasoning='Perhaps 6?', reply='It is 7.')
    >>> split_reasoning("Perhaps 7, but", starts_inside=True)
    Parts(reasoning='Perhaps 7, but', reply='')
    """
    if not starts_inside and not REASONING_TAG.search(text):
        return Parts("", text)

    reasoning: list[str] = []
    reply: list[str] = []
    is_inside = starts_inside
    is_in_channel = False
    position = 0
    for tag in REASONING_TAG.finditer(text):
        is_channel_tag = bool(CHANNEL_TAG.fullmatch(tag[0]))
        if is_in_channel and not is_channel_tag:
            continue  # the reasoning only mentions a tag, as it will where the prompt asks for <think>
        (reasoning if is_inside else reply).append(text[position : tag.start()])
        if not is_inside and not tag["opening"]:
            # A block closes that was not seen to open, so all until now was in it.
            reasoning += reply
            reply = []
        is_inside = bool(tag["opening"])
        is_in_channel = is_inside and is_channel_tag
        position = tag.end()
    (reasoning if is_inside else reply).append(text[position:])
    return Parts("\n".join(reasoning).strip(), "\n".join(reply).strip())


def opens_reasoning(prompt: str, opening: str = "") -> bool:
    """Whether a model that goes on from `prompt` and then `opening` is inside a reasoning block.

    Of the prompt only the end counts, since a user's turn may well mention a tag.
    """
    if tags := list(REASONING_TAG.finditer(opening)):
        return bool(tags[-1]["opening"])
    return bool(final_opening_tag(prompt))


def final_opening_tag(prompt: str) -> str:
    """The tag with which a prompt ends, if that opens a block. Otherwise it is empty."""
    end = prompt.rstrip()[-_LONGEST_TAG:]
    for tag in REASONING_TAG.finditer(end):
        if tag["opening"] and tag.end() == len(end):
            return tag["opening"]
    return ""
