"""python -m bench [PART...]: each trial has a fresh process, and rlme and TRL take turns."""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from bench import with_rlme, work
from bench.arithmetic import matrix_rate
from bench.gpu import GpuBench
from bench.growth import growth
from bench.trial import TrialFailed, trial
from rlme.engines.choice import gpu_names
from rlme.models.architectures import quiet_transformers

_TRL_CHOICES = Path("runs/bench-trl-settings.json")
_VLLM_PYTHON = Path(".venv-vllm/bin/python")
_FIRST_STEPS = 4
_PARTS = ("small", *work.FIXED_SIZES, "sampling", "judging", "help", "growth", "gpu")


def spread(values: Iterable[float], form: str = ".1f") -> str:
    ordered = sorted(values)
    return f"{median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


class Bench:
    def __init__(self, folder: Path, repeats: int, small_steps: int) -> None:
        self.folder, self.repeats, self.small_steps = folder, repeats, small_steps
        self.vllm_python = str(_VLLM_PYTHON.absolute()) if _VLLM_PYTHON.exists() and not gpu_names() else sys.executable

    def run(self, part: str) -> Iterator[str]:
        if part == "growth":
            return growth(self.folder)
        if part == "gpu":
            return GpuBench(self.folder).run()
        return self.steps(part) if part in ("small", *work.FIXED_SIZES) else getattr(self, part)()

    def settings(self, name: str) -> work.Settings:
        return work.small(self.small_steps) if name == "small" else work.fixed(name, self.folder)

    def trl_choice(self, name: str) -> dict[str, Any]:
        """TRL's fastest sampler and micro-batch for this work, found once on each machine."""
        known = json.loads(_TRL_CHOICES.read_text()) if _TRL_CHOICES.exists() else {}
        if name not in known:
            settings, samplers = self.settings(name), {}
            failures: dict[str, list[str]] = {}
            for choice in known.values():
                failures |= choice["tried"]["failed"]
            for sampler in ("generate", "continuous batching", "vLLM"):
                if sampler in failures:
                    continue
                try:
                    python = self.python_for(sampler)
                    samplers[sampler] = trial("bench.with_trl:time_sampling", settings, sampler, python=python)[
                        "seconds"
                    ]
                except TrialFailed as error:
                    failures[sampler] = [error.cause]
            group = work.config_of(settings).rollout.samples
            sizes = [size for size in range(2, 2 * group + 1) if 2 * group % size == 0]
            sizes += [4 * group] if gpu_names() else []
            updates = trial("bench.with_trl:time_micro_batches", settings, sizes)["seconds"]
            best = {
                "sampler": min(samplers, key=samplers.__getitem__),
                "micro_batch": int(min(updates, key=updates.get)),
            }
            known[name] = best | {"tried": {"samplers": samplers, "failed": failures, "micro_batches": updates}}
            _TRL_CHOICES.parent.mkdir(exist_ok=True)
            _TRL_CHOICES.write_text(json.dumps(known, indent=1))
        return known[name]

    def python_for(self, sampler: str) -> str:
        return self.vllm_python if sampler == "vLLM" else sys.executable

    def trl(self, name: str, settings: work.Settings, out: Path) -> dict[str, Any]:
        choice = self.trl_choice(name)
        return trial("bench.with_trl:train", settings, choice, str(out), python=self.python_for(choice["sampler"]))

    def steps(self, name: str) -> Iterator[str]:
        settings, choice = self.settings(name), self.trl_choice(name)
        yield f"TRL samples by {choice['sampler']}, with micro-batches of {choice['micro_batch']}; see {_TRL_CHOICES}"
        runs: dict[str, list[Any]] = {"rlme": [], "TRL": []}
        rates, needed = [], dict[str, list[float]](sample=[], update=[])
        for repeat in range(self.repeats):
            out = self.folder / f"{name}-{repeat}"
            rates.append(matrix_rate(work.config_of(settings)))
            runs["rlme"].append(trial("bench.with_rlme:train", settings, str(out)))
            rates.append(matrix_rate(work.config_of(settings)))
            runs["TRL"].append(self.trl(name, settings, out / "trl"))
            for phase, operations in with_rlme.needed_operations(settings, str(out)).items():
                needed[phase] += operations[:_FIRST_STEPS]
        steps = {
            side: [step for run in side_runs for step in run["steps"][:_FIRST_STEPS]]
            for side, side_runs in runs.items()
        }
        for side, side_runs in runs.items():
            yield (
                f"{side}: step {spread(step['seconds'] for step in steps[side])} s, "
                f"of which sampling {spread(step['seconds/sample'] for step in steps[side])} s; "
                f"replies {fmean(step['length_tokens'] for step in steps[side]):.1f} tokens; "
                f"start-up {spread(run['first_step_began'] - run['began'] for run in side_runs)} s; "
                f"peak {max(run['peak_gb'] for run in side_runs):.1f} GB"
            )
        ours, theirs = ([step["seconds"] for step in side_steps] for side_steps in steps.values())
        ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
        yield f"TRL's time over rlme's: {sum(theirs) / sum(ours):.2f} in all; by step {spread(ratios, '.2f')}"
        yield f"matrix products: {spread((rate / 1e9 for rate in rates), '.0f')} GFLOP/s"
        for phase, operations in needed.items():
            pairs = zip(operations, steps["rlme"], strict=True)
            shares = [count / step[f"seconds/{phase}"] / median(rates) for count, step in pairs]
            yield f"rlme's {phase} phase: {spread(shares, '.0%')} of that rate"
        yield f"Ray, weight sync and logging: {sum(step['seconds/overhead'] for step in steps['rlme']) / sum(ours):.1%}"
        if settings["steps"] > _FIRST_STEPS:
            for side, adapter in (("rlme", out / "model"), ("TRL", out / "trl")):
                accuracy = trial("bench.with_rlme:accuracy", settings, str(adapter))["accuracy"]
                wall = spread((run["wall"] for run in runs[side]), ".0f")
                yield f"{side}, the whole run with start-up: {wall} s, to held-out accuracy {accuracy:.3f}"
            our_wall, their_wall = (median(run["wall"] for run in side_runs) for side_runs in runs.values())
            yield f"TRL's whole time over rlme's: {their_wall / our_wall:.2f}"

    def sampling(self) -> Iterator[str]:
        for name in ("small", "long_replies"):
            for sampler in ("rlme", "generate", "vLLM"):
                try:
                    found = trial("bench.parts:sampling", self.settings(name), sampler, python=self.python_for(sampler))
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
    parser.add_argument("--repeats", type=int, default=1, help="turns that each side takes at the first three parts")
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
