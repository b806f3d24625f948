"""The command line. Each command imports its work when it runs, so that help and refusals are quick."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rlme.core import RlmeError, UserError

if TYPE_CHECKING:
    from rlme.config import Flags

app = typer.Typer(
    help="Post-train a language model from a question in plain words instead of labels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Recipe = Annotated[str | None, Option(metavar="NAME|FILE", help="The method, such as rlvr, rlme or rlme_concise.")]
Setup = Annotated[str | None, Option(metavar="NAME|FILE", help="Model, data and sizes. Without --model it is small.")]
Reward = Annotated[
    list[str] | None,
    Option(
        metavar="NAME[=WEIGHT]",
        help="verifiable, judge, concise, a plugin, module:object or file.py:object. Repeat to combine.",
    ),
]
Model = Annotated[str | None, Option(metavar="NAME|DIR", help="The model to train.")]
Judge = Annotated[
    list[str] | None,
    Option(metavar="NAME|DIR", help="The judge's model: also self (frozen), live or MODEL@URL. Repeat to average."),
]
Question = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="A yes/no question for the judge, who then sees the whole reply. Repeat to add."),
]
Data = Annotated[
    str | None, Option(metavar="FILE|NAME", help="JSONL, JSON, CSV, TSV, xlsx, Parquet, txt, a dataset or a hub name.")
]
EvalData = Annotated[str | None, Option(metavar="FILE|NAME", help="Held-out rows; else a split of --data.")]
Seed = Annotated[int | None, Option(help="Seed of the order, the samples and the adapters.")]
Engine = Annotated[str | None, Option(metavar="auto|vllm|transformers", help="What samples the replies.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT|auto", help="A Ray cluster to join, from one of its nodes.")]
NoRay = Annotated[bool, Option("--no-ray", help="Run the same loop without Ray.")]
Set = Annotated[list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")]

_KEYS = {
    "model": "model.name",
    "judge": "rewards.judge.model",
    "question": "rewards.judge.question",
    "data": "data.train",
    "eval_data": "data.eval",
    "engine": "rollout.engine",
    "workers": "rollout.workers",
    "learners": "learner.workers",
    "address": "cluster.address",
    "ray": "cluster.ray",
    "monitor": "monitor.rewards",
    "monitor_judge": "monitor.judge",
    "stop_on_alarm": "monitor.stop",
}


def _flags(recipe: str | None, setup: str | None, assignments: list[str] | None, **values: Any) -> "Flags":
    from rlme.config import Flags

    by_key = {
        _KEYS.get(name, name): value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in values.items()
    }
    return Flags(recipe=recipe, setup=setup, values=by_key, assignments=assignments or ())


def _refuse_mistakes(flags: "Flags") -> None:
    from rlme.config import resolve

    config = resolve(flags)

    from rlme.api.precheck import check_reward_settings

    check_reward_settings(config)


def _print_lines(lines: Iterable[dict[str, Any]]) -> None:
    for line in lines:
        print(json.dumps(line))


@app.command()
def train(
    recipe: Recipe = None,
    setup: Setup = None,
    reward: Reward = None,
    model: Model = None,
    judge: Judge = None,
    question: Question = None,
    data: Data = None,
    eval_data: EvalData = None,
    steps: Annotated[int | None, Option(help="Rounds of sampling and updating.")] = None,
    seed: Seed = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder; else a new one under runs/.")] = None,
    resume: Annotated[Path | None, Option(metavar="RUN", help="Go on from this run's last checkpoint.")] = None,
    engine: Engine = None,
    workers: Annotated[int | None, Option(help="Engines that share a step's prompts.")] = None,
    learners: Annotated[int | None, Option(help="Learners that share a step's samples.")] = None,
    address: Address = None,
    no_ray: NoRay = False,
    monitor: Annotated[
        list[str] | None, Option(metavar="NAME", help="A reward to read on the held-out replies and never train on.")
    ] = None,
    monitor_judge: Annotated[str | None, Option(metavar="NAME|DIR", help="A second judge, as a monitor.")] = None,
    stop_on_alarm: Annotated[bool, Option("--stop-on-alarm", help="Stop when the reward seems gamed.")] = False,
    assignments: Set = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and its memory; load no weights.")] = False,
) -> None:
    """Train a model, and leave its curves, logs and weights in a run folder."""
    task = {"reward": reward, "model": model, "judge": judge, "question": question, "data": data}
    running = {"steps": steps, "seed": seed, "engine": engine, "ray": False if no_ray else None}
    running |= {"workers": workers, "learners": learners, "address": address}
    watching = {"monitor": monitor, "monitor_judge": monitor_judge, "stop_on_alarm": stop_on_alarm or None}
    flags = _flags(recipe, setup, assignments, **task, **running, **watching, eval_data=eval_data)
    if not resume:
        _refuse_mistakes(flags)

    from rlme.api.plan import Objects
    from rlme.api.training import train_from_flags

    train_from_flags(flags, out, resume, Objects(), dry_run)


@app.command()
def audit(
    recipe: Recipe = None,
    setup: Setup = None,
    reward: Reward = None,
    model: Model = None,
    judge: Judge = None,
    question: Question = None,
    data: Data = None,
    eval_data: EvalData = None,
    seed: Seed = None,
    engine: Engine = None,
    address: Address = None,
    no_ray: NoRay = False,
    assignments: Set = None,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check whether a judge is fit to train on. The exit status is 1 where it is not."""
    from rlme.api.auditing import audit_from_flags

    task = {"reward": reward, "model": model, "judge": judge, "question": question, "data": data}
    running = {"seed": seed, "engine": engine, "address": address, "ray": False if no_ray else None}
    report = audit_from_flags(_flags(recipe, setup, assignments, **task, **running, eval_data=eval_data), as_json)
    if as_json:
        _print_lines([report])
    raise typer.Exit(0 if report["fit"] else 1)


@app.command()
def plot(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="A PNG, SVG or PDF; else curves.png.")] = None,
) -> None:
    """Draw the accuracy and length curves of one run or several."""
    from rlme.api.outputs import plot

    print(plot(runs, out))


@app.command()
def score(
    file: Annotated[str, Argument(help="Rows with `completion`, and `question`, `context` or `answer` as needed.")],
    reward: Reward = None,
    recipe: Recipe = None,
    setup: Setup = None,
    model: Model = None,
    judge: Judge = None,
    question: Question = None,
    assignments: Set = None,
) -> None:
    """Score replies from a file, and print a JSON line for each."""
    from rlme.api.inspection import score_file

    flags = _flags(recipe, setup, assignments, reward=reward, model=model, judge=judge, question=question)
    _print_lines(score_file(file, flags))


@app.command()
def data(
    file: Annotated[str, Argument(help="A file, a hub name or builtin:lookup.")],
    recipe: Recipe = None,
    setup: Setup = None,
    model: Model = None,
    assignments: Set = None,
) -> None:
    """Print each row's exact prompt and its answer, as JSON lines."""
    from rlme.api.inspection import show_data

    _print_lines(show_data(file, _flags(recipe, setup, assignments, model=model)))


@app.command()
def export(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
    best: Annotated[bool, Option("--best", help="The weights with the best monitor reading, not the last.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Write a merged model that transformers and vLLM load as it is."""
    from rlme.api.outputs import export

    prompt = export(run, out.expanduser(), trust_remote_code, best).prompt
    print(out)
    if prompt != type(prompt)():
        note = (
            f"It was trained on prompts of a form of its own. See them with: rlme data FILE --recipe {run}/config.toml"
        )
        print(note, file=sys.stderr)


def main() -> None:
    try:
        app(prog_name="rlme")
    except RlmeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
