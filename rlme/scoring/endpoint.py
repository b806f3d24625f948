"""A judge's model behind an OpenAI-compatible endpoint, named as MODEL@URL."""

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from rlme.config.schema import JudgingConfig
from rlme.core import UserError

_TOP_TOKENS = 20  # the most that OpenAI's API and vLLM's defaults allow
_PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504)
_LONGEST_WAIT = 60
_TOO_LONG = re.compile(r"context.(?:length|window|size)|too (?:long|many tokens)|maximum.{0,30}length", re.IGNORECASE)
# The server's tokenizer is unknown here, so whatever looks like a common control token is broken up.
_CONTROL_TOKEN = re.compile(r"<(?=[|｜]|/?s>|[be]os>|(?:start|end)_of_turn>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])")


class _Unreachable(Exception):
    """The endpoint gave no usable answer, even after retries."""


class _Unanswered(UserError):
    """The endpoint refused this prompt, or gave no log-probs for it."""


class Endpoint:
    """It reports only the likeliest first tokens, so a reply must be one token to be found."""

    def __init__(self, name: str, settings: JudgingConfig, warn: Callable[[str], None]) -> None:
        self.name, self.settings, self.warn = name, settings, warn
        self.model, self.url = _parse(name)
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError(f"${settings.key_variable} holds spaces or unusual characters. Put only the key in it.")
        retry = Retry(
            settings.retries,
            allowed_methods=None,
            status_forcelist=_PASSING_STATUSES,
            backoff_factor=0.5,
            backoff_max=_LONGEST_WAIT,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )
        self._session = requests.Session()
        self._session.mount(self.url, HTTPAdapter(max_retries=retry, pool_maxsize=settings.concurrency))
        try:
            self._first_tokens("Answer yes or no: is this a question?")
        except _Unreachable as error:
            raise UserError(f"The judge {name} cannot be reached ({error}). Start it, or mend the URL.") from None

    def count_tokens(self, text: str) -> int:
        return 1

    def room(self, prompt: str) -> int:
        return sys.maxsize

    def logprobs(self, prompts: Sequence[str], replies: Sequence[str]) -> list[list[float] | None]:
        def ask(prompt: str) -> list[float] | None:
            try:
                found = self._first_tokens(prompt)
            except _Unreachable as error:
                failures.append(str(error))
                return [math.nan] * len(replies)
            except _Unanswered:
                # It answered the first request, so the reply is the likely cause, as with a content filter.
                self.warn(f"The judge {self.name} gives no verdict on some replies, so they get its lowest score.")
                found = {}
            return None if found is None else [found.get(reply, -math.inf) for reply in replies]

        failures: list[str] = []
        distinct = list(dict.fromkeys(prompts))
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            results = dict(zip(distinct, pool.map(ask, distinct), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failures:
            self.warn(f"Some requests to the judge {self.name} failed ({failures[0]}), so their samples are left out.")
        return [results[prompt] for prompt in prompts]

    def close(self) -> None:
        self._session.close()

    def _first_tokens(self, prompt: str) -> dict[str, float] | None:
        """None where the prompt is too long."""
        request: dict[str, Any] = {
            "model": self.model,
            "messages": [{"role": "user", "content": _CONTROL_TOKEN.sub(r"\g<0> ", prompt)}],
            "max_tokens": 1,
            "temperature": 1,  # some servers report log-probs after the temperature
            "logprobs": True,
            "top_logprobs": _TOP_TOKENS,
        }
        try:
            response = self._session.post(
                f"{self.url}/chat/completions",
                json=request,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=self.settings.timeout,
                allow_redirects=False,  # the key and the replies go to the named host only
            )
        except requests.RequestException as error:
            is_slow = "timed out" in str(error).lower()
            raise _Unreachable("no answer within judging.timeout" if is_slow else "no connection") from None
        status = response.status_code
        if status in (401, 403):
            raise UserError(
                f"The judge {self.name} refuses the key (HTTP {status}). Put a valid one in "
                f"${self.settings.key_variable}, or name another variable in judging.key_variable."
            )
        if status in _PASSING_STATUSES:
            raise _Unreachable(f"HTTP {status}")
        if status == 413 or (status == 400 and _TOO_LONG.search(response.text)):
            return None
        if status != 200:
            # A server may quote the key in its message.
            said = " ".join((response.text.replace(self._key, "<key>") if self._key else response.text).split())[:200]
            raise (_Unanswered if status in (400, 422) else UserError)(
                f"The judge {self.name} answers HTTP {status} ({said}). Check the model's name, and that the URL "
                "ends where /chat/completions would follow, usually in /v1."
            )
        try:
            top = response.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            return {entry["token"]: float(entry["logprob"]) for entry in sorted(top, key=lambda e: e["logprob"])}
        except (LookupError, TypeError, ValueError):
            raise _Unanswered(
                f"The judge {self.name} returns no log-probs. Use a server and a model that do."
            ) from None


def _parse(name: str) -> tuple[str, str]:
    found = re.fullmatch(r"(.+?)@(https?://\S+)", name)
    try:
        url = urlsplit(found[2]) if found else None
    except ValueError:
        url = None
    # The name is not quoted: it may hold a secret.
    if not found or not url or not url.hostname:
        raise UserError("Name a judge behind an endpoint as MODEL@URL, such as my-judge@http://127.0.0.1:8000/v1.")
    if "@" in url.netloc or url.query:
        raise UserError(
            "A judge's URL is saved in the run folder, so it cannot hold a password or a query. Put the key in the "
            "environment variable that judging.key_variable names."
        )
    return found[1], found[2].rstrip("/").removesuffix("/chat/completions")
