"""Gives the two kinds of environment one face: `rlme.Environment`, and a class for TRL's `environment_factory`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rlme.core import Environment, Problem, UserError
from rlme.core.rows import protected
from rlme.data.prompts import Prompt

_TRL_HOOKS = ("reset", "get_reward")


class OwnKind:
    """An `rlme.Environment`, which takes the user's part in the conversation."""

    reward_name = "reward"

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def reset(self, prompt: Prompt, seed: int) -> Any:
        self.instance.seed = seed
        return self.instance.reset(self._row_of(prompt.problem))

    def _row_of(self, problem: Problem) -> Mapping[str, Any]:
        return protected(problem.row, without=self.hidden_columns(problem))

    def hidden_columns(self, problem: Problem) -> list[str]:
        """The row's labels, but for those that it asks for."""
        return list(problem.label_columns) if getattr(self.instance, "labels", "hidden") == "hidden" else []

    def first_turn(self, rows_own: str, observation: str) -> str:
        return observation

    @property
    def step(self) -> Callable[[str], Any] | None:
        return self.instance.step

    @property
    def reward(self) -> Callable[[], Any] | None:
        return getattr(self.instance, self.reward_name) if self._has_method(self.reward_name) else None

    @property
    def close(self) -> Callable[[], Any] | None:
        return self.instance.close

    @property
    def tools(self) -> list[Callable[..., Any]]:
        return []

    def _has_method(self, name: str) -> bool:
        return callable(getattr(type(self.instance), name, None))


class TrlKind(OwnKind):
    """Its public methods are tools, `reset` takes the row's columns as keywords, and a reply with no call ends it."""

    reward_name = "get_reward"

    def reset(self, prompt: Prompt, seed: int) -> Any:
        parameters = inspect.signature(self.instance.reset).parameters
        columns = dict(self._row_of(prompt.problem))
        if self._names("prompt"):
            columns.setdefault("prompt", [message.to_dict() for message in prompt.messages])
        if "seed" in parameters:
            columns.setdefault("seed", seed)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            columns = {name: value for name, value in columns.items() if name in parameters}
        return self.instance.reset(**columns)

    def hidden_columns(self, problem: Problem) -> list[str]:
        return [column for column in super().hidden_columns(problem) if not self._names(column)]

    def _names(self, column: str) -> bool:
        """Such a class asks for a column as a parameter of `reset`, or as in `kwargs["answer"]` in any method."""
        methods = [method for _, method in inspect.getmembers(type(self.instance), inspect.isfunction)]
        is_a_constant = any(column in inspect.unwrap(method).__code__.co_consts for method in methods)
        return is_a_constant or column in inspect.signature(self.instance.reset).parameters

    def first_turn(self, rows_own: str, observation: str) -> str:
        return rows_own + observation

    @property
    def step(self) -> None:
        return None

    @property
    def close(self) -> Callable[[], Any] | None:
        """TRL closes nothing. A `close` that has no arguments is surely meant for that, and not for the model."""
        is_cleanup = self._has_method("close") and not inspect.signature(self.instance.close).parameters
        return self.instance.close if is_cleanup else None

    @property
    def tools(self) -> list[Callable[..., Any]]:
        hooks = (*_TRL_HOOKS, "close") if self.close else _TRL_HOOKS
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction)]
        return [getattr(self.instance, name) for name in names if name not in hooks and not name.startswith("_")]


def adapt(instance: Any) -> OwnKind:
    if isinstance(instance, Environment):
        return OwnKind(instance)
    if not inspect.isfunction(getattr(type(instance), "reset", None)):
        raise UserError("it has no `reset` method, and is no subclass of rlme.Environment")
    if "reply" in inspect.signature(getattr(instance, "step", lambda: None)).parameters:
        raise UserError("it has a `step`, and is no subclass of rlme.Environment")
    return TrlKind(instance)
