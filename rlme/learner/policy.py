"""The model under training: which weights train, how it scores tokens, and how it is saved."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlme.config import Config
from rlme.core import Weights
from rlme.learner.adapters import add_adapters
from rlme.models.loading import compute_dtype, load_model
from rlme.models.logprobs import Pair, micro_batches, passes_by_prompt, token_logprobs
from rlme.models.sharing import Stem, enable_sharing


class Policy:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.dtype = compute_dtype(config.model)
        # Small updates vanish in bfloat16, so whatever trains is float32. PEFT makes adapters so.
        self.model = load_model(config.model, self.dtype if config.model.lora_rank else torch.float32)
        self.shared = config.learner.share_prefixes and enable_sharing(self.model)
        self.peft = add_adapters(self.model, config) if config.model.lora_rank else None
        self.initial = None
        if config.learner.kl and not self.peft:
            self.initial = load_model(config.model, torch.float32).requires_grad_(False)
            self.shared = self.shared and enable_sharing(self.initial)
        self.parameters = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def micro_batches(self, pairs: Sequence[Pair]) -> list[list[int]]:
        return micro_batches(pairs, self.config.learner.micro_batch_tokens, self.shared)

    def logprobs(self, pairs: Sequence[Pair], model: Any = None, stem: Stem | None = None) -> list[Tensor]:
        """For one micro-batch."""
        with self._autocast():
            return token_logprobs(model or self.model, pairs, self.config.rollout.temperature, self.shared, stem)

    def training_passes(self, pairs: Sequence[Pair]) -> Iterator[tuple[list[int], list[Tensor]]]:
        """Each micro-batch's indices and log-probs. The caller runs its backward pass before it takes the next."""
        budget = self.config.learner.micro_batch_tokens
        for tokens, batches in passes_by_prompt(pairs, budget) if self.shared else [((), self.micro_batches(pairs))]:
            with self._autocast():
                stem = Stem(self.model, tokens) if tokens else None
            for batch in batches:
                yield batch, self.logprobs([pairs[index] for index in batch], stem=stem)
            if stem:
                stem.backward()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @torch.no_grad()
    def fixed_logprobs(self, pairs: Sequence[Pair], *, initial: bool = False) -> dict[Pair, Tensor]:
        """For any number of pairs, with no gradient, under the current or the initial weights."""
        found: dict[Pair, Tensor] = {}
        with self._weights_of(initial) as model:
            for batch in self.micro_batches(pairs):
                chosen = [pairs[index] for index in batch]
                found |= dict(zip(chosen, self.logprobs(chosen, model), strict=True))
        return found

    @contextmanager
    def _weights_of(self, initial: bool) -> Iterator[Any]:
        if initial and self.peft:
            with self.peft.disable_adapter():
                yield self.model
        else:
            yield self.initial if initial else self.model

    def weights(self) -> Weights:
        if not self.peft:
            return Weights({name: tensor.cpu().numpy() for name, tensor in self.model.state_dict().items()})
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": weight.detach().cpu().numpy()
            for name, weight in self.parameters.items()
        }
        return Weights(tensors, json.loads(json.dumps(self.peft.peft_config["default"].to_dict(), default=sorted)))

    def save(self, folder: str) -> None:
        """In PEFT's form with LoRA, else in Hugging Face's."""
        if self.peft:
            self.peft.save_pretrained(folder, save_embedding_layers=False)
        else:
            self.model.save_pretrained(folder)
