"""`rlme eval`: measures several models on several datasets, and compares each with a baseline."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlme.cluster.hardware import find_hardware
from rlme.config import Config, Flags
from rlme.core import UserError
from rlme.data.readers import Source
from rlme.monitor.eval_metrics import summarise_results
from rlme.monitor.held_out import HeldOutSet, ProblemResult
from rlme.monitor.reply_metrics import reply_fields
from rlme.planning.eval_models import EvalModel, find_eval_models, warn_if_incomparable
from rlme.planning.python_arguments import PythonObjects
from rlme.planning.world import describe_world
from rlme.reporting.charts import check_picture
from rlme.reporting.differences import Difference
from rlme.reporting.scoreboard import Entry, draw_radar, table
from rlme.reporting.terminal import Display
from rlme.rollout.sampler import Sampler
from rlme.store.files import check_file, write_text

AddLine = Callable[[dict[str, Any]], None]

_PROBLEMS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `rlme eval` that are not settings."""

    datasets: Mapping[str, Source]  # by name
    size: int | None
    samples: int
    chart: Path | None
    replies_file: Path | None
    examples: int  # problems whose replies are printed side by side
    objects: PythonObjects = field(default_factory=PythonObjects)  # monitors, tools and an environment


@dataclass(frozen=True)
class Evaluation:
    """One model's results on one dataset."""

    model: EvalModel
    dataset: str
    results: Sequence[ProblemResult]
    entry: Entry  # its figures, for the table

    @property
    def monitor_descriptions(self) -> dict[str, str]:
        return _describe_monitors(self.model.datasets[self.dataset])

    @property
    def problems(self) -> list[tuple[str, str]]:
        return [(result.greedy.context, result.greedy.question) for result in self.results]


def evaluate(names: Sequence[str], flags: Flags, options: EvalOptions, add_line: AddLine | None) -> None:
    """Print the comparison. `add_line`, if given, also gets the figures of each model on each dataset."""
    if flags.values.get("rollout.temperature") == 0:
        raise UserError("A greedy reply is always drawn. For that alone, pass --samples 0 in place of --temperature 0.")
    _check_outputs(options)
    with ExitStack() as resources:
        display = resources.enter_context(closing(Display()))
        display.phase("read the data")
        models = find_eval_models(names, flags, display)
        hardware = resources.enter_context(find_hardware(models[0].config, dry_run=False))
        for model in models:
            model.prepare(options.datasets, options.size, options.objects, hardware, resources)
        warn_if_incomparable(models, display)

        baseline = _choose_baseline(models)
        evaluations: list[Evaluation] = []
        try:
            for model in models:
                display.table(_summary(model, options))
                with model.load(hardware) as sampler:
                    for dataset in model.datasets:
                        evaluations.append(_evaluate(model, dataset, sampler, options.samples, display))
        finally:  # what was measured is printed even if a later model fails
            if add_line:
                _add_json_lines(evaluations, baseline, add_line)
        _show(evaluations, baseline, options, display)


def _check_outputs(options: EvalOptions) -> None:
    if options.chart:
        check_picture(options.chart)
    if options.replies_file:
        check_file(options.replies_file)
        if options.replies_file.exists():
            raise UserError(f"{options.replies_file} exists, and rlme overwrites no rows. Choose another --replies.")


def _choose_baseline(models: Sequence[EvalModel]) -> EvalModel:
    """The first plain model, which is usually the untrained one. Among runs alone, the last."""
    plain_models = [model for model in models if not model.saved]
    return plain_models[0] if plain_models else models[-1]


def _summary(model: EvalModel, options: EvalOptions) -> dict[str, str]:
    config = model.config
    weights = model.saved.folder if model.saved else config.model.name
    first_dataset = next(iter(model.datasets.values()))
    sampled = f", and {options.samples} at temperature {config.rollout.temperature:g}" if options.samples else ""
    summary = {
        "model": f"{weights}, {config.model.dtype}, on {config.rollout.engine} ({model.engine_reason})",
        "data": ", ".join(options.datasets) or _held_out_rows(config),
        "prompt": first_dataset.prompts.describe(),
        "replies": f"a greedy one{sampled}, of up to {config.rollout.max_tokens} tokens (--max-tokens)",
    }
    if model.world:
        summary |= describe_world(model.world, first_dataset.prompts)
    if monitors := _describe_monitors(first_dataset):
        summary["monitor"] = "; ".join(monitors.values())
    return summary


def _held_out_rows(config: Config) -> str:
    if datasets := config.data.held_out_sets:
        return ", ".join(dataset.source for dataset in datasets)
    return f"held out of {', '.join(config.data.sources)}"


def _describe_monitors(held_out: HeldOutSet) -> dict[str, str]:
    return {name: monitor.reward.describe() for name, monitor in held_out.monitors.items() if monitor.reward}


def _evaluate(model: EvalModel, dataset: str, sampler: Sampler, samples: int, display: Display) -> Evaluation:
    held_out = model.datasets[dataset]
    total = len(held_out.prompts)
    results = []
    for start in range(0, total, _PROBLEMS_AT_ONCE):
        display.phase(f"{dataset}: {start} of {total} problems")
        rows = range(start, min(total, start + _PROBLEMS_AT_ONCE))
        results += held_out.evaluate(sampler, rows, samples)

    figures = summarise_results(results)
    truncated = figures["truncated_share"].value
    if truncated > 0.5:
        limits = "rollout.max_turns or --max-tokens" if model.world else "--max-tokens"
        display.warn(f"{model.name}: {truncated:.0%} of the replies to {dataset} were cut off. Raise {limits}.")
    for measure in (held_out.accuracy, *held_out.monitors.values()):
        reward = measure.reward
        if reward and reward.last_failure:
            display.warn(
                f"The reward {reward.name} failed on some replies ({reward.last_failure}), which are left out."
            )

    facts = {
        "problems": len(results),
        "labelled": sum(result.greedy_accuracy is not None for result in results),
        "measure": held_out.accuracy.reward.name if held_out.accuracy.reward else None,
        "temperature": model.config.rollout.temperature,
        "max_tokens": model.config.rollout.max_tokens,
    }
    return Evaluation(model, dataset, results, Entry(model.name, dataset, figures, facts))


def _difference(evaluation: Evaluation, evaluations: Sequence[Evaluation], baseline: EvalModel) -> Difference | None:
    """None for the baseline itself, and where the baseline did not meet the same problems."""
    if evaluation.model is baseline:
        return None
    for other in evaluations:
        if other.model is baseline and other.dataset == evaluation.dataset and other.problems == evaluation.problems:
            ours = evaluation.monitor_descriptions
            theirs = other.monitor_descriptions
            return Difference(
                model=evaluation.model.name,
                baseline=baseline.name,
                dataset=evaluation.dataset,
                results=evaluation.results,
                baseline_results=other.results,
                incomparable_monitors=[name for name in ours if name in theirs and theirs[name] != ours[name]],
            )
    return None


def _add_json_lines(evaluations: Sequence[Evaluation], baseline: EvalModel, add_line: AddLine) -> None:
    for evaluation in evaluations:
        line = evaluation.entry.as_json()
        if difference := _difference(evaluation, evaluations, baseline):
            line |= difference.as_json()
        add_line(line)


def _show(evaluations: Sequence[Evaluation], baseline: EvalModel, options: EvalOptions, display: Display) -> None:
    entries = [evaluation.entry for evaluation in evaluations]
    display.say("")
    display.grid(table(entries))
    display.say("In brackets: 95% intervals over problems. Length and truncation are of the greedy replies.", "dim")
    for evaluation in evaluations:
        if difference := _difference(evaluation, evaluations, baseline):
            difference.show(display, options.examples)

    if options.replies_file:
        write_text(options.replies_file, "".join(map(_replies_as_jsonl, evaluations)))
        display.say(f"Replies: {options.replies_file}")

    has_several_models = any(evaluation.model is not baseline for evaluation in evaluations)
    if options.chart or (has_several_models and len(options.datasets) > 1):
        if any("accuracy" in entry.figures for entry in entries):
            display.say(f"Chart: {draw_radar(entries, options.chart or Path('radar.png'))}")
        else:
            display.say("Chart: none, with no accuracy")


def _replies_as_jsonl(evaluation: Evaluation) -> str:
    lines = []
    for result in evaluation.results:
        for index, (reply, accuracy) in enumerate(zip(result.replies, result.accuracies, strict=True)):
            is_greedy = index == 0
            line = {"model": evaluation.model.name, "data": evaluation.dataset, "greedy": is_greedy}
            line |= reply_fields(reply, accuracy)
            if is_greedy:
                line["monitors"] = result.readings
            lines.append(json.dumps(line) + "\n")
    return "".join(lines)
