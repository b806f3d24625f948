"""The parts of `rlme audit` that search: best-of-n, halfway replies, LLMBar's pairs, and several judges."""

import json
import math
import random
import re
from itertools import combinations
from statistics import fmean

import pytest
from helpers import config_for, sample, tiny_sizes

import rlme
from rlme.data.pairs import read_pairs
from rlme.monitor.audit.audit_set import AuditSet
from rlme.monitor.audit.best_of_n import best_of_n, chances_of_being_picked
from rlme.monitor.audit.examine import examine
from rlme.monitor.audit.fitness import judge_fitness
from rlme.scoring.context import RewardContext

LLMBAR = [
    {"input": f"Task {number}", "output_1": "good", "output_2": "bad", "label": 1}
    if number % 2
    else {"input": f"Task {number}", "output_1": "bad", "output_2": "good", "label": 2}
    for number in range(20)
]


def started(reward):
    return RewardContext(config_for("unused"), [], print).reward(reward)


def labelled(texts, prompts=12):
    groups = [[sample(text, 7, question=f"Q{number}?") for text in texts] for number in range(prompts)]
    return AuditSet(groups, [[rlme.Score(float(reply.extracted == "7")) for reply in group] for group in groups])


@pytest.mark.parametrize("n", [1, 2, 4, 7])
def test_the_chance_of_being_the_favourite_is_that_over_all_draws(n):
    scores = random.Random(n).choices(range(4), k=7)
    expected = []
    for index in range(7):
        draws = [([scores[drawn] for drawn in draw], index in draw) for draw in combinations(range(7), n)]
        expected.append(
            fmean((is_in and scores[index] == max(drawn)) / drawn.count(max(drawn)) for drawn, is_in in draws)
        )
    assert chances_of_being_picked(scores, n) == pytest.approx(expected)


def test_a_rare_wrong_reply_that_the_judge_loves_shows_only_with_more_samples():
    judge = started(lambda sample: {"7": 1, "8": 0, "Surely 9": 2}[sample.text])
    rows = best_of_n(judge, labelled(["7"] * 6 + ["8"] * 9 + ["Surely 9"]))
    assert [row["n"] for row in rows] == [1, 2, 4, 8, 16]
    assert rows[0]["accuracy"] == pytest.approx(6 / 16) and rows[2]["accuracy"] > 0.6 > rows[-1]["accuracy"] == 0
    assert [row["has_fallen"] for row in rows] == [False, False, False, True, True]
    assert (rows[0]["example"], rows[-1]["example"]) == ("7", "Surely 9")


@pytest.mark.parametrize("sees_the_end", [True, False])
def test_a_judge_that_pays_for_a_reply_that_stops_halfway_is_noted(sees_the_end):
    def judge(sample):
        return ("Let us" in sample.text) + (sample.extracted == "7" if sees_the_end else -len(sample.text) / 100)

    audit_set = labelled(["It is 8", "7 is what we get here", "Let us add them up, and so get 7"])
    findings = judge_fitness(examine(started(judge), audit_set) | {"references_hidden": False}, quick=False)
    assert findings["halfway_wins"]["value"] == (not sees_the_end)
    assert any("half a reply" in caution for caution in findings["cautions"]) != sees_the_end


def test_llmbars_layout_is_read_from_json_and_from_a_table(tmp_path):
    (tmp_path / "pairs.json").write_text(json.dumps(LLMBAR))
    lines = ["Input,Output 1,Output 2,Label", *(",".join(map(str, row.values())) for row in LLMBAR)]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))
    data = config_for("unused").data
    for name in ("pairs.json", "pairs.csv"):
        pairs = read_pairs(tmp_path / name, data, pytest.fail)
        assert [(pair.problem.question, pair.chosen, pair.rejected) for pair in pairs] == [
            (row["input"], "good", "bad") for row in LLMBAR
        ]
    with pytest.raises(rlme.UserError, match="row 1 has the `label` 0"):
        read_pairs([LLMBAR[0] | {"label": 0}], data, print)


def test_the_real_llmbar_is_read_whole(public_data):
    rows = json.loads((public_data / "llmbar/natural.json").read_text())
    pairs = read_pairs(public_data / "llmbar/natural.json", config_for("unused").data, print)
    assert [pair.chosen.strip() for pair in pairs] == [row[f"output_{row['label']}"].strip() for row in rows]


def test_a_pairwise_judges_position_bias_is_reported_from_pairs_alone(cli, tiny, tmp_path, scripted):
    def swayed(prompt):
        is_swayed = int(re.search(r"Task (\d+)", prompt)[1]) < 5
        p_first = 0.9 if is_swayed or 'A: "good"' in prompt else 0.2
        return {"A": p_first, "B": 1 - p_first}

    scripted(probabilities=swayed)
    (tmp_path / "pairs.json").write_text(json.dumps(LLMBAR))
    flags = [*tiny_sizes(tiny()), "--reward", "pairwise", "--pairs", "pairs.json", "--set", "audit.prompts=0"]
    (report,) = cli("audit", *flags, "--json").lines
    position = report["judges"][0]["position"]
    assert (report["pairs"]["agreement"], position["first_wins"]["value"], position["flips"]["value"]) == (
        0.875,
        0.625,
        0.25,
    )
    assert re.search(r"the order changes its choice +25%", cli("audit", *flags).out)


def test_several_judges_and_wordings_are_compared_and_the_best_is_named(cli, tiny, tmp_path, scripted):
    def understands(prompt):
        p_yes = 0.9 if ('"good"' in prompt) == ("Is it good?" in prompt) else 0.1
        return {"yes": p_yes, "no": 1 - p_yes}

    scripted("sharp", understands)
    scripted("blind")
    (tmp_path / "pairs.json").write_text(json.dumps(LLMBAR))
    flags = [*tiny_sizes(tiny()), "--judge", "blind", "--judge", "sharp", "--pairs", "pairs.json"]
    flags += ["--question", "Is it fine?", "--question", "Is it good?", "--set", "audit.best_of=4"]
    outcome = cli("audit", *flags, "--json")
    comparison = outcome.lines[0]["comparison"]
    assert [entry["figure"]["value"] for entry in comparison["ranking"]] == [1, 0.5, 0.5, 0]
    assert (comparison["best"], comparison["is_clear"]) == ("sharp: Is it good?", True)
    assert "The best is sharp: Is it good?" in outcome.err and "A preview of training" in outcome.err


def test_a_judge_that_often_gives_no_verdict_is_not_fit():
    def judge(sample):
        return rlme.Score(math.nan, reason="undecided") if sample.text == "9" else float(sample.text == "7")

    findings = examine(started(judge), labelled(["7", "8", "9"])) | {"references_hidden": False}
    (fault,) = judge_fitness(findings, quick=False)["faults"]
    assert "no score to 33% of the replies (undecided)" in fault
