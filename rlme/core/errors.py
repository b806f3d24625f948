"""Errors that are shown as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class RlmeError(Exception):
    """A run cannot go on, for a reason that the message explains."""


class UserError(RlmeError):
    """A mistake in the input. The message names the cause and the fix."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence with the valid name nearest to `name`, or with all of them where none is near."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
