"""The models that `rlme eval` is given, each with its prompts for every dataset. Loads no weights."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlme.api import methods
from rlme.api.precheck import notices
from rlme.codec import Codec
from rlme.config import Config, Flags, resolve
from rlme.core import Problem, UserError
from rlme.data import lookup_task
from rlme.data.dataset import choose, fingerprint, load_problems, load_splits, warn_of_overlap, with_labelled_share
from rlme.data.prompts import Prompts
from rlme.runs.display import Display
from rlme.runs.saved import Saved, find_saved
from rlme.scoring.context import RewardContext
from rlme.scoring.measures import Measure, accuracy_measure
from rlme.scoring.registry import FROM_PYTHON

HELD_OUT = "held out"


@dataclass(frozen=True)
class Exam:
    name: str
    prompts: Prompts
    measure: Measure


class Candidate:
    def __init__(self, name: str, saved: Saved | None, form: Saved | None, flags: Flags, display: Display) -> None:
        """`form` is the run whose prompts and data it takes."""
        self.name, self.saved, self._form, self._display = name, saved, form, display
        self._flags = replace(flags, values={**flags.values, "model.name": _model_name(name, saved)})
        self.config = self._settings()
        self.exams: list[Exam] = []

    def prepare(self, datasets: Sequence[str], size: int | None, resources: ExitStack) -> None:
        for notice in notices(self.config):
            self._display.say(notice)
        self.config = methods.with_builtin_model(self.config)
        self.codec = Codec(self.config.model.name, self.config.model.trust_remote_code)
        self.context = resources.enter_context(closing(RewardContext(self.config, [], self._display.warn)))
        for name in datasets or [HELD_OUT]:
            problems = self._given(name, size) if datasets else self._held_out()
            problems = choose(problems, size or len(problems), self.config.data.seed)
            measure = accuracy_measure(self.context, problems)
            self.exams.append(Exam(name, Prompts(problems, self.config, self.codec, held_out=True), measure))
            if not measure.reward:
                self._display.warn(f"The rows of {name} have no answers, so only their lengths are measured.")

    def _settings(self, *, with_columns: bool = True) -> Config:
        """Of a run, only what shapes and grades a reply: not its cluster, nor the rewards that it trained on."""
        base: dict[str, Any] | None = None
        if self._form:
            theirs = self._form.config.model_dump()
            base = {key: theirs[key] for key in ("model", "data", "prompt", "eval", "judging", "rewards")}
            base |= {"rollout": {"max_tokens": theirs["rollout"]["max_tokens"]}}
            if not with_columns:
                base["data"] = {key: value for key, value in base["data"].items() if not key.endswith("_column")}
        config = resolve(self._flags, base)
        rank = self.saved.config.model.lora_rank if self.saved else 0
        changes = {
            "model": config.model.model_copy(update={"lora_rank": rank, "gpu_needed": ""}),
            "eval": config.eval.model_copy(update={"measure": "auto"} if config.eval.measure == "none" else {}),
            "reward": {"verifiable": 1.0},
        }
        return config.model_copy(update=changes)

    def _held_out(self) -> list[Problem]:
        data = self.config.data
        if any(source.startswith(FROM_PYTHON) for source in (data.train, data.eval)):
            raise UserError(f"The rows of {self.name} were given from Python. Save some to a file, and pass --data.")
        problems, held_out = load_splits(self.config, None, None, self._display.warn)
        if not held_out:
            raise UserError(f"{self.name} has no held-out rows. Pass --data.")
        if self._form and (data, self.config.eval.size) == (self._form.config.data, self._form.config.eval.size):
            found = fingerprint([*with_labelled_share(problems, data.labelled_share), *held_out])
            if found != self._form.run.info.get("data_fingerprint"):
                self._display.warn(f"The data of {self._form.run.path} has changed, so these may be other rows.")
        return held_out

    def _given(self, source: str, size: int | None) -> list[Problem]:
        def load(config: Config) -> list[Problem]:
            sized = config.eval.model_copy(update={"size": size or config.eval.size or 200})
            return load_problems(source, config.model_copy(update={"eval": sized}), self._display.warn, held_out=True)

        try:
            problems = load(self.config)
        except UserError:  # the columns that a run names need not be in another dataset
            if (usual := self._settings(with_columns=False)).data == self.config.data:
                raise
            problems = load(usual)
        trained_on = self.config.data.train
        if self.saved and (trained_on == lookup_task.NAME or os.path.exists(trained_on)):  # noqa: PTH110
            with suppress(UserError):
                warn_of_overlap(
                    load_splits(self.saved.config, None, None, lambda _: None)[0], problems, self._display.warn
                )
        return problems


def find_candidates(names: Sequence[str], flags: Flags, display: Display) -> list[Candidate]:
    """A plain model is prompted as the first run beside it is, unless a setup says how."""
    found = [find_saved(name) for name in names]
    lender = None if flags.setup else next(filter(None, found), None)
    if flags.setup and all(found):
        raise UserError("A run is evaluated with its own settings. Drop --setup, and change any of them with --set.")
    return [Candidate(name, own, own or lender, flags, display) for name, own in zip(names, found, strict=True)]


def _model_name(name: str, saved: Saved | None) -> str:
    if saved:
        return str(saved.folder) if saved.is_whole else saved.config.model.name
    if os.path.exists(Path(name, "adapter_config.json")):  # noqa: PTH110
        raise UserError(f"{name} holds only adapters, outside a run folder. Give the run, or a merged model.")
    return name
