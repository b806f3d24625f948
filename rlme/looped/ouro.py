"""The Ouro architecture, from Llama's parts. Importing this lets transformers' Auto classes open it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from huggingface_hub.dataclasses import strict
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GenerationMixin, LlamaConfig
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama as llama
from transformers.utils import ModelOutput, can_return_tuple

IGNORED = -100


@strict
class OuroConfig(LlamaConfig):
    """The last three fields may be changed on a loaded model, between generations."""

    model_type = "ouro"
    total_ut_steps: int = 4
    early_exit_threshold: float | int = 1.0
    exit_entropy_weight: float | int = 0.1


@dataclass
class OuroOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # of the loop at which each token left
    past_key_values: Any = None
    loop_states: tuple[Tensor, ...] | None = None  # of each loop that ran
    exit_probabilities: Tensor | None = None  # [loop, batch, token]; the last loop that ran takes what is left


class OuroDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: OuroConfig, index: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = llama.LlamaAttention(config, index), llama.LlamaMLP(config)
        self.input_layernorm, self.input_layernorm_2 = _norm(config), _norm(config)
        self.post_attention_layernorm, self.post_attention_layernorm_2 = _norm(config), _norm(config)

    def forward(self, states: Tensor, **context: Any) -> Tensor:
        states = states + self.input_layernorm_2(self.self_attn(self.input_layernorm(states), **context)[0])
        return states + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(states)))


def _norm(config: OuroConfig) -> nn.Module:
    return llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)


class _Slots:
    """What attention takes for its cache. It has a slot for each loop and layer.

    A token that has left keeps, for all later loops, the keys and values of its last one.
    """

    def __init__(self, cache: Any, layers: int) -> None:
        self.cache, self.layers, self.loop = cache, layers, 0
        self.has_left: Tensor | None = None
        self.latest: dict[int, tuple[Tensor, Tensor]] = {}
        if isinstance(cache, DynamicCache):  # `generate` sizes it for one loop
            cache.layer_class_to_replicate = DynamicLayer

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if self.has_left is not None:
            frozen, (old_keys, old_values) = self.has_left[:, None, :, None], self.latest[layer]
            keys, values = old_keys.where(frozen, keys), old_values.where(frozen, values)
        self.latest[layer] = keys, values
        if self.cache is None:
            return keys, values
        return self.cache.update(keys, values, self.loop * self.layers + layer)


class OuroPreTrainedModel(llama.LlamaPreTrainedModel):
    config: OuroConfig
    _no_split_modules: ClassVar = ["OuroDecoderLayer"]
    _can_record_outputs: ClassVar[dict[str, Any]] = {}
    _can_compile_fullgraph = False


class OuroModel(OuroPreTrainedModel):
    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(OuroDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm, self.rotary_emb = _norm(config), llama.LlamaRotaryEmbedding(config)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        may_exit: bool = True,
        **options: Any,
    ) -> OuroOutput:
        config, cache = self.config, past_key_values
        states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is None and (config.use_cache if use_cache is None else use_cache) and not self.training:
            cache = DynamicCache()
        if position_ids is None:
            seen = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(seen, seen + states.shape[1], device=states.device)[None]
        exits, slots = may_exit and config.early_exit_threshold < 1, _Slots(cache, len(self.layers))
        if exits and "rlme_attention" in options:
            raise NotImplementedError("a cache of the caller's own would lack the loops that are skipped")
        options |= {
            "attention_mask": create_causal_mask(
                config=config,
                inputs_embeds=states,
                attention_mask=attention_mask,
                past_key_values=cache,
                position_ids=position_ids,
            ),
            "position_embeddings": self.rotary_emb(states, position_ids),
            "past_key_values": slots if exits or cache is not None else None,
        }

        loops, shares, staying = [], [], torch.ones(states.shape[:2], device=states.device)
        for slots.loop in range(config.total_ut_steps):
            if slots.has_left is not None and slots.has_left.all():
                for layer, (keys, values) in slots.latest.items():
                    slots.update(keys, values, layer)
                continue
            before = states
            for block in self.layers:
                states = block(states, **options)
            states = self.norm(states)
            if slots.has_left is not None:
                states = before.where(slots.has_left[..., None], states)
            loops.append(states)
            shares.append(staying * self.early_exit_gate(states)[..., 0].float().sigmoid())
            staying = staying - shares[-1]
            if exits:
                slots.has_left = 1 - staying >= config.early_exit_threshold
        shares[-1] = shares[-1] + staying
        return OuroOutput(states, cache, tuple(loops), torch.stack(shares))


class OuroForCausalLM(OuroPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.model = OuroModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        inputs = (input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache)
        options.pop("num_items_in_batch", None)
        output = self.model(*inputs, may_exit=labels is None, **options)
        loss = (
            None if labels is None else self.exit_loss(output, nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED))
        )
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        return CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=output.past_key_values)

    def exit_loss(self, output: Any, targets: Tensor) -> Tensor:
        """The cross-entropy that is expected over the loop of exit, less a reward for that choice's entropy."""
        counted = targets != IGNORED
        logits = self.lm_head(torch.stack(output.loop_states)[:, counted]).float()
        picks = targets[counted].expand(len(logits), -1)[..., None]
        surprises, shares = -logits.log_softmax(-1).gather(2, picks)[..., 0], output.exit_probabilities[:, counted]
        return (shares * (surprises + self.config.exit_entropy_weight * shares.clamp(min=1e-12).log())).sum(0).mean()


AutoConfig.register(OuroConfig.model_type, OuroConfig)
AutoModel.register(OuroConfig, OuroModel)
AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM)
