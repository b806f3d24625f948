"""python -m bench [PART...]: each trial has a fresh process, and rlme and TRL take turns."""

import argparse
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch

from bench import agents, work
from bench.gpu import GpuBench
from bench.growth import growth
from bench.trial import TrialFailed, trial
from bench.trl_choice import python_for
from bench.turns import against_trl, judge_against_verifier, spread
from rlme.engines.choice import gpu_names
from rlme.models.architectures import quiet_transformers

_PARTS = ("small", *work.FIXED_SIZES, "judged", "turns", "tools", "sampling", "judging", "help", "growth", "gpu")


class Bench:
    def __init__(self, folder: Path, turns: int, small_steps: int) -> None:
        self.folder = folder
        self.turns = turns
        self.small_steps = small_steps

    def run(self, part: str) -> Iterator[str]:
        if part == "growth":
            return growth(self.folder)
        if part == "gpu":
            return GpuBench(self.folder).run()
        if part == "judged":
            return judge_against_verifier(self.turns, self.folder)
        if part == "turns":
            return agents.turns_against_one(self.turns)
        if part == "tools":
            return agents.tool_task_against_trl(self.turns, self.folder)
        if part in ("small", *work.FIXED_SIZES):
            return against_trl(part, self.settings(part), self.turns, self.folder)
        return getattr(self, part)()

    def settings(self, name: str) -> work.Settings:
        return work.small(self.small_steps) if name == "small" else work.fixed(name, self.folder)

    def sampling(self) -> Iterator[str]:
        for name in ("small", "long_replies"):
            for sampler in ("rlme", "generate", "vLLM"):
                try:
                    found = trial("bench.parts:sampling", self.settings(name), sampler, python=python_for(sampler))
                    yield f"{name}, {sampler}: {spread(found['rates'], '.0f')} tokens/s"
                except TrialFailed as error:
                    yield f"{name}, {sampler} did not run: {error.cause}"

    def judging(self) -> Iterator[str]:
        found = trial("bench.parts:judging", self.settings("long_prompts"))
        ratio = median(found["plain"]) / median(found["rlme"])
        yield f"rlme {spread(found['rlme'])} s, plain {spread(found['plain'])} s: {ratio:.1f} times as fast"

    def help(self) -> Iterator[str]:
        rlme = str(Path(sys.executable).with_name("rlme"))
        commands = {
            "import pydantic, typer": [sys.executable, "-c", "import pydantic, typer"],
            "rlme --help": [rlme, "--help"],
            "a bad setting": [rlme, "train", "--set", "learner.learning_rat=1e-6"],
            "a bad option of a reward": [rlme, "train", "--set", "rewards.judge.questoin=Why?"],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for name, command in list(commands.items()) * 15:
            began = time.perf_counter()
            subprocess.run(command, capture_output=True, check=False)
            times[name].append(1000 * (time.perf_counter() - began))
        for name, milliseconds in times.items():
            ratio = median(milliseconds) / median(times["import pydantic, typer"])
            yield f"{name}: {spread(milliseconds, '.0f')} ms, {ratio:.1f} x"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(_PARTS)}; else all")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each side takes at the first six parts")
    parser.add_argument("--steps", type=int, default=40, help="of the small part; 4 leaves out the whole run")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"there is no part called {unknown.pop()}; choose from {', '.join(_PARTS)}")
    quiet_transformers()
    hardware = ", ".join(gpu_names()) or f"{torch.get_num_threads()} threads on {platform.machine()}"
    print(f"{hardware}, {work.config_of({}).model.dtype}. Figures are medians (lowest to highest).")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.repeats, arguments.steps)
        for part in arguments.parts or _PARTS:
            print(f"\n{part}", flush=True)
            for line in bench.run(part):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
