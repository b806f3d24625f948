"""Makes the learners of a run act as one, and sends their weights to the engines.

The training loop calls `update` and `publish` at every step. The session around it saves and
restores checkpoints, and calls `restart` when a learner is lost.
"""

from collections.abc import Sequence
from typing import Any

from rlme.cluster import hosts
from rlme.cluster.engine_pool import EnginePool
from rlme.cluster.worker import Worker, WorkerFuture, wait_in_turn, wait_together
from rlme.core import TrainSequence


class LearnerPool:
    """Calls every learner with the same arguments, and returns the result of rank 0.

    `sleepers` are the engines that share a GPU or a process with a learner, and so sleep during the update.
    `transfer` is how vLLM fetches a whole model from the learners: "nccl" or "ipc". Where it is
    empty, the weights are passed to the engines as an ordinary argument.

    Example:
        metrics = learners.update(groups, step)
        learners.publish()
    """

    def __init__(
        self,
        workers: Sequence[Worker],
        engines: EnginePool,
        sleepers: Sequence[Worker],
        transfer: str,
    ) -> None:
        self.workers = workers
        self.engines = engines
        self.sleepers = sleepers
        self.transfer = transfer
        self.rank_zero = workers[0]
        self.config = self.rank_zero.job.config
        self.seconds = 0.0  # spent on updates so far, by the slowest worker of each update
        self._connect()

    def update(self, groups: Sequence[Sequence[TrainSequence]], step: int) -> dict[str, float]:
        """Make one training step's update, and return its metrics."""
        _put_to_sleep(self.sleepers)
        metrics = self._call_all("update", self.rank_zero.host.share(groups), step)
        self.seconds += max(worker.seconds for worker in self.workers)
        return metrics

    def publish(self) -> None:
        """Have the engines serve the weights as they are now, in every call that begins after this."""
        first_engine, *other_engines = self.engines.workers
        if first_engine.job.is_guest and not other_engines:
            first_engine.call("load", None).result()  # a guest takes them from its learner, with no trip through Ray
            return

        weights = self._call_all("weights")
        futures = self.engines.begin_load(weights)
        if self.transfer == "nccl":
            # So far the engines know only the tensors' names and shapes, and wait for the values.
            futures += self._begin_on_all("broadcast_weights")
        if self.transfer:
            wait_together(futures)  # the ends of a transfer wait for each other, so one can hang the rest
        elif not self.config.rollout.overlap:  # with it, an engine first finishes what it is drawing ahead
            wait_in_turn(futures)  # each engine loads its own copy, apart from the others

    def summed_losses(self, sequences: Sequence[TrainSequence]) -> list[float]:
        """The negative log-likelihood of each supervised sequence, with no update."""
        _put_to_sleep(self.sleepers)
        return self._call_all("summed_losses", self.rank_zero.host.share(sequences))

    def shares_prefixes(self) -> bool:
        """Say whether the learners compute a prompt once for all of its replies."""
        return self._call_all("shares_prefixes")

    def save_model(self, folder: str) -> None:
        with self.rank_zero.writable_folder(folder) as worker_folder:
            self._call_all("save_model", worker_folder, self.config.model.name)

    def save_state(self, folder: str) -> None:
        with self.rank_zero.writable_folder(folder) as worker_folder:
            self._call_all("save_state", worker_folder)

    def load_state(self, folder: str) -> None:
        _put_to_sleep(self.sleepers)
        with self.rank_zero.readable_folder(folder) as worker_folder:
            self._call_all("load_state", worker_folder)

    def restart(self) -> None:
        """Start all the learners afresh, since a process group does not outlive any of its members.

        Engines that live in a learner's process, or fetch their weights by a transfer, restart too.
        """
        engines = dict.fromkeys([*self.engines.workers, *self.sleepers])
        linked_engines = [engine for engine in engines if engine.job.restarts_with_learners]
        for worker in (*self.workers, *linked_engines):
            worker.restart()
        _put_to_sleep([engine for engine in self.sleepers if engine not in linked_engines])
        wait_in_turn([learner.begin_loading() for learner in self.workers])
        wait_in_turn([engine.begin_loading() for engine in linked_engines])
        self._connect()

    def _connect(self) -> None:
        """Link the learners to each other and to the engines, where the run needs that."""
        if len(self.workers) > 1:
            self._form_process_group()
        if self.transfer:
            self._open_transfer()

    def _form_process_group(self) -> None:
        address = self.rank_zero.run(hosts.node_address)
        port = self.rank_zero.call("open_rendezvous", address).result()
        self._call_all("join", address, port)

    def _open_transfer(self) -> None:
        """Set up both ends of vLLM's weight transfer. CUDA IPC needs no rendezvous."""
        rendezvous = self._nccl_rendezvous() if self.transfer == "nccl" else {}
        engine_futures = []
        for index, engine in enumerate(self.engines.workers):
            init_info = dict(rendezvous)
            if self.transfer == "nccl":
                init_info["rank_offset"] = 1 + self.config.rollout.tensor_parallel * index
            engine_futures.append(engine.call("open_transfer", init_info))
        learner_futures = self._begin_on_all("open_transfer", rendezvous)
        wait_together(learner_futures + engine_futures)

    def _nccl_rendezvous(self) -> dict[str, Any]:
        """Describe the NCCL group: the first learner is rank 0, and every engine's GPUs follow."""
        address = self.rank_zero.run(hosts.node_address)
        port = self.rank_zero.run(hosts.free_port, address)
        engine_gpus = self.config.rollout.tensor_parallel * len(self.engines.workers)
        return {
            "master_address": address,
            "master_port": port,
            "world_size": 1 + engine_gpus,
            "packed": True,
        }

    def _begin_on_all(self, method: str, *arguments: Any) -> list[WorkerFuture]:
        return [worker.call(method, *arguments) for worker in self.workers]

    def _call_all(self, method: str, *arguments: Any) -> Any:
        """Call a method on every learner, wait for them all, and return the result of rank 0."""
        futures = self._begin_on_all(method, *arguments)
        return wait_together(futures)[0]


def _put_to_sleep(engines: Sequence[Worker]) -> None:
    """Have these engines give up their GPU memory, to make room for the learners."""
    wait_in_turn([engine.call("sleep") for engine in engines])
