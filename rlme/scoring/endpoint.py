"""A judge's model behind an OpenAI-compatible endpoint, which is named as MODEL@URL.

`RewardContext.model` gives an `Endpoint` to a reward that asks for such a name, and the reward uses
it as it would any other `LanguageModel`. This file words the requests. The other parts are:

    endpoint_requests   sends a batch of them: the cache, the retries and the waiting
    endpoint_client     sends one
    endpoint_answers    reads a response as an answer or a fault
    ledger              counts requests and tokens, and keeps the answers
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

from rlme.answers.reasoning import split_reasoning
from rlme.config.schema import JudgingConfig
from rlme.core import UserError
from rlme.scoring.endpoint_answers import Answer, Fault
from rlme.scoring.endpoint_client import EndpointClient, split_name
from rlme.scoring.endpoint_requests import Requests
from rlme.scoring.ledger import Ledger

_TOP_TOKENS = 20  # the most that OpenAI's API and vLLM's defaults allow
_TRIAL_PROMPT = "Answer yes or no: is this a question?"
_TRIAL_TOKENS = 16

# The server's tokenizer is unknown here, so whatever looks like a common control token is broken
# up. This matches the opening bracket of such tokens as <|im_end|>, </s>, <bos> and [INST].
_CONTROL_TOKEN_START = re.compile(
    r"<(?=[|｜]|/?s>|[be]os>|(?:start|end)_of_turn>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)


class Endpoint:
    """Has a model on a server write, or reads the log-probs of short replies from it.

    The server reports only the likeliest first tokens, so a reply must be one token to be found.
    Making one sends a trial request, so that a wrong URL or key is refused before any model loads.

    Example:
        judge = Endpoint("my-judge@http://127.0.0.1:8000/v1", config.judging, ledger, print)
        judge.logprobs(["Is Paris in France?"], ["Yes", "No"])  # [[-0.02, -4.1]]
    """

    def __init__(self, name: str, settings: JudgingConfig, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self.name = name
        self._settings = settings
        self._warn = warn
        self._model, url = split_name(name)
        self._requests = Requests(name, EndpointClient(url, settings), settings, ledger, warn)
        # OpenAI's reasoning models take no temperature, and have another name for the limit.
        self._takes_temperature = True
        self._limit_field = "max_completion_tokens" if "max_completion_tokens" in settings.body else "max_tokens"
        self.has_logprobs = self._try_out()

    def count_tokens(self, text: str) -> int:
        """Take every text for one token, since the server's tokenizer is unknown here."""
        return 1

    def room(self, prompt: str) -> int:
        """Set no limit, since only the server can tell that a prompt is too long."""
        return sys.maxsize

    def logprobs(self, prompts: Sequence[str], replies: Sequence[str]) -> list[list[float] | None]:
        if not self.has_logprobs:
            raise UserError(f"The judge {self.name} returns no log-probs. Use a server and a model that do.")
        results: list[list[float] | None] = []
        for outcome in self._requests.send_all([self._logprobs_body(prompt) for prompt in prompts]):
            if isinstance(outcome, Answer):
                results.append([outcome.logprobs.get(reply, -math.inf) for reply in replies])
            else:
                results.append(None if outcome.kind == "too_long" else [math.nan] * len(replies))
        return results

    def write(self, prompts: Sequence[str], max_tokens: int) -> list[str | None]:
        results: list[str | None] = []
        for outcome in self._requests.send_all([self._writing_body(prompt, max_tokens) for prompt in prompts]):
            if isinstance(outcome, Fault):
                results.append(None if outcome.kind == "too_long" else "")
            elif outcome.is_cut_off:
                is_overridden = self._limit_field in self._settings.body
                setting = f"judging.body.{self._limit_field}" if is_overridden else "rewards.judge.max_tokens"
                self._warn(f"The judge {self.name} is cut off before some verdicts. Raise {setting}, in a new run.")
                results.append("")
            else:
                results.append(split_reasoning(outcome.text).reply)
        return results

    def most_output_tokens(self, max_tokens: int) -> int:
        """`max_tokens`, unless judging.body sets another limit."""
        return self._body("", max_tokens, temperature=0)[self._limit_field]

    def close(self) -> None:
        self._requests.close()

    def _logprobs_body(self, prompt: str) -> dict[str, Any]:
        # Some servers report log-probs after the temperature.
        return {"logprobs": True, "top_logprobs": _TOP_TOKENS} | self._body(prompt, max_tokens=1, temperature=1)

    def _writing_body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        body = self._body(prompt, max_tokens, temperature=0)
        return {field: value for field, value in body.items() if field not in ("logprobs", "top_logprobs")}

    def _body(self, prompt: str, max_tokens: int, temperature: float) -> dict[str, Any]:
        message = {"role": "user", "content": _CONTROL_TOKEN_START.sub(r"\g<0> ", prompt)}
        body = {"model": self._model, "messages": [message], self._limit_field: max_tokens}
        if self._takes_temperature:
            body["temperature"] = temperature
        return body | self._settings.body

    # The trial.

    def _try_out(self) -> bool:
        """Find whether the server gives log-probs, and refuse one that does not answer at all."""
        first = self._trial(lambda: self._logprobs_body(_TRIAL_PROMPT))
        if isinstance(first, Answer) and first.logprobs:
            return True

        if isinstance(first, Fault) and first.status == HTTPStatus.TOO_MANY_REQUESTS:
            raise self._refusal(first)

        second = self._trial(lambda: self._writing_body(_TRIAL_PROMPT, _TRIAL_TOKENS))
        if isinstance(second, Fault):
            raise self._refusal(second)
        if isinstance(first, Fault):
            self._warn(
                f"The judge {self.name} refuses a request for log-probs ({first.reason}), so it writes its "
                "verdicts. If it only allows fewer, --set judging.body.top_logprobs=5."
            )
        return False

    def _trial(self, make_body: Callable[[], dict[str, Any]]) -> Answer | Fault:
        """Send a request, and again without any field of ours that the server complains of."""
        while True:
            outcome = self._requests.send_trial(make_body())
            if isinstance(outcome, Answer):
                return outcome
            if not outcome.status:
                raise UserError(
                    f"The judge {self.name} cannot be reached ({outcome.reason}). Start it, or mend the URL."
                )
            if "max_completion_tokens" in outcome.reason and self._limit_field == "max_tokens":
                self._limit_field = "max_completion_tokens"
            elif "temperature" in outcome.reason and self._takes_temperature:
                self._takes_temperature = False
            else:
                return outcome

    def _refusal(self, fault: Fault) -> UserError:
        if fault.kind == "passing":
            return UserError(f"The judge {self.name} cannot be reached ({fault.reason}). Try again, or mend the URL.")
        if fault.status == HTTPStatus.FORBIDDEN:  # no filter would flag the trial prompt
            return self._requests.account_error(fault)
        return UserError(
            f"The judge {self.name} answers {fault.reason}. Check the model's name, judging.body, and that "
            "the URL ends where /chat/completions would follow, usually in /v1."
        )
