"""Reads each step's metrics, and warns or stops when a run cannot be learning what it should.

These are faults of the machinery or the settings. For a reward that is being gamed, see alarms.py.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from rlme.config import Config
from rlme.core import RlmeError, UserError
from rlme.core.errors import OVERFLOW_ADVICE
from rlme.scoring.weighted import WeightedRewards

_WINDOW = 3  # steps that a fault must last
_EARLY_STEPS = 5
_GAP_OF_STALE_WEIGHTS = 1.0  # the largest logprob_gap for episodes that earlier weights drew


class Health:
    def __init__(self, config: Config, rewards: WeightedRewards, warn: Callable[[str], None]) -> None:
        self._config = config
        self._rewards = rewards
        self._warn = warn
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=min(_WINDOW, config.steps))
        self._warned_topics: set[str] = set()

    def check(self, metrics: Mapping[str, Any]) -> None:
        self._check_logprob_gap(metrics)
        if tokens := metrics.get("micro_batch_tokens"):
            self._warn_once(
                f"memory {tokens}",
                f"The update ran out of memory, and goes on with micro-batches of {tokens} tokens. "
                f"To begin there next time, --set learner.micro_batch_tokens={tokens}.",
            )
        self._recent.append(metrics)
        if metrics.get("env_failures"):
            self._check_environment_failures(metrics)
        else:
            self._check_reward_failures(metrics)
        if self._is_window_full:
            self._check_truncation()
            for method in self._config.active_methods:
                if warning := method.health_warning(self._recent, self._when):
                    self._warn_once(type(method).__name__, warning)
            self._check_tool_calls()
            self._check_flat_groups()

    def _check_logprob_gap(self, metrics: Mapping[str, Any]) -> None:
        """The engine and the learner must agree on the log-probs of the tokens that were drawn."""
        step = metrics["step"]
        gap = metrics.get("logprob_gap", 0.0)  # there is none where every environment failed to start
        limit = self._config.max_logprob_gap
        if metrics["staleness"]:
            limit = max(limit, _GAP_OF_STALE_WEIGHTS)
        if math.isnan(gap):
            raise RlmeError(f"At step {step} the model's log-probs are not numbers. {OVERFLOW_ADVICE}")
        if gap > limit:
            raise RlmeError(
                f"At step {step} the engine's log-probs differ from the learner's by {gap:.3g} a token, "
                f"over the limit of {limit:g}. The samples do not come from the model in training, so the "
                "updates would be wrong. Stale weights or low precision are the usual causes: try --engine "
                "transformers or --set model.dtype=float32, or raise rollout.max_logprob_gap to go on "
                "regardless."
            )

    def _check_reward_failures(self, metrics: Mapping[str, Any]) -> None:
        if self._is_window_full and all(line["failed_share"] > 0.5 for line in self._recent):
            raise UserError(
                f"The reward failed on {self._mean('failed_share'):.0%} of the samples {self._when} "
                f"({self._rewards.last_failure}). Mend the reward, or have it return a low score for "
                "replies it cannot read."
            )
        if metrics["failed_share"]:
            self._warn_once(
                "failed",
                f"The reward failed on {metrics['failed_share']:.0%} of a step's samples "
                f"({self._rewards.last_failure}). They teach nothing.",
            )

    def _check_environment_failures(self, metrics: Mapping[str, Any]) -> None:
        """The first few have been warned of as they happened."""
        if self._is_window_full and all(line["failed_share"] > 0.5 for line in self._recent):
            raise UserError(
                f"The environment failed in {self._mean('failed_share'):.0%} of the episodes {self._when}. "
                "`env_failure` in rollouts.jsonl says how. Mend it, and then --resume."
            )

    def _check_tool_calls(self) -> None:
        is_early = self._recent[0]["step"] <= _EARLY_STEPS
        if self._config.rollout.tools and is_early and not self._mean("tool_calls"):
            self._warn_once(
                "no calls",
                f"The model called no tool {self._when}, so no reward can teach it to. Warm-start it on a few "
                "conversations with `rlme sft --tool`, or choose a model that calls tools.",
            )

    def _check_truncation(self) -> None:
        share = self._mean("truncated_share")
        if share >= 0.9 and self._config.is_interactive:
            self._warn_once(
                "truncated",
                f"{share:.0%} of the episodes {self._when} hit a limit, so the reward sees them unfinished. "
                "Raise rollout.max_turns, rollout.max_tokens or rollout.episode_tokens.",
            )
        elif share >= 0.9:
            self._warn_once(
                "truncated",
                f"{share:.0%} of the replies {self._when} were cut off at {self._config.rollout.max_tokens} "
                "tokens, so the reward sees them unfinished. Raise rollout.max_tokens.",
            )

    def _check_flat_groups(self) -> None:
        # Groups also go flat when a run has learned its task, which is no fault.
        accuracies = [line["accuracy"] for line in self._recent if line["accuracy"] is not None]
        is_early = self._recent[0]["step"] <= _EARLY_STEPS
        has_more_to_learn = fmean(accuracies) < 0.7 if accuracies else is_early
        share = self._mean("flat_share")
        if share >= 0.95 and has_more_to_learn:
            self._warn_once(
                "flat",
                f"{share:.0%} of the groups {self._when} were flat: a prompt's replies all got the same "
                "reward, which teaches nothing. Raise rollout.samples or rollout.temperature, or use a "
                "reward that tells them apart.",
            )

    @property
    def _is_window_full(self) -> bool:
        return len(self._recent) == self._recent.maxlen

    @property
    def _when(self) -> str:
        first = self._recent[0]["step"]
        last = self._recent[-1]["step"]
        return f"in step {last}" if first == last else f"in steps {first} to {last}"

    def _mean(self, key: str) -> float:
        return fmean(line[key] for line in self._recent)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self._warn(message)
