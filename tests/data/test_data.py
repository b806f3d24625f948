"""Loading, splitting and ordering a run's problems."""

import json
import random
from collections import Counter

import pytest
from helpers import config_for, write_jsonl

from rlme.core import Problem, UserError
from rlme.data.dataset import load_problems, load_splits, split_held_out
from rlme.data.lookup_task import lookup_rows
from rlme.data.order import batch_indices

CONFIG = config_for("unused")


def test_the_built_in_sides_cannot_overlap_whatever_the_seeds():
    training = set()
    held_out = set()
    for seed in range(3):
        training.update(row["context"] for row in lookup_rows(500, seed, held_out=False))
        held_out.update(row["context"] for row in lookup_rows(500, seed, held_out=True))
    assert len(training) == len(held_out) == 1500
    assert not training & held_out


def test_the_built_in_answer_is_in_the_sentence_that_the_question_is_about():
    for row in lookup_rows(100, 0, held_out=True):
        _, _, thing, _, person, _ = row["question"].split()
        (fact,) = [fact.split() for fact in row["context"].rstrip(".").split(". ") if fact.startswith(person)]
        assert fact[2:] == [row["answer"], thing]


@pytest.mark.parametrize("seed", range(10))
def test_a_split_loses_no_row_and_keeps_rows_about_one_text_together(seed):
    rng = random.Random(seed)
    problems = [Problem(question=str(index), context=str(rng.randrange(30))) for index in range(rng.randint(60, 200))]
    training, held_out = split_held_out(problems, 20, seed)
    assert 0 < len(held_out) <= 20
    assert sorted(training + held_out, key=lambda problem: int(problem.question)) == problems
    assert not {problem.context for problem in training} & {problem.context for problem in held_out}


def test_one_context_in_nearly_every_row_does_not_shrink_the_held_out_set():
    problems = [Problem(question=f"Q{index}?", context="The manual." if index else "A note.") for index in range(1000)]
    training, held_out = split_held_out(problems, 200, seed=0)
    assert (len(training), len(held_out)) == (800, 200)


def test_each_pass_meets_every_row_once():
    met = []
    for step in range(1, 8):
        met += batch_indices(row_count=7, size=3, seed=0, step=step)
    assert Counter(met) == dict.fromkeys(range(7), 3)
    assert met[:7] != met[7:14]


def test_gsm8k_and_squad_layouts_give_their_answers(tmp_path):
    gsm8k = write_jsonl(tmp_path / "a.jsonl", [{"question": "Eggs?", "answer": "9*2=<<9*2=18>>18\n#### 18"}])
    question = {"id": "1", "question": "Who?", "answers": [{"text": "Ann"}, {"text": "Ann Lee"}, {"text": "Ann"}]}
    squad = tmp_path / "b.json"
    squad.write_text(json.dumps({"data": [{"title": "T", "paragraphs": [{"context": "Text.", "qas": [question]}]}]}))
    assert load_problems(gsm8k, CONFIG, print)[0].answers == ("18",)
    (problem,) = load_problems(squad, CONFIG, print)
    assert (problem.context, problem.question, problem.answers) == ("Text.", "Who?", ("Ann", "Ann Lee"))


@pytest.mark.parametrize(
    ("splits", "expected"), [(("train", "validation", "test"), "test?"), (("train", "validation"), "validation?")]
)
def test_a_hub_name_or_a_folder_holds_out_its_test_split_or_else_validation(tmp_path, monkeypatch, splits, expected):
    import datasets

    # No dataset hub is assumed, so the real loader reads a local repository under that name.
    load = datasets.load_dataset
    folder = tmp_path / "repository"
    folder.mkdir()
    for name in splits:
        write_jsonl(folder / f"{name}.jsonl", [{"question": f"{name}?", "answer": "1"}])

    def load_local(name, config, split):
        assert (name, config) == ("someone/sums", "default")
        return load(str(folder), config, split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    for source in ("someone/sums:default", folder):
        training, held_out = load_splits(CONFIG, source, source, print)
        assert (training[0].question, held_out[0].question) == ("train?", expected)
    if "test" not in splits:
        with pytest.raises(UserError, match="Unknown split"):
            load_problems("someone/sums:default:test", CONFIG, print, held_out=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"question": "a"}\n\n{"question": \n', "line 3 is not valid JSON"),
        ('{"question": "a"}\n[1]\n', "line 2 is not an object"),
        ('{"question": "a"}\n{"question": " "}\n', "line 2 has nothing under `question`"),
        ('{"frage": "a", "nr": 1}\n{"frage": "b", "nr": 2}\n', "its columns are frage.*data.question_column"),
        ("", "no rows"),
    ],
)
def test_a_broken_file_is_named_by_line(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        load_problems(tmp_path / "rows.jsonl", CONFIG, print)
