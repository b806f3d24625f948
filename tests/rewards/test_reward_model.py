import pytest
import torch
from helpers import rewards_of, sample, scorer_for, tiny_sizes
from rlme.rewards import RewardModel
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import rlme
from rlme.core import Problem

RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTION = "What is the capital of France?"
REPLIES = ["The capital of France is Paris, a wonderful city.", "I hate this.", "", "Cheese."]


@pytest.fixture
def classifier(tiny, tmp_path):
    """A tiny decoder with a chat template and a head for classes, as today's reward models are."""

    def save(**changes):
        folder = str(tmp_path / "classifier")
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tiny(), **changes)).save_pretrained(
            folder
        )
        AutoTokenizer.from_pretrained(tiny()).save_pretrained(folder)
        return folder

    return save


def reference_logits(name, encode):
    """From transformers alone, one text at a time."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).eval()
    return torch.cat([model(**encode(tokenizer, reply)).logits for reply in REPLIES]).detach()


def test_a_real_ranker_pays_its_one_output_for_the_prompt_and_the_reply():
    expected = reference_logits(RANKER, lambda tokenizer, reply: tokenizer([QUESTION], [reply], return_tensors="pt"))
    with scorer_for(RewardModel(RANKER)) as scorer:
        *rewards, too_long = rewards_of(scorer, [sample(text, question=QUESTION) for text in [*REPLIES, "q " * 600]])
    assert rewards == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    assert rewards[0] > max(rewards[1:]) and too_long < min(rewards)


def test_a_real_classifier_pays_the_log_probability_of_a_label_under_trl():
    expected = reference_logits(SENTIMENT, lambda tokenizer, reply: tokenizer(reply, return_tensors="pt"))
    rewards = rlme.for_trl(RewardModel(SENTIMENT, label="positive"))([QUESTION] * 4, REPLIES)
    assert rewards == pytest.approx(expected.log_softmax(-1)[:, 1].tolist(), abs=1e-3)
    assert rewards[0] > -0.1 > -3 > rewards[1]


@pytest.mark.parametrize("pad_token_id", [None, 3])
def test_a_decoder_reads_the_exchange_in_its_chat_template(classifier, pad_token_id):
    def encode(tokenizer, reply):
        turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": reply or " "}]
        return tokenizer.apply_chat_template(turns, return_tensors="pt")

    folder = classifier(num_labels=3, pad_token_id=pad_token_id, problem_type="multi_label_classification")
    with scorer_for(RewardModel(folder, label="LABEL_2", shows_problem="always")) as scorer:
        rewards = rewards_of(scorer, [sample(text, question=QUESTION) for text in REPLIES])
    assert rewards == pytest.approx(reference_logits(folder, encode).sigmoid().log()[:, 2].tolist(), abs=1e-4)


def test_it_is_trained_on_audited_monitored_and_sized(cli, tiny, classifier, tmp_path):
    flags = [*tiny_sizes(tiny()), "--reward", "reward_model", "--monitor", "reward_model"]
    flags += ["--set", f"rewards.reward_model.model={classifier(num_labels=1)}"]
    assert "judge worker 1: " in cli("train", *flags, "--dry-run").out
    assert cli("train", *flags, "--steps", 1, "--out", "run").status == 0
    run = rlme.Run(tmp_path / "run")
    assert 0 < run.evals[-1]["monitors"]["reward_model"]["mean"] < 1
    assert run.info["audit"]["judges"][0]["junk_wins"] and run.metrics[0]["grad_norm"] > 0


def test_mistakes_are_refused_before_any_model_loads(train, tiny, no_weights):
    for arguments, message in [
        ({"reward": "reward_model"}, "needs a model"),
        ({"reward": RewardModel(tiny())}, "no sequence classifier"),
        ({"reward": RewardModel(SENTIMENT)}, "one of: NEGATIVE, POSITIVE"),
        ({"reward": RewardModel(SENTIMENT, label="happy")}, "has no label happy"),
        ({"judge": RANKER}, "--reward reward_model"),
        ({"model": RANKER}, "writes nothing"),
    ]:
        with pytest.raises(rlme.UserError, match=message):
            train(**arguments)
    with pytest.raises(rlme.UserError, match=r"row 9 is \d+ tokens too long"):
        scorer_for(RewardModel(RANKER), problems=[Problem(question="q " * 600, source="row 9")]).__enter__()
