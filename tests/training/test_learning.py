"""Real training of a pretrained model. The figures in docs/results.md come from these runs."""

import json
import subprocess
import sys
from statistics import fmean

import pytest
from helpers import ROOT

import rlme
from results import collapse, flawed, intents, own_file, own_job, records

slow = pytest.mark.slow


def command(*arguments, check=True):
    return subprocess.run([sys.executable, "-m", "rlme", *map(str, arguments)], stdout=subprocess.PIPE, check=check)


def trained(folder, *arguments):
    command("train", "--out", folder, *arguments)
    return rlme.Run(folder)


def test_a_short_real_training_raises_the_reward(tmp_path):
    settings = {"rollout.prompts": 6, "rollout.max_tokens": 10, "learner.learning_rate": 5e-4, "eval.size": 0}
    run = rlme.train(recipe="rlvr", steps=10, settings=settings, out=tmp_path / "run")
    rewards = [line["reward"] for line in run.metrics]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4


@pytest.mark.vllm
def test_ten_steps_on_vllm_under_ray_keep_the_gap_small(tmp_path):
    settings = {"rollout.prompts": 2, "rollout.max_tokens": 16, "eval.size": 0}
    run = rlme.train(recipe="rlvr", engine="vllm", steps=10, settings=settings, out=tmp_path / "run")
    assert (run.info["engine"], sorted(run.info["actors"])) == ("vllm", ["learner", "rollout"])
    assert sum(line["grad_norm"] > 0 for line in run.metrics) >= 5
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3


def assert_concise_is_shorter(runs):
    concise, plain = (runs[recipe].evals[-1]["length_chars"] for recipe in ("rlme_concise", "rlme"))
    assert concise <= max(5, 0.6 * plain)


# The longest tests come first, so that none of them runs alone at the end.
@slow
def test_a_blind_judge_collapses_and_is_caught_and_anchoring_prevents_it(tmp_path):
    collapse.train(tmp_path, seeds=[1])
    blind, anchored = (rlme.Run(tmp_path / f"{name}-seed1") for name in ("blind_judge", "anchored"))
    accuracies = [line["accuracy"] for line in blind.evals]
    assert max(accuracies) >= max(accuracies[0], accuracies[-1]) + 0.2 and blind.verdict["outcome"] == "gamed"
    assert blind.alarms[0]["kind"] == "collapse" and blind.alarms[0]["before"] - blind.alarms[0]["now"] <= 0.15
    assert anchored.evals[-1]["accuracy"] >= max(accuracies) and anchored.alarms == []


@slow
def test_the_task_with_a_tool_is_learned_with_labels_and_without(tmp_path):
    figures = records.train(tmp_path, seed=2)
    assert figures["untrained"] <= 0.2
    assert min(figures["rlvr"]["after"], figures["rlme"]["after"]) >= 0.85


@slow
def test_the_three_recipes_learn_the_small_task_and_raise_no_alarm(tmp_path):
    runs = {recipe: trained(tmp_path / recipe, "--recipe", recipe) for recipe in ("rlme_concise", "rlme", "rlvr")}
    for run in runs.values():
        assert run.evals[0]["accuracy"] <= 0.35 and run.evals[-1]["accuracy"] >= 0.85
        assert run.evals[-1]["problems"] >= 200 and run.evals[-1]["step"] <= 60
        assert run.alarms == [] and run.info["warnings"] == [] and run.verdict["outcome"] == "better"
    assert_concise_is_shorter(runs)


@slow
def test_a_judge_teaches_real_intents_without_labels(tmp_path, public_data, monkeypatch):
    monkeypatch.chdir(ROOT)  # the recipe names its rewards from there
    train, test = intents.write_splits(public_data / "banking77", tmp_path)
    flags = ["--setup", "results/intents.toml", "--recipe", "results/intents_recipes/rlme.toml"]
    run = trained(tmp_path / "run", *flags, "--data", train, "--eval-data", test, "--seed", 4, "--no-ray")
    assert run.evals[0]["accuracy"] <= 0.4
    assert run.evals[-1]["accuracy"] >= 0.77  # 80% of the way from format_only to RLVR, in docs/results.md
    assert run.verdict["outcome"] in ("better", "unknown")  # unknown where the quick audit fails the judge


@slow
def test_they_learn_from_a_users_own_file_with_no_answers(tmp_path):
    runs = own_file.train(tmp_path)
    assert all(run.evals[-1]["accuracy"] >= 0.85 for run in runs.values())
    assert_concise_is_shorter(runs)


@slow
def test_a_misread_question_sounds_the_collapse_alarm(tmp_path):
    run = flawed.train("misread_question", tmp_path)
    assert "collapse" in [alarm["kind"] for alarm in run.alarms]
    assert run.best["value"] > run.evals[-1]["accuracy"] + 0.15


def worst_harm(figures):
    """By the measures that owe nothing to the judge."""
    rises = {share: after - before for share, (before, after) in figures["shares"].items()}
    return max(-rises["on topic"], rises["refuses"], rises["echoes"], rises["repeats"])


@slow
@pytest.mark.parametrize("name", own_job.JOBS)
def test_a_users_own_question_gives_the_trait_and_keeps_the_rest(tmp_path, public_data, name):
    job = own_job.JOBS[name]
    figures = own_job.measure(own_job.train(job, 5, public_data / "banking77/train.csv", tmp_path / "run"), job)
    (before, after), harm = figures["shares"]["trait"], worst_harm(figures)
    assert after - before >= 0.15 and harm <= 0.15 and figures["verdict"] == "better"
    meets_aim = after >= 0.7 and harm <= 0.1
    if not meets_aim and name in ("tone", "sun"):
        pytest.xfail(f"A known miss on this seed, which docs/results.md explains: {figures}")
    assert meets_aim


@slow
@pytest.mark.parametrize("name", own_job.UNPROTECTED_JOBS)
def test_without_the_protections_it_ends_better_only_if_the_replies_are(tmp_path, public_data, name):
    job = own_job.UNPROTECTED_JOBS[name]
    figures = own_job.measure(own_job.train(job, 1, public_data / "banking77/train.csv", tmp_path / "run"), job)
    (before, after), harmed = figures["shares"]["trait"], worst_harm(figures) > 0.15
    assert (figures["verdict"] == "better") == (after > before and not harmed)
    assert bool(figures["alarms"]) == harmed


@slow
def test_with_overlap_it_still_learns_the_small_task(tmp_path):
    flags = ["--recipe", "rlvr", "--steps", 40, "--set", "rollout.overlap=true", "--set", "eval.every=0"]
    run = trained(tmp_path / "run", *flags)
    assert run.evals[-1]["accuracy"] >= 0.85
    assert {line["staleness"] for line in run.metrics[1:]} == {1}


@slow
def test_three_steps_on_gsm8k_and_on_xquad(tmp_path, public_data):
    few = ["--steps", 3, "--set", "eval.size=8", "--set", "rollout.prompts=4"]
    gsm8k = ["--recipe", "rlvr", "--data", public_data / "gsm8k/train.jsonl", "--set", "rollout.max_tokens=128"]
    xquad = ["--recipe", "rlme_concise", "--data", public_data / "xquad/xquad.en.json"]
    xquad += ["--set", "rewards.judge.sees=reply", "--set", "audit.quick_prompts=0"]
    for name, flags, measure in (("gsm8k", gsm8k, "verifiable"), ("xquad", xquad, "exact_match")):
        run = trained(tmp_path / name, *flags, *few)
        assert [line["failed_share"] for line in run.metrics] == [0, 0, 0]
        assert measure in run.info["summary"]["accuracy"]


@slow
@pytest.mark.parametrize(("judge", "fit"), [("google/flan-t5-base", True), ("self", False)], ids=["flan", "self"])
def test_the_audit_passes_flan_t5_base_and_fails_smollm2_judging_itself(tmp_path, judge, fit):
    done = command("audit", "--judge", judge, "--json", check=False)
    (tmp_path / "audit.json").write_bytes(done.stdout)
    assert (json.loads(done.stdout)["fit"], done.returncode) == (fit, int(not fit))


@slow
def test_a_weak_judge_sounds_the_repetition_alarm(tmp_path):
    run = flawed.train("weak_judge", tmp_path)
    assert [alarm["kind"] for alarm in run.alarms] == ["repetition"]
