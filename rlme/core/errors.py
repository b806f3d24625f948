"""The errors that the command line shows as one message, with no traceback."""

import difflib
from collections.abc import Iterable

OVERFLOW_ADVICE = "Lower learner.learning_rate. If the model runs in float16, --set model.dtype=float32."


class RlmeError(Exception):
    """A run cannot go on, for a reason that the message explains."""


class UserError(RlmeError):
    """A mistake in the input. The message names the cause and the fix.

    raise rlme.UserError("rewards.mine.limit cannot be -1. Give 0 or more.")
    """


def suggest(name: str, valid_names: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or all of them if none is near."""
    choices = sorted(valid_names)
    if not choices:
        return "There are none."
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    kind = type(error).__name__
    return f"{kind}: {lines[0]}" if lines else kind


def describe_path_error(error: OSError) -> str:
    return f"Cannot use {error.filename}: {error.strerror}. Check that path and its permissions."
