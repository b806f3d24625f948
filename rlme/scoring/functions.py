"""Turns a plain function into a `BaseReward`.

`RewardContext` calls `lift` on any reward that is a function. It may be async, and it has one of
three forms:

    def short(sample):                     # called for each sample
        return len(sample.text) < 100

    def short(completions, **columns):     # called once for a batch, as TRL would
        return [len(text) < 100 for text in completions]

    def short(data_source, solution_str, ground_truth, extra_info):    # for each sample, as verl would
        return len(solution_str) < 100
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

from rlme.config import Config
from rlme.core import BaseReward, Group, RlmeError, Sample, Score, UserError, first_line
from rlme.data.cells import parse_structure
from rlme.scoring.calling import Caller
from rlme.scoring.registry import check_options

# A function that has one of these parameters takes a batch.
_BATCH_PARAMETERS = {"prompts", "completions", "completion_ids"}
_TRL_ARGUMENTS = _BATCH_PARAMETERS | {"trainer_state", "log_extra", "log_metric", "environments"}
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
# What a function raises when it expects text and gets conversations, or the other way round.
_WRONG_FORM_ERRORS = (TypeError, AttributeError, IndexError)
_ANSWER_COLUMNS = ("answer", "solution", "ground_truth")


@dataclass(frozen=True)
class Failure(Score):
    """Takes the place of a score that a reward failed to give, and says why."""

    value: float = math.nan


def lift(name: str, function: Callable[..., Any], options: Mapping[str, Any], config: Config) -> BaseReward:
    """Wrap a function in the reward that suits its parameters. `options` are further arguments."""
    parameters = inspect.signature(function).parameters
    timeout = config.cluster.timeout
    if _BATCH_PARAMETERS & parameters.keys():
        return TrlReward(name, function, options, timeout, config.steps)
    if "solution_str" in parameters and len(parameters) > 1:
        return VerlReward(name, function, options, timeout)
    return SampleReward(name, function, options, timeout)


class _FunctionReward(BaseReward):
    """Holds what all the forms share."""

    labels = "optional"

    def __init__(self, name: str, function: Callable[..., Any], timeout: float) -> None:
        self.name = name
        self.function = function
        self.caller = Caller(name, timeout)

    def close(self) -> None:
        self.caller.close()


class SampleReward(_FunctionReward):
    """Calls a function once for each sample, as `function(sample, **options)`."""

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(name, function, timeout)
        self.options = check_options(name, function, options, skip=1)
        try:
            inspect.signature(function).bind(None, **self.options)
        except TypeError as error:
            raise UserError(
                f"The reward {name} cannot be called with one sample ({error}). Write it as "
                f"`def {name}(sample)` or `def {name}(completions, **columns)`, and set any "
                f"further arguments under rewards.{name}."
            ) from None

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        calls = [partial(self.function, sample, **self.options) for sample in _flatten(groups)]
        return _scores_by_group(self.caller.call_all(calls), groups)


class VerlReward(_FunctionReward):
    """Calls a function once for each sample, with the keywords that verl's naive reward manager would pass."""

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any], timeout: float) -> None:
        super().__init__(name, function, timeout)
        self.options = check_options(name, function, options)  # verl's `reward_kwargs`
        signature = inspect.signature(function)
        takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self.keywords = [key for key in _VERL_ARGUMENTS if takes_any_keyword or key in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self.keywords) | self.options)
        except TypeError as error:
            raise UserError(
                f"The reward {name} cannot be called as verl would ({error}). "
                f"Set any further arguments under rewards.{name}."
            ) from None

    def describe(self) -> str:
        return "called as verl would"

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        calls = []
        for sample in _flatten(groups):
            arguments = {key: value for key, value in _verl_arguments(sample).items() if key in self.keywords}
            calls.append(partial(self.function, **arguments | self.options))
        return _scores_by_group(list(map(self._as_score, self.caller.call_all(calls))), groups)

    def _as_score(self, result: Any) -> Any:
        """verl takes a number, or a dict with `score` and further values to log."""
        if not isinstance(result, Mapping):
            return result
        if "score" not in result:
            raise UserError(f"The reward {self.name} returned a dict with no `score`. Put the reward under that key.")
        parts = {key: value for key, value in result.items() if key != "score" and isinstance(value, Real)}
        return Score(result["score"], parts)  # type: ignore[arg-type]


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    """The ground truth is as the row has it, and not as rlme reads a reference."""
    row = sample.row
    reward_model = parse_structure(row.get("reward_model"), openings=("{",))
    holder = reward_model if isinstance(reward_model, Mapping) else row
    return {
        "data_source": row.get("data_source") or sample.dataset,
        "solution_str": sample.text,
        "ground_truth": holder.get("ground_truth", sample.answer),
        "extra_info": parse_structure(row.get("extra_info"), openings=("{",)) or {},
    }


class TrlReward(_FunctionReward):
    """Calls a function once for each batch, with the arguments that TRL's trainer would pass.

    TRL passes text or conversations, whichever its dataset has. Unless the option `conversational`
    or the data says which, a function that fails on text is given conversations, and the form that
    works is kept.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        timeout: float,
        steps: int,
    ) -> None:
        super().__init__(name, function, timeout)
        options = dict(options)
        self.conversational: bool | None = options.pop("conversational", None)  # None if unknown
        if not isinstance(self.conversational, bool | None):
            raise UserError(f"rewards.{name}.conversational cannot be {self.conversational!r}. Give true or false.")
        self.options = check_options(name, function, options)
        self.parameters = inspect.signature(function).parameters
        self.takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        self.form = _describe_form(self.conversational)
        self.steps = steps

    def describe(self) -> str:
        return f"called as TRL would, with {self.form}"

    def start(self, context: Any) -> None:
        self.context = context  # a `RewardContext`, which also counts the steps
        problems = [problem for _, problem in context.problems]
        has_conversations = context.config.is_interactive or any(map(_has_messages, problems))
        if self.conversational is None and has_conversations:
            self.conversational = True
            self.form = _describe_form(True)
        if problems:
            self._check_required_parameters(problems)

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        samples = _flatten(groups)
        metrics: dict[str, float] = {}
        conversational = bool(self.conversational)
        result = self._call(samples, conversational, metrics)
        if self.conversational is None and isinstance(result, _WRONG_FORM_ERRORS):
            conversational = True
            result = self._call(samples, conversational, metrics)

        if isinstance(result, BaseException):
            return _scores_by_group([result] * len(samples), groups)
        self.conversational = conversational
        if not hasattr(result, "__len__") or len(result) != len(samples):
            raise UserError(f"The reward {self.name} must return a list with a number or None for each completion.")
        scores = [None if value is None else Score(value, metrics) for value in result]
        return _scores_by_group(scores, groups)

    def state(self) -> Any:
        return [0, self.conversational]  # format 1 has a count in the first place, which is not used

    def restore(self, state: Any) -> None:
        _, self.conversational = state

    def _check_required_parameters(self, problems: Sequence[Sample]) -> None:
        """Refuse a function that needs an argument which no column or option supplies."""
        supplied = _TRL_ARGUMENTS | self.options.keys() | _columns(problems).keys()
        for key, parameter in self.parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            is_required = is_named and parameter.default is parameter.empty
            if is_required and key not in supplied:
                raise UserError(
                    f"The reward {self.name} needs `{key}`, but the data has no such column. "
                    f"Add the column, or set rewards.{self.name}.{key}."
                )

    def _call(self, samples: list[Sample], conversational: bool, metrics: dict[str, float]) -> Any:
        """Return what the function returns or raises. What it logs goes into `metrics`."""
        arguments = _columns(samples) | {
            "prompts": [_trl_prompt(sample, conversational) for sample in samples],
            "completions": [_trl_completion(sample, conversational) for sample in samples],
            "completion_ids": [list(sample.tokens) for sample in samples],
            "trainer_state": SimpleNamespace(global_step=self.context.steps_done, max_steps=self.steps),
            "log_metric": metrics.__setitem__,
            "log_extra": lambda column, values: None,
            **self.options,
        }
        if any(sample.environment is not None for sample in samples):
            arguments["environments"] = [sample.environment for sample in samples]
        if not self.takes_any_keyword:
            arguments = {key: value for key, value in arguments.items() if key in self.parameters}
        (result,) = self.caller.call_all([partial(self.function, **arguments)])
        return result


def _describe_form(conversational: bool | None) -> str:
    if conversational is None:
        return "text, or conversations if it fails on text"
    return "conversations" if conversational else "text"


def _has_messages(sample: Sample) -> bool:
    """Say whether the sample's row holds its prompt as a list of messages."""
    return isinstance(sample.row.get("prompt"), list)


def _trl_prompt(sample: Sample, conversational: bool) -> Any:
    if conversational and _has_messages(sample):
        return sample.row["prompt"]
    text = "\n".join(part for part in (sample.context, sample.question) if part)
    return [{"role": "user", "content": text}] if conversational else text


def _trl_completion(sample: Sample, conversational: bool) -> Any:
    if conversational and sample._interaction:
        return [turn.to_dict() for turn in sample._interaction.turns]
    return [{"role": "assistant", "content": sample.text}] if conversational else sample.text


def _columns(samples: Sequence[Sample]) -> dict[str, Any]:
    """Turn the rows into columns, and add the answers under each usual name that they lack."""
    columns: dict[str, Any] = {}
    answers = [sample.answer for sample in samples]
    if any(answers):
        columns = dict.fromkeys(_ANSWER_COLUMNS, answers)
    for name in _column_names(samples):
        columns[name] = [sample.row.get(name) for sample in samples]
    return columns


def _column_names(samples: Sequence[Sample]) -> list[str]:
    """List every name that some row has, once, in the order in which they first appear."""
    names: list[str] = []
    for sample in samples:
        names.extend(str(name) for name in sample.row)
    return list(dict.fromkeys(names))


def _flatten(groups: Sequence[Group]) -> list[Sample]:
    samples: list[Sample] = []
    for group in groups:
        samples.extend(group)
    return samples


def _scores_by_group(results: Sequence[Any], groups: Sequence[Group]) -> list[list[Any]]:
    """Cut a flat list of results into groups.

    An `RlmeError` among them stops the run. Any other exception becomes its sample's `Failure`.
    """
    scores = []
    for result in results:
        if isinstance(result, RlmeError):
            raise result
        if isinstance(result, BaseException):
            scores.append(Failure(reason=first_line(result)))
        else:
            scores.append(result)

    grouped_scores = []
    start = 0
    for group in groups:
        grouped_scores.append(scores[start : start + len(group)])
        start += len(group)
    return grouped_scores
