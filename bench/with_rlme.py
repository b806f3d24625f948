"""rlme's side of the benchmark: an ordinary run, from its public interface."""

import json
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import rlme
from bench.work import Settings, config_of
from rlme.config import Flags, resolve
from rlme.planning.plan import make_plan
from rlme.planning.python_arguments import PythonObjects
from rlme.reporting.terminal import Display


def train(settings: Settings, out: str) -> dict[str, Any]:
    """Each step's metrics. The drawn tokens are left in the run folder, for `needed_operations`."""
    drawn_tokens = []
    scoring_times = []

    def note(sample: rlme.Sample) -> None:
        """A reward that adds nothing. Rewards are called as sampling ends."""
        scoring_times.append(time.time())
        drawn_tokens.append(sample.tokens)

    other_settings = {key: value for key, value in settings.items() if key != "reward"}
    run = rlme.train(setup="small", reward=[settings["reward"], note], settings=other_settings, out=out)
    Path(out, "tokens.json").write_text(json.dumps(drawn_tokens))
    return {"steps": run.metrics, "first_step_began": scoring_times[0] - run.metrics[0]["seconds/sample"]}


def train_beside_estimate(settings: Settings, out: str) -> dict[str, Any]:
    """Train without Ray, and add the sizes that the plan chose and the peak that it expected in this process."""
    from rlme.planning.memory import PROCESS, estimate_memory  # a timed run must not have torch imported for it

    settings = {**settings, "cluster.ray": False}
    flags = Flags(setup="small", values=settings)
    with closing(Display()) as display, make_plan(resolve(flags), flags, PythonObjects(), display) as plan:
        (device,) = plan.placement.devices
        (learner_job,) = (job for job in device.jobs if job.role == "learner")
        (engine_job,) = (job for job in device.jobs if job.role == "rollout")
        learner = estimate_memory(learner_job, device, plan.prompts.longest)
        engine = estimate_memory(engine_job, device, plan.prompts.longest)

    if plan.config.rollout.engine == "vllm":  # it has a process of its own
        estimate = learner.working
    else:
        estimate = max(learner.working + engine.resting, learner.resting + engine.working)
        estimate -= 0 if engine_job.is_guest else PROCESS  # they share one
    return train(settings, out) | {
        "estimate_gb": estimate / 1e9,
        "micro_batch": f"{learner_job.config.micro_batch_tokens} tokens",
    }


def needed_operations(settings: Settings, out: str) -> dict[str, Any]:
    """For each step of a finished run: to sample, and to learn."""
    from bench.arithmetic import Arithmetic
    from rlme.data.tokenizer import Tokenizer

    config, drawn = config_of(settings), json.loads(Path(out, "tokens.json").read_text())
    arithmetic, tokenizer = Arithmetic(config), Tokenizer(config.model.name)
    steps: dict[int, list[Any]] = {}
    for line, tokens in zip(rlme.Run(out).rollouts, drawn, strict=True):
        steps.setdefault(line["step"], []).append(
            ((tokenizer.encode_prompt(line["prompt"]), tuple(tokens)), line["advantage"])
        )
    return {
        "sample": [arithmetic.sampling([pair for pair, _ in step]) for step in steps.values()],
        "update": [arithmetic.learning([pair for pair, advantage in step if advantage]) for step in steps.values()],
    }


def accuracy(settings: Settings, adapter: str) -> dict[str, Any]:
    """Of either side's adapter: greedy, on the `small` setup's held-out problems."""
    from safetensors.numpy import load_file

    from rlme.core import Weights
    from rlme.data.dataset import load_splits
    from rlme.data.prompts import Prompts
    from rlme.data.tokenizer import Tokenizer
    from rlme.engines.transformers_engine import TransformersEngine
    from rlme.rollout.sampler import Sampler

    config = config_of({**settings, "eval.size": 200})
    tokenizer, engine = Tokenizer(config.model.name), TransformersEngine(config)
    lora = json.loads(Path(adapter, "adapter_config.json").read_text())
    engine.load(Weights(load_file(Path(adapter, "adapter_model.safetensors")), lora))
    _, held_out = load_splits(config, None, None, print)
    groups = Sampler(config, tokenizer, engine).greedy(Prompts(held_out, config, tokenizer))
    return {"accuracy": fmean(episode.sample.extracted == episode.sample.answer for (episode,) in groups)}
