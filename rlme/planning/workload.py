"""What a command wants of its hardware: which models, for which task, on how many tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rlme.cluster.hardware import Hardware
from rlme.cluster.placement import JudgeModel, Placement, place_judges, place_workers
from rlme.config import Config


@dataclass(frozen=True, kw_only=True)
class Workload:
    config: Config
    hardware: Hardware
    task: Literal["train", "sample", "score"]  # sampling needs no learner, and scoring needs only the judges
    judges: Sequence[JudgeModel]
    prompt_tokens: int  # of the longest prompt
    max_length: int = 0  # the most tokens that the policy's engine must hold for one sequence

    def place(self) -> Placement:
        """Put the workers on devices. Their sizes are still as the settings have them."""
        machines = self.hardware.machines
        if self.task == "score":
            return place_judges(self.config, machines[0], self.judges)
        learn = self.task == "train"
        return place_workers(self.config, machines, self.hardware.gpus, self.max_length, self.judges, learn)
