"""The engine for machines without vLLM, and for judges. It runs any transformers model as it is.

A rollout worker or a judge's worker holds one, and calls it through the `Engine` protocol.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rlme.config import Config
from rlme.core import Completion, LogprobQuery, Progress, Request, Sampling, Turn, Weights
from rlme.core.batching import padded_batches
from rlme.core.tokens import TokenPair, adapter_name
from rlme.data.tokenizer import Tokenizer
from rlme.engines.decoding import decode_plain, decode_shared
from rlme.engines.seq2seq import fuse_activations, score_seq2seq, write_seq2seq
from rlme.engines.serving_linear import Adapter, serve_linear_layers
from rlme.engines.turn_decoding import TurnDecoder
from rlme.models.devices import compute_dtype, device_for, is_float32_on_cpu, release_memory
from rlme.models.loading import check_adapters_have_layers, load_model
from rlme.models.logprobs import micro_batches, token_logprobs
from rlme.models.paths import choose_path, ignores_left_padding

# Tokens in one forward pass. A GPU needs more to be kept busy.
PREFILL_TOKENS = 1024
SCORING_TOKENS = 2048
GPU_PASS_TOKENS = 8192


class TransformersEngine:
    """Samples and scores with a transformers model, and shares prefixes where the model can."""

    def __init__(self, config: Config, max_length: int | None = None, base_model: Any = None) -> None:
        """A learner in the same process may lend it the `base_model`, so that the two hold its weights once."""
        self.model_settings = config.model
        self.batch_tokens = config.batch_tokens
        device = device_for(config)
        self.prefill_tokens = GPU_PASS_TOKENS if device.type == "cuda" else PREFILL_TOKENS
        self.scoring_tokens = GPU_PASS_TOKENS if device.type == "cuda" else SCORING_TOKENS

        self.model = base_model or load_model(config.model, compute_dtype(config.model), device, max_length)
        self.model.requires_grad_(False)
        # A checkpoint's own top-k or repetition penalty must not apply.
        self.model.generation_config = GenerationConfig()
        self.path = choose_path(self.model, config.learner.share_prefixes, lean=is_float32_on_cpu(config))
        if self.model.config.is_encoder_decoder:
            fuse_activations(self.model)
        # An unusual architecture may read a layer's weight itself, which fails on a prepacked one.
        is_ordinary = self.path.shares_prefixes or self.model.config.model_type == "t5"
        self.layers = serve_linear_layers(self.model, prepack=is_ordinary, is_borrowed=base_model is not None)
        self._turns: TurnDecoder | None = None  # while there are episodes in progress

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Return a completion for each seed of each request."""
        if self.model.config.is_encoder_decoder:
            return write_seq2seq(self.model, requests, sampling, self.prefill_tokens)
        with self._using_adapter(sampling.adapter):
            return self._sample(requests, sampling)

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        prompt_lengths = []
        cache_sizes = []  # in tokens
        for request in requests:
            prompt_copies = 1 if self.path.shares_prefixes else len(request.seeds)
            prompt_lengths.append(len(request.prompt))
            cache_sizes.append(prompt_copies * len(request.prompt) + len(request.seeds) * sampling.max_tokens)

        groups: dict[int, list[Completion]] = {}
        for indices in padded_batches(prompt_lengths, cache_sizes, self.batch_tokens):
            batch = [requests[index] for index in indices]
            if self.path.shares_prefixes:
                batch_groups = decode_shared(self.model, batch, sampling, self._decode, self.prefill_tokens)
            else:
                batch_groups = decode_plain(self.model, batch, sampling, self._decode, self._pads)
            groups.update(zip(indices, batch_groups, strict=True))
        return [groups[index] for index in range(len(requests))]

    @torch.inference_mode()
    def advance(self, turns: Mapping[int, Turn], live: Collection[int], sampling: Sampling, seconds: float) -> Progress:
        """Go on with episodes of several turns, until a turn ends or `seconds` have passed."""
        if not live:
            self._turns = None
            return Progress({}, [])
        with self._using_adapter(sampling.adapter):
            if not self.path.shares_prefixes:
                return Progress(self._sample_whole_turns(turns, sampling), [])
            self._turns = self._turns or TurnDecoder(self.model, self._decode, self.prefill_tokens, self.batch_tokens)
            return self._turns.advance(turns, live, sampling, seconds)

    def _sample_whole_turns(self, turns: Mapping[int, Turn], sampling: Sampling) -> dict[int, Completion]:
        """For a model that keeps a cache of its own kind. It reads each episode again, at every turn."""
        completions: dict[int, Completion] = {}
        for max_tokens in {turn.max_tokens for turn in turns.values()}:
            alike = {number: turn for number, turn in turns.items() if turn.max_tokens == max_tokens}
            requests = [Request(turn.tokens, (turn.seed,)) for turn in alike.values()]
            groups = self._sample(requests, replace(sampling, max_tokens=max_tokens))
            completions |= {number: group[0] for number, group in zip(alike, groups, strict=True)}
        return completions

    @cached_property
    def _pads(self) -> bool:
        return ignores_left_padding(self.model)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Opened at its first use, since only stop strings need it."""
        return Tokenizer(self.model_settings.name, self.model_settings.trust_remote_code)

    @torch.inference_mode()
    def score(self, queries: Sequence[LogprobQuery], adapter: bool = True) -> list[list[float]]:
        """Return the summed log-prob of each target of each query.

        With `adapter` false, a LoRA policy scores under its initial weights.
        """
        if self.model.config.is_encoder_decoder:
            return score_seq2seq(self.model, queries, self.prefill_tokens)

        pairs = []
        for query in queries:
            for target in query.targets:
                pairs.append((query.prompt, target))

        with self._using_adapter(adapter):
            totals = self._summed_logprobs(pairs)

        scores = []
        for query in queries:
            scores.append([totals[query.prompt, target] for target in query.targets])
        return scores

    def _summed_logprobs(self, pairs: list[TokenPair]) -> dict[TokenPair, float]:
        totals: dict[TokenPair, float] = {}
        for indices in micro_batches(pairs, self.scoring_tokens, self.path):
            batch = [pairs[index] for index in indices]
            logprobs = token_logprobs(self.model, batch, self.path)
            sums = torch.stack([pair_logprobs.sum() for pair_logprobs in logprobs])
            totals.update(zip(batch, sums.tolist(), strict=True))
        return totals

    @contextmanager
    def _using_adapter(self, use: bool) -> Iterator[None]:
        for layer in self.layers.values():
            layer.use_adapter = use
            if use:
                layer.fold()
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.use_adapter = True

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Serve these weights from now on."""
        self._turns = None
        if weights.lora:
            check_adapters_have_layers(weights, self.layers)
            scale = weights.lora["lora_alpha"] / weights.lora["r"]
            for name, layer in self.layers.items():
                layer.set_adapter(self._adapter_for(name, weights, scale))
            return

        for name, layer in self.layers.items():
            layer.set_weight(self._to_tensor(weights.tensors[f"{name}.weight"], layer.dtype))
        # The rest: embeddings, norms and biases.
        for name, parameter in self.model.named_parameters():
            parameter.copy_(self._to_tensor(weights.tensors[name], parameter.dtype))

    def _adapter_for(self, layer_name: str, weights: Weights, scale: float) -> Adapter | None:
        """Return the layer's adapter, or None if it has none or the adapter would add zero."""
        down_name = adapter_name(f"{layer_name}.lora_A.weight")
        up_name = adapter_name(f"{layer_name}.lora_B.weight")
        if up_name not in weights.tensors or not weights.tensors[up_name].any():
            return None
        dtype = self.layers[layer_name].dtype
        down = self._to_tensor(weights.tensors[down_name], dtype).T
        up = (self._to_tensor(weights.tensors[up_name], dtype) * scale).T.contiguous()
        return Adapter(down, up)

    def _to_tensor(self, array: Any, dtype: torch.dtype) -> Tensor:
        return torch.tensor(array, dtype=dtype, device=self.model.device)

    def sleep(self) -> None:
        """Give the memory that sampling took back to the learner. The weights stay."""
        for layer in self.layers.values():
            layer.folded = None
        release_memory(self.model.device)
