"""`rlme train` and `rlme.train`: resolve the settings, make a plan, and carry it out."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from rlme.config import Flags, resolve, to_toml
from rlme.config.dates import with_date
from rlme.core import UserError
from rlme.core.names import FROM_PYTHON, short_name
from rlme.data.readers import Source
from rlme.planning.plan import make_plan
from rlme.planning.python_arguments import PythonObjects, as_weighted_rewards, names_in_settings
from rlme.planning.request_estimate import describe_requests
from rlme.planning.resuming import (
    check_folder,
    check_same_inputs,
    check_same_settings,
    saved_settings,
    warn_of_changed_code,
)
from rlme.planning.summary import show_example, summarise
from rlme.reporting.terminal import Display
from rlme.reporting.trackers import Listener
from rlme.run import Run
from rlme.store.files import check_new_folder
from rlme.store.writer import default_folder, lock_run_folder
from rlme.training.session import Session


def train(
    *,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    reward: Any = None,
    model: str | Path | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    rubric: str | Path | list[Any] | None = None,
    monitor: Any = None,
    data: Source | None = None,
    eval_data: Source | None = None,
    pairs: Source | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: str | Path | Run | None = None,
    engine: str | None = None,
    workers: int | None = None,
    learners: int | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Listener | list[Listener] | None = None,
) -> Run:
    """Train, and return the run. The arguments are the flags of `rlme train`, and `settings` is `--set`.

        run = rlme.train(
            data="rows.jsonl",
            reward=["judge", (lambda sample: -len(sample.text), 0.01)],
            settings={"rollout.samples": 16},
        )

    `reward` is a name, a function of one sample or a `Reward`. It may also be a list of those, each
    alone or as a `(reward, weight)` pair. `monitor` is one of them or a list.
    `rubric` is a file, or a list of criteria.
    `data`, `eval_data` and `pairs` may also be a list of dicts, a DataFrame or a Dataset.
    `callback` is called with `metrics`, `eval` or `alarms`, and each new line of that log.
    """
    weighted_rewards = [] if reward is None else as_weighted_rewards(reward)
    weighted_monitors = [] if monitor is None else as_weighted_rewards(monitor)
    callbacks = callback if isinstance(callback, list) else [callback]
    objects = PythonObjects(
        rewards=weighted_rewards,
        monitors=[monitor_reward for monitor_reward, _ in weighted_monitors],
        data=_rows_or_none(data),
        eval_data=_rows_or_none(eval_data),
        pairs=_rows_or_none(pairs),
        callbacks=[] if callback is None else callbacks,
    )
    values = {
        "reward": _weights_by_name(weighted_rewards) or None,
        "monitor.rewards": names_in_settings(objects.monitors) or None,
        "model.name": model,
        "rewards.judge.model": judge,
        "rewards.judge.question": question,
        "rewards.rubric.criteria": rubric,
        "data.train": _source_in_settings(data),
        "data.eval": _source_in_settings(eval_data),
        "audit.pairs": _source_in_settings(pairs),
        "steps": steps,
        "seed": seed,
        "rollout.engine": engine,
        "rollout.workers": workers,
        "learner.workers": learners,
        "cluster.address": address,
        "cluster.ray": ray,
        **(settings or {}),
    }
    flags = Flags(recipe=recipe, setup=setup, values=values)
    run = train_from_flags(flags, objects, out=out, resume=resume)
    assert run is not None
    return run


def train_from_flags(
    flags: Flags,
    objects: PythonObjects,
    *,
    out: str | Path | None = None,
    resume: str | Path | Run | None = None,
    dry_run: bool = False,
) -> Run | None:
    """Start a run, or resume one. A dry run only prints its plan, and returns None."""
    with closing(Display()) as display:
        if not resume:
            return _start(flags, objects, out, dry_run, display)
        run = Run(os.fspath(resume))
        if out or flags.setup:
            raise UserError("--resume goes on in the run's own folder, with its own settings. Drop --out and --setup.")
        return _resume(run, flags, objects, dry_run, display)


def _start(flags: Flags, objects: PythonObjects, out: str | Path | None, dry_run: bool, display: Display) -> Run | None:
    config = with_date(resolve(flags))
    name = flags.recipe_name or "+".join(map(short_name, config.reward))
    path = Path(out).expanduser() if out else default_folder(name)
    check_new_folder(path)

    display.phase("read the data")
    with make_plan(config, flags, objects, display, dry_run=dry_run, starts_early=not dry_run) as plan:
        display.table({**summarise(plan), "folder": str(path)})
        show_example(plan, display)
        if dry_run:
            from rlme.planning.placement_text import describe_placement  # it imports torch's models

            sections = [describe_placement(plan), describe_requests(plan), to_toml(plan.config)]
            display.say("\n" + "\n\n".join(filter(None, sections)))
            return None
        with lock_run_folder(path):
            check_new_folder(path)  # again, since another run may have taken it meanwhile
            return Session(plan, path, display, resumed=None).run()


def _resume(run: Run, flags: Flags, objects: PythonObjects, dry_run: bool, display: Display) -> Run | None:
    config = with_date(resolve(flags, saved_settings(run)))  # an earlier release's run gets its date now
    check_same_settings(run, config)
    if dry_run:  # it makes no plan: looking at a run must not run the code that it names
        display.say(to_toml(config))
        try:
            check_folder(run, display.warn)
        except UserError as refusal:  # a run that cannot be resumed may still be looked at
            display.warn(str(refusal))
        return None

    with lock_run_folder(run.path):
        check_folder(run, display.warn)
        display.phase("read the data")
        with make_plan(config, flags, objects, display, is_audited="audit" in run.info, starts_early=True) as plan:
            check_same_inputs(run, plan)
            warn_of_changed_code(run, plan.config, display.warn)
            display.table({**summarise(plan), "folder": str(run.path)})
            show_example(plan, display)
            return Session(plan, run.path, display, resumed=run).run()


def _weights_by_name(weighted_rewards: list[tuple[Any, float]]) -> dict[str, float]:
    names = names_in_settings([reward for reward, _ in weighted_rewards])
    return {name: weight for name, (_, weight) in zip(names, weighted_rewards, strict=True)}


def _rows_or_none(source: Source | None) -> Source | None:
    """A file's name goes into the settings. Only rows themselves are passed as an object."""
    return None if isinstance(source, str | Path) else source


def _source_in_settings(source: Source | None) -> Source | None:
    return source if _rows_or_none(source) is None else f"{FROM_PYTHON}rows"
