"""Each command's flags. A command imports its work only when it runs, so that help and refusals are quick."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from rlme.cli import options
from rlme.cli.output import json_output
from rlme.core import RlmeError, UserError
from rlme.core.errors import describe_path_error
from rlme.core.system import refuse_windows
from rlme.core.terminal_text import printable, printable_json

if TYPE_CHECKING:
    from rlme.config import Flags

app = typer.Typer(
    help="Post-train a language model from a question in plain words instead of labels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rlme {metadata.version('rlme')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print rlme's version.")] = False,
) -> None:
    """Holds the flags that belong to no command."""


@app.command()
def train(
    recipe: options.Recipe = None,
    setup: options.Setup = None,
    reward: options.Reward = None,
    model: options.Model = None,
    judge: options.Judge = None,
    question: options.Question = None,
    rubric: options.Rubric = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    tools: options.Tools = None,
    env: options.Env = None,
    pairs: options.Pairs = None,
    steps: options.Steps = None,
    seed: options.Seed = None,
    out: options.Out = None,
    resume: options.Resume = None,
    engine: options.Engine = None,
    workers: options.Workers = None,
    learners: options.Learners = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    monitor: options.Monitor = None,
    monitor_judge: options.MonitorJudge = None,
    stop_on_alarm: Annotated[bool, Option("--stop-on-alarm", help="Stop when the reward seems gamed.")] = False,
    log_to: options.LogTo = None,
    assignments: options.Set = None,
    dry_run: options.DryRun = False,
) -> None:
    """Train a model by RL, from a question or another reward.

    For your own job, give --model, --data, --question and --judge. The curves, logs and weights go to a run folder.
    """
    flags = options.to_flags(
        recipe,
        setup,
        assignments,
        reward=reward,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        data=data,
        eval_data=eval_data,
        tools=tools,
        env=env,
        pairs=pairs,
        steps=steps,
        seed=seed,
        engine=engine,
        workers=workers,
        learners=learners,
        address=address,
        no_ray=no_ray,
        monitor=monitor,
        monitor_judge=monitor_judge,
        log_to=log_to,
        stop_on_alarm=stop_on_alarm or None,
    )
    if not resume:
        _refuse_mistakes(flags)

    from rlme.commands.train import train_from_flags
    from rlme.planning.python_arguments import PythonObjects

    train_from_flags(flags, PythonObjects(), out=out, resume=resume, dry_run=dry_run)


@app.command()
def sft(
    data: options.Data = None,
    model: options.Model = None,
    eval_data: options.EvalData = None,
    tools: options.Tools = None,
    setup: Annotated[str | None, Option(metavar="NAME|FILE", help="A model, data and sizes.")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the data; 3 unless the steps are given.")] = None,
    steps: Annotated[int | None, Option(help="Updates, in place of --epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in an update; else 8.")] = None,
    seed: options.Seed = None,
    out: options.Out = None,
    resume: options.Resume = None,
    engine: options.Engine = None,
    learners: options.Learners = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    log_to: options.LogTo = None,
    assignments: options.Set = None,
    dry_run: options.DryRun = False,
) -> None:
    """Train a model to write the example replies in a file.

    The file holds conversations, or prompts with replies.
    """
    from rlme.commands.sft import sft
    from rlme.planning.python_arguments import PythonObjects

    flags = options.to_flags(
        None,
        setup,
        assignments,
        model=model,
        data=data,
        eval_data=eval_data,
        tools=tools,
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        engine=engine,
        learners=learners,
        address=address,
        no_ray=no_ray,
        log_to=log_to,
    )
    sft(flags, PythonObjects(), epochs=epochs, out=out, resume=resume, dry_run=dry_run)


@app.command()
def audit(
    recipe: options.Recipe = None,
    setup: options.Setup = None,
    reward: options.Reward = None,
    model: options.Model = None,
    judge: options.Judge = None,
    question: options.Question = None,
    rubric: options.Rubric = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    tools: options.Tools = None,
    env: options.Env = None,
    pairs: options.Pairs = None,
    seed: options.Seed = None,
    engine: options.Engine = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    assignments: options.Set = None,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Show what a judge likes, and check it before training.

    The exit status is 1 where the judge is found not fit.
    """
    from rlme.commands.audit import audit
    from rlme.planning.python_arguments import PythonObjects

    flags = options.to_flags(
        recipe,
        setup,
        assignments,
        reward=reward,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        data=data,
        eval_data=eval_data,
        tools=tools,
        env=env,
        pairs=pairs,
        seed=seed,
        engine=engine,
        address=address,
        no_ray=no_ray,
    )
    with json_output() if as_json else nullcontext() as add_line:
        report = audit(flags, PythonObjects())
        if add_line:
            add_line(report)
    raise typer.Exit(1 if report["fit"] is False else 0)


@app.command()
def compare(
    recipes: Annotated[
        list[str] | None, Argument(metavar="[RECIPE]...", help="Names or files; else rlvr, rlme and rlme_concise.")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each recipe.")] = 3,
    seed: Annotated[int | None, Option(help="The first of the seeds.")] = None,
    setup: options.Setup = None,
    model: options.Model = None,
    judge: options.Judge = None,
    question: options.Question = None,
    rubric: options.Rubric = None,
    data: options.Data = None,
    eval_data: options.EvalData = None,
    tools: options.Tools = None,
    env: options.Env = None,
    pairs: options.Pairs = None,
    steps: options.Steps = None,
    out: Annotated[Path, Option(metavar="DIR", help="Holds the runs and the results.")] = Path("runs/compare"),
    engine: options.Engine = None,
    workers: options.Workers = None,
    learners: options.Learners = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    monitor: options.Monitor = None,
    monitor_judge: options.MonitorJudge = None,
    log_to: options.LogTo = None,
    assignments: options.Set = None,
    target: options.Target = 0.9,
    picture: Annotated[
        Literal["png", "svg", "pdf"], Option("--format", metavar="png|svg|pdf", help="The file format of the curves.")
    ] = "png",
    smooth: options.Smooth = 5,
    dry_run: Annotated[bool, Option("--dry-run", help="Check every recipe, and list the runs to do.")] = False,
) -> None:
    """Train several recipes over seeds, and compare them.

    Finished runs are skipped, and broken ones are resumed.
    """
    from rlme.config.files import DEFAULT_RECIPES

    flags = options.to_flags(
        None,
        setup,
        assignments,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        data=data,
        eval_data=eval_data,
        tools=tools,
        env=env,
        pairs=pairs,
        steps=steps,
        seed=seed,
        engine=engine,
        workers=workers,
        learners=learners,
        address=address,
        no_ray=no_ray,
        monitor=monitor,
        monitor_judge=monitor_judge,
        log_to=log_to,
    )
    for recipe in recipes or DEFAULT_RECIPES:
        _refuse_mistakes(replace(flags, recipe=recipe))

    from rlme.commands.compare import compare
    from rlme.planning.python_arguments import PythonObjects

    curves = out.expanduser() / f"curves.{picture}"
    compare(
        recipes or [],
        flags,
        PythonObjects(),
        seeds=seeds,
        curves=curves,
        target=target,
        smoothing=smooth,
        dry_run=dry_run,
    )


@app.command()
def plot(
    runs: options.Runs,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A PNG, SVG or PDF; else curves.png, or with --key plot.png.")
    ] = None,
    keys: options.Keys = None,
    smooth: options.Smooth = 5,
) -> None:
    """Draw the curves of one run or several.

    Runs that differ only in their seed become a mean with a band.
    """
    from rlme.commands.plot import plot

    _print_path(plot(runs, out, keys or (), smooth))


@app.command()
def report(
    runs: options.Runs,
    out: Annotated[Path | None, Option(metavar="FILE", help="Else report.html, in a lone run's folder.")] = None,
    target: options.Target = 0.9,
) -> None:
    """Write a run's verdict, curves and samples to one HTML file.

    It also holds the audit, any alarm and the settings, and it works offline.
    """
    from rlme.commands.report import report

    _print_path(report(runs, out, target))


@app.command()
def review(
    run: Annotated[Path, Argument(help="A finished run's folder.")],
    count: Annotated[int, Option(min=0, help="The most pairs to ask about this time.")] = 20,
    save_pairs: Annotated[
        Path | None, Option(metavar="FILE", help="A JSONL file for your choices, which --pairs reads.")
    ] = None,
) -> None:
    """Judge a run yourself, by picking the better of two replies.

    Each pair is a held-out reply before and after training, in a hidden order. Your answers enter the verdict.
    """
    from rlme.commands.review import review

    review(run.expanduser(), count, save_pairs.expanduser() if save_pairs else None)


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str], Argument(metavar="RUN_OR_MODEL...", help="Runs, their checkpoints, model folders or hub names.")
    ],
    data: Annotated[
        list[str] | None,
        Option(metavar="FILE|NAME", help="Also gsm8k, math500 or xquad. Repeatable. Else the run's held-out rows."),
    ] = None,
    size: Annotated[int | None, Option(min=1, help="The most problems of each dataset; else all.")] = None,
    samples: Annotated[int, Option(min=0, help="Sampled replies to each problem, beside the greedy one.")] = 4,
    temperature: Annotated[float | None, Option(help="Of the sampled replies; else 1.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply; else the run's, or 512.")] = None,
    seed: Annotated[int | None, Option(help="Seed of the sampled replies.")] = None,
    setup: Annotated[str | None, Option(metavar="NAME|FILE", help="The prompts and data of plain models.")] = None,
    tools: options.Tools = None,
    env: options.Env = None,
    monitor: Annotated[
        list[str] | None, Option(metavar="NAME", help="A reward to read on the greedy replies, such as judge.")
    ] = None,
    engine: options.Engine = None,
    workers: options.Workers = None,
    address: options.Address = None,
    no_ray: options.NoRay = False,
    assignments: options.Set = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The chart; radar.png for several models on several datasets.")
    ] = None,
    replies: Annotated[Path | None, Option(metavar="FILE", help="A new JSONL file for every reply.")] = None,
    show: Annotated[int, Option(min=0, help="Problems whose replies are printed side by side.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line for each model and dataset.")] = False,
) -> None:
    """Measure runs or models on held-out data, side by side.

    It gives greedy accuracy, avg@k, pass@k, majority vote and length, and each model's paired difference.
    """
    flags = options.to_flags(
        None,
        setup,
        assignments,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        monitor=monitor,
        tools=tools,
        env=env,
        engine=engine,
        workers=workers,
        address=address,
        no_ray=no_ray,
    )

    from rlme.commands.evaluate import EvalOptions, evaluate

    eval_options = EvalOptions(
        datasets={source: source for source in data or ()},
        size=size,
        samples=samples,
        chart=out,
        replies_file=replies,
        examples=show,
    )
    with json_output() if as_json else nullcontext() as add_line:
        evaluate(models, flags, eval_options, add_line)


@app.command()
def score(
    file: Annotated[str, Argument(help="Rows with `completion`, and `question`, `context` or `answer` as needed.")],
    reward: options.Reward = None,
    recipe: options.Recipe = None,
    setup: options.Setup = None,
    model: options.Model = None,
    judge: options.Judge = None,
    question: options.Question = None,
    rubric: options.Rubric = None,
    pairs: options.Pairs = None,
    assignments: options.Set = None,
) -> None:
    """Score replies from a file, and print a JSON line for each."""
    from rlme.commands.score import score
    from rlme.planning.python_arguments import PythonObjects

    flags = options.to_flags(
        recipe,
        setup,
        assignments,
        reward=reward,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        pairs=pairs,
    )
    with json_output() as add_line:
        for line in score(file, flags, PythonObjects()):
            add_line(line)


@app.command()
def data(
    file: Annotated[str, Argument(help="A file, a hub name or builtin:lookup.")],
    recipe: options.Recipe = None,
    setup: options.Setup = None,
    model: options.Model = None,
    tools: options.Tools = None,
    assignments: options.Set = None,
) -> None:
    """Print each row's exact prompt and its answer, as JSON lines."""
    from rlme.commands.data import show_data

    for line in show_data(file, options.to_flags(recipe, setup, assignments, model=model, tools=tools)):
        print(printable_json(line))


@app.command()
def chat(
    model: Annotated[
        str, Argument(metavar="RUN_OR_MODEL", help="A run, a checkpoint, a model's folder or a hub name.")
    ],
    untrained: Annotated[
        bool, Option("--untrained", help="Show the untrained model's reply beside the run's.")
    ] = False,
    best: options.Best = False,
    tools: options.Tools = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system turn, in place of the run's own.")] = None,
    temperature: Annotated[float, Option(min=0, max=100, help="0 is greedy, as held-out replies are.")] = 0,
    max_tokens: Annotated[int, Option(help="The most tokens in a reply.")] = 512,
    seed: Annotated[int | None, Option(help="Seed of sampled replies.")] = None,
    assignments: options.Set = None,
) -> None:
    """Talk to a trained model.

    It gets the prompts that it was trained on. From a pipe, each line gets a line in reply.
    """
    from rlme.commands.chat import ChatOptions, chat

    flags = options.to_flags(None, None, assignments, system=system, tools=tools, max_tokens=max_tokens, seed=seed)
    chat(model, flags, ChatOptions(temperature=temperature, shows_untrained=untrained, best=best))


@app.command()
def export(
    run: Annotated[Path, Argument(help="A finished run's folder, or a checkpoint in a run.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")],
    best: options.Best = False,
    push_to_hub: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="Also upload it to the Hugging Face hub.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public; else it is private.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
) -> None:
    """Write a run's model as an ordinary Hugging Face folder.

    The folder has merged weights, the chat template and a model card. transformers and vLLM load it as it is.
    """
    from rlme.commands.export import export

    export(
        run.expanduser(),
        out.expanduser(),
        best=best,
        trust_remote_code=trust_remote_code,
        push_to_hub=push_to_hub,
        public=public,
    )
    _print_path(out)


@app.command()
def doctor(
    model: Annotated[
        str | None, Option(metavar="NAME|DIR", help="The model to try; else a tiny random one, with no download.")
    ] = None,
    engine: options.Engine = None,
    no_ray: options.NoRay = False,
    assignments: options.Set = None,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check that this machine can train.

    It makes a real update to a tiny model, and prints what a bug report needs. The exit status is 1 on a failure.
    """
    from rlme.commands.doctor import doctor

    flags = options.to_flags(None, None, assignments, model=model, engine=engine, no_ray=no_ray)
    with json_output() if as_json else nullcontext() as add_line:
        report = doctor(flags)
        if add_line:
            add_line(report)
    raise typer.Exit(0 if report["ok"] else 1)


def main() -> None:
    try:
        if "--help" not in sys.argv:
            refuse_windows()
        app(prog_name="rlme")
    except RlmeError as error:
        _exit_with(str(error), status=2 if isinstance(error, UserError) else 1)
    except OSError as error:
        if not error.filename:
            raise
        _exit_with(describe_path_error(error), status=1)


def _print_path(path: Path) -> None:
    print(printable(str(path)))


def _exit_with(message: str, status: int) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def _refuse_mistakes(flags: "Flags") -> None:
    """Check the settings before a command's slow imports. The command resolves them again itself."""
    from rlme.config import resolve

    config = resolve(flags)

    from rlme.planning.checks import check_reward_settings

    check_reward_settings(config)
