"""`rlme train` and `rlme.train`."""

import os
import platform
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rlme.api.arguments import saved_names, weighted
from rlme.api.auditing import quick_audit
from rlme.api.plan import Objects, Plan
from rlme.api.saving import RunSaver
from rlme.config import Config, Flags, resolve, to_toml
from rlme.core import UserError, first_line
from rlme.data.dataset import fingerprint
from rlme.data.readers import Source
from rlme.engines.choice import gpu_names
from rlme.loop import run_steps
from rlme.recorder import Recorder
from rlme.runs.checkpoints import list_checkpoints, read_state
from rlme.runs.display import Display
from rlme.runs.folder import Run
from rlme.runs.writer import RunWriter, check_new_folder, default_folder
from rlme.sampler import Sampler
from rlme.scoring import registry
from rlme.watch.evaluation import Evaluator
from rlme.watch.health import Health

_PACKAGES = ("rlme", "torch", "transformers", "peft", "ray", "vllm", "math-verify")


def train(
    *,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    reward: Any = None,
    model: str | Path | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    monitor: Any = None,
    data: Source | None = None,
    eval_data: Source | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: str | Path | Run | None = None,
    engine: str | None = None,
    workers: int | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Train, and return the run. The arguments are the flags of `rlme train`; `settings` is `--set`.

    `reward` is a name, a function of one sample or a `Reward`; or a list of those, each alone or as a
    `(reward, weight)` pair. `monitor` is one of them or a list. `data` and `eval_data` may also be lists of dicts.
    """
    rewards = [] if reward is None else weighted(reward)
    monitors = [] if monitor is None else [entry for entry, _ in weighted(monitor)]
    names = saved_names([entry for entry, _ in rewards])
    rows = [None if isinstance(source, str | Path) else source for source in (data, eval_data)]
    values = {
        "reward": dict(zip(names, [weight for _, weight in rewards], strict=True)) or None,
        "monitor.rewards": saved_names(monitors) or None,
        "model.name": model,
        "rewards.judge.model": judge,
        "rewards.judge.question": question,
        "data.train": data if rows[0] is None else f"{registry.FROM_PYTHON}rows",
        "data.eval": eval_data if rows[1] is None else f"{registry.FROM_PYTHON}rows",
        "steps": steps,
        "seed": seed,
        "rollout.engine": engine,
        "rollout.workers": workers,
        "cluster.ray": ray,
        **(settings or {}),
    }
    objects = Objects(rewards, rows[0], rows[1], monitors)
    run = train_from_flags(Flags(recipe=recipe, setup=setup, values=values), out, resume, objects)
    assert run is not None
    return run


def train_from_flags(
    flags: Flags, out: str | Path | None, resume: str | Path | Run | None, objects: Objects, dry_run: bool = False
) -> Run | None:
    earlier = Run(os.fspath(resume)) if resume else None
    if earlier and (out or flags.setup):
        raise UserError("--resume goes on in the run's own folder, with its own settings. Drop --out and --setup.")
    config = resolve(flags, earlier.config if earlier else None)
    path = earlier.path if earlier else Path(out).expanduser() if out else default_folder(_run_name(flags, config))
    if not earlier:
        check_new_folder(path)
    with closing(Display()) as display:
        display.phase("read the data")
        with closing(Plan(config, objects, display, flags)) as plan:
            if earlier:
                _check_resumable(earlier, plan)
            display.table({**plan.summary(), "folder": str(path)})
            if dry_run:
                display.say(f"\n{to_toml(plan.config)}")
                return None
            return _run(plan, path, display, earlier)


def _run_name(flags: Flags, config: Config) -> str:
    return Path(flags.recipe).stem if flags.recipe else "+".join(map(registry.short_name, config.reward))


def _check_resumable(earlier: Run, plan: Plan) -> None:
    saved = resolve(Flags(), earlier.config).model_dump()
    saved["monitor"]["stop"] = plan.config.monitor.stop
    for section, now in resolve(Flags(), plan.config.model_dump()).model_dump().items():
        if section not in ("steps", "cluster", "checkpoint") and now != saved[section]:
            keys = (
                [f"{section}.{key}" for key in now if now[key] != saved[section].get(key)]
                if isinstance(now, dict)
                else []
            )
            raise UserError(
                f"A resumed run keeps its settings, but {', '.join(keys) or section} changed. Start a new run."
            )
    if (reward := earlier.info["summary"]["reward"]) != plan.scorer.describe():
        raise UserError(f"A resumed run keeps its reward, which was {reward}. Pass that one, or start a new run.")
    if _data_fingerprint(plan) != earlier.info["data_fingerprint"]:
        raise UserError(
            f"The data ({plan.config.data.train}) changed since this run began. Restore it, or start a new run."
        )
    checkpoints = list_checkpoints(earlier.path)
    if checkpoints and (done := read_state(checkpoints[-1])["step"]) > plan.config.steps:
        raise UserError(f"This run has done {done} steps already. Give --steps of {done} or more.")


def _run(plan: Plan, path: Path, display: Display, earlier: Run | None) -> Run:
    config = plan.config
    display.phase("load the models")
    with plan.start() as (learner, engines):
        assert learner
        audit = earlier.info.get("audit") if earlier else quick_audit(plan, engines, display)
        if not earlier:
            check_new_folder(path)
        writer = RunWriter(path, to_toml(config), _run_info(plan, learner.shares_prefixes()) | {"audit": audit})
        if config.learner.share_prefixes and not writer.info["shares_prefixes"]:
            display.say("This architecture cannot share a prompt between its replies, so it takes the slower path.")
        saver, sampler = RunSaver(plan, learner, writer), Sampler(config, plan.codec, engines, plan.prompts)
        done = saver.restore()
        health = Health(config, display.warn, lambda: plan.scorer.last_failure)
        evaluator = Evaluator(sampler, plan.held_out, plan.accuracy, plan.monitors, display.warn)
        recorder = Recorder(config, writer, display, health, evaluator, saver)
        try:
            run_steps(config, done, sampler, plan.scorer, learner, recorder)
            saver.final()
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
            status = "interrupted" if interrupted else "failed"
            writer.set_status(status, error=first_line(error), warnings=display.warnings)
            if interrupted:
                display.say(f"Stopped. To go on from the last checkpoint: rlme train --resume {shlex.quote(str(path))}")
            raise
        writer.set_status("stopped" if recorder.should_stop else "finished", warnings=display.warnings)
    display.finish(writer.run, writer.run.plot())
    return writer.run


def _data_fingerprint(plan: Plan) -> str:
    return fingerprint([prompt.problem for prompt in plan.prompts + plan.held_out])


def _run_info(plan: Plan, shares_prefixes: bool) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "engine": plan.config.rollout.engine,
        "actors": [job.role for job in plan.jobs()] if plan.config.cluster.ray else [],
        "shares_prefixes": shares_prefixes,
        "summary": plan.summary(),
        "data_fingerprint": _data_fingerprint(plan),
        "versions": versions,
        "hardware": {"platform": platform.platform(), "cpus": os.cpu_count(), "gpus": gpu_names()},
    }
