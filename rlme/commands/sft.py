"""`rlme sft`: supervised training. It settles what is particular to that, and then runs as `rlme train` does."""

import math
import os
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from rlme.commands.train import train_from_flags
from rlme.config import Config, Flags, resolve
from rlme.config.files import DEFAULT_SETUP, read_settings_file
from rlme.config.schema import METHODS, setting_fields
from rlme.config.tables import lookup
from rlme.core import UserError
from rlme.planning.python_arguments import PythonObjects
from rlme.run import Run

_DEFAULT_EPOCHS = 3  # as in TRL
_DEFAULTS = {
    "learner.epsilon": 1e-8,  # the usual one, since no gradient here is tiny
    "rollout.engine": "transformers",  # too few replies are drawn to be worth vLLM's start
}
_FIXED = {"reward": {}, "eval.measure": "none", "eval.on_task": False}
# Prefixes of the settings that would have no effect, or would spoil the loss.
_ONLY_FOR_RL = (
    "reward", "standardise_rewards", "audit.", "judging.", "data.labelled_share", "eval.measure", "eval.on_task",
    "learner.advantage", "learner.aggregation", "learner.clip_", "learner.entropy_bonus", "learner.kl",
    "learner.objective", "learner.ratio", "learner.sampler_cap", "monitor.judge", "monitor.rewards", "monitor.stop",
    "prompt.leak", "rollout.env", "rollout.overlap", "rollout.resample", "rollout.temperature", "rollout.top_",
    *(f"{name}." for name in METHODS),
)  # fmt: skip


def sft(
    flags: Flags,
    objects: PythonObjects,
    *,
    epochs: float | None = None,
    out: str | Path | None = None,
    resume: str | Path | Run | None = None,
    dry_run: bool = False,
) -> Run | None:
    """Start a supervised run, or resume one. With neither `epochs` nor steps, it trains for three epochs."""
    given = flags.to_table()
    rl_keys = [key for key in setting_fields() if key.startswith(_ONLY_FOR_RL)]
    for key in rl_keys:
        if lookup(given, key) is not None:
            raise UserError(f"{key} is a setting of RL, which `rlme sft` does not do. Drop it.")
    if lookup(given, "learner.epochs") is not None:
        raise UserError("learner.epochs repeats each batch at once. For passes over the data, give --epochs.")
    if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs < math.inf):
        raise UserError(f"--epochs cannot be {epochs!r}. Give a number above 0.")
    if epochs and (resume or "steps" in given):
        raise UserError("--epochs sets a new run's steps. Drop it, or drop " + ("--resume." if resume else "--steps."))

    if resume:
        if Run(os.fspath(resume)).config["reward"]:
            raise UserError(
                f"{os.fspath(resume)} is a run of RL. Go on with `rlme train --resume`, or pass it as --model."
            )
        return train_from_flags(flags, objects, out=out, resume=resume, dry_run=dry_run)

    if not flags.setup and not lookup(given, "data.train"):
        raise UserError("There is nothing to imitate. Pass --data, with conversations or with prompts and replies.")
    values = {key: attrgetter(key)(Config()) for key in rl_keys} | _FIXED  # whatever a setup says of them
    if not flags.setup:  # the demonstration's model, without its tricks
        values["model.name"] = read_settings_file("setup", DEFAULT_SETUP)["model"]["name"]
    values |= {key: value for key, value in flags.values.items() if value is not None}
    flags = replace(flags, values=values, defaults=_DEFAULTS)

    if not epochs and "steps" not in resolve(flags).model_fields_set:
        epochs = _DEFAULT_EPOCHS
    return train_from_flags(flags, objects, out=out, dry_run=dry_run, epochs=epochs)
