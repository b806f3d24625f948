"""Sends a batch of requests to an endpoint: each distinct one once, side by side, and again after a passing fault."""

import hashlib
import json
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

from rlme.config.schema import JudgingConfig
from rlme.core import RlmeError, UserError
from rlme.scoring.endpoint_answers import Answer, Fault
from rlme.scoring.endpoint_client import EndpointClient
from rlme.scoring.ledger import CHARACTERS_PER_TOKEN, Ledger

Body = Mapping[str, Any]

_FIRST_WAIT = 0.5  # seconds; it doubles with each try
_LONGEST_WAIT = 60
_LONGEST_ASKED_WAIT = 600
_FEW_RETRIES = 2  # where more would only delay a refusal, or be paid for
_NOTICEABLE_WAIT = 8
_DOWN_AFTER = 3  # requests in a row that used up their retries
_NO_LOGPROBS = Fault("passing", "an answer without log-probs")


class AccountError(UserError):
    """The server takes no more requests until the user mends their key or their credit."""


class Requests:
    def __init__(
        self, name: str, client: EndpointClient, settings: JudgingConfig, ledger: Ledger, warn: Callable[[str], None]
    ) -> None:
        self._name = name
        self._client = client
        self._settings = settings
        self._ledger = ledger
        self._warn = warn
        self._given_up_in_a_row = 0

    def send_all(self, bodies: Sequence[Body]) -> list[Answer | Fault]:
        hashes = [self._hash(body) for body in bodies]
        distinct = dict(zip(hashes, bodies, strict=True))
        self._given_up_in_a_row = 0
        abandoned = threading.Event()

        def send(body: Body) -> Answer | Fault:
            return self._ledger.answer_to(self._hash(body)) or self._send_with_retries(body, abandoned)

        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            outcomes = dict(zip(distinct, pool.map(send, distinct.values()), strict=True))
        except BaseException as error:
            abandoned.set()
            # Requests under way are paid for, so their answers are awaited and kept, but not at Ctrl-C.
            pool.shutdown(wait=isinstance(error, RlmeError), cancel_futures=True)
            raise
        pool.shutdown()

        faults = [fault for fault in outcomes.values() if isinstance(fault, Fault) and fault.kind != "too_long"]
        for reason in dict.fromkeys(fault.reason.partition(":")[0] for fault in faults):
            self._warn(f"Some requests to the judge {self._name} failed ({reason}), so their samples are left out.")
        return [outcomes[request] for request in hashes]

    def send_trial(self, body: Body) -> Answer | Fault:
        return self._send_with_retries(body, threading.Event(), is_trial=True)

    def account_error(self, fault: Fault) -> AccountError:
        if fault.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return AccountError(
                f"The judge {self._name} refuses the key ({fault.reason}). Put a valid one in "
                f"${self._settings.key_variable}, or name another variable in judging.key_variable."
            )
        return AccountError(
            f"The judge {self._name} says that the account is out of credit ({fault.reason}). Add some."
        )

    def close(self) -> None:
        self._client.close()

    def _send_with_retries(self, body: Body, abandoned: threading.Event, is_trial: bool = False) -> Answer | Fault:
        retries_done = 0
        while True:
            outcome = self._send_once(body, is_trial)
            if isinstance(outcome, Fault) and outcome.kind == "account":
                raise self.account_error(outcome)
            if isinstance(outcome, Answer) or outcome.kind != "passing":
                self._given_up_in_a_row = 0
                return outcome

            if retries_done >= self._retries_for(outcome, is_trial):
                self._given_up_in_a_row += outcome is not _NO_LOGPROBS
                return outcome
            seconds = _seconds_before_retry(outcome, retries_done)
            if seconds >= _NOTICEABLE_WAIT:
                self._warn(f"The judge {self._name} is busy or down at times, and is waited for (judging.retries).")
            if abandoned.wait(seconds):
                return outcome
            retries_done += 1

    def _retries_for(self, fault: Fault, is_trial: bool) -> int:
        if self._given_up_in_a_row >= _DOWN_AFTER:
            return 0  # the rest of the batch need not wait as long again
        if fault is _NO_LOGPROBS or (is_trial and fault.status != HTTPStatus.TOO_MANY_REQUESTS):
            return min(_FEW_RETRIES, self._settings.retries)
        return self._settings.retries

    def _send_once(self, body: Body, is_trial: bool) -> Answer | Fault:
        self._ledger.begin_request()
        outcome = self._client.post_chat(body)
        tokens = (0, 0)
        if isinstance(outcome, Answer):
            prompt = body["messages"][0]["content"]
            tokens = (outcome.input_tokens or _estimate(prompt), outcome.output_tokens or _estimate(outcome.text))
            if body.get("logprobs") and not outcome.logprobs and not is_trial:
                outcome = _NO_LOGPROBS
        self._ledger.end_request(self._hash(body), outcome if isinstance(outcome, Answer) else None, tokens)
        return outcome

    def _hash(self, body: Body) -> str:
        return hashlib.blake2b(json.dumps([self._name, body], sort_keys=True).encode(), digest_size=16).hexdigest()


def _seconds_before_retry(fault: Fault, retries_done: int) -> float:
    """Never sooner than the server asks. The jitter keeps a batch's threads from coming back all at once."""
    backoff = min(_FIRST_WAIT * 2 ** min(retries_done, 32), _LONGEST_WAIT)
    jitter = random.SystemRandom().uniform(1, 1.25)  # a user's reward may rely on the seeded generator
    return max(backoff * jitter, min(fault.wait, _LONGEST_ASKED_WAIT))


def _estimate(text: str) -> int:
    return len(text) // CHARACTERS_PER_TOKEN + 1
