"""Finds the fastest way to run a model that still gives its own logits.

A trial on a few tokens catches more than a list of architectures would, such as recurrent layers,
or logits that are scaled in some new way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlme.models.attention import AttentionOptions
from rlme.models.head import Head
from rlme.models.lean_layers import has_lean_layers, use_lean_layers, use_own_layers
from rlme.models.loading import language_model
from rlme.models.sharing import IMPLEMENTATION, LayerId, hidden_states
from rlme.models.tree import TreeAttention, build_tree

_PROBE = (3, 4, 8, 9, 5)
_PROBE_SIBLING = (3, 4, 5, 6, 7)  # the probe branches off it in the tree
_PROBE_PADDING = 16  # tokens
_PROBE_STEPS = 3  # of decoding, since the fault may be in the cache
_FLOAT32_TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCE = 5e-2


class ForwardPath(NamedTuple):
    """Says which shortcuts a model allows."""

    shares_prefixes: bool  # it runs on a prefix tree; otherwise each sequence takes a row
    has_separate_head: bool  # `Head.of(model)` gives its logits, so they can be computed in chunks


_NO_SHORTCUTS = ForwardPath(shares_prefixes=False, has_separate_head=False)


@torch.no_grad()
def choose_path(model: Any, share_prefixes: bool, lean: bool = False) -> ForwardPath:
    """Try the shortcuts. A model that can share prefixes is left switched to our attention.

    Pass `lean` for a model that will compute on the CPU in float32, to try lean_layers.py on it too.
    """
    if model.config.is_encoder_decoder:
        return _NO_SHORTCUTS

    probe = torch.tensor([_PROBE], device=model.device)
    head_inputs: list[Tensor] = []
    try:
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: head_inputs.extend(inputs)):
            expected = model(input_ids=probe, use_cache=False).logits[0]
    except (RuntimeError, ValueError):
        # A model that is yet to be sharded is on the CPU, and may have kernels for a GPU alone.
        return _NO_SHORTCUTS

    def logits_by_head() -> Tensor:
        return Head.of(model)(head_inputs[0][0])

    def logits_by_parts() -> Tensor:
        return Head.of(model)(language_model(model)(input_ids=probe, use_cache=False).last_hidden_state[0])

    # The first repeats the model's own arithmetic, so in any precision it must agree closely.
    is_known_head = _gives(logits_by_head, expected, _FLOAT32_TOLERANCE)
    if not (is_known_head and _gives(logits_by_parts, expected, _tolerance(model))):
        return _NO_SHORTCUTS
    shares_prefixes = share_prefixes and config_allows_sharing(model.config) and _enable_sharing(model, expected)
    if shares_prefixes and lean:
        _try_lean_layers(model, expected)
    return ForwardPath(shares_prefixes, has_separate_head=True)


def config_allows_sharing(config: Any) -> bool:
    """Say whether the config describes a decoder whose layers all have full or sliding attention."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or []
    return not config.is_encoder_decoder and set(layer_types) <= {"full_attention", "sliding_attention"}


@torch.no_grad()
def ignores_left_padding(model: Any) -> bool:
    """Say whether `generate` gives a padded prompt its own logits. Some recurrent models read the padding."""

    def logits_of_a_few_steps(padding: int) -> Tensor:
        output = model.generate(
            torch.tensor([(0,) * padding + _PROBE], device=model.device),
            attention_mask=torch.tensor([[0] * padding + [1] * len(_PROBE)], device=model.device),
            prefix_allowed_tokens_fn=lambda *_: [_PROBE[0]],  # so that both runs go on alike
            max_new_tokens=_PROBE_STEPS,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits)

    return _gives(lambda: logits_of_a_few_steps(_PROBE_PADDING), logits_of_a_few_steps(0), _tolerance(model))


def _enable_sharing(model: Any, expected_logits: Tensor) -> bool:
    """Switch the model to our attention if it then still gives these logits. Say if it did."""
    decoder = language_model(model)
    original_implementation = decoder.config._attn_implementation
    windows: set[int | None] = set()

    def logits_in_a_tree() -> Tensor:
        decoder.set_attn_implementation(IMPLEMENTATION)
        return _probe_in_a_tree(model, windows)

    # The probe is shorter than any window, so its logits cannot show that a layer kept one from us.
    if _gives(logits_in_a_tree, expected_logits, _tolerance(model)) and windows == _stated_windows(decoder.config):
        return True
    decoder.set_attn_implementation(original_implementation)
    return False


def _try_lean_layers(model: Any, expected_logits: Tensor) -> None:
    decoder = language_model(model)
    if not has_lean_layers(decoder):
        return
    use_lean_layers(decoder)
    windows: set[int | None] = set()
    gives_its_logits = _gives(lambda: _probe_in_a_tree(model, windows), expected_logits, _FLOAT32_TOLERANCE)
    if not gives_its_logits or windows != _stated_windows(decoder.config):
        use_own_layers(decoder)


def _probe_in_a_tree(model: Any, windows: set[int | None]) -> Tensor:
    """Return the probe's logits, and add to `windows` those that the layers asked for."""
    tree = build_tree([_PROBE_SIBLING, _PROBE])
    attention = TreeAttention(tree, model.device)

    def attend(layer: LayerId, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        windows.add(options.window)
        return attention(layer, query, key, value, options)

    return Head.of(model)(hidden_states(model, tree.tokens, tree.depths, attend)[tree.paths[_PROBE]])


def _stated_windows(config: Any) -> set[int | None]:
    """The sizes of the layers' windows by the config, with None for full attention."""
    window = getattr(config, "sliding_window", None) or None
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return {window}
    return {window if layer_type == "sliding_attention" else None for layer_type in layer_types}


def _gives(compute_logits: Callable[[], Tensor], expected: Tensor, tolerance: float) -> bool:
    try:
        return bool((compute_logits().float() - expected).norm() <= tolerance * expected.float().norm())
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        return False  # this architecture cannot run in that way


def _tolerance(model: Any) -> float:
    return _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _LOW_PRECISION_TOLERANCE
