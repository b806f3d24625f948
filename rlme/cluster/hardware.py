"""Finds the machines that a run may use: this one, or those of a Ray cluster, which it joins.

Training and evaluation begin here, and pass what is found to `place_workers`:

    with find_hardware(config, dry_run=False) as hardware:
        placement = place_workers(config, hardware.machines, hardware.gpus, max_length, judges)
"""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rlme.cluster.placement import Card, Machine
from rlme.cluster.private_ray import QUIET_RAY, keeping_sigterm, temporary_environment
from rlme.config import Config
from rlme.config.files import DEFAULT_SETUP
from rlme.core import UserError, first_line
from rlme.models.architectures import FIRST_WITH_BFLOAT16

_RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # set inside a job of `ray job submit`
_SECONDS_TO_CONNECT = 10
_HIGHEST_PORT = 2**16 - 1
_SECONDS_TO_DESCRIBE_CARDS = 300  # a node must first start a process, and import torch
_IMAGINED_CARD = Card(memory=80 * 2**30, capability=(9, 0))  # an H100, for a dry run where there is no GPU


@dataclass(frozen=True)
class Hardware:
    """The machines that a run has, and how many of their GPUs it uses."""

    machines: list[Machine]
    gpus: int
    shortage: str = ""  # why the run could not go here, where a dry run only imagines the GPUs

    @property
    def is_cluster(self) -> bool:
        return bool(self.machines[0].node)

    @property
    def has_bfloat16(self) -> bool:
        """False if any of the GPUs is too old to compute in bfloat16, as a T4 is."""
        return all(card.capability >= FIRST_WITH_BFLOAT16 for machine in self.machines for card in machine.cards)


@contextmanager
def find_hardware(config: Config, dry_run: bool) -> Iterator[Hardware]:
    """Yield the run's hardware, and stay joined to its cluster, if any, until the block ends."""
    with joined_cluster(config) as is_cluster:
        yield describe_hardware(config, is_cluster, dry_run)


def describe_hardware(config: Config, is_cluster: bool, dry_run: bool) -> Hardware:
    """Refuse too few GPUs. A dry run plans for those that the settings need, even where they are missing."""
    machines = _cluster_machines() if is_cluster else [this_machine()]
    available_gpus = sum(machine.gpus for machine in machines)
    shortage = _describe_shortage(config, available_gpus, is_cluster)
    if shortage and not dry_run:
        raise UserError(shortage)

    if config.cluster.gpus != "auto":
        gpus = config.cluster.gpus
    elif shortage:
        gpus = 1  # the model needs a GPU, and there is none
    else:
        gpus = available_gpus
    if shortage:
        cards = tuple(card for machine in machines for card in machine.cards)
        machines = [replace(machines[0], gpus=gpus, cards=cards or (_IMAGINED_CARD,))]
    if not config.cluster.ray:
        gpus = min(1, gpus)
        machines = [with_first_card(machines[0])]
    return Hardware(machines, gpus, shortage)


def asks_for_gpus(config: Config) -> bool:
    """Whether `describe_hardware` could find too few."""
    return bool(config.model.gpu_needed) or config.cluster.gpus != "auto"


def _describe_shortage(config: Config, available_gpus: int, is_cluster: bool) -> str:
    """Say why there are too few GPUs for the run, or return "" where there are enough."""
    where = "the cluster" if is_cluster else "this machine"
    if config.model.gpu_needed and not available_gpus:
        return (
            f"{config.model.name} needs {config.model.gpu_needed}, and {where} has no GPU. "
            "Run it on one that has, or give a smaller --model. "
            f"`--setup {DEFAULT_SETUP}` learns on a CPU."
        )
    requested_gpus = config.cluster.gpus
    if requested_gpus != "auto" and requested_gpus > available_gpus:
        return f"cluster.gpus is {requested_gpus}, but {where} has {available_gpus}. Lower it, or drop it."
    return ""


def find_cards() -> tuple[Card, ...]:
    """Describe the GPUs that this process sees. Apple's is not among them: it has no memory of its own."""
    import torch

    # Reading a card's properties makes no CUDA context, which would take some of its memory.
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return tuple(Card(card.total_memory, (card.major, card.minor)) for card in cards)


def this_machine() -> Machine:
    import torch

    cards = find_cards()
    return Machine("this machine", cores=torch.get_num_threads(), gpus=len(cards), cards=cards)


def with_first_card(machine: Machine) -> Machine:
    """Without Ray every model goes on the first GPU, so the others do not matter."""
    return replace(machine, cards=machine.cards[:1])


def _cluster_machines() -> list[Machine]:
    """List the cluster's live nodes, with the driver's first.

    A node that offers neither cores nor GPUs, as a head often does, is left alone. Where no node
    offers any, the run uses the driver's.
    """
    import ray

    driver_node = ray.get_runtime_context().get_node_id()
    machines = [_machine_of(node) for node in ray.nodes() if node["Alive"]]
    machines.sort(key=lambda machine: (machine.node != driver_node, machine.name))
    usable = [machine for machine in machines if machine.cores or machine.gpus]
    if usable:
        return _with_cards(usable)
    return [replace(machines[0], cores=this_machine().cores)]


def _with_cards(machines: list[Machine]) -> list[Machine]:
    """Have each node with GPUs describe them, since Ray knows only their number."""
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # A task that reserves nothing runs even on a busy node, and sees all its cards.
    task = ray.remote(num_cpus=0, max_calls=1)(find_cards)
    answers = {}
    for machine in machines:
        if machine.gpus:
            on_node = NodeAffinitySchedulingStrategy(machine.node, soft=False)
            answers[machine] = task.options(scheduling_strategy=on_node).remote()

    cards = {}
    for machine, answer in answers.items():
        try:
            cards[machine] = ray.get(answer, timeout=_SECONDS_TO_DESCRIBE_CARDS)
        except RayError as error:
            raise UserError(
                f"The node {machine.name} could not describe its GPUs ({first_line(error)}). "
                "Give every node the same Python environment, with rlme in it."
            ) from None
    return [replace(machine, cards=cards.get(machine, ())) for machine in machines]


def _machine_of(node: dict[str, Any]) -> Machine:
    return Machine(
        name=node["NodeManagerAddress"],
        cores=int(node["Resources"].get("CPU", 0)),
        gpus=int(node["Resources"].get("GPU", 0)),
        node=node["NodeID"],
    )


@contextmanager
def joined_cluster(config: Config) -> Iterator[bool]:
    """Join the run's cluster until the block ends, and yield whether there is one.

    It is the Ray that the caller's program has started, or else the one that `--address` or
    `ray job submit` names.
    """
    address = _cluster_address(config)
    if not config.cluster.ray:
        yield False
    elif _is_ray_running():
        yield True
    elif address in ("", "local"):
        yield False
    else:
        _check_address(address)
        _join(address)
        import ray

        try:
            yield True
        finally:
            ray.shutdown()


def _cluster_address(config: Config) -> str:
    if config.cluster.address:
        return config.cluster.address
    if _RAY_JOB_VARIABLE in os.environ:
        return os.environ.get("RAY_ADDRESS", "")
    return ""


def _is_ray_running() -> bool:
    """Say whether the caller's program has started Ray, without importing it to find out."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _check_address(address: str) -> None:
    """Refuse an address at which nothing answers. Ray itself would try for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    is_valid_port = port.isdecimal() and int(port) <= _HIGHEST_PORT
    if "://" in address or not host or not is_valid_port:
        raise UserError(
            f"--address cannot be {address}. Give the head's HOST:PORT, as `ray start` printed it, "
            "or auto. From outside the cluster, use `ray job submit -- rlme train ...`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"No Ray cluster answers at {address} ({first_line(error)}). Check the address, or "
            "pass --address local to run on this machine."
        ) from None


def _join(address: str) -> None:
    with (
        temporary_environment(QUIET_RAY),
        warnings.catch_warnings(action="ignore"),
        keeping_sigterm(),
    ):
        import ray

        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray has many types for a refusal
            raise UserError(
                f"Cannot join the Ray cluster at {address} ({first_line(error)}). Run rlme on one "
                "of its nodes, with the same version of Ray, or through `ray job submit`."
            ) from None
