"""Lifts plain functions to rewards: those of one sample, and those that TRL calls with a batch."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from rlme.config import Config
from rlme.core import Context, Group, Reward, RlmeError, Sample, Score, UserError, first_line
from rlme.scoring.registry import check_options

_FROM_TRL = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_FORMS = {None: "text, or conversations if it fails on text", False: "text", True: "conversations"}
_ERRORS_OF_FORM = (TypeError, AttributeError, IndexError)
_NAMES_OF_THE_ANSWER = ("answer", "solution", "ground_truth")


@dataclass(frozen=True)
class Failure(Score):
    value: float = math.nan
    reason: str = ""


def lift(name: str, function: Callable[..., Any], options: Mapping[str, Any], config: Config) -> Reward:
    takes_batch = {"completions", "completion_ids", "prompts"} & inspect.signature(function).parameters.keys()
    reward = TrlReward(name, function, options, config.steps) if takes_batch else SampleReward(name, function, options)
    reward.name, reward.timeout = name, config.cluster.timeout
    return reward


class _FunctionReward(Reward):
    labels = "optional"
    name: str
    timeout: float
    _loop: asyncio.AbstractEventLoop | None = None

    def _wait_for(self, results: list[Any]) -> list[Any]:
        """Awaits, side by side, the results of an async function. An exception comes back as a value."""
        if not any(map(inspect.isawaitable, results)):
            return results

        async def finish(result: Any) -> Any:
            return await result if inspect.isawaitable(result) else result

        async def finish_all() -> list[Any]:
            return await asyncio.gather(*map(finish, results), return_exceptions=True)

        # One loop for the whole run, since clients bind to theirs; in a thread, since a notebook runs its own.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()
        try:
            return asyncio.run_coroutine_threadsafe(finish_all(), self._loop).result(self.timeout)
        except TimeoutError:
            raise RlmeError(
                f"The reward {self.name} did not finish scoring within {self.timeout:g} seconds. If it is slow and "
                "not stuck, raise cluster.timeout."
            ) from None

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(timeout=5)
            if not self._loop.is_running():
                self._loop.close()
            self._loop = None


def _attempt(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except Exception as error:
        return error


def _regroup(values: Sequence[Any], groups: Sequence[Group]) -> list[list[Any]]:
    for value in values:
        if isinstance(value, RlmeError):
            raise value
    scores = (Failure(reason=first_line(value)) if isinstance(value, Exception) else value for value in values)
    return [[next(scores) for _ in group] for group in groups]


class SampleReward(_FunctionReward):
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.options = check_options(name, function, options, skip=1)
        try:
            inspect.signature(function).bind(None, **self.options)
        except TypeError as error:
            raise UserError(
                f"The reward {name} cannot be called with one sample ({error}). Write it as `def {name}(sample)` or "
                f"`def {name}(completions, **columns)`, and set any further arguments under rewards.{name}."
            ) from None

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        results = [_attempt(self.function, sample, **self.options) for group in groups for sample in group]
        return _regroup(self._wait_for(results), groups)


class TrlReward(_FunctionReward):
    """TRL passes text or conversations, as its dataset has them. A function that fails on one is given the other."""

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any], steps: int) -> None:
        options = dict(options)
        self.conversational: bool | None = options.pop("conversational", None)
        if not isinstance(self.conversational, bool | None):
            raise UserError(f"rewards.{name}.conversational cannot be {self.conversational!r}. Give true or false.")
        self.function, self.options = function, check_options(name, function, options)
        self.parameters = inspect.signature(function).parameters
        self.takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.form, self.steps, self.batches = _FORMS[self.conversational], steps, 0

    def describe(self) -> str:
        return f"called as TRL would, with {self.form}"

    def start(self, context: Context) -> None:
        problems = [problem for _, problem in context.problems]
        if self.conversational is None and any(isinstance(problem.row.get("prompt"), list) for problem in problems):
            self.conversational, self.form = True, _FORMS[True]
        given = _FROM_TRL | self.options.keys() | _columns(problems).keys()
        for key, parameter in self.parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if problems and is_named and parameter.default is parameter.empty and key not in given:
                raise UserError(
                    f"The reward {self.name} needs `{key}`, but the data has no such column. Add the column, or set "
                    f"rewards.{self.name}.{key}."
                )

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        samples = [sample for group in groups for sample in group]
        logged: dict[str, float] = {}
        for conversational in (False, True) if self.conversational is None else (self.conversational,):
            (result,) = self._wait_for([_attempt(self.function, **self._arguments(samples, conversational, logged))])
            if not isinstance(result, _ERRORS_OF_FORM):
                break
        self.batches += 1
        if isinstance(result, Exception):
            return _regroup([result] * len(samples), groups)
        self.conversational = conversational
        if not hasattr(result, "__len__") or len(result) != len(samples):
            raise UserError(f"The reward {self.name} must return a list with a number or None for each completion.")
        return _regroup([None if value is None else Score(value, logged) for value in result], groups)

    def state(self) -> Any:
        return [self.batches, self.conversational]

    def restore(self, state: Any) -> None:
        self.batches, self.conversational = state

    def _arguments(self, samples: list[Sample], conversational: bool, logged: dict[str, float]) -> dict[str, Any]:
        def form(role: str, text: str) -> Any:
            return [{"role": role, "content": text}] if conversational else text

        def prompt(sample: Sample) -> Any:
            if conversational and isinstance(messages := sample.row.get("prompt"), list):
                return messages
            return form("user", "\n".join(filter(None, (sample.context, sample.question))))

        arguments = _columns(samples) | {
            "prompts": [prompt(sample) for sample in samples],
            "completions": [form("assistant", sample.text) for sample in samples],
            "completion_ids": [list(sample.tokens) for sample in samples],
            "trainer_state": SimpleNamespace(global_step=self.batches, max_steps=self.steps),
            "log_metric": logged.__setitem__,
            "log_extra": lambda column, values: None,
            **self.options,
        }
        return {key: value for key, value in arguments.items() if self.takes_all or key in self.parameters}


def _columns(samples: Sequence[Sample]) -> dict[str, Any]:
    """The rows' own columns, and the reference under each usual name that they lack."""
    names = dict.fromkeys(str(name) for sample in samples for name in sample.row)
    answers = [sample.answer for sample in samples]
    aliases = dict.fromkeys(_NAMES_OF_THE_ANSWER, answers) if any(answers) else {}
    return aliases | {name: [sample.row.get(name) for sample in samples] for name in names}
