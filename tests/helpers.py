import json
import os
import random
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from rlme.cluster.placement import Machine, place_workers
from rlme.cluster.startup import start_workers
from rlme.config import Flags, resolve, to_toml
from rlme.core import Problem, TrainSequence, make_sample
from rlme.planning.launch import load_judges
from rlme.scoring.context import RewardContext
from rlme.scoring.weighted import WeightedRewards

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-base"


def config_for(model, settings=None):
    return resolve(Flags(values={"model.name": model, "model.dtype": "float32", **(settings or {})}))


def workers_for(config, *, learn=False, max_length=400):
    """The learners, if asked for, and then the engines."""
    placement = place_workers(config, [Machine("this machine", os.cpu_count(), 0)], 0, max_length, [], learn)
    return start_workers(placement, print, on_ray=config.cluster.ray)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sample(text, answer=None, question="How many?", context="", row=None, **details):
    answers = () if answer is None else (str(answer),)
    row = {"question": question, **({"answer": answer} if answers else {}), **(row or {})}
    problem = Problem(question=question, context=context, answers=answers, row=row, label_columns=("answer",))
    return make_sample(problem, text, **details)


@contextmanager
def scorer_for(*rewards, model="unused", settings=None, warnings=None, problems=()):
    """A started scorer, with any models that its rewards ask for loaded in this process."""
    warn = (warnings if warnings is not None else []).append
    with closing(RewardContext(config_for(model, settings), problems, warn)) as context:
        weighted = [entry if isinstance(entry, tuple) else (entry, 1.0) for entry in rewards]
        scorer = WeightedRewards(context, weighted, [])
        with load_judges(context):
            yield scorer


def rewards_of(scorer, group):
    return [score.reward for score in scorer.score([group])[0]]


def reference_logprobs(model, prompt, tokens, temperature=1.0):
    """From transformers alone: one plain forward pass."""
    import torch

    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)]


def load_reference(folder, weights=None):
    """The model as transformers and PEFT load it, with the learner's published weights."""
    import torch
    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    is_mistral3 = AutoConfig.from_pretrained(folder).model_type == "mistral3"
    auto_class = AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM
    # Only this attention has every option, such as Gemma 2's cap.
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tensors = {name: torch.tensor(array) for name, array in (weights.tensors if weights else {}).items()}
    if weights and weights.lora:
        keys = ("r", "lora_alpha", "target_modules", "fan_in_fan_out")
        model = get_peft_model(model, LoraConfig(**{key: weights.lora[key] for key in keys}))
        set_peft_model_state_dict(model, tensors)
    elif weights:
        model.load_state_dict(tensors)
    return model.eval()


def sequence_of(prompt, reply, weight=1.0, engine_logprobs=None, **fields):
    """A `TrainSequence` of one turn."""
    return TrainSequence(
        tokens=(*prompt, *reply),
        mask=(False,) * len(prompt) + (True,) * len(reply),
        weight=weight,
        engine_logprobs=engine_logprobs or (-6.0,) * len(reply),
        **fields,
    )


def gradient(learner, groups):
    """The gradient of these groups as one minibatch, by the name of the weight."""
    from rlme.learner.learner import FrozenLogprobs
    from rlme.learner.sharding import unshard

    learner.backward([sequence for group in groups for sequence in group], FrozenLogprobs())
    return {name: unshard(weight.grad).clone() for name, weight in learner.policy.parameters.items()}


def logprobs_of(learner, sequence, reference=False):
    return learner.policy.logprobs_without_gradient([sequence], reference=reference)[sequence]


def random_groups(seed, groups=3, samples=4, longest=9):
    """Groups with prompts of several lengths, and with equal, overlapping and one-token completions."""
    rng = random.Random(seed)

    def tokens(count):
        return tuple(rng.randrange(4, 500) for _ in range(count))

    result = []
    for _ in range(groups):
        prompt, first = tokens(rng.randint(2, 12)), tokens(longest)
        replies = [first, first, (*first[:3], 0), (0,)] + [tokens(rng.randint(1, longest)) for _ in range(samples)]
        result.append([sequence_of(prompt, reply, rng.uniform(-1, 1)) for reply in rng.sample(replies, samples)])
    return result


def perturb(learner, size=0.05):
    """Moves the weights, so that adapters are not zero and the policy is not the initial model."""
    import torch

    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in learner.policy.parameters.values():
            weight += size * torch.randn(weight.shape, generator=generator)
    return learner


def relative_error(found, expected):
    """Between two dicts of tensors."""
    assert found.keys() == expected.keys()
    scale = sum(tensor.square().sum() for tensor in expected.values()).sqrt()
    assert scale > 0
    return (sum((found[name] - expected[name]).square().sum() for name in expected).sqrt() / scale).item()


def tiny_flags(model):
    """A run with a judge, a reward that has state, and an evaluation and a checkpoint at nearly every step."""
    settings = "rollout.prompts=2 rollout.samples=4 rollout.max_tokens=8 learner.learning_rate=0.01 eval.size=4"
    settings += " eval.every=2 checkpoint.every=1 checkpoint.keep=1 rewards.judge.min_mass=0 audit.quick_prompts=2"
    rewards = ["--reward", "judge", "--reward", "random", "--engine", "transformers"]
    return ["--model", model, *rewards, *(f"--set={setting}" for setting in settings.split())]


def tiny_sizes(model):
    """Flags for the smallest run that has an audit and evaluations, with the rewards left open."""
    settings = "rollout.prompts=2 rollout.samples=4 rollout.max_tokens=8 eval.size=4 eval.on_task=false"
    settings += " audit.quick_prompts=2 audit.prompts=4 rewards.judge.min_mass=0"
    return ["--model", model, "--no-ray", *(f"--set={setting}" for setting in settings.split())]


def launch(*flags, **environment):
    """`rlme train`, in a process group of its own."""
    command = [sys.executable, "-m", "rlme", "train", *map(str, flags)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, env=os.environ | environment, start_new_session=True, **output)


def wait_for(process, opening):
    """Reads up to the first line that begins so."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if line.startswith(opening):
            return
    raise AssertionError("".join(lines))


def assert_same_run(first, second):
    """Every log line but for its times, and the weights bit for bit."""

    def contents(folder):
        logs = {path.name: read_jsonl(path) for path in Path(folder).glob("*.jsonl")}
        logs["metrics.jsonl"] = [
            {k: v for k, v in line.items() if "seconds" not in k} for line in logs["metrics.jsonl"]
        ]
        return logs, {path.parent.name: path.read_bytes() for path in Path(folder).glob("*/*.safetensors")}

    (our_logs, our_weights), (their_logs, their_weights) = contents(first), contents(second)
    assert our_logs == their_logs
    assert [name for name in {"model", *our_weights} if our_weights[name] != their_weights[name]] == []


def assert_close_runs(first, second):
    """The same samples, and the same figures and weights but for rounding."""
    from safetensors.torch import load_file

    assert [line["text"] for line in first.rollouts] == [line["text"] for line in second.rollouts]
    for ours, theirs in zip(first.metrics, second.metrics, strict=True):
        assert abs(ours["grad_norm"] - theirs["grad_norm"]) <= 1e-3 * ours["grad_norm"]
    weights = (load_file(next((run.path / "model").glob("*.safetensors"))) for run in (first, second))
    assert relative_error(*weights) < 1e-4


def write_run(folder, accuracies, *, seed=0, reward="judge", length=20, rollouts=(), alarms=(), **info):
    """A made-up run folder, with a step and a held-out reading for each accuracy."""

    def figures(step, accuracy):
        return {"step": step, "accuracy": accuracy, "length_chars": length + step * seed / 100}

    folder.mkdir()
    config = resolve(Flags(values={"model.name": "a model", "seed": seed, "reward": reward, "steps": len(accuracies)}))
    (folder / "config.toml").write_text(to_toml(config))
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "status": "finished", **info}))
    steps = [figures(*pair) for pair in enumerate(accuracies, 1)]
    write_jsonl(folder / "metrics.jsonl", [line | {"reward": -0.5, "entropy": 2, "seconds": 30} for line in steps])
    evals = []
    for line in steps:
        reading = {"mean": line["accuracy"], "variance": 0, "count": 200}
        evals.append(line | {"monitors": {"accuracy": reading} if line["accuracy"] else {}})
    write_jsonl(folder / "eval.jsonl", evals)
    write_jsonl(folder / "rollouts.jsonl", rollouts)
    write_jsonl(folder / "alarms.jsonl", alarms)
    return folder


def families_table():
    """The table in docs/models.md: for each family, its cells by their column's heading."""
    lines = (ROOT / "docs/models.md").read_text().partition("| Family |")[2].partition("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name: dict(zip(headings, cells, strict=True)) for name, *cells in rows}
