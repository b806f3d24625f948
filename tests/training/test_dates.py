"""A chat template that prints the date and the time must not make a run depend on the clock."""

import datetime
import json
import re
import shutil

import pytest
from helpers import assert_same_run, config_for
from tiny import CHAT_TEMPLATE

import rlme
from rlme.config import Flags, resolve
from rlme.core import UserError

SIZES = "rollout.prompts=2 rollout.samples=2 rollout.max_tokens=4 eval.size=2 audit.quick_prompts=0"


@pytest.fixture
def flags(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y, %H:%M:%S') }}" + CHAT_TEMPLATE)
    return ["--model", model, "--no-ray", *(f"--set={setting}" for setting in SIZES.split())]


@pytest.fixture
def set_day(monkeypatch):
    class Calendar(datetime.date):
        day_of_march = 1

        @classmethod
        def today(cls):
            return cls(2024, 3, cls.day_of_march)

    monkeypatch.setattr("rlme.config.dates.date", Calendar)
    return lambda day: setattr(Calendar, "day_of_march", day)


def test_a_run_keeps_its_first_day_when_it_is_resumed_repeated_and_evaluated(cli, flags, set_day, monkeypatch):
    flags += ["--reward", "judge", "--set", "rewards.judge.min_mass=0", "--set", "eval.every=1"]
    assert "01 Mar 2024, 00:00:00" in cli("train", *flags, "--steps", 1, "--out", "resumed").out
    assert rlme.Run("resumed").config["prompt"]["date"] == "2024-03-01"

    set_day(2)
    monkeypatch.setattr("rlme.config.dates.date", None)  # whatever asks for the day now fails
    assert cli("train", "--resume", "resumed", "--steps", 2).status == 0
    assert cli("train", "--setup", "resumed/config.toml", "--out", "repeated").status == 0
    assert_same_run("resumed", "repeated")
    assert cli("eval", "resumed", "--no-ray").status == 0
    assert "form of its own" not in cli("export", "resumed", "--out", "exported").err
    refused = cli("train", "--resume", "resumed", "--set", "prompt.date=2024-03-02")
    assert "prompt.date was '2024-03-01' and is '2024-03-02'" in refused.err


def test_a_comparison_goes_on_with_its_first_day_and_counts_undated_runs_as_seeds(cli, flags, set_day, tmp_path):
    def compare(seeds, steps):
        assert cli("compare", "rlvr", *flags, "--seeds", seeds, "--steps", steps, "--format", "svg").status == 0
        assert len(json.loads((folder / "summary.json").read_text())["recipes"]) == 1
        return [rlme.Run(run).config["prompt"].get("date") for run in sorted(folder.glob("rlvr-seed*"))]

    folder = tmp_path / "runs/compare"
    compare(seeds=1, steps=1)
    set_day(2)
    assert compare(seeds=2, steps=1) == ["2024-03-01", "2024-03-01"]

    for name in ("config.toml", "run.json"):  # as an earlier release saved them
        path = folder / "rlvr-seed1" / name
        path.write_text(re.sub(r'date = \\?"2024-03-01\\?"', "", path.read_text()))
    assert compare(seeds=2, steps=1) == ["2024-03-01", None]
    assert compare(seeds=2, steps=2) == ["2024-03-01", "2024-03-02"]


def test_a_date_is_taken_from_toml_from_a_flag_and_from_python(tmp_path):
    (tmp_path / "recipe.toml").write_text("prompt.date = 2026-01-31")
    configs = [
        resolve(Flags(recipe=tmp_path / "recipe.toml")),
        resolve(Flags(assignments=["prompt.date=2026-01-31"])),
        config_for("a model", {"prompt.date": datetime.date(2026, 1, 31)}),
    ]
    assert {config.prompt.date for config in configs} == {"2026-01-31"}


@pytest.mark.parametrize("typed", ["2026-02-30", "31/01/2026", "today", "2026-01-31T10:00:00", "true"])
def test_what_is_no_day_is_refused(typed):
    with pytest.raises(UserError, match=r"prompt\.date cannot be .*such as 2026-01-31"):
        resolve(Flags(assignments=[f"prompt.date={typed}"]))
