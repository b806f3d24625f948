"""Loads the models of a command on their workers, and connects them. Every command loads them here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlme.cluster.engine_pool import EnginePool
from rlme.cluster.hardware import Hardware, this_machine, with_first_card
from rlme.cluster.hosts import Host
from rlme.cluster.learner_pool import LearnerPool
from rlme.cluster.placement import JudgeModel, Placement
from rlme.cluster.startup import start_workers
from rlme.cluster.worker import Worker
from rlme.config import Config
from rlme.core.names import BUILTIN
from rlme.models.architectures import find_builtin_model
from rlme.planning.fitting import Workload, fit_workers
from rlme.planning.merging import with_whole_models
from rlme.scoring.context import RewardContext
from rlme.scoring.handles import POLICY_NAMES

_USUAL_PROMPT_TOKENS = 1024  # for judges that load before they have seen any prompt


@dataclass(frozen=True)
class Models:
    engines: EnginePool  # they serve the policy
    learners: LearnerPool | None  # None for a command that does not train


@contextmanager
def load_models(
    placement: Placement,
    context: RewardContext,
    *,
    on_ray: bool,
    on_cluster: bool = False,
    spare_host: Host | None = None,
    start_folder: Path | None = None,
) -> Iterator[Models]:
    """Start the placement's workers, and give each model that a reward asked for its engine.

    Where the policy is an earlier run or an adapter, a run keeps it whole in its `start_folder`.
    """
    with ExitStack() as stack:
        placement = stack.enter_context(with_whole_models(placement, start_folder))
        workers = stack.enter_context(
            start_workers(placement, context.warn, on_ray=on_ray, on_cluster=on_cluster, spare_host=spare_host)
        )
        engines = EnginePool(_with_role("rollout", workers))
        judge_workers = iter(_with_role("judge", workers))  # in the order of `judges_to_place`
        for handle in context.handles.values():
            handle.engine = EnginePool([next(judge_workers)]) if handle.needs_worker else engines

        learners = None
        if learner_workers := _with_role("learner", workers):
            sleepers = _engines_beside_learners(placement, workers)
            learners = LearnerPool(learner_workers, engines, sleepers, placement.transfer)
        yield Models(engines, learners)


@contextmanager
def load_judges(context: RewardContext) -> Iterator[None]:
    """Load only the rewards' models, without Ray, for a command that scores replies and draws none."""
    if not context.handles:
        yield
        return
    machine = with_first_card(this_machine())
    workload = Workload(
        config=context.config,
        hardware=Hardware([machine], min(1, machine.gpus)),
        judges=judges_to_place(context),
        prompt_tokens=_USUAL_PROMPT_TOKENS,
        task="score",
    )
    with load_models(fit_workers(workload, context.warn), context, on_ray=False):
        yield


def judges_to_place(context: RewardContext) -> list[JudgeModel]:
    """The models that rewards asked for, and that need a worker each."""
    return [
        JudgeModel(handle.tokenizer.name, handle.engine_name, handle.max_length, handle.name in POLICY_NAMES)
        for handle in context.handles.values()
        if handle.needs_worker
    ]


def with_builtin_model(config: Config) -> Config:
    """The settings with a `builtin:` model's folder in place of its name. Its weights are made later."""
    if not config.model.name.startswith(BUILTIN):
        return config
    return config.changed({"model.name": find_builtin_model(config.model.name)})


def _with_role(role: str, workers: Sequence[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.job.role == role]


def _engines_beside_learners(placement: Placement, workers: Sequence[Worker]) -> list[Worker]:
    """Those on a learner's GPU or in its process. They must free their memory during each update."""
    jobs = []
    for device in placement.devices:
        jobs += [job for job in device.jobs if device.is_learner_gpu or job.is_guest]
    engine_workers = _with_role("rollout", workers) + _with_role("judge", workers)
    return [worker for worker in engine_workers if worker.job in jobs]
