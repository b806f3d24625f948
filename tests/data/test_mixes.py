"""Several datasets in one run."""

import random
from collections import Counter

import pytest
from helpers import assert_same_run, config_for, write_jsonl

import rlme
from rlme.core import Problem
from rlme.data.order import RowOrder

MATHS = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(40)]
CITIES = [{"prompt": f"Where is street {n}?", "answer": f"In old Paris {'x' * n}"} for n in range(16)]
CHAT = [{"prompt": f"Say hello {n} times."} for n in range(16)]


@pytest.fixture
def files(tmp_path):
    return [
        str(write_jsonl(tmp_path / f"{name}.jsonl", rows))
        for name, rows in {"maths": MATHS, "cities": CITIES, "chat": CHAT}.items()
    ]


@pytest.mark.parametrize("seed", range(5))
def test_rows_come_in_proportion_and_each_dataset_has_whole_epochs(seed):
    rng = random.Random(seed)
    weights = [rng.choice([0.1, 1, 2.5, 7]) for _ in range(rng.randint(2, 4))]
    sizes = [rng.randint(1, 9) for _ in weights]
    problems = [Problem(question="?", dataset=str(index)) for index, size in enumerate(sizes) for _ in range(size)]
    order = RowOrder(problems, config_for("unused", {"data.train": [f"{n}.csv={w}" for n, w in enumerate(weights)]}))
    met = Counter()
    for step in range(1, 40):
        met.update(order.batch(step, seed))
        for index, weight in enumerate(weights):
            counts = [met[row] for row, problem in enumerate(problems) if problem.dataset == str(index)]
            assert abs(sum(counts) - 8 * step * weight / sum(weights)) <= len(weights) / 2
            assert max(counts) - min(counts) <= 1


def test_each_dataset_has_its_share_its_rewards_and_its_held_out_figures(train, cli, files):
    settings = {
        "rollout.prompts": 4,
        "rewards.verifiable.only_on": "maths",
        "rewards.judge.only_on": ["cities", "chat"],
        "eval.on_task": False,
    }
    arguments = {"data": dict(zip(files, (2, 1, 1), strict=True)), "reward": ["verifiable", "judge"]}
    run = train(settings | {"eval.every": 1}, **arguments)
    assert Counter(line["data"] for line in run.rollouts) == {"maths": 16, "cities": 8, "chat": 8}
    for line in run.rollouts + run.eval_rollouts:
        assert {"verifiable", "judge"} & set(line["parts"]) == {"verifiable" if line["data"] == "maths" else "judge"}
    last = run.evals[-1]
    assert [last[f"data/{name}/replies"] for name in ("maths", "cities", "chat")] == [4, 4, 4]
    assert last["data/chat/accuracy"] is None and last["data/cities/accuracy"] is not None
    assert "verifiable on maths, exact_match on cities" in run.info["summary"]["accuracy"]
    assert any(reason.startswith("On chat, the trained reward went") for reason in run.verdict["reasons"])

    part = train(settings | {"eval.every": 1}, **arguments, steps=1)
    assert "keeps its mix" in cli("train", "--resume", part.path, *(f"--data={file}" for file in files)).err
    assert_same_run(rlme.train(resume=part, steps=2).path, run.path)
    assert [line["data"] for line in rlme.evaluate(run, samples=0, ray=False)] == ["maths", "cities", "chat"]


def test_rows_from_python_mix_too_and_a_list_of_questions_is_still_one_dataset(train):
    seen = set()
    train(
        data=[(MATHS, 3), CHAT],
        eval_data=[MATHS[:2], CHAT[:2]],
        reward=lambda sample: seen.add(sample.dataset) or 0,
        steps=2,
    )
    assert seen == {"rows", "rows_2"}
    assert "data" not in train(data=["Why?", "How?"], reward="random", steps=1).rollouts[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data maths.jsonl=0 --data chat.jsonl", "cannot be 0"),
        ("--data maths.jsonl --data maths.jsonl=2", "named twice"),
        ("--data maths.jsonl --data gone.jsonl", "no file gone.jsonl"),
        ("--data maths.jsonl --data chat.jsonl", "chat.jsonl, line"),
        ("--data maths.jsonl --data chat.jsonl --set rewards.verifiable.only_on=math", "Did you mean maths?"),
        (
            "--data maths.jsonl --data chat.jsonl --set rewards.verifiable.only_on=maths",
            "No reward applies to the dataset chat",
        ),
    ],
)
def test_a_bad_mix_is_refused(cli, tiny, files, no_weights, flags, message):
    outcome = cli(
        "train", "--model", tiny(), "--reward=verifiable", "--no-ray", "--set=rollout.max_tokens=8", *flags.split()
    )
    assert outcome.status == 2 and message in outcome.err
