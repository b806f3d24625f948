"""Finds the machines that a run may use: this one, or those of a Ray cluster, which it joins."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rlme.cluster.placement import Machine
from rlme.cluster.private_ray import QUIET_RAY, environment, keeping_sigterm
from rlme.config import Config
from rlme.core import UserError, first_line
from rlme.engines.choice import gpu_names

_SET_IN_A_RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_SECONDS_TO_CONNECT = 10


@dataclass(frozen=True)
class Hardware:
    machines: list[Machine]
    gpus: int  # to use
    shortage: str = ""  # where the GPUs are only imagined, for a dry run: why it could not run here

    @property
    def is_cluster(self) -> bool:
        return bool(self.machines[0].node)


@contextmanager
def reach(config: Config, dry_run: bool) -> Iterator[Hardware]:
    """A dry run plans for the GPUs that the settings need, even where they are missing."""
    with _joined(config) as is_cluster:
        machines = _nodes() if is_cluster else [_this_machine()]
        found, asked = sum(machine.gpus for machine in machines), config.cluster.gpus
        where, shortage = "the cluster" if is_cluster else "this machine", ""
        if asked != "auto" and asked > found:
            shortage = f"cluster.gpus is {asked}, but {where} has {found}. Lower it, or drop it."
        if config.model.gpu_needed and not found:
            shortage = (
                f"{config.model.name} needs {config.model.gpu_needed}, and {where} has no GPU. Run it on one that has, "
                "or give a smaller --model. `--setup small` learns on a CPU."
            )
        if shortage and not dry_run:
            raise UserError(shortage)
        gpus = max(found, bool(shortage)) if asked == "auto" else asked
        if shortage:
            machines = [replace(machines[0], gpus=gpus)]
        yield Hardware(machines, gpus if config.cluster.ray else min(1, gpus), shortage)


def _this_machine() -> Machine:
    import torch

    return Machine("this machine", torch.get_num_threads(), len(gpu_names()))


def _nodes() -> list[Machine]:
    """This one first. A node that offers neither cores nor GPUs, as a head often does, is left alone."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = sorted((n for n in ray.nodes() if n["Alive"]), key=lambda n: (n["NodeID"] != here, n["NodeManagerAddress"]))
    machines = []
    for node in alive:
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        machines.append(Machine(node["NodeManagerAddress"], cores, gpus, node["NodeID"]))
    offered = [machine for machine in machines if machine.cores or machine.gpus]
    return offered or [replace(machines[0], cores=_this_machine().cores)]


@contextmanager
def _joined(config: Config) -> Iterator[bool]:
    """Whether there is a cluster: one that the caller's program, `--address` or `ray job submit` names."""
    address = config.cluster.address or (os.environ.get("RAY_ADDRESS", "") if _SET_IN_A_RAY_JOB in os.environ else "")
    is_running = config.cluster.ray and "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if is_running or not config.cluster.ray or address in ("", "local"):
        yield is_running
        return
    _check_answers(address)
    with environment(QUIET_RAY), warnings.catch_warnings(action="ignore"), keeping_sigterm():
        import ray

        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has many types for a refusal
            raise UserError(
                f"Cannot join the Ray cluster at {address} ({first_line(error)}). Run rlme on one of its nodes, with "
                "the same version of Ray, or through `ray job submit`."
            ) from None
    try:
        yield True
    finally:
        ray.shutdown()


def _check_answers(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 2**16 - 1:
        raise UserError(
            f"--address cannot be {address}. Give the head's HOST:PORT, as `ray start` printed it, or auto. From "
            "outside the cluster, use `ray job submit -- rlme train ...`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"No Ray cluster answers at {address} ({first_line(error)}). Check the address, or pass --address local "
            "to run on this machine."
        ) from None
