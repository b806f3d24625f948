"""Updates the policy from `TrainSequence`s. It knows tokens and weights, and nothing of rewards.

A run may have several learners, each on a worker of its own. All of them get every call with the
same arguments. Each computes a share of the gradient, and the shares are summed.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from rlme.config import Config
from rlme.config.schedule import learning_rate_at
from rlme.core import RlmeError, Tokens, TrainSequence, Weights
from rlme.core.batching import balance
from rlme.core.errors import OVERFLOW_ADVICE
from rlme.core.shortages import is_out_of_memory
from rlme.learner import checkpoint
from rlme.learner.loss_scaling import loss_factors
from rlme.learner.losses import entropy_scale, kl_estimate, loss_scales, policy_gradient_losses
from rlme.learner.policy import Policy, TokenScores
from rlme.learner.process_group import ProcessGroup
from rlme.learner.sharding import unshard
from rlme.learner.transfer import WeightSender
from rlme.models.devices import release_memory, to_device

Minibatch = Sequence[TrainSequence]
Result = TypeVar("Result")
_ROUNDING = 1e-3  # of a log-prob in float32


@dataclass
class FrozenLogprobs:
    """The log-probs that the losses compare with, by sequence. Once set, each stays fixed for the step.

    Most are computed ahead. The first minibatch's `old` ones are filled in by its own forward pass,
    since no weight has moved by then. So a step with one minibatch needs no extra pass for them.
    """

    old: dict[TrainSequence, Tensor] = field(default_factory=dict)  # before the first update
    reference: dict[TrainSequence, Tensor] = field(default_factory=dict)  # the initial model's


class Learner:
    def __init__(self, config: Config, rank: int = 0, max_length: int | None = None) -> None:
        self.config = config
        self.settings = config.learner
        self.process_group = ProcessGroup(rank, self.settings.workers, config.cluster.timeout)
        self.policy = Policy(config, self.process_group, max_length)
        self.sender: WeightSender | None = None

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        """Made at its first use, since sharding replaces the parameters."""
        return torch.optim.AdamW(
            self.policy.parameters.values(),
            lr=self.config.learning_rate,
            betas=self.settings.betas,
            eps=self.settings.epsilon,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    def update(self, groups: Sequence[Sequence[TrainSequence]], step: int) -> dict[str, float]:
        """Make all the optimiser steps for one training step's sequences, and return their metrics."""
        learning_rate = learning_rate_at(self.config, step)
        self.optimizer.param_groups[0]["lr"] = learning_rate

        minibatches = _split_into_minibatches(groups, self.settings.minibatches)
        if self._has_policy_gradient(minibatches):
            measured = self._my_sampled_sequences(minibatches)
        else:
            # Every group is flat, so all are skipped. The health check still needs a `logprob_gap`.
            measured = [
                sequence for sequence in next(filter(None, groups), [])[:1] if sequence.loss == "policy_gradient"
            ]
        frozen = self._within_memory(lambda: self._freeze_logprobs(measured, first_minibatch=minibatches[0]))

        losses, grad_norms = [], []
        for _ in range(self.settings.epochs):
            for minibatch in minibatches:
                losses.append(self.backward(minibatch, frozen))
                grad_norms.append(self._optimizer_step())

        release_memory(self.policy.model.device)  # an engine may be about to wake on this GPU
        return {
            **_mean_losses(losses),
            **self._drift_metrics(measured, frozen),
            **self._memory_metrics(),
            "grad_norm": fmean(grad_norms),
            "learning_rate": learning_rate,
        }

    def backward(self, minibatch: Minibatch, frozen: FrozenLogprobs) -> dict[str, float]:
        """Leave the minibatch's gradient on the weights, and return its losses by their metric names."""
        scales = loss_scales(self.settings, minibatch, self.config.rollout.max_tokens)
        for factor in loss_factors(self.policy.dtype, self._token_weights(minibatch, scales)):
            totals = self._within_memory(partial(self._backward_my_share, minibatch, scales, frozen, factor))
            gradients = self._sum_gradients_over_learners()
            if factor != 1:
                torch._foreach_div_(gradients, factor)
            if self.policy.dtype != torch.float16 or unshard(get_total_norm(gradients)).isfinite():
                break

        summed_totals = self.process_group.all_reduce_floats([float(total) for total in totals.values()])
        return dict(zip(totals, summed_totals, strict=True))

    def _backward_my_share(
        self, minibatch: Minibatch, scales: list[float], frozen: FrozenLogprobs, factor: float
    ) -> dict[str, Tensor | float]:
        """Compute `factor` times this learner's share of the gradient.

        The losses stay tensors, since reading one would make the loop wait for the GPU.
        """
        my_indices = self._my_share(minibatch)
        my_sequences = [minibatch[index] for index in my_indices]
        my_scales = [scales[index] for index in my_indices]

        totals: dict[str, Tensor | float] = {"loss": 0.0}
        totals |= {sequence.loss_metric: 0.0 for sequence in minibatch if sequence.loss_metric}
        entropy_factor = entropy_scale(self.settings, minibatch)
        self.optimizer.zero_grad()
        for micro_batch in self.policy.forward_passes(my_sequences):
            sequence_losses = []
            for index, scores in micro_batch.items():
                sequence = my_sequences[index]
                sequence_loss = my_scales[index] * self._summed_loss(sequence, scores.logprobs, frozen)
                if entropy_factor and sequence.loss == "policy_gradient":
                    sequence_loss = sequence_loss - entropy_factor * _summed_entropy(scores)
                sequence_losses.append(sequence_loss)
                if sequence.loss_metric:
                    totals[sequence.loss_metric] += sequence_loss.detach()
            loss = torch.stack(sequence_losses).sum()
            (factor * loss).backward()
            totals["loss"] += loss.detach()
        return totals

    def _token_weights(self, minibatch: Minibatch, scales: list[float]) -> list[float]:
        """For each sequence, about how much one of its log-probs counts in the loss."""
        weights = []
        for sequence, scale in zip(minibatch, scales, strict=True):
            slope = abs(sequence.weight) + self.settings.kl + self.settings.entropy_bonus
            if sequence.loss == "supervised":
                slope = 1.0
            weights.append(abs(scale) * slope)
        return weights

    def _within_memory(self, run_passes: Callable[[], Result]) -> Result:
        """Run some passes of the model. If memory runs out, halve the micro-batch and begin them again."""
        while True:
            try:
                return run_passes()
            except (MemoryError, RuntimeError) as error:
                # Sharded learners make each pass together, so one cannot go back alone.
                can_retry = self.policy.micro_batch_tokens > 1 and not self.policy.is_sharded
                if not (can_retry and is_out_of_memory(error)):
                    raise
            # Only here, past the handler, has the failed pass let go of its tensors.
            gc.collect()
            release_memory(self.policy.model.device)
            self.policy.micro_batch_tokens //= 2

    def _memory_metrics(self) -> dict[str, float]:
        """The smallest of the learners' micro-batches, once any has had to be halved."""
        smallest = -self.process_group.all_reduce_max(-self.policy.micro_batch_tokens)
        return {"micro_batch_tokens": smallest} if smallest < self.config.micro_batch_tokens else {}

    def _summed_loss(self, sequence: TrainSequence, logprobs: Tensor, frozen: FrozenLogprobs) -> Tensor:
        """The sum of the losses of one sequence's trained tokens."""
        if sequence.loss == "supervised":
            return -logprobs.sum()  # its weight is applied by `loss_scales`
        if sequence not in frozen.old:
            frozen.old[sequence] = logprobs.detach()  # the first minibatch: no weight has moved yet
        engine_logprobs = to_device(sequence.engine_logprobs, logprobs.device, torch.float32)
        if self.config.is_interactive:
            # The engine's rounding depends on when each tool answered. It must not reach the weights.
            is_rounding = (engine_logprobs - frozen.old[sequence]).abs() < _ROUNDING
            engine_logprobs = torch.where(is_rounding, frozen.old[sequence], engine_logprobs)
        token_losses = policy_gradient_losses(
            self.settings,
            advantage=sequence.weight,
            logprobs=logprobs,
            old_logprobs=frozen.old[sequence],
            engine_logprobs=engine_logprobs,
            reference_logprobs=frozen.reference.get(sequence),
        )
        return token_losses.sum()

    def _freeze_logprobs(self, sequences: Sequence[TrainSequence], first_minibatch: Minibatch) -> FrozenLogprobs:
        """Compute, before any weight moves, the log-probs that the losses compare with."""
        # The first minibatch's old log-probs are left out here: `_summed_loss` fills them in.
        filled_in_later = set(self._my_sampled_sequences([first_minibatch]))
        need_old = [sequence for sequence in sequences if sequence not in filled_in_later]
        frozen = FrozenLogprobs(old=self.policy.logprobs_without_gradient(need_old))
        if self.settings.kl:
            frozen.reference = self.policy.logprobs_without_gradient(sequences, reference=True)
        return frozen

    def _optimizer_step(self) -> float:
        """Clip the gradient and apply it. Returns its norm before clipping."""
        max_norm = self.settings.max_grad_norm or torch.inf
        grad_norm = unshard(clip_grad_norm_(self.policy.parameters.values(), max_norm))
        if not grad_norm.isfinite():
            raise RlmeError(f"The gradient is not finite. {OVERFLOW_ADVICE} Huge rewards can cause this too.")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return grad_norm.item()

    def _sum_gradients_over_learners(self) -> list[Tensor]:
        gradients = []
        for parameter in self.policy.parameters.values():
            if parameter.grad is None:  # with every sequence skipped, Adam's momentum must still run
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if not self.policy.is_sharded:  # FSDP2 sums them during the backward pass
            self.process_group.all_reduce(gradients)
        return gradients

    def _drift_metrics(self, sequences: Sequence[TrainSequence], frozen: FrozenLogprobs) -> dict[str, float]:
        """How far the policy was, before this step, from the engine and from the initial model."""
        gap = kl = token_count = 0.0
        if sequences:
            old_logprobs = torch.cat([frozen.old[sequence] for sequence in sequences])
            engine_logprobs = [logprob for sequence in sequences for logprob in sequence.engine_logprobs]
            gap = (old_logprobs - old_logprobs.new_tensor(engine_logprobs)).abs().sum().item()
            token_count = len(old_logprobs)
            if self.settings.kl:
                reference_logprobs = torch.cat([frozen.reference[sequence] for sequence in sequences])
                kl = kl_estimate(old_logprobs, reference_logprobs).sum().item()

        gap, kl, token_count = self.process_group.all_reduce_floats([gap, kl, token_count])
        if not token_count:  # no engine drew any of them
            return {}
        metrics = {"logprob_gap": gap / token_count}
        if self.settings.kl:
            metrics["kl"] = kl / token_count
        return metrics

    # Which sequences this learner works on.

    def _has_gradient(self, sequence: TrainSequence) -> bool:
        """With no advantage, KL term or entropy bonus, a sequence's gradient is exactly zero, and it is skipped."""
        return sequence.loss == "supervised" or bool(sequence.weight or self.settings.kl or self.settings.entropy_bonus)

    def _my_share(self, minibatch: Minibatch) -> list[int]:
        """The indices that this learner trains on. A prompt goes to one learner, to be computed once."""
        indices_by_prompt: dict[Tokens, list[int]] = {}
        for index, sequence in enumerate(minibatch):
            if self._has_gradient(sequence):
                indices_by_prompt.setdefault(sequence.prompt, []).append(index)

        token_counts = []
        for prompt, indices in indices_by_prompt.items():
            continuations = {minibatch[index].continuation for index in indices}
            token_counts.append(len(prompt) + sum(map(len, continuations)))

        prompts = list(indices_by_prompt)
        prompt_numbers_by_rank = balance(token_counts, self.process_group.size)
        my_indices = []
        for number in prompt_numbers_by_rank[self.process_group.rank]:
            my_indices += indices_by_prompt[prompts[number]]
        return sorted(my_indices)

    def _my_sampled_sequences(self, minibatches: Sequence[Minibatch]) -> list[TrainSequence]:
        """This learner's share of the policy-gradient sequences, which are those that the engine drew."""
        sequences = []
        for minibatch in minibatches:
            sequences += [minibatch[index] for index in self._my_share(minibatch)]
        return [sequence for sequence in sequences if sequence.loss == "policy_gradient"]

    def _has_policy_gradient(self, minibatches: Sequence[Minibatch]) -> bool:
        """False where every group is flat, so that all the learners skip all the sampled sequences."""
        sequences = chain.from_iterable(minibatches)
        return any(self._has_gradient(sequence) for sequence in sequences if sequence.loss == "policy_gradient")

    # The other calls that cluster/learner_pool.py makes.

    def summed_losses(self, sequences: Sequence[TrainSequence]) -> list[float]:
        """The negative log-likelihood of each supervised sequence's trained tokens. No weight moves."""
        my_indices = self._my_share(sequences)
        my_sequences = [sequences[index] for index in my_indices]
        logprobs = self._within_memory(lambda: self.policy.logprobs_without_gradient(my_sequences))
        losses = [0.0] * len(sequences)
        for index in my_indices:
            losses[index] = -logprobs[sequences[index]].sum().item()
        release_memory(self.policy.model.device)
        return self.process_group.all_reduce_floats(losses)

    def open_rendezvous(self, address: str) -> int:
        return self.process_group.open_rendezvous(address)

    def join(self, host: str, port: int) -> None:
        self.process_group.join(host, port)
        if self.policy.is_sharded:
            self.policy.shard()

    def open_transfer(self, rendezvous: dict[str, Any]) -> None:
        """From now on, send whole models to vLLM from GPU to GPU."""
        self.sender = WeightSender(self.policy.model, self.process_group.rank, rendezvous)

    def weights(self) -> Weights:
        """What the engines need in order to serve the policy as it is now."""
        return self.sender.transfer_info() if self.sender else self.policy.weights()

    def broadcast_weights(self) -> None:
        assert self.sender
        self.sender.engine.send_weights()

    def lend_base_model(self) -> Any:
        """The frozen model, for an engine that is a guest in this process. None where all the weights train."""
        return self.policy.base_model

    def shares_prefixes(self) -> bool:
        return self.policy.path.shares_prefixes

    def save_model(self, folder: str, base_name: str) -> None:
        self.policy.save(folder, base_name)

    def save_state(self, folder: str) -> None:
        checkpoint.save(folder, self.policy, self.optimizer)

    def load_state(self, folder: str) -> None:
        checkpoint.load(folder, self.policy, self.optimizer)


def _summed_entropy(scores: TokenScores) -> Tensor:
    assert scores.entropies is not None
    return scores.entropies.sum()


def _split_into_minibatches(groups: Sequence[Sequence[TrainSequence]], count: int) -> list[Minibatch]:
    """Deal the groups out in turn, each one whole."""
    minibatches: list[list[TrainSequence]] = [[] for _ in range(count)]
    for index, group in enumerate(groups):
        minibatches[index % count] += group
    return list(minibatches)


def _mean_losses(losses: Sequence[dict[str, float]]) -> dict[str, float]:
    """The mean of each loss over the optimiser steps. A loss that a minibatch lacks counts as 0."""
    means = {}
    for name in dict.fromkeys(chain.from_iterable(losses)):
        means[name] = fmean(step_losses.get(name, 0.0) for step_losses in losses)
    return means
