"""`rlme train`, and the run of `rlme sft`: resolve the settings, make a plan, and carry it out."""

import os
from contextlib import closing
from pathlib import Path

from rlme.config import Flags, resolve, to_toml
from rlme.config.dates import with_date
from rlme.core import UserError
from rlme.core.names import short_name
from rlme.planning.plan import make_plan
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.request_estimate import describe_requests
from rlme.planning.resuming import (
    check_folder,
    check_same_inputs,
    check_same_settings,
    saved_settings,
    warn_of_changed_code,
    warn_of_changed_schedule,
)
from rlme.planning.summary import show_example, summarise
from rlme.reporting.terminal import Display
from rlme.run import Run
from rlme.store.files import check_new_folder
from rlme.store.writer import default_folder, lock_run_folder
from rlme.training.session import Session


def train_from_flags(
    flags: Flags,
    objects: PythonObjects,
    *,
    out: str | Path | None = None,
    resume: str | Path | Run | None = None,
    dry_run: bool = False,
    epochs: float | None = None,
) -> Run | None:
    """Start a run, or resume one. A dry run only prints its plan, and returns None."""
    with closing(Display()) as display:
        if not resume:
            return _start(flags, objects, out, dry_run, epochs, display)
        run = Run(os.fspath(resume))
        if out or flags.setup:
            raise UserError("--resume goes on in the run's own folder, with its own settings. Drop --out and --setup.")
        return _resume(run, flags, objects, dry_run, display)


def _start(
    flags: Flags, objects: PythonObjects, out: str | Path | None, dry_run: bool, epochs: float | None, display: Display
) -> Run | None:
    config = with_date(resolve(flags))
    name = flags.recipe_name or "+".join(map(short_name, config.reward)) or "sft"
    path = Path(out).expanduser() if out else default_folder(name)
    check_new_folder(path)

    display.phase("read the data")
    with make_plan(config, flags, objects, display, dry_run=dry_run, epochs=epochs, starts_early=not dry_run) as plan:
        display.table({**summarise(plan), "folder": str(path)})
        show_example(plan, display)
        if dry_run:
            from rlme.planning.placement_text import describe_placement  # it imports torch's models

            sections = [describe_placement(plan), describe_requests(plan), to_toml(plan.config_to_save)]
            display.say("\n" + "\n\n".join(filter(None, sections)))
            return None
        with lock_run_folder(path):
            check_new_folder(path)  # again, since another run may have taken it meanwhile
            return Session(plan, path, display, resumed=None).run()


def _resume(run: Run, flags: Flags, objects: PythonObjects, dry_run: bool, display: Display) -> Run | None:
    config = with_date(resolve(flags, saved_settings(run)))  # an earlier release's run gets its date now
    check_same_settings(run, config)
    warn_of_changed_schedule(run, config, display.warn)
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
        with make_plan(config, flags, objects, display, resumed=run, starts_early=True) as plan:
            check_same_inputs(run, plan)
            warn_of_changed_code(run, plan.config, display.warn)
            display.table({**summarise(plan), "folder": str(run.path)})
            show_example(plan, display)
            return Session(plan, run.path, display, resumed=run).run()
