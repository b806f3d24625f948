"""Two ways to fit a model that outgrows a card: FSDP2 over the learners, and recomputing each layer's activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlme.core import UserError
from rlme.models.loading import best_device


class Scoring(torch.nn.Module):
    """Makes our way of running a model one forward call, around which FSDP2 gathers the weights outside the layers."""

    def __init__(self, model: Any, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, arguments: Callable[[], tuple[Any, ...]]) -> list[Tensor]:
        """The arguments come in a closure, since FSDP2 would walk through every token of them."""
        return self.function(self.model, *arguments())


def shard(scoring: Scoring, learners: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(best_device().type, (learners,))
    for module in [*_layers(scoring.model), scoring]:
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True)
        # The losses are already shares of the whole batch's, so the gradients are summed, not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def recompute_layers(model: Any) -> None:
    """transformers' own checkpointing works only in training mode, which would turn dropout on."""
    for layer in _layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def whole(tensor: Any) -> Tensor:
    """Every learner must ask for a sharded tensor at the same time."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def laid_out_like(tensor: Tensor, model: Any) -> Tensor:
    """This learner's part of a whole tensor, which all of them have."""
    if not hasattr(model, "full_tensor") or tensor.shape != model.shape:
        return tensor.to(model.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


def _layers(model: Any) -> list[torch.nn.Module]:
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    if not layers:
        raise UserError("This architecture does not name its layers. Drop learner.shard and learner.recompute.")
    return layers
