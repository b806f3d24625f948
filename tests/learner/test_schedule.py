import pytest
import torch
from helpers import assert_same_run, config_for

import rlme
from rlme.config.schedule import learning_rate_at


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_after_the_warm_up_the_rates_are_those_of_transformers(schedule, warmup):
    from transformers import get_scheduler

    settings = {"steps": 12, "learner.schedule": schedule, "learner.warmup_steps": warmup, "learner.learning_rate": 2}
    optimizer = torch.optim.SGD([torch.zeros(1)], 2)
    scheduler = get_scheduler(schedule, optimizer, warmup, 12)
    expected = []
    for _ in range(12):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    rates = [learning_rate_at(config_for("unused", settings), step) for step in range(1, 13)]
    assert rates[:warmup] == pytest.approx([2 / 3, 4 / 3, 2][:warmup])
    assert rates[warmup:] == pytest.approx(expected[warmup:])
    assert min(rates) > 0


def test_a_schedule_survives_a_resume_and_says_what_more_steps_do(train, capsys):
    settings = {"learner.schedule": "linear", "eval.size": 0, "checkpoint.every": 1}
    whole = train(settings, reward="random", steps=4)

    def interrupt(log, line):
        if line["step"] == 3:
            raise KeyboardInterrupt

    broken = whole.path.with_name("broken")
    with pytest.raises(KeyboardInterrupt):
        train(settings, reward="random", steps=4, out=broken, callback=interrupt)
    assert_same_run(rlme.train(resume=broken).path, whole.path)
    assert "schedule now ends" not in capsys.readouterr().out

    rates = [line["learning_rate"] for line in rlme.train(resume=broken, steps=5).metrics]
    assert rates == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0.002])
    assert (
        "ends at step 5 in place of 4. The learning rate was 0.0025 at step 4, and goes on from 0.002"
        in capsys.readouterr().out
    )
