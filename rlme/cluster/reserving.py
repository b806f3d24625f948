"""Turns a placement into Ray's terms: a placement group for GPUs, and a preferred node for cores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlme.cluster.placement import Device
from rlme.core import RlmeError

SECONDS_TO_WAIT_FOR_GPUS = 120


@contextmanager
def reserve(devices: Sequence[Device]) -> Iterator[Callable[[int], dict[str, Any]]]:
    """Yields what gives the options of an actor on a device, by the device's index."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

    def on_cores(index: int) -> dict[str, Any]:
        if not (node := devices[index].node):
            return {}
        # A lost node's workers start on another. Ray's soft affinity is no help: it skips actors that reserve nothing.
        alive = {own["NodeID"] for own in ray.nodes() if own["Alive"]}
        others = [own.node for own in devices if own.node in alive] or [ray.get_runtime_context().get_node_id()]
        node = node if node in alive else others[index % len(others)]
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}

    def on_gpus(index: int) -> dict[str, Any]:
        if not group.wait(SECONDS_TO_WAIT_FOR_GPUS):
            raise RlmeError(
                f"The cluster does not have {sum(own.gpus for own in devices)} GPUs free. Wait for them, or lower "
                "--workers, --learners or cluster.gpus."
            )
        device = devices[index]
        share = int(100 * device.gpus / len(device.jobs)) / 100
        return {"num_gpus": share, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index)}

    if not devices[0].gpus:
        yield on_cores
        return
    group = ray.util.placement_group([{"GPU": device.gpus} for device in devices], strategy="PACK")
    try:
        yield on_gpus
    finally:
        ray.util.remove_placement_group(group)
