"""Lifts a plain function of one sample to a reward."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlme.core import Group, Reward, RlmeError, Sample, Score, UserError, first_line
from rlme.scoring.registry import check_options


@dataclass(frozen=True)
class Failure(Score):
    value: float = math.nan
    reason: str = ""


class FunctionReward(Reward):
    labels = "optional"

    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function = function
        self.options = check_options(name, function, options, skip=1)
        try:
            inspect.signature(function).bind(None, **self.options)
        except TypeError as error:
            raise UserError(
                f"The reward {name} cannot be called with one sample ({error}). Write it as `def {name}(sample)`, "
                f"and set any further arguments under rewards.{name}."
            ) from None

    def score(self, groups: Sequence[Group]) -> list[list[Any]]:
        return [[self._score(sample) for sample in group] for group in groups]

    def _score(self, sample: Sample) -> Any:
        try:
            return self.function(sample, **self.options)
        except RlmeError:
            raise
        except Exception as error:
            return Failure(reason=first_line(error))
