"""Connects the learners that train one model together, through torch.distributed."""

import socket
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from rlme.models.devices import best_device


class ProcessGroup:
    """Gives one learner the collective operations that it takes part in with the others.

    Rank 0 calls `open_rendezvous`, and then every rank calls `join` with its address and port.
    After that, all ranks must make the same calls in the same order. A lone learner is a group of
    one, which needs no rendezvous and sends nothing.
    """

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timedelta(seconds=timeout)
        self._store: Any = None  # the rendezvous, on rank 0

    def open_rendezvous(self, address: str) -> int:
        """Start listening for the other ranks, and return the port."""
        # We make the socket ourselves, so that it listens on this address alone.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(
            address,
            port,
            self.size,
            timeout=self.timeout,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return port

    def join(self, host: str, port: int) -> None:
        """Meet the other ranks at rank 0's rendezvous."""
        store = self._store or distributed.TCPStore(host, port, self.size, timeout=self.timeout)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=self.timeout)

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over all ranks."""
        if self.size > 1:
            pending = [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]
            for work in pending:
                work.wait()

    def all_reduce_floats(self, values: Sequence[float]) -> list[float]:
        """Return each number's sum over all ranks."""
        totals = torch.tensor(values, dtype=torch.float64, device=best_device(allow_mps=False))
        self.all_reduce([totals])
        return totals.tolist()

    def all_reduce_max(self, count: int) -> int:
        """Return the largest of all the ranks' counts."""
        # Each rank fills in its own entry, so the sums are the list of all the counts.
        counts = [0] * self.size
        counts[self.rank] = count
        return int(max(self.all_reduce_floats(counts)))

    def broadcast(self, value: Any) -> Any:
        """Broadcast rank 0's value, and return it on every rank."""
        objects = [value]
        if self.size > 1:
            distributed.broadcast_object_list(objects, src=0)
        return objects[0]
