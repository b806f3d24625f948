"""`rlme compare`: trains recipes over several seeds, and then draws and tabulates them together."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from rlme.commands.train import train_from_flags
from rlme.config import Config, Flags, general_config, resolve, to_toml
from rlme.config.changes import changeable
from rlme.config.dates import today
from rlme.config.files import DEFAULT_RECIPES
from rlme.config.schema import LATEST_RULES
from rlme.core import UserError
from rlme.planning.checks import refuse_unused_judge
from rlme.planning.plan import Plan, make_plan
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.resuming import check_folder, check_same_inputs, check_same_settings
from rlme.reporting.charts import check_picture, save
from rlme.reporting.comparison import TABLE_NOTE, Comparison
from rlme.reporting.plots import draw_curves
from rlme.reporting.series import gather
from rlme.reporting.terminal import Display
from rlme.store.files import check_new_folder, write_text
from rlme.store.folder import RunFolder


@dataclass(frozen=True)
class Trial:
    """One recipe with one seed."""

    folder: Path
    flags: Flags
    action: Literal["train", "resume", "skip"]


def compare(
    recipes: Sequence[str],
    flags: Flags,
    objects: PythonObjects,
    *,
    seeds: int,
    curves: Path,
    target: float,
    smoothing: int,
    dry_run: bool = False,
) -> dict[str, Any]:
    """`curves` is the picture to draw. The runs and summary.json go into its folder.

    Returns what summary.json holds, with each run's folder under `runs`.
    """
    with closing(Display()) as display:
        check_picture(curves)
        trials = _plan_trials(recipes or DEFAULT_RECIPES, flags, objects, seeds, curves.parent, display, dry_run)
        display.grid([["Run", "To do"], *([str(trial.folder), trial.action] for trial in trials)])
        if dry_run:
            return {}
        _run_trials([trial for trial in trials if trial.action != "skip"], objects, display)
        return _show_results(trials, curves, target, smoothing, display)


def _plan_trials(
    recipes: Sequence[str],
    flags: Flags,
    objects: PythonObjects,
    seed_count: int,
    out: Path,
    display: Display,
    dry_run: bool,
) -> list[Trial]:
    """Check every recipe and every folder before the first run starts."""
    earlier_configs = _earlier_configs(out)
    flags = _with_rules_of_earlier_runs(flags, earlier_configs)
    first_day = min([config.prompt.date for config in earlier_configs if config.prompt.date], default=today())
    recipe_flags = [replace(flags, recipe=recipe, is_shared=True) for recipe in recipes]
    names = [one_recipe.recipe_name for one_recipe in recipe_flags]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two recipes are called {name}, and would share their folders. Rename or drop one.")
    configs = [resolve(one_recipe) for one_recipe in recipe_flags]
    seeds = range(configs[0].seed, configs[0].seed + seed_count)

    trials_by_seed: dict[int, list[Trial]] = {seed: [] for seed in seeds}
    contexts = []
    for one_recipe, config in zip(recipe_flags, configs, strict=True):
        with make_plan(config, one_recipe, objects, display, dry_run=dry_run) as plan:
            contexts.append(plan.rewards.context)
            for seed in seeds:
                trials_by_seed[seed].append(_plan_trial(one_recipe, plan, seed, first_day, out))
    refuse_unused_judge(flags, *contexts)

    trials = []
    for seed in seeds:  # seed by seed, so that a comparison that is cut short is still of use
        trials += trials_by_seed[seed]
    return trials


def _earlier_configs(out: Path) -> list[Config]:
    """The settings of the runs that are in the comparison's folder already."""
    configs = []
    for info_file in sorted(out.glob("*-seed*/run.json")):
        with suppress(UserError):  # a damaged run is refused later, if it is one of this comparison
            configs.append(general_config(RunFolder(info_file.parent).config))
    return configs


def _with_rules_of_earlier_runs(flags: Flags, earlier_configs: Sequence[Config]) -> Flags:
    """A comparison goes on reading its data as its first runs did, unless a flag says otherwise."""
    for config in earlier_configs:
        if config.data.rules != LATEST_RULES:
            return replace(flags, values={"data.rules": config.data.rules, **flags.values})
    return flags


def _plan_trial(flags: Flags, plan: Plan, seed: int, first_day: str, out: Path) -> Trial:
    folder = out / f"{flags.recipe_name}-seed{seed}"
    if not (folder / "run.json").exists():
        check_new_folder(folder)
        date = plan.config.prompt.date or first_day  # so that every run has the same prompts
        assignments = [*flags.assignments, f"seed={seed}", f"prompt.date={date}"]
        return Trial(folder, replace(flags, assignments=assignments), "train")

    run = RunFolder(folder)
    config = general_config(tomllib.loads(to_toml(plan.config)))  # as a run would have saved it
    try:
        check_same_settings(run, config.changed({"seed": seed}), allow_old_defaults=True)
        check_same_inputs(run, plan)
    except UserError as error:
        raise UserError(f"{folder} holds another run. {error} A new comparison needs another --out.") from None
    status = run.info.get("status")
    is_done = status == "stopped" or (status == "finished" and run.config["steps"] == config.steps)
    if not is_done:
        check_folder(run, warn=lambda _: None)  # the resume itself will warn
    return Trial(folder, _flags_to_resume(config), "skip" if is_done else "resume")


def _flags_to_resume(config: Config) -> Flags:
    values = changeable(config.model_dump())
    if not config.log.to:  # as with --resume, a run keeps its trackers if none are named
        values = {key: value for key, value in values.items() if not key.startswith("log.")}
    return Flags(values=values)


def _run_trials(trials: Sequence[Trial], objects: PythonObjects, display: Display) -> None:
    for number, trial in enumerate(trials, 1):
        display.say(f"\nRun {number} of {len(trials)}", "bold")
        try:
            if trial.action == "resume":
                train_from_flags(trial.flags, objects, resume=trial.folder)
            else:
                train_from_flags(trial.flags, objects, out=trial.folder)
        except (KeyboardInterrupt, SystemExit):
            display.say("To go on with the whole comparison, give the same command again.")
            raise


def _show_results(
    trials: Sequence[Trial], curves: Path, target: float, smoothing: int, display: Display
) -> dict[str, Any]:
    series = gather([RunFolder(trial.folder) for trial in trials])
    comparison = Comparison(series, target)
    display.say("")
    display.grid(comparison.table())
    display.say(f"{TABLE_NOTE}\n", "dim")
    for finding in comparison.findings():
        display.say(finding)

    summary = write_text(curves.parent / "summary.json", json.dumps(comparison.as_json(), indent=2) + "\n")
    save(draw_curves(series, smoothing=smoothing), curves)
    display.say(f"\nCurves: {curves}  Figures: {summary}", "bold")
    return comparison.as_json() | {"runs": [str(trial.folder) for trial in trials]}
