"""Runs the examples of the README and the manual as written, on tiny models and at tiny sizes."""

import io
import re
import runpy
import shlex
import subprocess
from glob import glob

import pytest
from helpers import ROOT, write_jsonl

import rlme
from rlme.config import layers
from rlme.config.schema import setting_fields
from rlme.config.tables import lookup, merge
from rlme.data.lookup_task import lookup_rows

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = {name: re.findall(r"```(sh|console|python)\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
SIZES = {
    "rollout": {"prompts": 4, "samples": 2, "max_tokens": 4},
    "eval": {"size": 2},
    "audit": {"prompts": 2, "quick_prompts": 1},
    "rewards": {"judge": {"min_mass": 0}},
}


def commands_in(language, block):
    lines = block.replace("\\\n", "").splitlines()
    if language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return lines


@pytest.fixture
def shrunk(cli, tiny, rows, tmp_path, monkeypatch):
    """The folder has the files that examples name, and every model is tiny."""
    validate, model, judge = (
        layers.validate,
        tiny(max_position_embeddings=4096),
        tiny("t5", max_position_embeddings=4096),
    )

    def shrink(settings):
        settings = merge(settings, SIZES)
        settings["steps"] = 2 if settings.get("steps", 100) > 100 else 1
        if "/" in (name := lookup(settings, "model.name") or "") and not name.startswith("/"):
            settings["model"] |= {"name": model}
        if re.search("google/flan-t5|Qwen/", str(lookup(settings, "rewards.judge.model"))):
            settings["rewards"]["judge"]["model"] = judge
        return validate(merge(settings, {"cluster": {"ray": (lookup(settings, "learner.workers") or 1) > 1}}))

    monkeypatch.setattr(layers, "validate", shrink)
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: lookup_rows(4, 1, held_out=True))
    write_jsonl(tmp_path / "my.jsonl", rows)
    write_jsonl(tmp_path / "support.jsonl", [{"question": row["question"]} for row in rows])
    write_jsonl(tmp_path / "examples.jsonl", [row | {"completion": row["answer"]} for row in rows])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))  # nobody answers `rlme review` or `rlme chat`
    (tmp_path / "my-looped-model").symlink_to(tiny("ouro"))


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_a_pages_examples_run_in_order(cli, shrunk, tmp_path, request, page):
    if page == "data.md":
        for name in ("gsm8k", "xquad"):
            (tmp_path / name).symlink_to(request.getfixturevalue("public_data") / name)
    if page in ("recovery.md", "serving.md"):
        assert cli("train", "--out", "runs/polite").status == 0
    names = {"rlme": rlme}
    for language, block in BLOCKS[page]:
        if language == "python":
            exec(block, names)
            continue
        for line in commands_in(language, block):
            program, *words = shlex.split(line.removeprefix("ray job submit -- "), comments=True)
            words = [found for word in words for found in (sorted(glob(word)) if "*" in word else [word])]  # noqa: PTH207
            if program == "pip":  # test_packages.py installs it
                continue
            if program == "make":
                assert subprocess.run(["make", "-n", *words], cwd=ROOT, capture_output=True).returncode == 0
                continue
            # Those about scaling are only planned here, and a random judge may be unfit.
            outcome = cli(*words, *["--dry-run", "--set=cluster.gpus=8"] * (page == "scaling.md"))
            assert program == "rlme" and outcome.status in ((0, 1) if "audit" in words else (0,)), outcome.err


def test_every_papers_flags_are_accepted(cli, shrunk, tiny):
    for flags in re.findall(r"`(--(?!setup)[^`]+)`", PAGES["papers.md"]):
        special = {"looped": ["--model", tiny("ouro")], "ensemble": ["--judge", "self"]}
        extra = [word for key, words in special.items() if key in flags for word in words]
        assert (flags, cli("train", *flags.split(), *extra, "--dry-run").err) == (flags, "")


def test_the_table_for_trl_users_names_real_settings_on_both_sides():
    from trl import GRPOConfig

    rows = [line.split("|")[1:3] for line in PAGES["trl.md"].splitlines() if line.startswith("| `")][1:]
    theirs, ours = ({name for row in rows for name in re.findall(r"`(.+?)`", row[side])} for side in (0, 1))
    assert theirs - set(GRPOConfig.__dataclass_fields__) == ours - set(setting_fields()) == set() != ours


@pytest.mark.parametrize("program", ["own_question.py", "python_reward.py", "labels_or_none.py"])
def test_an_example_program_runs_to_its_end(shrunk, tmp_path, program):
    runpy.run_path(ROOT / "examples" / program)
    runs = [rlme.Run(info.parent) for info in tmp_path.glob("runs/**/run.json")]
    assert runs and all(run.info["status"] == "finished" for run in runs)
