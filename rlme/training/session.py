"""Carries out a plan: from loading its models until the run finishes, fails or is interrupted.

A run that is resumed has several sessions. This file builds the parts that loop.py is given, restarts
after a lost learner, and leaves the folder in order however the session ends.
"""

import os
import platform
import shlex
import shutil
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from rlme.algorithms.batch import BatchStage
from rlme.algorithms.resampling import Resampling
from rlme.cluster.learner_pool import LearnerPool
from rlme.cluster.worker import LearnerLost
from rlme.config import to_toml
from rlme.core import Message, Problem, RlmeError, UserError, first_line
from rlme.core.names import FROM_PYTHON
from rlme.core.shortages import explain_shortages
from rlme.engines.choice import gpu_names
from rlme.monitor.evaluation import Evaluator
from rlme.monitor.health import Health
from rlme.monitor.held_out import HeldOutSet
from rlme.monitor.verdict import decide, unfinished
from rlme.planning.plan import Plan
from rlme.planning.resuming import code_fingerprints
from rlme.planning.summary import summarise
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.rollout.steps import TrainingRollouts
from rlme.run import Run
from rlme.scoring.endpoint_requests import AccountError
from rlme.scoring.ledger import REQUESTS_FILE, LimitReached
from rlme.scoring.scorer import Scorer
from rlme.store.checkpoints import RunState, last_saved_step
from rlme.store.writer import RunWriter
from rlme.training.checkpointer import Checkpointer
from rlme.training.interrupts import Interrupts
from rlme.training.judge_audit import quick_audit
from rlme.training.judge_choices import apply_choices, record_choices, settings_with_choices
from rlme.training.loop import run_steps
from rlme.training.recorder import Recorder
from rlme.training.supervised import SupervisedLoop
from rlme.training.timer import StepTimer

_VERSIONED_PACKAGES = ("rlme", "torch", "transformers", "peft", "ray", "vllm", "math-verify")
_KEPT_ON_RESUME = ("audit", "checkpoint_step", "choices", "recipe", "wandb_id")  # keys of run.json


class Session:
    def __init__(self, plan: Plan, path: Path, display: Display, resumed: Run | None) -> None:
        self.plan = plan
        self.config = plan.config
        self.path = path
        self.display = display
        self.ledger = plan.rewards.context.ledger
        self.interrupts = Interrupts(display.say)
        self.earlier_info = resumed.info if resumed else {}

        kept_info = {key: value for key, value in self.earlier_info.items() if key in _KEPT_ON_RESUME}
        with explain_shortages("driver"):
            self.writer = RunWriter(path, to_toml(plan.config_to_save), _run_info(plan) | kept_info)
            self.ledger.keep_in(self.writer.path / REQUESTS_FILE)

    def run(self) -> Run:
        """Train to the end, and return the finished run."""
        run = Run(self.path)
        try:
            with self.interrupts.installed(), explain_shortages("driver"):
                self._train_and_conclude(run)
        except BaseException as error:
            self._record_early_end(error)
            if self.interrupts.signal == signal.SIGTERM:
                raise SystemExit(128 + signal.SIGTERM) from None
            raise
        return run

    def _train_and_conclude(self, run: Run) -> None:
        try:
            status = "stopped" if self._load_and_train() else "finished"
        except LimitReached as limit:
            if not last_saved_step(self.writer.path):
                raise LimitReached(f"No step was trained: {limit}") from None
            self._stop_at_limit(run, limit)
            return
        self.writer.update_info(status=status, verdict=decide(run), **self._closing_facts())
        self._show_requests()
        self.display.finish(run, run.plot())

    def _stop_at_limit(self, run: Run, limit: LimitReached) -> None:
        """The last weights were not evaluated, so there is no verdict on them."""
        verdict = unfinished("interrupted")
        verdict["reasons"].append(str(limit))
        self.writer.update_info(status="interrupted", error=str(limit), verdict=verdict, **self._closing_facts())
        self._show_requests()
        step = last_saved_step(self.writer.path)
        self.display.say(
            f"Stopped after step {step}: {limit} Curves: {run.plot()}  Model: {self.path / 'model'}", "bold"
        )
        self.display.say(f"To go on, give a higher limit to: {self._how_to_resume()}")

    def _show_requests(self) -> None:
        if self.ledger.totals:
            self.display.say(f"Endpoints: {self.ledger.describe()}.")

    def _load_and_train(self) -> bool:
        """Returns whether an alarm stopped the run."""
        plan = self.plan
        with (
            plan.tracking.following(self.writer, self.display.warn),
            plan.load_models(self.display, self.writer.path) as models,
        ):
            assert models.learners
            sampler = plan.sampler(models.engines)
            self._note_prefix_sharing(models.learners)
            self._audit_judges(sampler)
            return self._train_with_restarts(sampler, models.learners)

    def _note_prefix_sharing(self, learners: LearnerPool) -> None:
        shares_prefixes = learners.shares_prefixes()
        self.writer.update_info(shares_prefixes=shares_prefixes)
        if self.config.learner.share_prefixes and not shares_prefixes:
            self.display.say(
                "This architecture cannot share a prompt between its replies, so it takes the slower path."
            )

    def _audit_judges(self, sampler: Sampler) -> None:
        """A new run audits its judges. A resumed one gives them what that audit chose."""
        if "audit" not in self.writer.info:
            audit = quick_audit(self.plan, sampler, self.display)
            self.writer.update_info(audit=audit, choices=record_choices(self.plan, self.display))
        choices = self.writer.info.get("choices")
        apply_choices(self.plan, choices)  # to the judges that this run trains on
        self.writer.replace_config(to_toml(settings_with_choices(self.plan.config_to_save, choices or [])))
        self.writer.update_info(summary=summarise(self.plan))

    def _train_with_restarts(self, sampler: Sampler, learners: LearnerPool) -> bool:
        """A learner's state dies with it, so the run then goes back to its last checkpoint."""
        rollouts = TrainingRollouts(sampler, self.plan.prompts, learners.engines)
        checkpointer = Checkpointer(self.plan, learners, rollouts, self.writer, self.interrupts)
        deaths_by_checkpoint: Counter[int] = Counter()
        is_retry = False
        while True:
            try:
                if is_retry:
                    learners.restart()
                return self._train_from_checkpoint(sampler, rollouts, learners, checkpointer)
            except LearnerLost as error:
                checkpointer.discard_snapshot()  # new learners hold untrained weights until restored
                step = last_saved_step(self.writer.path)
                deaths_by_checkpoint[step] += 1
                if deaths_by_checkpoint[step] > self.config.cluster.restarts or self.interrupts.signal:
                    raise
                self.display.warn(f"{error.event}, and restarts from step {step}.")
                is_retry = True
            except LimitReached:  # rewards are read between updates, so the weights are of a whole step
                checkpointer.save_checkpoint()
                if last_saved_step(self.writer.path):
                    checkpointer.save_final_model()
                raise
            except (KeyboardInterrupt, AccountError):
                if checkpointer.has_unsaved_step:
                    self.display.say("Saving once the workers are free. Ctrl-C now stops without saving.")
                with suppress(RlmeError):  # the signal may have reached the learner too
                    checkpointer.save_checkpoint()
                raise

    def _train_from_checkpoint(
        self, sampler: Sampler, rollouts: TrainingRollouts, learners: LearnerPool, checkpointer: Checkpointer
    ) -> bool:
        state = checkpointer.restore()
        was_stopped = False
        if supervision := self.plan.supervision:
            loop = SupervisedLoop(
                supervision=supervision,
                learners=learners,
                sampler=sampler,
                checkpointer=checkpointer,
                writer=self.writer,
                display=self.display,
            )
            loop.run_steps(state.step)
        else:
            was_stopped = self._reinforce(state, sampler, rollouts, learners, checkpointer)
        checkpointer.save_checkpoint()
        checkpointer.save_final_model()
        return was_stopped

    def _reinforce(
        self,
        state: RunState,
        sampler: Sampler,
        rollouts: TrainingRollouts,
        learners: LearnerPool,
        checkpointer: Checkpointer,
    ) -> bool:
        rewards = self.plan.rewards
        scorer = Scorer(rewards.trained, rewards.accuracy)
        stages = self._batch_stages(sampler, rollouts, scorer)
        held_out = HeldOutSet(self.plan.held_out, rewards.accuracy, rewards.monitors)
        recorder = Recorder(
            config=self.config,
            writer=self.writer,
            display=self.display,
            timer=StepTimer(learners),
            health=Health(self.config, rewards.trained, self.display.warn),
            evaluator=Evaluator(held_out, sampler, rewards.held_out, self.display.warn),
            checkpointer=checkpointer,
            ledger=self.ledger,
        )
        # If an alarm asked to stop, but the run was cut off before it did, stop now.
        # If it did stop, and the user has resumed it all the same, go on.
        has_stopped_before = self.earlier_info.get("status") == "stopped"
        recorder.should_stop = state.stopping and self.config.monitor.stop and not has_stopped_before

        run_steps(self.config, state.step, rollouts, scorer, stages, learners, recorder)
        return recorder.should_stop

    def _batch_stages(self, sampler: Sampler, rollouts: TrainingRollouts, scorer: Scorer) -> list[BatchStage]:
        stages: list[BatchStage] = []
        if self.config.rollout.resample:
            stages.append(Resampling(rollouts, scorer, max_attempts=self.config.rollout.resample))
        for method in self.config.active_methods:
            if stage := method.batch_stage(self.plan, sampler):
                stages.append(stage)
        return stages

    def _record_early_end(self, error: BaseException) -> None:
        has_logged = any(self.writer.log_sizes().values())
        if isinstance(error, UserError) and not self.earlier_info and not has_logged:
            _remove_run(self.path)  # so that the same --out works once the mistake is mended
            return

        is_interrupt = isinstance(error, KeyboardInterrupt | SystemExit) or bool(self.interrupts.signal)
        status = "interrupted" if is_interrupt else "failed"
        with suppress(OSError):  # the disk may be full
            self.writer.update_info(status=status, error=first_line(error), **self._closing_facts())
            self.writer.update_info(verdict=self.writer.info.get("verdict") or unfinished(status))
        saved_step = last_saved_step(self.writer.path)
        if is_interrupt or saved_step:
            self.display.say(f"Stopped. To go on from step {saved_step}: {self._how_to_resume()}")

    def _how_to_resume(self) -> str:
        config = self.config
        needed_again = [*config.reward, *config.monitor.rewards, *config.data.sources]
        needed_again += [*config.rollout.tools, config.rollout.env]
        command = "sft" if config.is_supervised else "train"
        if any(name.startswith(FROM_PYTHON) for name in needed_again):
            return f"call rlme.{command}(resume={str(self.path)!r}), with the same objects and rows"
        consent = " --set model.trust_remote_code=true" if config.model.trust_remote_code else ""
        return f"rlme {command} --resume {shlex.quote(str(self.path))}{consent}"

    def _closing_facts(self) -> dict[str, Any]:
        """The warnings of earlier sessions and of this one, each once, and what endpoints were sent."""
        warnings = list(dict.fromkeys([*self.earlier_info.get("warnings", []), *self.display.warnings]))
        return {"warnings": warnings} | ({"endpoints": self.ledger.totals} if self.ledger.totals else {})


def _run_info(plan: Plan) -> dict[str, Any]:
    """What run.json says of a run from its start."""
    versions = {"python": platform.python_version()}
    for package in _VERSIONED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    placement = {}
    for device in plan.placement.devices:
        placement[device.name] = [job.name for job in device.jobs]
    return {
        "recipe": plan.recipe_name,
        "engine": plan.config.rollout.engine,
        "actors": [job.role for job in plan.placement.jobs] if plan.config.cluster.ray else [],
        "summary": summarise(plan),
        "placement": placement,
        "live_judge": plan.rewards.has_live_judge,
        **plan.inputs,
        **({"tools": tools} if (tools := plan.prompts.tools or _first_rows_tools(plan.prompts.problems)) else {}),
        "system_turn": _shared_system_turn(plan.prompts.problems),
        "code_fingerprints": code_fingerprints(plan.config),
        "versions": versions,
        "hardware": {"platform": platform.platform(), "cpus": os.cpu_count(), "gpus": gpu_names()},
    }


def _first_rows_tools(problems: Sequence[Problem]) -> Sequence[Any]:
    return next((problem.tools for problem in problems if problem.tools), ())


def _shared_system_turn(problems: Sequence[Problem]) -> str | None:
    """The system turn that all the rows have, if they have one. `rlme chat` and an export then use it."""
    first_turns = {problem.history[:1] for problem in problems}
    match list(first_turns):
        case [(Message("system", content),)]:
            return content
    return None


def _remove_run(path: Path) -> None:
    """Empty the folder, and then remove it if that can be done: it may be a link or a mount point."""
    for entry in path.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    with suppress(OSError):
        path.rmdir()
