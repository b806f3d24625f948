"""Fills the template of the HTML report, for `rlme report`.

Jinja escapes all that goes in. The page may load nothing from anywhere, so its style, script,
pictures and samples are all inside it:

    Path("report.html").write_text(render([Run("runs/a")], target=0.9))
"""

import base64
import hashlib
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import tomli_w
from jinja2 import Environment, StrictUndefined, Template
from matplotlib.figure import Figure

from rlme.config.schema import METHODS
from rlme.monitor.step_alarms import STEP_ALARMS
from rlme.reporting.audit_text import report_lines
from rlme.reporting.comparison import TABLE_NOTE, Comparison
from rlme.reporting.html.samples import choose_samples
from rlme.reporting.plots import draw_curves, draw_grid
from rlme.reporting.series import Logs, Series, all_logs, gather, logged_keys
from rlme.store.folder import RunFolder

SAMPLE_BYTES = 12_000_000  # the room for replies in a page, which its runs share equally

_DOTS_PER_INCH = 150
_TRAINING_KEYS = (
    "entropy",
    "grad_norm",
    "logprob_gap",
    "kl",
    "flat_share",
    "truncated_share",
    "failed_share",
    "seconds",
)
# The template reads these keys of run.json, and a run may lack any of them.
_INFO_DEFAULTS = {"summary": {}, "warnings": [], "versions": {}, "hardware": {}, "error": ""}


def render(runs: Sequence[RunFolder], target: float) -> str:
    """Make the report's HTML. Its table counts the steps to a held-out accuracy of `target`."""
    all_series = gather(runs)
    comparison = Comparison(all_series, target)
    script = _read_asset("browser.js")
    return _template("page.html").render(
        title=", ".join(series.label for series in all_series),
        style=_read_asset("style.css"),
        script=script,
        script_hash=_script_hash(script),
        table=comparison.table(),
        method=TABLE_NOTE,
        findings=comparison.findings(),
        charts=_charts(all_series),
        runs=_describe_runs(all_series),
        samples=_samples_by_run(all_logs(all_series)),
    )


def render_for_notebook(run: RunFolder) -> str:
    """A run's verdict and its curves, as a piece of HTML with no script and no style of its own."""
    all_series = gather([run])
    curves = _as_base64_png(draw_curves(all_series)) if logged_keys(all_series) else None
    return _template("notebook.html").render(
        path=run.path, run=_describe_run(all_series[0].label, all_series[0].seeds[0]), curves=curves
    )


def _read_asset(name: str) -> str:
    return resources.files("rlme.reporting.html").joinpath(name).read_text("utf-8")


def _template(name: str) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # compact JSON
    return environment.from_string(_read_asset(name))


def _script_hash(script: str) -> str:
    """The hash by which the page's Content-Security-Policy lets this script run, and no other."""
    digest = hashlib.sha256(script.encode()).digest()
    return base64.b64encode(digest).decode()


def _charts(all_series: Sequence[Series]) -> dict[str, str]:
    """Draw the page's charts, and return each as a PNG in base64, under its title."""
    logged = logged_keys(all_series)
    if not logged:
        return {}
    runs = all_logs(all_series)
    keys = [key for key in logged if not _is_always_zero(key, runs)]
    reward_keys = [key for key in keys if _first_part(key) == "reward"]
    training_keys = [key for key in keys if _is_about_training(key)]

    charts = {"Curves": _as_base64_png(draw_curves(all_series))}
    if reward_keys:
        charts["Reward parts"] = _as_base64_png(draw_grid(all_series, reward_keys))
    if training_keys:
        charts["Training"] = _as_base64_png(draw_grid(all_series, training_keys))
    return charts


def _is_always_zero(key: str, runs: Sequence[Logs]) -> bool:
    values: list[float] = []
    for logs in runs:
        values.extend(logs.curve(key).values())
    return not any(values)


def _is_about_training(key: str) -> bool:
    """Whether a figure shows training's health, is watched by an alarm, or is a method's."""
    return key in _TRAINING_KEYS or key in STEP_ALARMS or _first_part(key) in METHODS


def _first_part(key: str) -> str:
    return key.partition("/")[0]


def _as_base64_png(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=_DOTS_PER_INCH)
    return base64.b64encode(picture.getvalue()).decode()


def _describe_runs(all_series: Sequence[Series]) -> list[dict[str, Any]]:
    descriptions = []
    for series in all_series:
        for logs in series.seeds:
            descriptions.append(_describe_run(series.label, logs))
    return descriptions


def _describe_run(series_label: str, logs: Logs) -> dict[str, Any]:
    """Collect all that the template shows about one run, apart from its samples."""
    audit = logs.info.get("audit")
    return {
        "name": f"{series_label}, seed {logs.config['seed']}",
        "info": _INFO_DEFAULTS | logs.info,
        "steps": f"{logs.steps} of {logs.config['steps']}",
        "alarms": logs.alarms,
        "verdict": logs.info.get("verdict"),
        "best": logs.run.best,
        "audit": _audit_text(audit) if audit else None,
        "settings": tomli_w.dumps(logs.config),
    }


def _audit_text(audit: Mapping[str, Any]) -> str:
    reports = []
    for findings in audit["judges"]:
        reports.append("\n".join(report_lines(findings)))
    return "\n\n".join(reports)


def _samples_by_run(runs: Sequence[Logs]) -> list[dict[str, Any]]:
    bytes_per_run = SAMPLE_BYTES // len(runs)
    return [choose_samples(logs.run, bytes_per_run) for logs in runs]
