"""Keeps the small files of finished runs in this folder, and makes the manual's tables and figures from them."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import tomli_w

from results import audits, collapse, flawed, headline, llmbar, one_loop, own_file, own_job, records, warm_start
from results.kept import ROOT
from rlme import Run
from rlme.reporting.comparison import Comparison
from rlme.reporting.plots import plot_runs
from rlme.reporting.series import gather
from rlme.store.files import write_text

# Each has `keep_figures` and `table`.
SCRIPTS = {"records": records, "warm_start": warm_start, "own_file": own_file, "flawed": flawed}
_KEPT_INFO = (
    "format_version",
    "status",
    "recipe",
    "engine",
    "data_fingerprint",
    "versions",
    "hardware",
    "audit",
    "warnings",
)
_KEPT_METRICS = ("step", "reward", "accuracy", "length_chars", "entropy", "mel/")
_FIGURES = {
    "small": (),
    "xquad": ("accuracy/f1", "accuracy/contains", "length_chars"),
    "mel": ("eval/accuracy",),
    "looped": ("reward", "eval/accuracy"),
    "collapse": ("eval/accuracy", "reward"),
}
_ORDER = ("rlvr", "rlme", "rlme_concise", "format_only", "grpo")
_TABLE = re.compile(r"(?P<mark><!-- results/(?P<name>\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def keep_metrics(source: Path, name: str) -> None:
    """Without times, which are the benchmark's business, or this machine's paths."""
    runs = [Run(info.parent) for info in source.glob("*/run.json")]
    for run in (run for run in runs if run.info["status"] == "finished"):
        folder, config = ROOT / "results" / name / run.path.name, run.config
        shutil.rmtree(folder, ignore_errors=True)
        for section, key in (("model", "name"), ("data", "train"), ("data", "eval")):
            if (path := Path(config[section][key])).is_absolute():
                config[section][key] = path.name
        write_text(folder / "config.toml", tomli_w.dumps(config).replace(f"{ROOT}/", ""))
        info = {key: run.info[key] for key in _KEPT_INFO} | {"outcome": run.info["verdict"]["outcome"]}
        write_text(folder / "run.json", json.dumps(info) + "\n")
        metrics = [{k: _rounded(v) for k, v in line.items() if k.startswith(_KEPT_METRICS)} for line in run.metrics]
        for log, lines in (("metrics", metrics), ("eval", run.evals), ("alarms", run.alarms)):
            if lines:
                write_text(folder / f"{log}.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def _rounded(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def kept_runs(name: str) -> list[Run]:
    runs = [Run(info.parent) for info in sorted((ROOT / "results" / name).glob("*/run.json"))]
    return sorted(runs, key=lambda run: (*_ORDER, run.info["recipe"]).index(run.info["recipe"]))


def _table(name: str) -> list[list[str]]:
    if name in own_job.TABLE_NAMES:
        return own_job.table(name)
    if name == "collapse":
        return collapse.collapse_table(kept_runs(name))
    if name in SCRIPTS:
        return SCRIPTS[name].table()
    if name == "audits":
        return audits.table()
    if name == "llmbar":
        return llmbar.table()
    if name == "one_loop":
        return one_loop.table()
    if name == "replay":
        return collapse.replay_table({experiment: kept_runs(experiment) for experiment in ("intents", *_FIGURES)})
    if name == "intents":
        return headline.table(kept_runs(name))
    return Comparison(gather(kept_runs(name))).table()


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        header, *rows = _table(found["name"])
        lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows)]
        return found["mark"] + "".join(lines)

    return _TABLE.sub(table, page)


def write_pages() -> None:
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        write_text(page, with_tables(page.read_text("utf-8")))
    for name, keys in _FIGURES.items():
        runs = kept_runs(name)
        if name == "collapse":  # its seeds were read at different steps, so their mean would mislead
            runs = [run for run in runs if run.config["seed"] == collapse.SEEDS[0]]
        if runs:
            plot_runs(runs, ROOT / f"docs/figures/{name}.png", keys)
