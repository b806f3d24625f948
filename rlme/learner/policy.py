"""The model under training: which weights train, how it gives log-probs, and how it is saved.

Most models can share prefixes: a group's prompt is then computed once for all of its replies (see
models/tree.py). That changes the speed, and not the results.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlme.config import Config
from rlme.core import TrainSequence, Weights
from rlme.core.tokens import PEFT_PREFIX, TokenPair, adapter_name
from rlme.learner.adapters import add_adapters
from rlme.learner.process_group import ProcessGroup
from rlme.learner.sharding import LogprobModule, recompute_layers, shard, unshard
from rlme.models.devices import compute_dtype, device_for, is_float32_on_cpu, to_device
from rlme.models.distribution import Distribution
from rlme.models.head import chunked_logprobs, chunked_statistics
from rlme.models.loading import load_model, tower_weights, twin_of
from rlme.models.logprobs import HeadReader, PrefixSplit, micro_batches, split_by_prompt, token_logprobs
from rlme.models.paths import choose_path
from rlme.models.sharing import SharedPrefix

_DUMMY = TrainSequence(tokens=(0, 0), mask=(False, True), weight=0.0)


class TokenScores(NamedTuple):
    """What a forward pass tells of one sequence's trained tokens."""

    logprobs: Tensor
    entropies: Tensor | None  # of the whole distribution at each; None where nothing needs them


class Policy:
    def __init__(
        self, config: Config, process_group: ProcessGroup | None = None, max_length: int | None = None
    ) -> None:
        self.config = config
        self.process_group = process_group or ProcessGroup(0, 1, config.cluster.timeout)
        self.dtype = compute_dtype(config.model)
        self.is_sharded = config.learner.shard and self.process_group.size > 1
        self.micro_batch_tokens = config.micro_batch_tokens  # the learner lowers it if memory runs out
        self._read_head = _head_reader(config)
        uses_lora = config.model.lora_rank > 0

        # A sharded model moves to the GPUs later, in pieces.
        device = torch.device("cpu") if self.is_sharded else device_for(config)
        # Small updates vanish in 16 bits, so whatever trains is float32. PEFT makes adapters so.
        self.model = load_model(config.model, self.dtype if uses_lora else torch.float32, device, max_length)
        # Under LoRA its weights never change, so an engine that is a guest in this process can use them too.
        may_lend = uses_lora and config.learner.workers == 1 and device.type != "cuda"
        self.base_model = twin_of(self.model) if may_lend else None
        # Lean layers choose for themselves what to keep, which would undo recomputing.
        lean = is_float32_on_cpu(config) and not config.learner.recompute
        self.path = choose_path(self.model, config.learner.share_prefixes, lean)
        _round_embeddings(self.model, self.dtype)
        _freeze_towers(self.model)
        self.peft = add_adapters(self.model, config) if uses_lora else None
        if config.learner.recompute:
            recompute_layers(self.model)

        self._current = LogprobModule(self.model, self._logprob_function())
        # The KL term's reference. With LoRA that is the same model, with its adapters turned off.
        self._reference = self._current
        if config.learner.kl and not uses_lora:
            initial_model = load_model(config.model, torch.float32, device, max_length).requires_grad_(False)
            choose_path(initial_model, self.path.shares_prefixes, lean)
            _round_embeddings(initial_model, self.dtype)
            self._reference = LogprobModule(initial_model, token_logprobs)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The weights that train, by name."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def forward_passes(self, sequences: Sequence[TrainSequence]) -> Iterator[dict[int, TokenScores]]:
        """Run the model one micro-batch at a time, with gradients.

        Each yield maps a sequence's index to the scores of its trained tokens. The caller must run
        the backward pass of one micro-batch before it takes the next.
        """
        splits = self._split_by_prefix(sequences)
        pass_count = sum(len(split.micro_batches) for split in splits)
        for _ in range(self._dummy_passes_needed(pass_count)):
            (dummy_scores,) = self._scores([_DUMMY], self._current)
            (0 * dummy_scores.logprobs).backward()

        for split in splits:
            with self._autocast():
                prefix = SharedPrefix(self.model, split.prefix) if split.prefix else None
            for indices in split.micro_batches:
                micro_batch = [sequences[index] for index in indices]
                scores = self._scores(micro_batch, self._current, prefix)
                yield dict(zip(indices, scores, strict=True))
            if prefix:
                prefix.backward()

    @torch.no_grad()
    def logprobs_without_gradient(
        self, sequences: Sequence[TrainSequence], *, reference: bool = False
    ) -> dict[TrainSequence, Tensor]:
        """The log-probs of each sequence's trained tokens, under the current or the initial weights."""
        index_lists = self._micro_batches(sequences)
        logprobs: dict[TrainSequence, Tensor] = {}
        with self._using_weights(reference) as model:
            for _ in range(self._dummy_passes_needed(len(index_lists))):
                self._scores([_DUMMY], model)
            for indices in index_lists:
                micro_batch = [sequences[index] for index in indices]
                for sequence, scores in zip(micro_batch, self._scores(micro_batch, model), strict=True):
                    logprobs[sequence] = scores.logprobs
        return logprobs

    def _scores(
        self, micro_batch: Sequence[TrainSequence], model: LogprobModule, prefix: SharedPrefix | None = None
    ) -> list[TokenScores]:
        """One forward pass."""
        arguments = (_as_pairs(micro_batch), self.path, self._read_head, prefix)
        with self._autocast():
            # This calls `token_logprobs(..., *arguments)`. Without the lambda, FSDP2 would inspect every token.
            outputs = model(lambda: arguments)
        return [_trained_scores(sequence, output) for sequence, output in zip(micro_batch, outputs, strict=True)]

    def _split_by_prefix(self, sequences: Sequence[TrainSequence]) -> list[PrefixSplit]:
        """Split into micro-batches. A group that needs several gets its prompt as their shared prefix."""
        # A prefix's keys and values outlive its forward pass, which FSDP2 and recomputing do not allow.
        if self.path.shares_prefixes and not self.is_sharded and not self.config.learner.recompute:
            return split_by_prompt(_as_pairs(sequences), self.micro_batch_tokens)
        return [PrefixSplit(prefix=(), micro_batches=self._micro_batches(sequences))]

    def _micro_batches(self, sequences: Sequence[TrainSequence]) -> list[list[int]]:
        return micro_batches(_as_pairs(sequences), self.micro_batch_tokens, self.path)

    def _dummy_passes_needed(self, real_passes: int) -> int:
        """Sharded learners fetch each other's weights in every pass, so all must make as many passes."""
        if not self.is_sharded:
            return 0
        return self.process_group.all_reduce_max(real_passes) - real_passes

    def _logprob_function(self) -> Callable[..., list[Tensor]]:
        for method in self.config.active_methods:
            if readout := method.readout(self.path.shares_prefixes):
                return partial(token_logprobs, readout=readout)
        return token_logprobs

    def _autocast(self) -> torch.autocast:
        is_enabled = self.dtype != torch.float32
        # Autocast's cache would hold a rounded copy of the whole model, sharded or not.
        return torch.autocast(self.model.device.type, self.dtype, is_enabled, cache_enabled=False)

    @contextmanager
    def _using_weights(self, reference: bool) -> Iterator[LogprobModule]:
        if not reference:
            yield self._current
        elif self.peft:
            with self.peft.disable_adapter():
                yield self._reference
        else:
            yield self._reference

    # Sharding, publishing and saving.

    def shard(self) -> None:
        """Split the weights over the learners, once they have joined their process group."""
        shard(self._current, self.process_group.size)
        if self._reference is not self._current:
            shard(self._reference, self.process_group.size)
        # FSDP2 notes which weights train at its first pass, which must be one with the adapters on.
        self.logprobs_without_gradient([_DUMMY])

    def gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Collect the tensors whole, on the first learner's CPU. The other learners get an empty dict."""
        is_first_learner = self.process_group.rank == 0
        # By identity, so that tied weights are gathered once and stay tied.
        distinct_tensors = {id(tensor): tensor for tensor in tensors.values()}
        copies = {}
        for identity, tensor in distinct_tensors.items():
            gathered = unshard(tensor.detach())  # every learner must take part
            if is_first_learner:
                copies[identity] = gathered.cpu()
        if not is_first_learner:
            return {}
        return {name: copies[id(tensor)] for name, tensor in tensors.items()}

    def weights(self) -> Weights:
        """What trained, for the engines: the adapters with LoRA, and otherwise the whole model."""
        if not self.peft:
            tensors = self.gather(self.model.state_dict(keep_vars=True))
            return Weights({name: tensor.numpy() for name, tensor in tensors.items()})
        tensors = self.gather(self.parameters)
        adapters = {adapter_name(name): tensor.numpy() for name, tensor in tensors.items()}
        # The trip through JSON turns the config's sets and enums into plain values.
        lora_config = json.dumps(self.peft.peft_config["default"].to_dict(), default=sorted)
        return Weights(adapters, json.loads(lora_config))

    def save(self, folder: str, base_name: str) -> None:
        """Save adapters in PEFT's form, or a whole model in Hugging Face's. The first learner writes.

        `base_name` is the driver's name for the base model, which this machine may know by another.
        """
        if not self.peft:
            if tensors := self.gather(self.model.state_dict(keep_vars=True)):
                self.model.save_pretrained(folder, state_dict=tensors)
            return
        self.peft.peft_config["default"].base_model_name_or_path = base_name
        self.model.config.name_or_path = base_name
        if tensors := self.gather(self.parameters):
            adapters = {PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}
            self.peft.save_pretrained(folder, save_embedding_layers=False, state_dict=adapters)


def _head_reader(config: Config) -> HeadReader:
    """Log-probs alone are cheaper, so the other statistics are computed only where a setting needs them."""
    distribution = Distribution(config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)
    if distribution.is_truncated or config.learner.entropy_bonus:
        return partial(chunked_statistics, distribution=distribution)
    return partial(chunked_logprobs, temperature=distribution.temperature)


def _trained_scores(sequence: TrainSequence, output: Tensor) -> TokenScores:
    """Pick the trained tokens out of what the head gave for the sequence's whole continuation."""
    positions = sequence.trained_positions
    if len(positions) < output.shape[-1]:
        output = output[..., to_device(positions, output.device)]
    if output.ndim == 1:
        return TokenScores(output, entropies=None)
    whole_logprobs, truncated_logprobs, entropies = output
    was_drawn = sequence.loss == "policy_gradient"  # top-p and top-k apply only to drawing
    return TokenScores(truncated_logprobs if was_drawn else whole_logprobs, entropies)


def _round_embeddings(model: Any, dtype: torch.dtype) -> None:
    """Have a model with float32 weights pass its hidden states on in `dtype`, as the engine does.

    Autocast alone would leave RoPE in float32. With keys as large as Qwen2's, that widens the gap.
    """
    model.get_input_embeddings().register_forward_hook(lambda _layer, _ids, embeddings: embeddings.to(dtype))


def _freeze_towers(model: Any) -> None:
    """Text gives a vision tower no gradient, so it needs no optimiser state and must not decay."""
    for weight in tower_weights(model):
        weight.requires_grad_(False)


def _as_pairs(sequences: Sequence[TrainSequence]) -> list[TokenPair]:
    return [(sequence.prompt, sequence.continuation) for sequence in sequences]
