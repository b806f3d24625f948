"""A leaner forward pass for the layers of Llama and its close relatives, on the CPU.

transformers writes a layer as some fifty small operations. On a CPU they take a quarter of a decoding
step, and their results fill the memory in training. This is the same layer in fewer operations, with
the same modules and weights. `choose_path` keeps it only where it gives the model's own logits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from rlme.models.attention import AttentionOptions

# A trial on a few tokens cannot show all that a layer does, such as clipping, so they are also named.
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def has_lean_layers(decoder: Any) -> bool:
    modules = [f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES]
    return type(decoder).__module__ in modules and decoder.config.hidden_act == "silu"


def use_lean_layers(decoder: Any) -> None:
    """Switch over a decoder that runs with rlme's attention (see sharing.py)."""
    decoder.rotary_emb.forward = partial(_rotation, decoder.rotary_emb)
    for layer in decoder.layers:
        attention = layer.self_attn
        window = getattr(attention, "sliding_window", getattr(decoder.config, "sliding_window", None))
        layer.forward = partial(_layer_forward, layer, AttentionOptions(attention.scaling, window or None))


def use_own_layers(decoder: Any) -> None:
    """Undo `use_lean_layers`."""
    for module in (decoder.rotary_emb, *decoder.layers):
        del module.forward


def _layer_forward(
    layer: Any,
    options: AttentionOptions,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    rlme_attention: Any,
    **_: Any,
) -> Tensor:
    attention = layer.self_attn
    mlp = layer.mlp
    states = hidden_states[0]  # [token, hidden]
    by_head = (1, len(states), -1, attention.head_dim)

    with _not_kept(_normalise, states, layer.input_layernorm) as rows:
        query = attention.q_proj.forward(rows).view(by_head)
        key = attention.k_proj.forward(rows).view(by_head)
        value = attention.v_proj.forward(rows).view(by_head)
    if hasattr(attention, "q_norm"):  # Qwen3
        query = _normalise(query, attention.q_norm)
        key = _normalise(key, attention.k_norm)
    query = _rotate(query, *position_embeddings)
    key = _rotate(key, *position_embeddings)
    attended = rlme_attention(attention, query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options)
    states = states + attention.o_proj.forward(attended.reshape(len(states), -1))

    with _not_kept(_normalise, states, layer.post_attention_layernorm) as rows:
        gate = mlp.gate_proj.forward(rows)
        up = mlp.up_proj.forward(rows)
    with _not_kept(_gate, gate, up) as gated:
        states = states + mlp.down_proj.forward(gated)
    return states[None]


@contextmanager
def _not_kept(function: Callable[..., Tensor], *arguments: Any) -> Iterator[Tensor]:
    """Yield `function(*arguments)`. Whatever in the block would keep it for the backward pass computes it again.

    It is for a cheap function whose arguments are kept anyway.
    """
    result = function(*arguments)
    if not torch.is_grad_enabled():
        yield result
        return
    identity = id(result)  # the hooks outlive the block, and must not hold the result

    def pack(tensor: Tensor) -> Tensor | None:
        return None if id(tensor) == identity else tensor.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return function(*arguments) if packed is None else packed

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield result


def _rotation(rotary: Any, hidden_states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, [1, token, 1, dim], with the minus sign of the rotation in the sines."""
    cos, sin = type(rotary).forward(rotary, hidden_states, position_ids)
    first_half, second_half = sin.chunk(2, -1)
    return cos[:, :, None], torch.cat([-first_half, second_half], -1)[:, :, None]


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    swapped_halves = heads.roll(heads.shape[-1] // 2, -1)
    return torch.addcmul(heads * cos, swapped_halves, signed_sin)


def _normalise(rows: Tensor, norm: Any) -> Tensor:
    if norm.weight.requires_grad:
        return norm(rows)
    if torch.is_grad_enabled():
        return _FrozenRmsNorm.apply(rows, norm.weight, norm.variance_epsilon)
    return rms_norm(rows, rows.shape[-1:], norm.weight, norm.variance_epsilon)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, up) if torch.is_grad_enabled() else silu(gate).mul_(up)


class _FrozenRmsNorm(torch.autograd.Function):
    """Computes `weight * rows / rms(rows)`, for a weight that does not train."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square() / rows.shape[-1]
        inverse_rms = (mean_square + epsilon).rsqrt()
        ctx.save_for_backward(rows, weight, inverse_rms)
        return (rows * inverse_rms).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, inverse_rms = ctx.saved_tensors
        grad_normalised = grad_outputs[0] * weight
        # Scaling a row changes nothing, so the gradient loses its part along the row.
        along_row = (grad_normalised * rows).mean(-1, keepdim=True) * inverse_rms.square()
        return grad_normalised.addcmul_(rows, along_row, value=-1).mul_(inverse_rms), None, None


class _SwiGlu(torch.autograd.Function):
    """Computes `silu(gate) * up`. The backward pass computes `silu(gate)` again, so that it is not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, ...]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad_outputs[0], gate).mul_(up)
        grad_up = silu(gate).mul_(grad_outputs[0])
        return grad_gate, grad_up
