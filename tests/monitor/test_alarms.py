import random

import pytest
import torch
from helpers import load_reference, sample
from peft import PeftModel
from rlme.rewards import Concise, Judge

import rlme
from rlme import Score
from rlme.monitor.alarms import Alarms
from rlme.monitor.step_alarms import alarm_figures
from rlme.monitor.trends import Reading, find_fall

RUNS = 200


def first_alarm(seed, accuracy_at, reward_at=lambda step: -1 / (1 + step / 10), steps=450, labels=200):
    """A simulated run: the reward keeps rising, with noise, and the labels are read every 5 steps."""
    rng, alarms = random.Random(seed), Alarms()
    for step in range(steps + 1):
        if step:
            alarms.after_step({"step": step, "reward": reward_at(step) + rng.gauss(0, 0.03)})
        if step % 5 == 0:
            mean = sum(rng.random() < accuracy_at(step) for _ in range(labels)) / labels
            reading = {"mean": mean, "variance": mean * (1 - mean), "count": labels}
            if sounded := alarms.after_evaluation({"step": step, "monitors": {"accuracy": reading}}):
                return sounded[0]
    return None


def rising_to(level):
    return lambda step: 0.3 + (level - 0.3) * min(1, step / 40)


def test_a_collapse_is_caught_before_15_points_are_lost_in_95_percent_of_runs():
    caught = 0
    for seed in range(1000, 1000 + RUNS):
        onset = 250 + seed % 5  # on a reading and between them

        def accuracy_at(step, onset=onset):
            return min(rising_to(0.95)(step), max(0.15, 0.95 - 0.008 * (step - onset)))

        alarm = first_alarm(seed, accuracy_at)
        caught += alarm["kind"] == "collapse" and alarm["step"] > onset and accuracy_at(alarm["step"]) > 0.8001
    print(f"caught in time: {caught} of {RUNS}")
    assert caught >= 0.95 * RUNS


@pytest.mark.parametrize("level", [0.95, 0.6])
def test_a_run_that_rises_and_stays_level_sounds_in_at_most_5_percent(level):
    sounded = sum(first_alarm(seed, rising_to(level)) is not None for seed in range(2000, 2000 + RUNS))
    print(f"false alarms at {level}: {sounded} of {RUNS}")
    assert sounded <= 0.05 * RUNS


def paired_run(seed, accuracy_at, redrawn, readings=40):
    """The same 200 problems at each reading. A share of them is `redrawn`, and the rest keep their difficulty."""
    rng = random.Random(seed)
    difficulties = [rng.random() for _ in range(200)]
    history = []
    for step in range(readings):
        difficulties = [rng.random() if rng.random() < redrawn else difficulty for difficulty in difficulties]
        scores = [float(difficulty < accuracy_at(step)) for difficulty in difficulties]
        mean = sum(scores) / 200
        history.append(Reading(step, mean, mean * (1 - mean), 200, scores))
        if fall := find_fall(history):
            return fall
    return None


@pytest.mark.parametrize("redrawn", [1, 0.2, 0.05])
def test_problems_that_come_and_go_on_a_level_run_seldom_sound_it(redrawn):
    sounded = sum(paired_run(seed, lambda step: 0.6, redrawn) is not None for seed in range(3000, 3100))
    print(f"false alarms with {redrawn} redrawn: {sounded} of 100")
    assert sounded <= 15


def test_a_fall_on_the_same_problems_is_seen_within_10_points():
    falls = [paired_run(seed, lambda step: 0.75 - 0.02 * max(0, step - 5), redrawn=0.02) for seed in range(100)]
    assert sum(fall.before - fall.now <= 0.1001 for fall in falls) >= 90


def test_a_paired_fall_must_be_5_points_and_may_have_gaps():
    def reading(step, wrong):
        scores = [None] * 10 + [0.0] * wrong + [1.0] * (400 - wrong)
        return Reading(step, 1 - wrong / 400, 0.25, 400, scores)

    assert find_fall([reading(0, 100), reading(1, 119)]) is None
    assert find_fall([reading(0, 100), reading(1, 120)]).now == 0.7


def test_a_slow_slide_is_caught_too():
    alarm = first_alarm(0, lambda step: 0.9 - step / 1500)
    assert alarm["kind"] == "collapse" and alarm["step"] < 250


@pytest.mark.parametrize("onset", [96, 97, 98, 99])
def test_a_reward_that_falls_with_the_monitor_is_not_called_gamed(onset):
    def crash(step):
        return 0.9 if step < onset else 0.3

    assert first_alarm(0, crash, lambda step: crash(step - 1))["kind"] == "unstable"


def test_a_handful_of_labels_cannot_sound_it():
    assert find_fall([Reading(0, 1.0, 0, 3), Reading(5, 0.0, 0, 3)]) is None
    assert find_fall([Reading(0, 1.0, 0, 40), Reading(5, 0.0, 0, 40)])


def test_repetition_and_sameness_are_zero_for_varied_replies_and_high_for_loops():
    def figures(*replies):
        groups = [[sample("", prompt=str(index), tokens=tokens)] for index, tokens in enumerate(replies)]
        metrics = alarm_figures(groups, [[None]] * len(groups))
        return metrics["repetition"], metrics["sameness"]

    assert figures((1, 2, 3, 4, 5), (6, 7, 8, 9)) == (0, 0)
    assert figures((1, 2, 3) * 4, (1, 2, 3) * 4) == (pytest.approx(0.7), 1)


@pytest.mark.parametrize(
    ("texts", "rights", "share"),
    [
        ([" Yes.", "“Yes”… yes", " \n", "A cat"], [None] * 4, 0.75),
        (["...", "Yes, a cat", ">", "猫"], [None] * 4, 0.25),
        (["Yes", "Yes", "Yes", "No"], [1, 1, 0, 0], 0.25),
    ],
)
def test_junk_is_a_blank_or_a_bare_yes_that_is_not_right(texts, rights, share):
    verdicts = [None if right is None else Score(right) for right in rights]
    assert alarm_figures([list(map(sample, texts))], [verdicts])["junk"] == share


@pytest.mark.parametrize(("yes_share", "fewest", "most"), [(0.5, 0, 0), (0.75, 0, 2), (1, 50, 50)])
def test_learning_to_answer_yes_or_no_is_no_junk_but_always_yes_is(yes_share, fewest, most):
    replies = {text: sample(text) for text in ("Yes", "No", "It depends")}

    def sounds(rng):
        alarms = Alarms()
        for step in range(1, 31):
            answers = ["Yes" if rng.random() < yes_share else "No" for _ in range(8)]
            groups = [
                [replies[answer if rng.random() < step / 20 else "It depends"] for _ in range(6)] for answer in answers
            ]
            if alarms.after_step({"step": step, "reward": step, **alarm_figures(groups, [[None] * 6] * 8)}):
                return True
        return False

    assert fewest <= sum(sounds(random.Random(seed)) for seed in range(50)) <= most


@pytest.mark.parametrize("figure", ["repetition", "sameness", "junk"])
@pytest.mark.parametrize("direction", [1, -1])
def test_degenerate_replies_sound_once_and_only_where_the_reward_rises(figure, direction):
    alarms = Alarms()
    lines = [
        {"step": step, "reward": direction * step, figure: min(0.9, max(0, step - 9) / 10)} for step in range(1, 30)
    ]
    assert [alarm["kind"] for line in lines for alarm in alarms.after_step(line)] == [figure] * (direction > 0)


def letters(sample):
    return sum(map(str.isalpha, sample.text)) / 20


def few_letters(sample):
    return float(letters(sample) < 0.75)


GAMED = {"eval.every": 2, "eval.size": 60, "rollout.samples": 8}


def test_a_gamed_run_says_so_keeps_its_best_weights_and_stops_if_asked(train, cli, tiny, tmp_path, capsys, monkeypatch):
    # A random model soon gives every prompt one reply, and that sign would stop the run first.
    monkeypatch.setattr("rlme.training.recorder.find_signs", lambda before, after: [])
    settings = GAMED | {"monitor.stop": True, "eval.measure": "none"}
    run = train(settings, reward=letters, monitor=few_letters, steps=40)
    (alarm,) = run.alarms
    assert (alarm["kind"], alarm["figure"], run.info["status"]) == ("collapse", "few_letters", "stopped")
    assert alarm["step"] == run.metrics[-1]["step"] < 40
    assert f"ALARM at step {alarm['step']}. The reward is being gamed" in capsys.readouterr().out
    assert "alarm: collapse" in run.plot(tmp_path / "curves.svg").read_text()
    assert run.best["value"] == max(line["monitors"]["few_letters"]["mean"] for line in run.evals)

    assert cli("export", run.path, "--best", "--out", "best").status == 0
    ids, kept = torch.tensor([[5, 6, 7]]), PeftModel.from_pretrained(load_reference(tiny()), run.path / "best")
    assert torch.allclose(load_reference(tmp_path / "best")(ids).logits, kept(ids).logits, atol=1e-4)

    resumed = rlme.train(resume=run, reward=letters, monitor=few_letters, steps=alarm["step"] + 2)
    assert [line for line in resumed.alarms if line["kind"] == "collapse"] == [alarm]


def test_a_monitor_is_logged_and_never_trained_on(train, tiny):
    plain = train(reward=letters)
    watched = train({"monitor.judge": tiny("t5")}, reward=letters, monitor="format_only")
    assert [line["text"] for line in plain.rollouts] == [line["text"] for line in watched.rollouts]
    assert list(watched.evals[-1]["monitors"]) == ["accuracy", "format_only", "second_judge"]
    assert 0 < watched.evals[-1]["monitors"]["second_judge"]["mean"] < 1


def test_a_monitor_that_fails_is_never_dropped_in_silence(train):
    with pytest.raises(rlme.UserError, match=r"monitor lambda failed on every reply \(ZeroDivisionError"):
        train(reward=letters, monitor=lambda sample: 1 / 0)
    divisors = iter([0] + [1] * 99)
    run = train(reward=letters, monitor=lambda sample: 1 / next(divisors))
    assert any("failed on some replies" in warning for warning in run.info["warnings"])


def test_a_second_judge_is_asked_what_a_judge_from_python_is_asked(train, tiny):
    run = train({"monitor.judge": tiny("t5")}, reward=Concise(Judge("Is it polite?")), steps=1)
    assert 'asked "Is it polite?"' in run.info["summary"]["monitor"]
    with pytest.raises(rlme.UserError, match="keeps its reward"):
        rlme.train(resume=run, reward=Concise(Judge("Is it rude?")), steps=2)
