"""The training loop. docs/architecture.md walks through one step of it."""

from collections.abc import Sequence

from rlme.algorithms.batch import Batch, BatchStage
from rlme.cluster.learner_pool import LearnerPool
from rlme.config import Config
from rlme.rollout.steps import TrainingRollouts
from rlme.scoring.scorer import Scorer
from rlme.training.recorder import Recorder


def run_steps(
    config: Config,
    steps_done: int,
    rollouts: TrainingRollouts,
    scorer: Scorer,
    stages: Sequence[BatchStage],
    learners: LearnerPool,
    recorder: Recorder,
) -> None:
    """Train from step `steps_done + 1` to `config.steps`, or until an alarm stops the run."""
    # An engine works in order, so whoever needs it before the update would wait for all that it draws ahead.
    prefetches_early = not stages and not scorer.asks_the_policy
    learners.publish()
    recorder.begin(steps_done)
    for step in range(steps_done + 1, config.steps + 1):
        if recorder.should_stop:
            break

        # 1. Sample
        with recorder.phase("sample", on_workers=True):
            episodes = rollouts.for_step(step)
            if prefetches_early:
                rollouts.prefetch(step)  # with `rollout.overlap`, the engines go on to later steps

        # 2. Score
        with recorder.phase("score"):
            groups = scorer.score(episodes, step)

        # 3. Weigh
        batch = Batch(step, groups, config.learner.advantage)
        for stage in stages:  # none in a plain run
            with recorder.phase(stage.name):
                stage.apply(batch)
        sequences = batch.to_sequences()

        # 4. Update
        recorder.hold_interrupts()  # until this step is recorded, so that weights and logs agree
        with recorder.phase("update", on_workers=True):
            rollouts.prefetch(step)  # unless that was done above
            batch.metrics |= learners.update(sequences, step)

        # 5. Publish
        with recorder.phase("publish", on_workers=True):
            learners.publish()  # send the new weights to the engines

        # 6. Record
        recorder.record(batch)
