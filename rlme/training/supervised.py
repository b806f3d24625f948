"""The loop of `rlme sft`. It has RL's learner, checkpoints and run folder, and trains on given replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Any

from rlme.cluster.learner_pool import LearnerPool
from rlme.core import TrainSequence
from rlme.data.dataset import indices_by_dataset
from rlme.data.order import RowOrder
from rlme.monitor.reply_metrics import reply_fields
from rlme.planning.supervised import SHOWN_REPLIES, Supervision
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.store.writer import RunWriter
from rlme.training.checkpointer import Checkpointer
from rlme.training.recorder import Curves
from rlme.training.timer import StepTimer


@dataclass(frozen=True, kw_only=True)
class SupervisedLoop:
    supervision: Supervision
    learners: LearnerPool
    sampler: Sampler
    checkpointer: Checkpointer
    writer: RunWriter
    display: Display

    def run_steps(self, steps_done: int) -> None:
        """Train from step `steps_done + 1` to the last."""
        config = self.sampler.config
        rows = self.supervision.training
        order = RowOrder(rows.prompts.problems, config)
        curves = Curves(self.writer.path)
        timer = StepTimer(self.learners)
        self.display.begin(steps_done, config.steps)
        self._evaluate_if_due(steps_done)

        for step in range(steps_done + 1, config.steps + 1):
            timer.start_step()
            batch = [rows[index] for index in order.batch(step, config.seed)]

            self.checkpointer.before_update()
            self.display.phase("update")
            with timer.phase("update", on_workers=True):
                metrics: dict[str, Any] = {"step": step, **self.learners.update(batch, step)}

            metrics["epoch"] = step * config.rollout.prompts / len(rows)
            metrics["trained_tokens"] = sum(map(_trained_tokens, batch))
            metrics |= timer.end_step()
            self.writer.append("metrics", [metrics])
            self.display.step(metrics)
            self.checkpointer.take_snapshot(step, stopping=False)

            self._evaluate_if_due(step)
            if config.checkpoint.every and step % config.checkpoint.every == 0:
                self.checkpointer.save_checkpoint()
            curves.redraw_if_due()

    def _evaluate_if_due(self, step: int) -> None:
        """Read the held-out loss. At the first and the last step the model also answers a few of those rows."""
        config = self.sampler.config
        is_at_an_end = step in (0, config.steps)
        if not self.supervision.held_out or not (is_at_an_end or (config.eval.every and step % config.eval.every == 0)):
            return
        earlier_lines = self.writer.run.evals
        if any(line["step"] == step for line in earlier_lines):
            return

        self.display.phase("evaluate")
        line = {"step": step, **self._held_out_loss(), "monitors": {}}
        if is_at_an_end:
            self.writer.append("eval_rollouts", self._held_out_replies(step))
        self.writer.append("eval", [line])
        self.display.evaluation(line)
        if config.monitor.keep_best and all(line["loss"] < earlier["loss"] for earlier in earlier_lines):
            self.checkpointer.save_best_model({"step": step, "monitor": "loss", "value": line["loss"]})
        self.checkpointer.take_snapshot(step, stopping=False)  # the logs have grown

    def _held_out_loss(self) -> dict[str, Any]:
        """The mean over tokens: of all the rows, of each dataset's, and of each row."""
        rows = list(self.supervision.held_out)
        sequence_losses = iter(self.learners.summed_losses(list(chain.from_iterable(rows))))
        losses = [sum(islice(sequence_losses, len(sequences))) for sequences in rows]
        counts = list(map(_trained_tokens, rows))

        figures: dict[str, Any] = {"loss": sum(losses) / sum(counts), "problems": len(rows)}
        for name, indices in indices_by_dataset(self.supervision.held_out.prompts.problems).items():
            if name:
                figures[f"data/{name}/loss"] = sum(losses[index] for index in indices) / sum(
                    counts[index] for index in indices
                )
        figures["losses"] = [round(loss / count, 5) for loss, count in zip(losses, counts, strict=True)]
        return figures

    def _held_out_replies(self, step: int) -> list[dict[str, Any]]:
        prompts = self.supervision.held_out.prompts
        in_turns = chain.from_iterable(zip_longest(*indices_by_dataset(prompts.problems).values()))
        rows = [row for row in in_turns if row is not None][:SHOWN_REPLIES]
        self.learners.publish()
        # A row's own opening is its reply here, which the model must not be given.
        unopened = [prompts.build(replace(prompts.problems[row], opening=""), prompts.user_turns[row]) for row in rows]
        lines = []
        for (episode,) in self.sampler.greedy(unopened):
            sample = episode.sample
            lines.append(
                {"step": step, **reply_fields(sample, None), "question": sample.question, "context": sample.context}
            )
        return lines


def _trained_tokens(sequences: Sequence[TrainSequence]) -> int:
    return sum(len(sequence.trained_positions) for sequence in sequences)
