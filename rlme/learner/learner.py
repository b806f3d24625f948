"""Updates the policy from tokens and advantages. It knows nothing of rewards."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlme.config import Config
from rlme.core import RlmeError, Trajectory, Weights
from rlme.learner.losses import kl_estimate, token_losses, token_weights
from rlme.learner.policy import Policy
from rlme.models.logprobs import Pair
from rlme.runs.checkpoints import damaged

_STATE_FILE = "learner.safetensors"


def _pair(trajectory: Trajectory) -> Pair:
    return trajectory.prompt, trajectory.completion.tokens


class Learner:
    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.learner
        self.policy = Policy(config)
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters.values(),
            lr=config.learning_rate,
            betas=self.settings.betas,
            eps=self.settings.epsilon,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    def update(self, groups: Sequence[Sequence[Trajectory]], step: int) -> dict[str, float]:
        """All the updates for one step's samples. Returns the step's metrics."""
        count = self.settings.minibatches
        batches = [[sample for group in groups[start::count] for sample in group] for start in range(count)]
        rate = self.config.learning_rate * min(1.0, step / max(1, self.settings.warmup_steps))
        self.optimizer.param_groups[0]["lr"] = rate

        # The first update finds its own old log-probs; later ones need theirs before the weights move.
        old = self.policy.fixed_logprobs([_pair(s) for batch in batches[1:] for s in batch if self._matters(s)])
        everything = [sample for batch in batches for sample in batch]
        if not any(map(self._matters, everything)):
            old = self.policy.fixed_logprobs([_pair(groups[0][0])])  # only so that the gap is still checked
        initial = {}
        if self.settings.kl:
            initial = self.policy.fixed_logprobs([_pair(sample) for sample in everything], initial=True)

        losses, norms = [], []
        for batch in batches * self.settings.epochs:
            losses.append(self.backward(batch, old, initial))
            norms.append(self._apply_gradient())

        scored = [sample for sample in everything if _pair(sample) in old]
        before = torch.cat([old[_pair(sample)] for sample in scored])
        sampled = before.new_tensor([logprob for sample in scored for logprob in sample.completion.logprobs])
        metrics = {
            "logprob_gap": (before - sampled).abs().mean().item(),
            "grad_norm": fmean(norms),
            "loss": fmean(losses),
            "learning_rate": rate,
        }
        if initial:
            metrics["kl"] = kl_estimate(before, torch.cat([initial[_pair(sample)] for sample in scored])).mean().item()
        return metrics

    def backward(self, batch: Sequence[Trajectory], old: dict[Pair, Tensor], initial: dict[Pair, Tensor]) -> float:
        """Leave the batch's gradient on the weights, and add to `old` the log-probs that it lacks."""
        lengths = [len(sample.completion.tokens) for sample in batch]
        weights = token_weights(self.settings, lengths, self.config.rollout.max_tokens)
        work = [(sample, weight) for sample, weight in zip(batch, weights, strict=True) if self._matters(sample)]
        self.optimizer.zero_grad()
        total = 0.0
        for indices, logprobs in self.policy.training_passes([_pair(sample) for sample, _ in work]):
            terms = []
            for (sample, weight), new in zip([work[index] for index in indices], logprobs, strict=True):
                before = old.setdefault(_pair(sample), new.detach())
                sampled = new.new_tensor(sample.completion.logprobs)
                losses = token_losses(self.settings, sample.advantage, new, before, sampled, initial.get(_pair(sample)))
                terms.append(weight * losses.sum())
            loss = torch.stack(terms).sum()
            loss.backward()
            total += loss.item()
        return total

    def _matters(self, sample: Trajectory) -> bool:
        """With no advantage and no KL term, a sample's gradient is exactly zero."""
        return bool(sample.advantage or self.settings.kl)

    def _apply_gradient(self) -> float:
        parameters = list(self.policy.parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # skipped samples must still leave Adam's momentum running
                parameter.grad = torch.zeros_like(parameter)
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.settings.max_grad_norm or torch.inf)
        if not norm.isfinite():
            raise RlmeError("The gradient is not finite. Lower learner.learning_rate, or the size of the rewards.")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def weights(self) -> Weights:
        return self.policy.weights()

    def shares_prefixes(self) -> bool:
        return self.policy.shared

    def save_model(self, folder: str) -> None:
        self.policy.save(folder)

    def save_state(self, folder: str) -> None:
        tensors = {}
        for name, parameter in self.policy.parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            tensors |= {f"{kind}/{name}": value for kind, value in self.optimizer.state[parameter].items()}
        save_file(tensors, Path(folder, _STATE_FILE))

    @torch.no_grad()
    def load_state(self, folder: str) -> None:
        try:
            tensors = load_file(Path(folder, _STATE_FILE))
        except (OSError, SafetensorError) as error:
            raise damaged(folder, error) from None
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            parameter = self.policy.parameters[name]
            if kind == "weight":
                parameter.copy_(tensor)
            else:
                self.optimizer.state[parameter][kind] = tensor.to(parameter.device, copy=True)
