"""Gives the policy two ways to fit a model that outgrows a GPU.

`shard` splits the weights over the learners, with FSDP2. `recompute_layers` keeps no activations
inside a layer, and computes them again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlme.core import UserError
from rlme.models.devices import best_device


class LogprobModule(torch.nn.Module):
    """Wraps a model and the function that computes its log-probs as one module, for FSDP2.

    FSDP2 gathers the weights outside the layers, such as the embeddings and the head, around the
    root module's forward call. Our functions call a model's parts one by one, so they need a root
    whose one call covers them all.
    """

    def __init__(self, model: Any, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, arguments: Callable[[], tuple[Any, ...]]) -> list[Tensor]:
        """Call the function on the model and on what `arguments` returns.

        They come in a closure because FSDP2 would otherwise walk through every token of them.
        """
        return self.function(self.model, *arguments())


def shard(scoring: LogprobModule, learners: int) -> None:
    """Split the weights over the learners, in place. A layer gathers its own only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(best_device(allow_mps=False).type, (learners,))
    for module in [*_transformer_layers(scoring.model), scoring]:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # Each loss is already a share of the whole batch's, so gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def recompute_layers(model: Any) -> None:
    """Turn on activation checkpointing for each layer.

    transformers' own works only in training mode, which would turn dropout on.
    """
    for layer in _transformer_layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def unshard(tensor: Any) -> Tensor:
    """Gather a sharded tensor from all the learners. Any other tensor comes back as it is.

    Every learner must ask for a sharded tensor at the same time.
    """
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """Copy a full tensor to a parameter's device, and shard it as that parameter is sharded.

    Every learner has the full tensor, so nothing is sent. A tensor of another shape, such as the
    optimizer's step count, is not sharded.
    """
    if not _is_sharded(parameter) or tensor.shape != parameter.shape:
        return tensor.to(parameter.device, copy=True)

    from torch.distributed.tensor import distribute_tensor

    tensor = tensor.to(parameter.device)
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def _transformer_layers(model: Any) -> list[torch.nn.Module]:
    layer_classes = model._no_split_modules or ()
    layers = [module for module in model.modules() if type(module).__name__ in layer_classes]
    if not layers:
        raise UserError("This architecture does not name its layers. Drop learner.shard and learner.recompute.")
    return layers
