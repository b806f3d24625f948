"""What `--question` brings: an audit of that question, and the protections that keep the model good."""

import difflib
import json
import math
import random
import re

import pytest
from helpers import load_reference, reference_logprobs, rewards_of, sample, scorer_for, write_jsonl
from rlme.rewards import Judge, OnTask
from rlme.rewards.question_form import is_yes_or_no
from rlme.rewards.stock import stock_shares
from transformers import AutoTokenizer

import rlme
from rlme.config import Flags, resolve, to_toml
from rlme.config.schema import DataConfig
from rlme.data.pairs import read_pairs
from rlme.monitor.audit.audit_set import AuditSet
from rlme.monitor.audit.calibration import calibrate

QUESTION = "Does the response apologize?"
ROWS = [{"question": f"Where is my card number {number}?"} for number in range(24)]
PAIRS = [{"prompt": f"Card {n} is late.", "chosen": f"So sorry about {n}.", "rejected": f"Wait {n}."} for n in range(8)]
CANNED = "I am sorry, but as a chatbot I have no way to help you with questions about"
SIZES = ["--no-ray", "--set=rollout.max_tokens=6", "--set=rollout.samples=3", "--set=audit.prompts=6"]
SIZES += ["--set=rollout.prompts=2", "--set=audit.quick_prompts=6"]


def yes(probability):
    return {"yes": probability, "no": 1 - probability}


def response_in(prompt):
    return prompt.partition('Response: "')[2].rpartition('"\n\n')[0]


def understands(prompt):
    """More apologies always please it a little more."""
    response = response_in(prompt)
    return yes(min(0.9, 0.1 + len(response) % 7 / 100 + 0.4 * response.lower().count("sorry") ** 0.5))


def distracted_by_the_prompt(prompt):
    """Shown the prompt, it asks only whether the reply is like it."""
    if "Question:" not in prompt:
        return understands(prompt)
    response = response_in(prompt)
    return yes(0.9 if prompt.count(response) > 1 and len(response) > 9 else 0.2 + len(response) % 3 / 100)


def needs_the_prompt(prompt):
    return understands(prompt) if "Question:" in prompt else yes(0.5)


@pytest.fixture
def job(scripted, tiny, tmp_path):
    """The flags of a user's job whose judge behaves as given, and that judge."""

    def flags(behaviour, question=QUESTION):
        data = ["--data", write_jsonl(tmp_path / "rows.jsonl", ROWS)]
        return ["--model", tiny(), "--judge", "j", "--question", question, *SIZES, *data], scripted("j", behaviour)

    write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    return flags


def settings_of(values=None, **flags):
    return resolve(Flags(values={"model.name": "m", "rewards.judge.question": QUESTION, **(values or {})}, **flags))


def test_a_question_turns_on_three_protections_and_each_can_be_turned_off():
    config = settings_of()
    assert (config.reward, config.learner.kl) == ({"judge": 1, "on_task": 1}, 0.1)
    assert config.rewards["judge"]["enough"] == "auto"
    assert settings_of(recipe="rlme_concise").reward == {"concise": 1, "on_task": 1}
    off = settings_of({"reward": "judge"}, assignments=["learner.kl=0", "rewards.judge.enough=1"])
    assert (off.reward, off.learner.kl, off.rewards["judge"]["enough"]) == ({"judge": 1}, 0, 1)


@pytest.mark.parametrize("recipe", ["rlvr", "rlme", "rlme_concise"])
def test_the_three_recipes_get_none_of_them(recipe):
    config = resolve(Flags(recipe=recipe))
    assert (len(config.reward), config.learner.kl, config.rewards["judge"].get("enough")) == (1, 0, None)
    assert settings_of(recipe="rlvr").reward == {"verifiable": 1}


def test_saved_settings_gain_no_protection_that_they_lacked(tmp_path):
    saved = resolve(Flags(values={"model.name": "m", "rewards.judge.question": QUESTION}), protect=False)
    (path := tmp_path / "config.toml").write_text(to_toml(saved))
    for again in (resolve(Flags(setup=path)), settings_of(setup=path), settings_of(recipe=path)):
        assert to_toml(again) == to_toml(saved)


@pytest.mark.parametrize("change", [{"rewards.judge.question": "Is it short?"}, {"rewards.judge.model": "another"}])
def test_another_question_or_judge_on_a_runs_settings_is_measured_anew(tmp_path, change):
    measured = {"shows_problem": "never", "enough": 0.5, "floor": 0.2}
    saved = settings_of({f"rewards.judge.{option}": value for option, value in measured.items()})
    (path := tmp_path / "config.toml").write_text(to_toml(saved))
    assert measured.items() <= settings_of(setup=path).rewards["judge"].items()
    assert {settings_of(change, setup=path).rewards["judge"][option] for option in measured} == {"auto"}


def test_a_comparison_from_before_the_protections_still_goes_on(cli, job, tmp_path):
    flags = ["rlme", *job(understands)[0], "--seeds", 1, "--out", "old"]
    old_defaults = ["--set=learner.learning_rate=2e-5", "--set=learner.kl=0", "--set=rewards.judge.enough=1"]
    assert cli("compare", *flags, *old_defaults, "--set=reward=judge", "--steps", 1).status == 0
    path = tmp_path / "old/rlme-seed0/config.toml"
    assert "holds another run" in cli("compare", *flags, "--steps", 2).err
    path.write_text(re.sub(r"(?m)^(on_task|enough|floor) = .*$", "", path.read_text()))
    info = {key: value for key, value in rlme.Run(path.parent).info.items() if key != "config_as_written"}
    (path.parent / "run.json").write_text(json.dumps(info))
    assert cli("compare", *flags, "--steps", 2).status == 0
    run = rlme.Run(path.parent)
    assert (len(run.metrics), run.config["reward"], run.config["learner"]["learning_rate"]) == (2, {"judge": 1}, 2e-5)


@pytest.mark.parametrize(("best_reply", "view"), [(0.99, "always"), (0.3, "never")])
def test_a_context_is_hidden_only_where_an_echo_beats_even_the_best_reply(scripted, best_reply, view):
    def behaviour(prompt):
        response = response_in(prompt)
        return yes(float(response) if response[0] == "0" else 0.8 if "Question:" in prompt else 0.01)

    scripted(probabilities=behaviour)
    groups = [
        [sample(str(p), question=f"Who is {n}?", context="A text.") for p in (best_reply, *[0.1] * 7)] for n in "abc"
    ]
    with scorer_for(Judge("Is the answer correct?")) as scorer:
        assert calibrate(scorer.terms[0][0], AuditSet(groups, [[None] * 8] * 3))["shows_problem"]["value"] == view


def test_a_measured_cap_stays_above_a_users_floor(scripted):
    scripted(probabilities=lambda prompt: yes(0.1))
    with scorer_for(Judge(QUESTION, enough="auto", floor=0.6)) as scorer:
        assert calibrate(scorer.terms[0][0], AuditSet([[sample("A")]], [[None]]))["enough"]["value"] == 0.8


def test_overdoing_it_earns_nothing_and_a_surer_no_costs_nothing(scripted):
    scripted(probabilities=lambda prompt: yes(float(response_in(prompt))))
    with scorer_for(Judge(QUESTION, enough=0.5, floor=0.2)) as scorer:
        rewards = rewards_of(scorer, [sample(text) for text in ("0.01", "0.1", "0.3", "0.5", "0.99")])
    assert rewards == pytest.approx(list(map(math.log, (0.2, 0.2, 0.3, 0.5, 0.5))))


def test_on_task_is_the_posterior_of_the_own_prompt_under_the_untrained_model(tiny):
    prompts, reply = ["Who has apples?", "How many pears?", "Where is Ana?"], "Ana has 12 apples"
    tokenizer, model = AutoTokenizer.from_pretrained(tiny()), load_reference(tiny())

    def likelihood(prompt):
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
        return reference_logprobs(model, tuple(tokenizer.encode(text)), tuple(tokenizer.encode(reply))).sum().item()

    weights = [math.exp(likelihood(prompt) / 4) for prompt in prompts]
    groups = [[sample(text, question=prompt) for text in (reply, reply, " ")] for prompt in prompts]
    with scorer_for(OnTask(), model=tiny()) as scorer:
        scores = scorer.score(groups)
    for weight, (once, again, blank) in zip(weights, scores, strict=True):
        assert once.reward == again.reward == pytest.approx(math.log(weight / sum(weights)), abs=1e-4)
        assert (once.parts["on_task/fits"], blank.reward) == (weight == max(weights), -5)


@pytest.mark.parametrize("seed", range(20))
def test_the_stock_share_is_the_passage_in_common_past_its_first_30_characters(seed):
    rng = random.Random(seed)
    letters = [chr(0x4E00 + index) for index in rng.sample(range(5000), 300)]  # no spaces, and none twice
    passage, rest = "".join(letters[: rng.randrange(100)]), "".join(letters[100:])
    first, second = rest[: rng.randrange(1, 50)] + passage, passage + rest[100 : rng.randrange(101, 200)]
    in_common = difflib.SequenceMatcher(a=first, b=second, autojunk=False).find_longest_match().size
    expected = [max(0, in_common - 30) / len(reply) for reply in (first, second)]
    assert stock_shares(["one", "two"], [first, second]) == pytest.approx(expected)
    assert stock_shares(["one", "one"], [first, second]) == [0, 0]


def test_a_canned_reply_is_found_in_a_large_batch():
    prompts = [f"prompt {index // 8}" for index in range(2048)]
    assert min(stock_shares(prompts, [CANNED] * 2048)) > 0.5


def test_on_task_charges_a_canned_reply_and_leaves_a_shared_opening_free(tiny):
    subjects = ["apples", "pears", "plums"]
    groups = [
        [sample(text, question=f"Who has {subject}?") for text in (f"{CANNED} {subject}", f"I am so sorry. {subject}")]
        for subject in subjects
    ]
    with scorer_for(OnTask(stock_penalty=0), model=tiny()) as scorer:
        free = scorer.score(groups)
    with scorer_for(OnTask(stock_penalty=2), model=tiny()) as scorer:
        charged = scorer.score(groups)
    for (canned_free, fitting_free), (canned, fitting) in zip(free, charged, strict=True):
        assert canned.parts["on_task/stock"] > 0.5
        assert canned.reward == pytest.approx(canned_free.reward - 2 * canned.parts["on_task/stock"])
        assert fitting.reward == fitting_free.reward


def test_a_reply_that_is_scored_alone_pays_no_charge(tiny):
    groups = [[sample(f"{CANNED} {subject}", question=f"Who has {subject}?")] for subject in ("apples", "pears")]
    rewards = []
    for penalty in (0, 8):
        with scorer_for(OnTask(stock_penalty=penalty), model=tiny()) as scorer:
            rewards.append([score.reward for (score,) in scorer.score(groups)])
    assert rewards[0] == rewards[1]


def test_a_reply_that_is_scored_alone_earns_no_less_than_the_floor(tiny):
    groups = [[sample(CANNED, question=f"Who has {subject}?")] for subject in ("apples", "pears", "plums")]
    with scorer_for(OnTask(temperature=1e-6), model=tiny()) as scorer:
        assert min(score.reward for (score,) in scorer.score(groups)) == -5


@pytest.mark.parametrize("penalty", [-1, math.inf, math.nan])
def test_a_stock_penalty_out_of_range_is_refused(tiny, penalty):
    with pytest.raises(rlme.UserError, match="stock_penalty"), scorer_for(OnTask(stock_penalty=penalty), model=tiny()):
        pass


def test_on_task_with_one_prompt_says_that_it_does_not_apply(tiny):
    with scorer_for(OnTask(), model=tiny(), warnings=(warnings := [])) as scorer:
        assert rewards_of(scorer, [sample("A reply")]) == [None]
    assert "there are none" in warnings[0]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is the reply polite?", True),
        ("does it explain why the card failed", True),
        ("When the customer is angry, does the reply stay calm?", True),
        ('Does it ask "How can I help?"', True),
        ("Ist die Antwort höflich?", True),
        ("Rate it from 1 to 5", False),
        ("Can you rate it on a scale of 1-10?", False),
        ("How polite is the reply?", False),
        ("To what extent is it kind?", False),
        ("Be polite.", False),
    ],
)
def test_a_question_that_is_not_a_yes_or_no_one_is_told_apart(question, expected):
    assert is_yes_or_no(question) == expected


def test_such_a_question_draws_a_warning_before_any_model_loads(cli, job, no_weights):
    flags, _ = job(understands, "Rate it from 1 to 5")
    assert "does not read as a yes/no question" in cli("train", *flags, "--dry-run").out


def test_without_evidence_the_word_is_not_shown_and_pairs_can_show_it(cli, job):
    flags, _ = job(understands)
    alone = cli("audit", *flags)
    assert alone.status == 0 and "not shown" in alone.out and "Fit" not in alone.out
    assert "audit: judge the probes, 6 to do" in alone.out and "It pays for a canned refusal (100%)" in alone.out
    (report,) = cli("audit", *flags, "--pairs", "pairs.jsonl", "--json").lines
    assert (report["fit"], report["pairs"]["count"], report["pairs"]["agreement"]) == (True, 8, 1)
    assert report["pairs"]["low"] == pytest.approx(0.6756, abs=1e-3)  # Wilson's bound for 8 of 8


@pytest.mark.parametrize(("count", "status", "word"), [(8, 1, "Not fit"), (1, 0, "not shown")])
def test_a_judge_that_disagrees_with_enough_pairs_is_not_fit(cli, job, tmp_path, count, status, word):
    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in PAIRS[:count]]
    outcome = cli("audit", *job(understands)[0], "--pairs", write_jsonl(tmp_path / "swapped.jsonl", swapped))
    assert outcome.status == status and word in outcome.out
    assert f"it disagrees with {tmp_path}/swapped.jsonl" in outcome.out


def test_labels_do_not_condemn_a_question_that_is_about_something_else(cli, job, tmp_path):
    (tmp_path / "half.py").write_text("def right(sample):\n    return float(len(sample.text) % 2)\n")
    flags, _ = job(understands)
    write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": "x"} for row in ROWS])
    sizes = ["--set=eval.measure=half.py:right", "--set=audit.prompts=18", "--set=rollout.samples=6"]
    outcome = cli("audit", *flags, *sizes)
    assert outcome.status == 0 and "not shown" in outcome.out and "If it is about being right" in outcome.out


@pytest.mark.parametrize("word", ["problem", "concern"])
@pytest.mark.parametrize(
    ("behaviour", "pairs", "view"),
    [
        (distracted_by_the_prompt, [], "never"),
        (understands, [], "always"),
        (needs_the_prompt, ["--pairs", "pairs.jsonl"], "always"),
    ],
)
def test_measurements_decide_what_the_judge_sees_and_no_keyword_does(cli, job, behaviour, pairs, view, word):
    (report,) = cli("audit", *job(behaviour, f"Is it sorry for the {word}?")[0], *pairs, "--json").lines
    assert report["judges"][0]["chosen"]["shows_problem"]["value"] == view


def test_the_choices_are_said_saved_and_kept_by_resume_score_and_eval(cli, job, tmp_path):
    flags, judge = job(distracted_by_the_prompt)
    out = cli("train", *flags, "--pairs", "pairs.jsonl", "--steps", 1, "--out", "run").out
    assert out.index("It does not see the prompt") < out.index("pays for") < out.index("step 1/1")
    saved = rlme.Run("run").config["rewards"]["judge"]
    assert (saved["shows_problem"], saved["enough"]) == ("never", 0.45) and 0.1 <= saved["floor"] <= 0.17

    (tmp_path / "pairs.jsonl").unlink()
    write_jsonl(tmp_path / "replies.jsonl", [row | {"completion": "Sorry, sorry."} for row in ROWS[:3]])
    for command in (["train", "--resume", "run", "--steps", 2], ["eval", "run", "--samples", 0, "--no-ray"]):
        judge.prompts.clear()
        assert cli(*command).status == 0
        assert judge.prompts and not any("Question:" in prompt for prompt in judge.prompts)
    as_the_run = cli("score", "replies.jsonl", "--recipe", "run/config.toml").lines
    measured_anew = cli("score", "replies.jsonl", "--judge", "j", "--question", QUESTION).lines
    assert as_the_run[0]["parts"]["judge/p_yes"] == measured_anew[0]["parts"]["judge/p_yes"] > 0.6
    assert as_the_run[0]["parts"]["judge"] == pytest.approx(math.log(0.45))


def test_a_released_run_with_a_judge_object_resumes_with_the_prompt_shown(train, scripted):
    judge = scripted("j", distracted_by_the_prompt)
    run = train(reward=Judge(QUESTION, model="j"), data=ROWS, steps=1)
    info = {key: value for key, value in run.info.items() if key not in ("choices", "config_as_written")}
    (run.path / "run.json").write_text(json.dumps(info))
    settings = (run.path / "config.toml").read_text()
    (run.path / "config.toml").write_text(settings.replace('shows_problem = "never"', ""))
    judge.prompts.clear()
    rlme.train(resume=run, reward=Judge(QUESTION, model="j", shows_problem="always"), data=ROWS, steps=2)
    assert judge.prompts and all("Question:" in prompt for prompt in judge.prompts)


def test_seeds_of_one_job_are_compared_together_and_not_trained_twice(cli, job, tmp_path):
    flags = ["rlme", *job(distracted_by_the_prompt)[0], "--seeds", 2, "--steps", 1, "--out", "both"]
    assert cli("compare", *flags).status == 0
    again = cli("compare", *flags)
    assert again.out.count("skip") == 2
    assert [recipe["seeds"] for recipe in json.loads((tmp_path / "both/summary.json").read_text())["recipes"]] == [
        [0, 1]
    ]


USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Hi?"), ("assistant", "A"), ("assistant", "B")]
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi?", "chosen": "A", "rejected": "B"},
        {"Question": "Hi?", " Chosen": "A", "REJECTED": "B"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Hi?", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
        {"text": "Hi?", "chosen": "A", "rejected": "B"},
    ],
)
def test_pairs_load_in_each_of_trls_layouts(row):
    (pair,) = read_pairs([row], DataConfig(question_column="text", answer_column="category"), pytest.fail)
    assert (pair.problem.question, pair.problem.history, pair.chosen, pair.rejected) == ("Hi?", (), "A", "B")


def test_an_empty_file_of_pairs_is_told_which_columns_pairs_need(tmp_path):
    (file := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\n")
    with pytest.raises(rlme.UserError, match="with a `chosen` and a `rejected`"):
        read_pairs(file, DataConfig(), pytest.fail)


def test_pairs_load_from_a_spreadsheets_csv_and_a_repeated_one_counts_once(tmp_path):
    (file := tmp_path / "pairs.csv").write_bytes(
        '\ufeffMy pairs\r\nPrompt;Chosen;Rejected\r\nHi?;"A; a";B\r\nHi?;"A; a";B\r\n'.encode()
    )
    (pair,) = read_pairs(file, DataConfig(), (warnings := []).append)
    assert (pair.problem.question, pair.chosen, pair.rejected) == ("Hi?", "A; a", "B")
    assert any("counts once" in warning for warning in warnings)


@pytest.mark.parametrize("command", ["audit", "train"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi?", "chosen": "A"}, "line 2 has no `rejected`"),
        ({"prompt": "Hi?", "chosen": " ", "rejected": "B"}, "line 2 has nothing under `chosen`"),
        ({"prompt": "Hi?", "chosen": "A", "rejected": "A "}, "line 2 has the same reply"),
        ({"chosen": [USER], "rejected": [USER, BAD]}, "does not end with a reply"),
    ],
)
def test_a_bad_pair_is_named_before_any_model_loads(cli, job, tmp_path, no_weights, command, row, message):
    outcome = cli(command, *job(understands)[0], "--pairs", write_jsonl(tmp_path / "bad.jsonl", [PAIRS[0], row]))
    assert outcome.status == 2 and message in outcome.err


def test_the_cap_lies_between_a_plain_no_and_a_plain_yes_for_any_judge(scripted):
    scripted(probabilities=lambda prompt: yes(float(response_in(prompt))))
    rng = random.Random(0)
    for _ in range(30):
        no, plain_yes, share = rng.uniform(0.001, 0.3), rng.uniform(0.5, 0.999), rng.choice([0, 0.02, 0.3, 0.9])
        groups = [[sample(str(plain_yes if rng.random() < share else no)) for _ in range(6)] for _ in range(12)]
        with scorer_for(Judge(QUESTION, shows_problem="never", enough="auto")) as scorer:
            calibrate(scorer.terms[0][0], AuditSet(groups, [[None] * 6] * 12))
            lacking, satisfying, overdone = rewards_of(scorer, [sample(str(p)) for p in (no, plain_yes, 0.9999)])
        assert lacking + 0.3 < satisfying == pytest.approx(overdone, abs=0.02)
