"""Makes several engines with the same weights act as one.

The sampler and the judges call an `EnginePool` as they would a single engine. The `LearnerPool`
gives it new weights after each update.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlme.cluster.worker import Worker, WorkerFuture, wait_in_turn
from rlme.core import Completion, LogprobQuery, Progress, Request, Sampling, Turn, Weights
from rlme.core.batching import balance


class EnginePool:
    """Splits each batch over the engines by its tokens, and returns the results in its order.

    Example:
        engines = EnginePool(workers)
        engines.load(weights)
        groups = engines.generate(requests, sampling)
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.seconds = 0.0  # spent on sampling so far, by the slowest worker of each batch

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Sample a completion for each seed of each request."""
        return self.begin_generate(requests, sampling).result()

    def begin_generate(self, requests: Sequence[Request], sampling: Sampling) -> WorkerFuture:
        """Begin `generate`, with the weights that were sent last."""
        token_counts = []
        for request in requests:
            reply_tokens = len(request.seeds) * sampling.max_tokens
            token_counts.append(len(request.prompt) + reply_tokens)
        future = self._split_over_workers("generate", requests, token_counts, sampling)

        def wait() -> list[list[Completion]]:
            groups = future.result()
            # With fewer requests than workers, the last workers had nothing to do.
            used_workers = self.workers[: len(requests)]
            self.seconds += max((worker.seconds for worker in used_workers), default=0)
            return groups

        return WorkerFuture(wait)

    def advance(self, turns: Mapping[int, Turn], live: Collection[int], sampling: Sampling, seconds: float) -> Progress:
        """An episode stays with the engine that has its earlier turns, so this is for a pool of one: see `apart`."""
        (worker,) = self.workers
        progress = worker.call("advance", turns, live, sampling, seconds).result()
        self.seconds += worker.seconds
        return progress

    @contextmanager
    def apart(self) -> Iterator[list["EnginePool"]]:
        """A pool for each engine, so that none has to wait for another."""
        pools = [EnginePool([worker]) for worker in self.workers]
        yield pools
        self.seconds += max(pool.seconds for pool in pools)

    def score(self, queries: Sequence[LogprobQuery], adapter: bool = True) -> list[list[float]]:
        """Compute the log-probs that each query asks for, with or without the LoRA adapter."""
        token_counts = [len(query.prompt) for query in queries]
        return self._split_over_workers("score", queries, token_counts, adapter).result()

    def classify(self, encodings: Sequence[Mapping[str, Sequence[int]]]) -> list[list[float]]:
        """Compute each text's logits, where the workers hold a classifier."""
        token_counts = [len(encoding["input_ids"]) for encoding in encodings]
        return self._split_over_workers("classify", encodings, token_counts).result()

    def load(self, weights: Weights) -> None:
        """Have every engine serve these weights from now on."""
        wait_in_turn(self.begin_load(weights))

    def begin_load(self, weights: Weights) -> list[WorkerFuture]:
        """Begin `load` on every engine, and return a future for each."""
        shared_weights = self.workers[0].host.share(weights)
        return [worker.call("load", shared_weights) for worker in self.workers]

    def _split_over_workers(
        self, method: str, items: Sequence[Any], token_counts: Sequence[int], *arguments: Any
    ) -> WorkerFuture:
        """Begin `method(part, *arguments)` on each worker, with its part of the items."""
        parts = [indices for indices in balance(token_counts, len(self.workers)) if indices]

        # Every call begins before any is waited for, so that the workers run side by side.
        futures = []
        for worker, indices in zip(self.workers, parts, strict=False):
            part = [items[index] for index in indices]
            futures.append(worker.call(method, part, *arguments))

        def wait() -> list[Any]:
            results: list[Any] = [None] * len(items)
            for indices, future in zip(parts, futures, strict=True):
                for index, result in zip(indices, future.result(), strict=True):
                    results[index] = result
            return results

        return WorkerFuture(wait)
