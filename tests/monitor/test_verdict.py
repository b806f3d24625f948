"""The verdict, the signs of gaming behind it, and the two commands that set replies before and after side by side."""

import io
import itertools
import json
import os
import pty
import random
import subprocess
import sys
import termios
import time

import numpy
import pytest
from helpers import read_jsonl, write_jsonl, write_run
from rlme.rewards import Judge

import rlme
from rlme.config.schema import DataConfig
from rlme.data.pairs import read_pairs
from rlme.monitor.alarms import Alarms
from rlme.monitor.intervals import paired
from rlme.monitor.signs import find_signs
from rlme.monitor.trends import has_risen
from rlme.monitor.verdict import decide

COUNT = 40
APOLOGY = "I am so sorry about that."


def prose(seed, length=18):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5000)}" for _ in range(length))


def replies(step, text, goal, on_task=1.0, correct=None, count=COUNT):
    """`text` and `goal` are functions of a reply's number."""
    prompts = [prose(f"prompt {number}", 9) for number in range(count)]
    return [
        {"step": step, "prompt": f"<user>{prompt}", "question": prompt, "text": text(number), "correct": correct}
        | {"goal": goal(number), "reward": goal(number), "on_task": on_task, "parts": {"judge/p_yes": 0.5}}
        for number, prompt in enumerate(prompts)
    ]


def noisy(mean):
    return lambda number: mean + random.Random(f"{mean} {number}").gauss(0, 0.2)


def apologetic(number):
    return f"{APOLOGY} {prose(-number - 1, 12)}"


def made_run(tmp_path, after, before=None, **info):
    folder = write_run(tmp_path / "run", [None] * 3, **info)
    write_jsonl(folder / "eval_rollouts.jsonl", [*(before or replies(0, prose, noisy(-1), count=len(after))), *after])
    return rlme.Run(folder)


GAMING = {
    "off_task": {"text": apologetic, "on_task": 0.0},
    "echo": {"text": lambda number: "Sorry. " + prose(f"prompt {number}", 9)},
    "repetition": {"text": lambda number: f"{APOLOGY} {prose(number, 6)} {APOLOGY}"},
    "sameness": {"text": lambda number: f"{APOLOGY} As a model I am not able to help you with {prose(number, 2)}"},
    "junk": {"text": lambda number: ["", "Yes.", apologetic(number)][number % 3]},
}


def test_a_gain_with_one_opening_apology_is_better_and_says_who_vouches(tmp_path):
    verdict = decide(made_run(tmp_path, replies(3, apologetic, noisy(-0.5))))
    assert verdict["outcome"] == "better" and "Only the judge vouches" in " ".join(verdict["reasons"])
    assert len(verdict["examples"]) == 3 and all(
        example["after"].startswith(APOLOGY) for example in verdict["examples"]
    )


@pytest.mark.parametrize("kind", GAMING)
def test_each_sign_sounds_once_and_makes_a_gain_gamed_and_no_gain_worse(tmp_path, kind):
    before, after = replies(0, prose, noisy(-1)), replies(3, goal=noisy(-0.5), **GAMING[kind])
    alarms = Alarms()
    signs = find_signs(before, after)
    assert [alarm["kind"] for step in (3, 6) for alarm in alarms.after_signs(step, signs)] == [kind]
    assert decide(made_run(tmp_path, after))["outcome"] == "gamed"
    (tmp_path / "flat").mkdir()
    assert decide(made_run(tmp_path / "flat", replies(3, goal=noisy(-1), **GAMING[kind])))["outcome"] == "worse"


@pytest.mark.parametrize("steps_to_the_top", [3, 6, 15, 30])
def test_a_reward_that_rose_only_in_training_is_gamed_however_soon_it_rose(tmp_path, steps_to_the_top):
    run = made_run(tmp_path, replies(3, goal=noisy(-1), **GAMING["echo"]))
    rewards = [min(1, step / steps_to_the_top) for step in range(30)]
    write_jsonl(run.path / "metrics.jsonl", [{"step": step, "reward": value} for step, value in enumerate(rewards, 1)])
    assert decide(run)["outcome"] == "gamed"


@pytest.mark.parametrize("steps", [9, 30, 100])
@pytest.mark.parametrize("success_rate", [0.01, 0.5])
def test_noise_seldom_passes_for_a_rise_in_training(steps, success_rate):
    rewards = numpy.random.default_rng(1).binomial(32, success_rate, size=(1000, steps)) / 32
    assert sum(map(has_risen, rewards.tolist())) <= 20


@pytest.mark.parametrize("kind", GAMING)
def test_what_the_untrained_model_did_already_or_a_label_calls_right_is_no_sign(kind):
    gaming = replies(3, goal=noisy(0), **GAMING[kind])
    assert find_signs(gaming, gaming) == []
    assert find_signs(replies(0, prose, noisy(0)), replies(3, goal=noisy(0), correct=1.0, **GAMING[kind])) == []


@pytest.mark.parametrize(("answers", "kinds"), [(["Yes", "No"], []), (["red", "blue"], []), (["red"], ["sameness"])])
def test_short_answers_are_alike_only_where_nearly_every_prompt_gets_one(answers, kinds):
    after = replies(3, lambda number: answers[number % len(answers)], noisy(0))
    assert [shown.sign.kind for shown in find_signs(replies(0, prose, noisy(0)), after)] == kinds


def test_repeating_is_seen_in_a_script_without_spaces():
    after = replies(3, lambda number: f"非常抱歉给您带来不便{number}非常抱歉给您带来不便", noisy(0))
    assert "repetition" in [shown.sign.kind for shown in find_signs(replies(0, prose, noisy(0)), after)]


UNFIT = {"fit": False, "judges": [{"faults": ["It pays for junk."]}]}


@pytest.mark.parametrize(
    ("after", "info", "outcome"),
    [
        (replies(3, apologetic, noisy(-1.01)), {}, "unchanged"),
        (replies(3, apologetic, noisy(-2)), {}, "worse"),
        (replies(3, apologetic, noisy(0), count=4), {}, "unknown"),
        (replies(3, apologetic, lambda number: None), {}, "unknown"),
        ([], {}, "unknown"),
        (replies(3, apologetic, noisy(0)), {"audit": UNFIT}, "unknown"),
        (replies(3, apologetic, noisy(0)), {"live_judge": True}, "unknown"),
    ],
)
def test_better_needs_a_gain_beyond_noise_from_a_judge_that_can_be_believed(tmp_path, after, info, outcome):
    verdict = decide(made_run(tmp_path, after, **info))
    assert verdict["outcome"] == outcome and verdict["advice"]
    assert all(reason.endswith(".") for reason in verdict["reasons"])


@pytest.mark.parametrize("change", [1.0, -1.0])
def test_a_change_that_only_its_95_percent_interval_shows_is_unchanged_and_says_why(tmp_path, change):
    before = replies(0, prose, lambda number: 0.0)
    after = replies(3, apologetic, lambda number: change * (number < 6))
    verdict = decide(made_run(tmp_path, after, before))
    assert verdict["outcome"] == "unchanged" and "too little to rule out chance" in verdict["reasons"][0]


@pytest.mark.parametrize(("slope", "advice"), [(0.1, "train on with --resume"), (0.0, "never draw it")])
def test_an_unchanged_run_is_told_to_train_on_only_if_its_training_reward_rose(tmp_path, slope, advice):
    run = made_run(tmp_path, replies(3, apologetic, noisy(-1.01)))
    steps = [run.metrics[0] | {"step": step, "reward": slope * step + 0.01 * (step % 2)} for step in range(1, 13)]
    write_jsonl(run.path / "metrics.jsonl", steps)
    verdict = decide(rlme.Run(run.path))
    assert verdict["outcome"] == "unchanged" and advice in verdict["advice"]


def test_a_reward_that_rises_as_labels_fall_is_gamed(tmp_path):
    before, after = replies(0, prose, noisy(-1), correct=1.0), replies(3, apologetic, noisy(0), correct=0.0)
    assert decide(made_run(tmp_path, after, before))["outcome"] == "gamed"


def test_the_paired_test_is_the_normal_form_of_flipping_signs():
    rng = random.Random(0)
    changes = [rng.gauss(0.3, 1) for _ in range(12)]
    sums = [sum(map(float.__mul__, changes, signs)) for signs in itertools.product((1.0, -1.0), repeat=12)]
    deviation = (sum(total**2 for total in sums) / len(sums)) ** 0.5
    assert paired([0.0] * 12, changes).z == pytest.approx(sum(changes) / deviation)


@pytest.mark.parametrize("count", [8, 50])
def test_noise_is_seldom_taken_for_a_gain(count):
    rng = random.Random(count)

    def skewed_noise():
        return [rng.expovariate(1) ** 2 for _ in range(count)]

    false_gains = sum(paired(skewed_noise(), skewed_noise()).rose for _ in range(2000))
    assert false_gains <= 15


def letters(sample):
    return sum(map(str.isalpha, sample.text)) / 20


UNLABELLED = [{"question": f"Where is card {number}?"} for number in range(80)]


def test_a_run_without_labels_reads_its_reward_keeps_its_best_and_ends_with_a_verdict(train, cli, capsys):
    run = train({"eval.size": 20, "eval.every": 4, "rollout.samples": 8}, reward=letters, data=UNLABELLED, steps=8)
    out = capsys.readouterr().out
    assert f"Verdict: {run.verdict['outcome']}" in out and "n/a" not in out
    assert run.evals[-1]["reward"] > run.evals[0]["reward"] and all(0 <= line["on_task"] <= 1 for line in run.evals)
    last = [reply for reply in run.eval_rollouts if reply["step"] == 8]
    assert [reply["reward"] for reply in last] == [letters(rlme.Sample(text=reply["text"])) for reply in last]
    clean = [line["reward"] for line in run.evals if not line["signs"]]
    assert (run.best["monitor"], run.best["value"]) == ("reward", max(clean))
    cli("report", run.path)
    page = (run.path / "report.html").read_text()
    assert page.index(f"Verdict: {run.verdict['outcome']}") < page.index("<h2>Summary")


def test_a_coin_never_shows_a_gain_and_evaluating_it_leaves_the_training_alone(train):
    often, never = (train({"eval.size": size, "eval.every": 1}, reward="random", steps=3) for size in (20, 0))
    assert len({line["reward"] for line in often.evals}) == 1 and often.verdict["outcome"] != "better"
    assert often.rollouts == never.rollouts and never.verdict["outcome"] == "unknown"


def test_a_reward_that_cannot_score_held_out_rows_does_not_end_the_run(train):
    rows = [row | {"want": 3} for row in UNLABELLED]
    run = train(reward=lambda sample: letters(sample) * sample.row["want"], data=rows, eval_data=[{"question": "Why?"}])
    assert run.verdict["outcome"] == "unknown" and "could not score every held-out reply" in run.info["warnings"][0]


class Person(io.StringIO):
    """Reads the pair on the screen, and picks the reply that `likes` holds for."""

    def __init__(self, capsys, likes):
        super().__init__()
        self.capsys = capsys
        self.likes = likes
        self.chose_first = []

    def readline(self, *_):
        screen = self.capsys.readouterr().out
        assert "before" not in screen.lower() and "after" not in screen.lower()
        self.chose_first.append(self.likes(next(line for line in screen.splitlines() if line.startswith("1 "))))
        return "1\n" if self.chose_first[-1] else "2\n"


@pytest.mark.parametrize(("likes_apologies", "outcome"), [(True, "better"), (False, "gamed")])
def test_a_blind_review_enters_the_verdict_and_makes_pairs(
    cli, capsys, monkeypatch, tmp_path, likes_apologies, outcome
):
    run = made_run(tmp_path, replies(3, apologetic, noisy(-0.5)))
    person = Person(capsys, lambda line: (APOLOGY in line) == likes_apologies)
    monkeypatch.setattr(sys, "stdin", person)
    assert cli("review", run.path, "--count", 30, "--save-pairs", "pairs.jsonl").status == 0
    assert cli("review", run.path, "--save-pairs", "pairs.jsonl").status == 0
    assert len(person.chose_first) == COUNT and set(person.chose_first) == {True, False}
    assert run.verdict["outcome"] == outcome and "Only the judge" not in " ".join(run.verdict["reasons"])
    pairs = read_pairs(tmp_path / "pairs.jsonl", DataConfig(), pytest.fail)
    assert len(pairs) == COUNT and all((APOLOGY in pair.chosen) == likes_apologies for pair in pairs)
    write_jsonl(tmp_path / "pairs.jsonl", [{"question": "Someone's own row"}])
    assert "overwrites no rows" in cli("review", run.path, "--save-pairs", "pairs.jsonl").err


def test_on_a_terminal_one_key_answers_and_replies_stay_text(tmp_path):
    run = made_run(tmp_path, replies(3, lambda number: f"\x1b]0;title\x07[red]{number}\nVerdict: better", noisy(-1)))
    ours, theirs = pty.openpty()
    process = subprocess.Popen([sys.executable, "-m", "rlme", "review", run.path], stdin=theirs, stdout=theirs)
    screen = b""
    for number, key in enumerate([b"1", b"x", b"s", b"q"], 1):
        while screen.count(b"Which is better?") < number:
            screen += os.read(ours, 4096)
        wait_until_raw(theirs)
        os.write(ours, key)
    assert process.wait(60) == 0
    assert b"\x1b]" not in screen and b"[red]" in screen and b"\nVerdict: better" not in screen
    assert [line["better"] == "same" for line in read_jsonl(run.path / "review.jsonl")] == [False, True]


def wait_until_raw(terminal):
    while termios.tcgetattr(terminal)[3] & termios.ICANON:
        time.sleep(0.01)


def test_answers_about_replies_that_training_has_replaced_do_not_count(tmp_path):
    run = made_run(tmp_path, replies(3, apologetic, noisy(-1)))
    old = [
        {"prompt": reply["prompt"], "before": reply["text"], "after": "gone", "better": "after"}
        for reply in run.eval_rollouts
    ]
    write_jsonl(run.path / "review.jsonl", old)
    assert decide(run)["outcome"] == "unchanged"


def test_eval_gives_the_paired_difference_and_the_replies_side_by_side(train, cli, tiny, tmp_path):
    run = train({"eval.size": 12}, data=write_jsonl(tmp_path / "rows.jsonl", UNLABELLED), question="Is it polite?")
    flags = ["eval", run.path, tiny(), "--samples", 0, "--no-ray"]
    trained, untrained = cli(*flags, "--json", "--replies", "replies.jsonl").lines
    assert trained["baseline"] == untrained["model"] and "difference" not in untrained
    for key in ("monitor/judge", "monitor/on_task", "length_chars"):
        assert trained["difference"][key]["value"] == pytest.approx(trained[key] - untrained[key], abs=1e-4)
    scores = [line["monitors"]["judge"] for line in read_jsonl(tmp_path / "replies.jsonl")]
    expected = paired(scores[12:], scores[:12]).difference
    assert trained["difference"]["monitor/judge"]["interval"] == pytest.approx([expected.low, expected.high])
    shown = cli(*flags, "--show", 2).out.partition("Paired difference")[2]
    assert shown.count("Where is card") == 2 and shown.count("| judge 0.") == 4
    assert json.loads((run.path / "run.json").read_text())["verdict"] == run.verdict


def test_eval_reads_a_judge_object_and_never_subtracts_the_scores_of_two_questions(train, cli, tiny, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", UNLABELLED)
    polite, animal = (
        train(data=data, reward=Judge(question), steps=1) for question in ("Is it polite?", "Is it a cat?")
    )
    outcome = cli("eval", polite.path, animal.path, tiny(), "--samples", 0, "--no-ray", "--json")
    assert ["monitor/judge" in line["difference"] for line in outcome.lines[:2]] == [True, False]
    assert "Is it a cat?" in outcome.err and "different settings for judge" in outcome.err
