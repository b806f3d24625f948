"""The learner's part of a checkpoint: the trained weights and AdamW's state, in one safetensors file.

A tensor's key is `KIND/PARAMETER`, where the kind is `weight` or one of AdamW's, such as `exp_avg`.
Tensors are saved whole, so that any number of learners can resume from them.
"""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rlme.core import UserError
from rlme.learner.policy import Policy
from rlme.learner.sharding import shard_like
from rlme.models.loading import is_in_a_tower
from rlme.store.checkpoints import LEARNER_FILE, damaged_checkpoint


def save(folder: str, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    tensors = {}
    for name, parameter in policy.parameters.items():
        tensors[f"weight/{name}"] = parameter
        for kind, tensor in sorted(optimizer.state[parameter].items()):
            tensors[f"{kind}/{name}"] = tensor
    gathered = policy.gather(tensors)
    if policy.process_group.rank == 0:
        save_file(gathered, Path(folder, LEARNER_FILE))


@torch.no_grad()
def load(folder: str, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    """Only the first learner reads the file. It broadcasts each tensor to the others."""
    process_group = policy.process_group
    try:
        tensors = load_file(Path(folder, LEARNER_FILE)) if process_group.rank == 0 else {}
    except (OSError, SafetensorError) as error:
        raise damaged_checkpoint(folder, error) from None

    parameters = policy.parameters
    for key in process_group.broadcast(list(tensors)):
        kind, _, name = key.partition("/")
        if name not in parameters:
            if is_in_a_tower(policy.model, name):
                continue  # earlier releases saved those too, though text never trains them
            raise UserError(f"The model has no {name}, which {folder} holds. Give the model that the run began with.")
        parameter = parameters[name]
        tensor = shard_like(process_group.broadcast(tensors.get(key)), parameter)
        if kind == "weight":
            parameter.copy_(tensor)
        else:
            optimizer.state[parameter][kind] = tensor
