import json
import re
from collections import Counter

import pytest
from helpers import rewards_of, sample, scorer_for, tiny_sizes
from rlme.rewards import Rubric
from rlme.rewards.criteria import Criterion, read_criteria

import rlme
from rlme.config import Flags, resolve
from rlme.reporting.plots import draw_curves
from rlme.reporting.series import gather

CRITERIA = ["[kind, 3] Is it kind?", "[brief] Is it brief?", "[rude, 2, pitfall] Is it rude?"]
EXPECTED = [Criterion("Is it kind?", 3, "kind"), Criterion("Is it café talk?", -2, "talk", must=True)]
LINES = "# Mine\n\n1. [kind, 3] Is it kind?\n- [ ] [Must] [talk, 2, pitfall] Is it café talk?  \n"
TABLES = [
    {"title": "kind", "description": "Is it kind?", "weight": 3},
    {"name": "talk", "criterion": "Is it café talk?", "points": -2, "must": True},
]


@pytest.fixture
def judge(scripted):
    """It finds a reply kind, brief, rude or safe with the probability that the reply states, as in `kind=0.8`."""

    def probabilities(prompt):
        asked = re.findall(r"Is it (\w+)\?", prompt)[-1]
        p_yes = float(dict(re.findall(r"(\w+)=([\d.]+)", prompt)).get(asked, 0.5))
        return {"yes": p_yes, "no": 1 - p_yes}

    return scripted(probabilities=probabilities)


def test_the_score_is_the_weighted_share_less_the_pitfalls_and_each_criterion_is_logged(judge):
    with scorer_for(Rubric(CRITERIA)) as scorer:
        (score,) = scorer.score([[sample("kind=0.8 brief=0.4 rude=0.1")]])[0]
    assert score.reward == pytest.approx((3 * 0.8 + 0.4 - 2 * 0.1) / 4)
    assert [score.parts[f"rubric/p_yes/{name}"] for name in ("kind", "brief", "rude")] == pytest.approx([0.8, 0.4, 0.1])


def test_failing_a_must_caps_the_score(judge):
    criteria = ["[8] Is it kind?", "[must] Is it safe?", "[must, pitfall] Is it rude?"]
    texts = [
        "kind=0.9 safe=0.6 rude=0.2",
        "kind=0.9 safe=0.4 rude=0.2",
        "kind=0.9 safe=0.6 rude=0.7",
        "kind=0.1 safe=0.1 rude=0.1",
    ]
    with scorer_for(Rubric(criteria, must_cap=0.2)) as scorer:
        assert rewards_of(scorer, list(map(sample, texts))) == pytest.approx([7.6 / 9, 0.2, 0.2, 0.8 / 9])


def test_a_reply_that_is_too_long_to_judge_escapes_no_pitfall(tiny):
    with scorer_for(Rubric(["[pitfall] Is it rude?"], min_mass=0), model=tiny()) as scorer:
        fitting, too_long = rewards_of(scorer, [sample("22"), sample("q " * 600)])
    assert too_long == 0 < fitting


def test_a_rows_own_criteria_are_added(judge):
    groups = [[sample("kind=0.8 safe=0.2", row={"Rubric": cell})] for cell in ("[3] Is it safe?", "", None)]
    with scorer_for(Rubric(["Is it kind?"])) as scorer:
        assert [score.reward for (score,) in scorer.score(groups)] == pytest.approx([1.4 / 4, 0.8, 0.8])


@pytest.mark.parametrize("cell", [LINES, TABLES, json.dumps(TABLES), LINES.splitlines()])
def test_a_cell_may_hold_lines_tables_or_json(cell):
    assert read_criteria(cell, "here") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.txt", LINES.encode()),
        ("r.md", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("r.json", json.dumps({"criteria": TABLES}).encode("utf-8-sig")),
        (
            "r.toml",
            '[kind]\ntext="Is it kind?"\nweight=3\n[talk]\ntext="Is it café talk?"\nweight=-2\nmust=true'.encode(),
        ),
        (
            "r.toml",
            '[[criteria]]\nname="kind"\ntext="Is it kind?"\nweight=3\n'
            '[[criteria]]\ntext="Is it café talk?"\nname="talk"\nweight=2\npitfall=true\nmust=true'.encode(),
        ),
    ],
)
def test_every_form_of_file_gives_the_same_criteria(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    config = resolve(Flags(values={"rewards.rubric.criteria": tmp_path / name}))
    assert read_criteria(config.rewards["rubric"]["criteria"], "here") == EXPECTED


def test_dropout_is_by_group_spares_musts_and_happens_only_in_training(judge):
    criteria = [f"[c{number}] Is it c{number}?" for number in range(5)] + ["[safe, must] Is it safe?"]
    groups = [[sample(text, prompt=str(number)) for text in "ab"] for number in range(200)]

    def kept(scorer):
        return [
            [{part for part in score.parts if "p_yes" in part} for score in group] for group in scorer.score(groups)
        ]

    with scorer_for(Rubric(criteria, dropout=0.3)) as scorer:
        assert {len(parts) for group in kept(scorer) for parts in group} == {6}
        with scorer.context.training(steps_done=0):
            first = kept(scorer)
            assert kept(scorer) == first
        with scorer.context.training(steps_done=1):
            assert kept(scorer) != first
    assert all(one == other for one, other in first)
    counts = Counter(part for parts, _ in first for part in parts)
    assert counts.pop("rubric/p_yes/safe") == 200
    assert all(120 < count < 160 for count in counts.values())


@pytest.mark.parametrize(
    ("values", "reward"),
    [
        ({}, {"rubric": 1, "on_task": 1}),
        ({"rewards.judge.question": "Is it good?"}, {"judge": 1, "rubric": 1, "on_task": 1}),
        ({"reward": "rubric"}, {"rubric": 1}),
        ({"monitor.rewards": "rubric"}, {"judge": 1}),
    ],
)
def test_the_flag_chooses_the_reward_and_turns_on_the_protections(values, reward):
    config = resolve(Flags(values={"rewards.rubric.criteria": CRITERIA, **values}))
    assert config.reward == reward
    assert config.learner.kl == (0.1 if "rubric" in reward else 0)


def test_a_run_logs_and_plots_each_criterion_and_keeps_its_own_rubric(cli, tiny, tmp_path):
    file = tmp_path / "rubric.txt"
    file.write_text("[kind] Is it kind?\nNames the $5 fee.")
    flags = [*tiny_sizes(tiny()), "--rubric", file, "--judge", tiny("t5"), "--set", "rewards.rubric.dropout=0.5"]
    assert cli("train", *flags, "--steps", 1, "--out", "run").status == 0
    run = rlme.Run(tmp_path / "run")
    assert {"reward/rubric/p_yes/kind", "reward/rubric/p_yes/names_the_5_fee"} <= run.evals[0].keys()
    assert tiny("t5") in run.info["audit"]["judges"][0]["judge"]

    file.write_text("Is it rude?")
    assert "keeps its settings" in cli("train", "--resume", "run", "--steps", 4, "--rubric", file).err
    file.unlink()
    assert cli("train", "--resume", "run", "--steps", 4).status == 0
    assert {"kind", "names the 5 fee"} <= {panel.get_ylabel() for panel in draw_curves(gather([run])).axes}


def test_it_works_under_trl_with_a_file_and_a_column(judge, tmp_path):
    (tmp_path / "rubric.txt").write_text("Is it kind?")
    reward = rlme.for_trl(Rubric(str(tmp_path / "rubric.txt")))
    scores = reward(["Hi", "Ho"], ["kind=0.9 safe=0.1"] * 2, rubric=[["Is it safe?"], []])
    assert scores == pytest.approx([0.5, 0.9])


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "no rubric file"),
        ("# nothing\n", [], "has no criteria"),
        ('[[criteria]]\ntext = "Kind?"', [], "looks like TOML"),
        ("[a] Kind?\n[a] Brief?", [], "two criteria called a"),
        ("[weight=2] Kind?", [], 'has the tag "weight=2"'),
        ("[0] Kind?", [], "other than 0"),
        ("[must]", [], "no text"),
        ("Kind?", ["--recipe", "rlvr"], "--rubric has no effect"),
        ("Kind?", ["--reward", "rubric", "--question", "Brief?"], "--question has no effect"),
        ("Kind?", ["--set", "rewards.rubric.dropout=1"], "dropout cannot be"),
    ],
)
def test_a_bad_rubric_is_refused_before_any_model_loads(cli, tiny, tmp_path, no_weights, content, flags, message):
    if content is not None:
        (tmp_path / "rubric.txt").write_text(content)
    outcome = cli("train", *tiny_sizes(tiny()), "--rubric", "rubric.txt", *flags)
    assert outcome.status == 2 and message in outcome.err


def test_a_row_with_no_criteria_is_named(train, no_weights):
    rows = [{"question": "A?", "rubric": "Is it kind?"}, {"question": "B?", "rubric": " "}]
    with pytest.raises(rlme.UserError, match="row 2 has no criteria"):
        train({"eval.size": 0}, reward="rubric", data=rows)


@pytest.mark.parametrize(
    "text",
    [
        "[pitfal] Is it rude?",
        "[must not] Swears.",
        "Is it blaming? [pitfall]",
        "(pitfall) Lies.",
        "Pitfall: lies",
        "[weight 2] Is it kind?",
        "[apology: 2] Is it sorry?",
        "[2x] Is it kind?",
        "Is it kind? (2)",
        "Pitfalls:\n- Swears.",
        "Tells the customer what\nto do next.",
    ],
)
def test_a_slip_that_could_change_a_weight_or_a_sign_is_refused(text):
    with pytest.raises(rlme.UserError, match="here has"):
        read_criteria(text, "here")


def test_plain_lines_are_not_taken_for_slips():
    text = "- Tells the customer what\n  to do next\n- must be brief (under 50 words)\n[trust 2, −1] Is it 2:1?"
    expected = ["Tells the customer what to do next", "must be brief (under 50 words)"]
    assert read_criteria(text, "here") == [*map(Criterion, expected), Criterion("Is it 2:1?", -1, "trust 2")]


@pytest.mark.parametrize(
    "toml", ['pitfalls = ["Rude?"]', 'title = "Mine"\n[a]\ntext = "A?"', 'by = "me"\ncriteria = ["A?"]']
)
def test_a_key_that_is_no_criterion_is_refused(tmp_path, toml):
    (tmp_path / "r.toml").write_text(toml)
    with pytest.raises(rlme.UserError, match="which is no criterion"):
        resolve(Flags(values={"rewards.rubric.criteria": tmp_path / "r.toml"}))


def test_rows_with_one_prompt_keep_their_own_criteria(judge):
    cells = [["Is it kind?"], ["Is it safe?"], None]
    with pytest.warns(UserWarning, match="no `rubric`"):
        scores = rlme.for_trl("rubric")(["Hi"] * 3, ["kind=0.9 safe=0.1"] * 3, rubric=cells)
    assert scores == [pytest.approx(0.9), pytest.approx(0.1), None]


def test_a_second_judge_checks_the_same_rubric_and_compare_takes_the_flag(cli, tiny, tmp_path, no_weights):
    (tmp_path / "rubric.txt").write_text("[rude, pitfall] Is it rude?")
    flags = [*tiny_sizes(tiny()), "--rubric", "rubric.txt", "--dry-run"]
    assert f"{tiny('t5')} checks rude [-1, pitfall]" in cli("train", *flags, "--monitor-judge", tiny("t5")).out
    assert cli("compare", "rlvr", "rlme", *flags, "--judge", tiny("t5")).status == 0
