"""What a step writes: a line in rollouts.jsonl for each episode, and one line in metrics.jsonl."""

from itertools import chain
from statistics import fmean
from typing import Any

from rlme.algorithms.batch import Batch
from rlme.core import Episode, EpisodeScore
from rlme.monitor.reply_metrics import dataset_metrics, mean_of_known, mean_of_parts, reply_fields, reply_metrics
from rlme.monitor.step_alarms import alarm_figures


def rollout_lines(batch: Batch) -> list[dict[str, Any]]:
    lines = []
    for group_index, group in enumerate(batch.drawn + batch.resampled):
        for episode, score, advantage in zip(group.episodes, group.scores, batch.advantages(group), strict=True):
            lines.append(
                {
                    "step": batch.step,
                    "group": group_index,
                    **reply_fields(episode.sample, score.accuracy),
                    "reward": score.reward,
                    "parts": score.parts,
                    "advantage": advantage,
                }
            )
    return lines


def step_metrics(batch: Batch) -> dict[str, Any]:
    episodes: list[Episode] = []
    scores: list[EpisodeScore] = []
    sample_groups, accuracies = [], []  # these two stay in their groups
    for group in batch.drawn:
        episodes += group.episodes
        scores += group.scores
        sample_groups.append([episode.sample for episode in group.episodes])
        accuracies.append([score.accuracy for score in group.scores])
    logprobs = list(chain.from_iterable(episode.logprobs for episode in episodes))

    return {
        "step": batch.step,
        "reward": mean_of_known(score.reward for score in scores),
        **reply_metrics(sample_groups, accuracies),
        **alarm_figures(sample_groups, accuracies),
        "staleness": max(episode.staleness for episode in episodes),
        **batch.metrics,
        # The drawn tokens' mean surprise: an unbiased estimate that needs no pass over the vocabulary.
        "entropy": -fmean(logprobs) if logprobs else None,
        "flat_share": fmean(group.is_flat for group in batch.drawn),
        "failed_share": fmean(score.reward is None for score in scores),
        **mean_of_parts("reward", [score.parts for score in scores]),
        **dataset_metrics(rollout_lines(batch)[: len(episodes)]),  # those of the first draw
    }
