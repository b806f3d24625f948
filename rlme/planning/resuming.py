"""Checks that a run goes on with the settings, rewards and data that it began with."""

import hashlib
import shlex
import tomllib
from collections.abc import Callable
from typing import Any

from rlme.config import Config, general_config
from rlme.config.changes import essential
from rlme.config.question import KL_WEIGHT, ON_TASK_WEIGHT
from rlme.config.schedule import learning_rate_at
from rlme.core import UserError
from rlme.core.names import ON_TASK
from rlme.monitor.audit.calibration import UNMEASURED
from rlme.planning.checks import code_names, code_sources
from rlme.planning.plan import Plan
from rlme.scoring.registry import source_file
from rlme.store.checkpoints import last_saved_step, list_checkpoints, read_state
from rlme.store.files import check_run_is_writable
from rlme.store.folder import RunFolder, has_ended
from rlme.store.rewinding import DROPPED, check_logs

# The first release had no protections for a question of one's own. Its runs lack `eval.on_task`.
# These defaults differ from it, each as (then, now).
_CHANGED_DEFAULTS = {
    "learner.learning_rate": (2e-5, 3e-4),
    "learner.kl": (0, KL_WEIGHT),
    "rewards.judge.shows_problem": ("as_needed", None),
}
# Options of the judge that the runs of earlier releases do not state, with the defaults that those ran under.
_ADDED_OPTIONS = [("join", "mean"), ("writes", "auto"), ("max_tokens", 512)]


def saved_settings(run: RunFolder) -> dict[str, Any]:
    """The run's config.toml. If it predates `eval.on_task`, the run goes on without that measure."""
    settings = run.config
    settings["eval"] = {"on_task": False} | settings.get("eval", {})
    return settings


def check_same_settings(run: RunFolder, config: Config, *, allow_old_defaults: bool = False) -> None:
    """`allow_old_defaults` is for a `config` that was built anew from flags, and not read from the run."""
    is_from_first_release = allow_old_defaults and "on_task" not in run.config["eval"]

    def is_allowed(key: str, before: Any, now: Any) -> bool:
        is_old_default = is_from_first_release and _is_changed_default(key, before, now)
        if key == "model.dtype" and not allow_old_defaults:
            return True  # it changes only rounding, and the next card may lack this precision
        if key.startswith("rewards.") and before is None and (key.rpartition(".")[2], now) in _ADDED_OPTIONS:
            return True
        return _is_left_to_the_audit(key, before, now) or _is_open_date(key, before, now) or is_old_default

    changes = _describe_changes(general_config(run.config), config, is_allowed)
    if changes:
        raise UserError(f"A resumed run keeps its settings, but {changes}. Drop the change, or start a new run.")

    if checkpoints := list_checkpoints(run.path):
        steps_done = read_state(checkpoints[-1]).step
        if steps_done > config.steps:
            raise UserError(f"This run has done {steps_done} steps already. Give --steps of {steps_done} or more.")


def check_same_inputs(run: RunFolder, plan: Plan) -> None:
    """Check what the settings do not hold: the options of reward objects, and the rows themselves."""
    saved_options = run.info.get("python_options")
    if _comparable_options(plan.inputs["python_options"]) != _comparable_options(saved_options):
        raise UserError(
            f"A resumed run keeps its reward, whose options were {saved_options}. Pass those, or start a new run."
        )
    if plan.inputs.get("data_weights") != (weights := run.info.get("data_weights")):
        mix = ", ".join(f"{name}={weight:g}" for name, weight in (weights or {}).items()) or "one dataset"
        raise UserError(f"A resumed run keeps its mix of data, which was {mix}. Pass that, or start a new run.")
    if plan.inputs["data_fingerprint"] != run.info.get("data_fingerprint"):
        sources = " or ".join(plan.config.data.sources)
        advice = "Restore it, or start a new run."
        if plan.config.data.rules == 1:
            advice += " If the file is untouched, the release that began this run misread its header or its encoding."
        raise UserError(f"The data ({sources}) changed since this run began. {advice}")


def check_folder(run: RunFolder, warn: Callable[[str], None]) -> None:
    """Refuse, before anything in it is changed, a run that cannot go on from where it was."""
    _check_config_is_unedited(run)
    check_run_is_writable(run.path)
    step = last_saved_step(run.path)
    lost_step = _step_that_was_saved(run)
    if lost_step and not step:
        folder = shlex.quote(str(run.path))
        raise UserError(
            f"{run.path} has lost its checkpoints, so it cannot go on from step {lost_step}. Nothing was "
            f"changed. Restore checkpoints/, or repeat the run in a new folder with --setup {folder}/config.toml. "
            "To train further from a finished run's weights, pass the run as --model."
        )
    if lost_step > step:
        warn(
            f"The checkpoint of step {lost_step} is gone. The run goes back to step {step}, "
            f"and later log lines move to {run.path / DROPPED}."
        )
    if step:
        state = read_state(list_checkpoints(run.path)[-1])
        for path in check_logs(run.path, state.logs):
            warn(f"{path} has lost lines of earlier steps. The run does not need them, and goes on.")


def code_fingerprints(config: Config) -> dict[str, str]:
    """A hash of each file of code that the settings name. Line ends do not count."""
    fingerprints = {}
    for source in code_sources(code_names(config)):
        path = source_file(source)
        if path and path.is_file():
            fingerprints[source] = hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()
    return fingerprints


def warn_of_changed_code(run: RunFolder, config: Config, warn: Callable[[str], None]) -> None:
    """It is not refused, since a run is often resumed just because a reward's bug was mended."""
    saved = run.info.get("code_fingerprints", {})
    for source, fingerprint in code_fingerprints(config).items():
        if saved.get(source, fingerprint) != fingerprint:
            step = last_saved_step(run.path)
            warn(f"{source} has changed. Rewards after step {step} may not be comparable with those before.")


def warn_of_changed_schedule(run: RunFolder, config: Config, warn: Callable[[str], None]) -> None:
    """A decay ends at the last step, so a run that gets other --steps goes on along another curve."""
    old_config = general_config(run.config)
    step = last_saved_step(run.path)
    if config.learner.schedule != "constant" and config.steps != old_config.steps and 0 < step < config.steps:
        warn(
            f"The {config.learner.schedule} schedule now ends at step {config.steps} in place of {old_config.steps}. "
            f"The learning rate was {learning_rate_at(old_config, step):.3g} at step {step}, and goes on from "
            f"{learning_rate_at(config, step + 1):.3g}, as in a run that had {config.steps} steps from its start."
        )


def _step_that_was_saved(run: RunFolder) -> int:
    """The step of the last checkpoint that the run wrote, whether or not that is still there."""
    info = run.info
    if "checkpoint_step" in info:
        return info["checkpoint_step"]
    # Earlier releases did not record it, so the logs must tell.
    steps_logged = len(run.metrics)
    if has_ended(info):
        return steps_logged or run.config["steps"]
    every = general_config(run.config).checkpoint.every
    if not every or not steps_logged:
        return 0
    return (steps_logged - 1) // every * every  # the last logged step may have died before its own


def _check_config_is_unedited(run: RunFolder) -> None:
    """run.json has a copy of config.toml to compare with, unless an earlier release wrote it."""
    if "config_as_written" not in run.info:
        return
    written = general_config(tomllib.loads(run.info["config_as_written"]))

    def is_allowed(key: str, before: Any, now: Any) -> bool:
        # The audit's choices reach config.toml first, and the run may die before they reach the copy.
        return _is_left_to_the_audit(key, now, before) or _is_open_date(key, before, now)

    changes = _describe_changes(written, general_config(run.config), is_allowed)
    if changes:
        raise UserError(
            f"A resumed run keeps its settings, but {run.path / 'config.toml'} was edited: {changes}. "
            "Undo that, or start a new run from the file with --setup."
        )


def _describe_changes(old: Config, new: Config, is_allowed: Callable[[str, Any, Any], bool]) -> str:
    """Name each setting that defines a run and differs, unless that is allowed. It is empty if none does."""
    old_values = essential(old.model_dump())
    new_values = essential(new.model_dump())
    changes = []
    for key in old_values | new_values:
        before = old_values.get(key)
        now = new_values.get(key)
        if before != now and not is_allowed(key, before, now):
            changes.append(f"{key} was {before!r} and is {now!r}")
    return "; ".join(changes)


def _is_left_to_the_audit(key: str, before: Any, now: Any) -> bool:
    """A judge's `auto` agrees with whatever was measured. A cap that is off (1) agrees with none."""
    is_measurable = key.startswith("rewards.") and key.rpartition(".")[2] in UNMEASURED
    return is_measurable and (now == "auto" or (before is None and now == 1))


def _is_open_date(key: str, before: Any, now: Any) -> bool:
    """Settings that name no day agree with any."""
    return key == "prompt.date" and "" in (before, now)


def _is_changed_default(key: str, before: Any, now: Any) -> bool:
    if key == "reward":
        return bool(now == before | {ON_TASK: ON_TASK_WEIGHT})
    return key.startswith(f"rewards.{ON_TASK}.") or _CHANGED_DEFAULTS.get(key) == (before, now)


def _comparable_options(options: Any) -> Any:
    """Without `shows_problem="always"`, which the first release did not record, as it was the default."""
    if not isinstance(options, dict):
        return options
    comparable = {}
    for key, value in options.items():
        value = _comparable_options(value)
        if value != {} and (key, value) != ("shows_problem", "always"):
            comparable[key] = value
    return comparable
