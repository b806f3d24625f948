"""People tidy, edit and copy run folders. A resume then goes on rightly or refuses, and erases nothing."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, assert_same_run, read_jsonl

import rlme

SETTINGS = {"checkpoint.every": 2, "checkpoint.keep": 2, "eval.every": 2}


@pytest.fixture
def run(train):
    return train(SETTINGS, reward="random", steps=4)


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def refusal(cli, run):
    before = contents(run)
    outcome = cli("train", "--resume", run.path, "--steps", 6)
    assert outcome.status == 2 and contents(run) == before
    return outcome.err


@pytest.mark.parametrize("status", ["finished", "interrupted", "running"])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_whose_checkpoints_were_deleted_is_refused_and_left_whole(run, cli, status, is_older):
    info = run.info | {"status": status}
    if is_older:
        del info["checkpoint_step"]
    (run.path / "run.json").write_text(json.dumps(info))
    shutil.rmtree(run.path / "checkpoints")
    message = refusal(cli, run)
    assert "has lost its checkpoints" in message and "pass the run as --model" in message


def test_a_finished_run_of_format_1_without_checkpoints_is_refused_too(cli, tmp_path):
    shutil.copytree(ROOT / "tests/format1", tmp_path, dirs_exist_ok=True)
    shutil.rmtree("run/checkpoints")
    assert "cannot go on from step 2" in refusal(cli, rlme.Run("run"))


def test_going_back_to_an_older_checkpoint_is_said_and_keeps_the_later_lines(run, cli):
    metrics, rollouts = run.metrics, run.rollouts
    shutil.rmtree(run.path / "checkpoints/step-000004")
    assert "goes back to step 2" in cli("train", "--resume", run.path).out
    assert read_jsonl(run.path / "dropped/metrics.jsonl") == metrics[2:]
    assert run.rollouts == rollouts


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_files_that_were_given_crlf_resume_as_the_originals_would(run, train, mark):
    shutil.rmtree(run.path / "checkpoints/step-000004")  # so that the logs must be cut
    for path in [*run.path.glob("*.jsonl"), *run.path.glob("*.json"), run.path / "config.toml"]:
        path.write_bytes(mark + path.read_bytes().replace(b"\n", b"\r\n"))
    rollouts = rlme.train(resume=run, steps=6).rollouts
    whole = train(SETTINGS, reward="random", steps=6)
    assert (rollouts, run.evals, run.eval_rollouts) == (whole.rollouts, whole.evals, whole.eval_rollouts)
    assert [line["grad_norm"] for line in run.metrics] == [line["grad_norm"] for line in whole.metrics]


def test_the_large_log_may_be_deleted_and_the_run_still_goes_back_rightly(run, train, cli):
    (run.path / "rollouts.jsonl").unlink()
    assert "rollouts.jsonl has lost lines" in cli("train", "--resume", run.path, "--steps", 6).out
    shutil.rmtree(run.path / "checkpoints/step-000006")  # its size at step 4 is now of no use
    rlme.train(resume=run)
    whole = train(SETTINGS, reward="random", steps=6)
    assert run.rollouts == [line for line in whole.rollouts if line["step"] > 4]
    shutil.copy(whole.path / "rollouts.jsonl", run.path)
    assert_same_run(whole, run)


@pytest.mark.parametrize("log", ["metrics", "eval", "eval_rollouts"])
def test_a_log_that_a_resume_needs_may_not_lose_lines(run, cli, log):
    path = run.path / f"{log}.jsonl"
    path.write_text(path.read_text().partition("\n")[2])
    assert f"{log}.jsonl has lost or changed lines" in refusal(cli, run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate = 0.01", "learning_rate = 0.5", "learner.learning_rate was 0.01 and is 0.5"),
        ("samples = 4\n", "", "rollout.samples was 4 and is 8"),
        ("random = 1.0", "random = 2.0", "reward was"),
    ],
)
def test_an_edit_of_the_saved_settings_is_named_and_refused(run, cli, old, new, message):
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace(old, new))
    assert message in refusal(cli, run)
    assert message in cli("train", "--resume", run.path, "--dry-run").out


def test_an_edit_of_what_may_change_is_taken(run):
    config = run.path / "config.toml"
    config.write_text("# A note.\n" + config.read_text().replace("steps = 4\n", "steps = 5\n"))
    assert len(rlme.train(resume=run).metrics) == 5


@pytest.mark.parametrize("text", ["", "steps = 4\n", "\x00" * 9])
def test_emptied_settings_get_one_message_from_every_command(run, cli, text):
    (run.path / "config.toml").write_text(text)
    for command in (["train", "--resume"], ["plot"], ["report"], ["eval"], ["export", "--out", "model"]):
        outcome = cli(*command, run.path)
        assert outcome.status == 2 and "config.toml is damaged" in outcome.err


def test_a_changed_file_of_rewards_gets_a_warning(train, cli, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def size(sample):\n    return len(sample.text)\n")
    run = train(reward=f"{file}:size")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert "has changed" not in cli("train", "--resume", run.path, "--steps", 3).out
    file.write_text("def size(sample):\n    return -len(sample.text)\n")
    assert f"Warning: {file} has changed" in cli("train", "--resume", run.path, "--steps", 4).out


def test_a_run_on_a_read_only_disk_is_refused_in_one_line(run):
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("mounting a folder read-only needs root")
    script = 'mount --bind -o ro "$1" "$1" && exec "$2" -m rlme train --resume "$1" --steps 6'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", run.path, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "is read-only" in done.stderr and done.stderr.count("\n") == 1


def test_an_error_passes_no_escape_to_the_terminal(cli):
    outcome = cli("train", "--resume", "run\x1b]0;title\x07\x9b2J")
    assert outcome.err.startswith("Error: run?]0;title??2J is not a run folder")
