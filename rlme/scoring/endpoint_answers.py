"""Reads an endpoint's response as an answer, or as one of the kinds of fault that real servers have."""

import json
import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, Literal

from rlme.core.text import one_line

# Servers have no common status or code for these, so their words must tell.
_TOO_LONG = re.compile(r"context.(?:length|window|size)|too (?:long|many tokens)|maximum.{0,30}length", re.IGNORECASE)
_NO_CREDIT = re.compile(r"insufficient_quota|your credit balance is too low", re.IGNORECASE)
_FLAGGED = re.compile(r"content.(?:filter|policy|management)|flagged|moderation", re.IGNORECASE)

_BUSY_STATUSES = (408, 409, 425, 429)  # and all from 500 on


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What the model said."""

    text: str = ""
    is_cut_off: bool = False
    logprobs: dict[str, float] = field(default_factory=dict)  # of the likeliest first tokens
    input_tokens: int = 0  # as the server counts them; 0 if it does not
    output_tokens: int = 0


@dataclass(frozen=True)
class Fault:
    """Why a request got no answer.

    passing    the same request may work later
    refused    the server will not take this request, such as one that its filter flags
    too_long   the prompt does not fit in the model's context
    account    no request will work until the user mends their key or their credit
    """

    kind: Literal["passing", "refused", "too_long", "account"]
    reason: str
    status: int = 0  # 0 where there was no response
    wait: float = 0.0  # the seconds for which the server asks to be left alone


def read_response(
    status: int, text: str, headers: Mapping[str, str], without_secrets: Callable[[str], str]
) -> Answer | Fault:
    if status == HTTPStatus.OK:
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            return _read_answer(json.loads(text))
        status = _status_inside(text)
    quote = one_line(without_secrets(text))
    return Fault(_kind_of(status, text), f"HTTP {status}: {quote}", status, _seconds_to_wait(headers))


def _read_answer(body: Any) -> Answer:
    """Raises where the body is anything else, such as an error or a proxy's page."""
    choice = body["choices"][0]
    if body.get("error") or choice.get("error") or choice.get("finish_reason") in ("error", "content_filter"):
        raise ValueError("the model did not finish")

    content = (choice.get("message") or {}).get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
    usage = body.get("usage") or {}
    return Answer(
        text=str(content),
        is_cut_off=choice.get("finish_reason") == "length",
        logprobs=_first_token_logprobs(choice),
        input_tokens=int(usage.get("prompt_tokens") or 0),
        output_tokens=int(usage.get("completion_tokens") or 0),
    )


def _first_token_logprobs(choice: Any) -> dict[str, float]:
    try:
        # In rising order, so that of two tokens with the same text the likelier is kept.
        entries = sorted(choice["logprobs"]["content"][0]["top_logprobs"], key=lambda entry: entry["logprob"])
        return {entry["token"]: float(entry["logprob"]) for entry in entries}
    except (LookupError, TypeError, ValueError):
        return {}


def _status_inside(text: str) -> int:
    """A gateway that has sent its 200 already puts the real status in the body."""
    code = re.search(r'"code":\s*"?([45]\d\d)\b', text)
    return int(code[1]) if code else HTTPStatus.OK.value


def _kind_of(status: int, text: str) -> Literal["passing", "refused", "too_long", "account"]:
    has_no_credit = _NO_CREDIT.search(text) and not _FLAGGED.search(text)  # a filter may quote the prompt
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED) or has_no_credit:
        return "account"
    if status in _BUSY_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "passing"
    if _FLAGGED.search(text):
        return "refused"
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or _TOO_LONG.search(text):
        return "too_long"
    return "passing" if status == HTTPStatus.OK else "refused"


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date."""
    asked = headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = float(asked)
        return seconds if math.isfinite(seconds) else 0.0
    with suppress(ValueError):
        return parsedate_to_datetime(asked).timestamp() - time.time()
    return 0.0
