"""The training loop: sample, score, weigh, update, publish, record."""

from collections.abc import Sequence
from typing import Protocol

from rlme.config import Config
from rlme.core import Trajectory, Weights
from rlme.learner.advantages import advantages
from rlme.recorder import Recorder
from rlme.sampler import Sampler
from rlme.scoring.scorer import Scorer


class Learner(Protocol):
    def update(self, groups: Sequence[Sequence[Trajectory]], step: int) -> dict[str, float]: ...

    def weights(self) -> Weights: ...


def run_steps(
    config: Config, done: int, sampler: Sampler, scorer: Scorer, learner: Learner, recorder: Recorder
) -> None:
    """Train from step `done` to `config.steps`."""
    sampler.engine.load(learner.weights())
    recorder.begin(done)
    for step in range(done + 1, config.steps + 1):
        if recorder.should_stop:
            break
        with recorder.phase("sample"):
            rollouts = sampler.for_step(step)
        with recorder.phase("score"):
            scores = scorer.score([rollout.samples for rollout in rollouts])
        weighed = [advantages([score.signal for score in group], config.learner.advantage) for group in scores]
        with recorder.phase("update"):
            groups = [rollout.trajectories(own) for rollout, own in zip(rollouts, weighed, strict=True)]
            learner_metrics = learner.update(groups, step)
        with recorder.phase("publish"):
            sampler.engine.load(learner.weights())
        recorder.record(step, rollouts, scores, weighed, learner_metrics)
