"""The commands as functions: `rlme.train`, `rlme.sft`, `rlme.evaluate` and the rest.

An argument is the command's flag of that name, and `settings` is `--set`, as a dict by dotted key. Each
function prints what its command prints, returns its result as data, and raises `UserError` on a mistake.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlme.commands.train import train_from_flags
from rlme.core import UserError
from rlme.core.errors import describe_path_error
from rlme.core.names import unique_names
from rlme.data.readers import Source
from rlme.planning.python_arguments import from_python, weighted_sources
from rlme.reporting.trackers import Listener
from rlme.run import Run

Folder = str | Path | Run
Tool = Callable[..., Any] | str  # a typed function with a docstring, or its name as `file.py:function`
Env = Callable[[], Any] | str  # a class, or anything else that makes an instance
# One source, or a mix: a list of sources, each alone or as `(source, weight)`, or a mapping of files to weights.
Data = Source | Sequence[Source | tuple[Source, float]] | Mapping[str, float]


def train(
    *,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    reward: Any = None,
    model: Folder | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    rubric: str | Path | list[Any] | None = None,
    monitor: Any = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tools: Sequence[Tool] | None = None,
    env: Env | None = None,
    pairs: Source | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: Folder | None = None,
    engine: str | None = None,
    workers: int | None = None,
    learners: int | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Listener | list[Listener] | None = None,
) -> Run:
    """Train, and return the run.

        run = rlme.train(
            data="rows.jsonl",
            reward=["judge", (lambda sample: -len(sample.text), 0.01)],
            settings={"rollout.samples": 16},
        )

    `reward` is a name, a function of one sample or a `Reward`. It may also be a list of those, each
    alone or as a `(reward, weight)` pair. `monitor` is one of them or a list.
    `tools` are typed functions, and `env` is an `Environment`'s class or one for TRL's `environment_factory`.
    `rubric` is a file, or a list of criteria.
    `data`, `eval_data` and `pairs` may also be a list of dicts, a DataFrame or a Dataset.
    `callback` is called with `metrics`, `eval` or `alarms`, and each new line of that log.
    """
    flags, objects = from_python(
        recipe=recipe,
        setup=setup,
        reward=reward,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        monitor=monitor,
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
        ray=ray,
        settings=settings,
        callback=callback,
    )
    run = train_from_flags(flags, objects, out=out, resume=resume)
    assert run is not None
    return run


def sft(
    *,
    data: Data | None = None,
    model: Folder | None = None,
    eval_data: Data | None = None,
    tools: Sequence[Tool] | None = None,
    setup: str | Path | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: Folder | None = None,
    engine: str | None = None,
    learners: int | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Listener | list[Listener] | None = None,
) -> Run:
    """Train a model to write the replies in `data`, and return the run, from which RL can start.

    warm = rlme.sft(model="Qwen/Qwen3-0.6B", data="conversations.jsonl")
    run = rlme.train(model=warm, data="prompts.jsonl", question="Is the response polite?")
    """
    from rlme.commands.sft import sft

    flags, objects = from_python(
        setup=setup,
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
        ray=ray,
        settings=settings,
        callback=callback,
    )
    with _path_errors_as_mistakes():
        run = sft(flags, objects, epochs=epochs, out=out, resume=resume)
    assert run is not None
    return run


def evaluate(
    models: Folder | Sequence[Folder],
    *,
    data: Source | Sequence[Source] | None = None,
    size: int | None = None,
    samples: int = 4,
    temperature: float | None = None,
    max_tokens: int | None = None,
    seed: int | None = None,
    setup: str | Path | None = None,
    monitor: Any = None,
    tools: Sequence[Tool] | None = None,
    env: Env | None = None,
    engine: str | None = None,
    workers: int | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    replies: str | Path | None = None,
    show: int = 5,
) -> list[dict[str, Any]]:
    """Measure runs or models. Returns the lines of `rlme eval --json`: a dict for each model on each dataset.

    trained, untrained = rlme.evaluate([run, "Qwen/Qwen3-0.6B"], data="test.jsonl")
    print(trained["accuracy"], trained["intervals"]["accuracy"])
    """
    from rlme.commands.evaluate import EvalOptions, evaluate

    _check_at_least(1, size=size)
    _check_at_least(0, samples=samples, show=show)
    flags, objects = from_python(
        setup=setup,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
        monitor=monitor,
        tools=tools,
        env=env,
        engine=engine,
        workers=workers,
        address=address,
        ray=ray,
        settings=settings,
    )
    sources = [] if data is None else [source for source, _ in weighted_sources(data)]
    sources = [source if isinstance(source, str | Path) else _reusable(source) for source in sources]
    names = unique_names(str(source) if isinstance(source, str | Path) else "rows" for source in sources)
    options = EvalOptions(
        datasets=dict(zip(names, sources, strict=True)),
        size=size,
        samples=samples,
        chart=_path_or_none(out),
        replies_file=_path_or_none(replies),
        examples=show,
        objects=objects,
    )
    lines: list[dict[str, Any]] = []
    with _path_errors_as_mistakes():
        evaluate(_names(models, "models"), flags, options, lines.append)
    return lines


def audit(
    *,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    reward: Any = None,
    model: Folder | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    rubric: str | Path | list[Any] | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tools: Sequence[Tool] | None = None,
    env: Env | None = None,
    pairs: Source | None = None,
    seed: int | None = None,
    engine: str | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Check a judge before training. Returns what `rlme audit --json` prints, in which `fit` is True, False or None."""
    from rlme.commands.audit import audit

    flags, objects = from_python(
        recipe=recipe,
        setup=setup,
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
        ray=ray,
        settings=settings,
    )
    with _path_errors_as_mistakes():
        return audit(flags, objects)


def compare(
    recipes: str | Path | Sequence[str | Path] = (),
    *,
    seeds: int = 3,
    seed: int | None = None,
    setup: str | Path | None = None,
    model: Folder | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    rubric: str | Path | list[Any] | None = None,
    monitor: Any = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tools: Sequence[Tool] | None = None,
    env: Env | None = None,
    pairs: Source | None = None,
    steps: int | None = None,
    out: str | Path = "runs/compare",
    engine: str | None = None,
    workers: int | None = None,
    learners: int | None = None,
    address: str | None = None,
    ray: bool | None = None,
    settings: Mapping[str, Any] | None = None,
    target: float = 0.9,
    smooth: int = 5,
) -> dict[str, Any]:
    """Train recipes over seeds. Returns what summary.json holds, and under `runs` the folder of each run."""
    from rlme.commands.compare import compare

    _check_at_least(1, seeds=seeds, smooth=smooth)
    _check_target(target)
    flags, objects = from_python(
        setup=setup,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        monitor=monitor,
        data=_reusable(data),
        eval_data=_reusable(eval_data),
        tools=tools,
        env=env,
        pairs=_reusable(pairs),
        steps=steps,
        seed=seed,
        engine=engine,
        workers=workers,
        learners=learners,
        address=address,
        ray=ray,
        settings=settings,
    )
    names = _names(recipes, "recipes") if recipes else []
    curves = Path(out).expanduser() / "curves.png"
    with _path_errors_as_mistakes():
        return compare(names, flags, objects, seeds=seeds, curves=curves, target=target, smoothing=smooth)


def export(
    run: Folder,
    out: str | Path,
    *,
    best: bool = False,
    trust_remote_code: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
) -> Path:
    """Write a run's model, merged and with its card, to the new folder `out`. Returns that folder."""
    from rlme.commands.export import export

    folder = Path(out).expanduser()
    with _path_errors_as_mistakes():
        export(
            Path(run).expanduser(),
            folder,
            best=best,
            trust_remote_code=trust_remote_code,
            push_to_hub=push_to_hub,
            public=public,
        )
    return folder


def report(runs: Folder | Sequence[Folder], out: str | Path | None = None, *, target: float = 0.9) -> Path:
    """Write the HTML report of one run or several, and return its path."""
    from rlme.commands.report import report

    _check_target(target)
    with _path_errors_as_mistakes():
        return report([Path(name) for name in _names(runs, "runs")], _path_or_none(out), target)


def score(
    data: Source,
    *,
    reward: Any = None,
    recipe: str | Path | None = None,
    setup: str | Path | None = None,
    model: Folder | None = None,
    judge: str | Path | list[str] | None = None,
    question: str | list[str] | None = None,
    rubric: str | Path | list[Any] | None = None,
    pairs: Source | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Score the `completion` of each row. Returns a dict for each, with its `reward`, `parts` and `extracted`.

    [line] = rlme.score([{"completion": "It is 7.", "answer": "7"}], reward="verifiable")
    """
    from rlme.commands.score import score

    flags, objects = from_python(
        recipe=recipe,
        setup=setup,
        reward=reward,
        model=model,
        judge=judge,
        question=question,
        rubric=rubric,
        pairs=pairs,
        settings=settings,
    )
    with _path_errors_as_mistakes():
        return list(score(data, flags, objects))


@contextmanager
def _path_errors_as_mistakes() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        raise UserError(describe_path_error(error)) from None


def _names(one_or_several: Any, argument: str) -> list[str]:
    entries = one_or_several if isinstance(one_or_several, list | tuple) else [one_or_several]
    if not entries or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UserError(f"`{argument}` cannot be {one_or_several!r:.80}. Give a name or a path, or a list of them.")
    return [os.fspath(entry) for entry in entries]


def _path_or_none(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name).expanduser()


def _reusable(rows: Any) -> Any:
    """A generator gives its rows only once, and these are read for each run or model."""
    return list(rows) if isinstance(rows, Iterator) else rows


def _check_at_least(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < least):
            raise UserError(f"`{name}` cannot be {count!r}. Give a whole number, {least} or more.")


def _check_target(target: float) -> None:
    if not isinstance(target, int | float) or not 0 <= target <= 1:
        raise UserError(f"`target` cannot be {target!r}. Give an accuracy from 0 to 1.")
