"""Makes a tiny looped model, and trains it on given targets by Ouro's own loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlme.looped.ouro import OuroConfig, OuroForCausalLM

_HEAD_WIDTH = 16
_WARM_UP = 0.1


def tiny_config(vocabulary: int, width: int, layers: int, loops: int, **more: Any) -> OuroConfig:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": width // _HEAD_WIDTH}
    more = {"bos_token_id": None, "eos_token_id": None, "initializer_range": width**-0.5} | more
    return OuroConfig(vocab_size=vocabulary, num_hidden_layers=layers, total_ut_steps=loops, **sizes, **more)


def new_model(config: OuroConfig, seed: int) -> OuroForCausalLM:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = OuroForCausalLM(config)
    for name, weight in model.named_parameters():
        if "layernorm_2" in name:  # each block begins as a small change to its input, however deep the stack
            torch.nn.init.constant_(weight, 0.3)
    torch.nn.init.normal_(model.model.embed_tokens.weight, generator=torch.Generator().manual_seed(seed))
    return model


def fit(model: Any, batch: Callable[[], tuple[Tensor, Tensor]], steps: int, rate: float) -> None:
    """`batch` gives token ids, and the target at each of them."""
    # Muon, on the layers' matrices, gets attention past its first plateau far sooner than Adam does.
    matrices = {weight: None for weight in model.model.layers.parameters() if weight.ndim == 2}
    optimizers = [
        torch.optim.Muon(list(matrices), weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([weight for weight in model.parameters() if weight not in matrices], betas=(0.9, 0.95)),
    ]
    for step in range(1, steps + 1):
        ids, targets = batch()
        model.exit_loss(model.model(ids, use_cache=False, may_exit=False), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min(step / steps / _WARM_UP, math.cos(step / steps * math.pi / 2))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
