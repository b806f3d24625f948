"""The chat templates that real models ship with, as TRL keeps them, on a tiny tokenizer."""

from functools import cache

import pytest
from episodes import CONTROL_TOKEN, save_template
from episodes import TEMPLATE_NAMES as NAMES
from helpers import config_for

import rlme
from rlme.answers.reasoning import opens_reasoning, split_reasoning
from rlme.core import Completion, Problem, UserError
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.rollout.sampler import Sampler
from rlme.rollout.stops import find_stops
from rlme.scoring.handles import make_handle

FAMILIES = ("llama3", "qwen2_5", "qwen3", "gemma", "mistral", "phi", "gptoss", "smollm")
TAKE_NO_SYSTEM_TURN = ("gemma", "mistral_v3")

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`model("gptoss")` is a folder with that template and its control tokens, and no weights."""

    return cache(lambda name: save_template(tmp_path_factory.mktemp(name), name))


open_tokenizer = cache(Tokenizer)


def prompt_of(folder, question="How many?", **settings):
    config = config_for(folder, {f"prompt.{key}": value for key, value in settings.items()})
    return Prompts([Problem(question=question)], config, open_tokenizer(folder))[0]


def sample_of(folder, written, **settings):
    """What rewards get from a model that would write this text, and that is stopped as an engine would stop it."""
    config, tokenizer = config_for(folder), open_tokenizer(folder)
    tokens = tokenizer.encode(written)
    ends = [index + 1 for index, token in enumerate(tokens) if token in find_stops(config, tokenizer).tokens]
    completion = Completion(tokens[: ends[0]], (), "stop") if ends else Completion(tokens, (), "length")
    return Sampler(config, tokenizer, None).to_episode(prompt_of(folder, **settings), completion).sample


def judges_prompt(folder, settings=None):
    handle = make_handle("self", config_for(folder, settings), None, needs_worker=False, warn=print)
    return handle.tokenizer.hf_tokenizer.decode(handle.encode("Is it polite?"))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(FAMILIES)])
def test_every_template_of_the_families_makes_prompts_and_ends_a_turn(model, name):
    folder = model(name)
    hf_tokenizer = open_tokenizer(folder).hf_tokenizer
    asked = [{"role": "user", "content": "How many?"}]
    expected = hf_tokenizer.apply_chat_template(
        asked, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    prompt = prompt_of(folder)
    assert prompt.text == expected + (FINAL if name == "gptoss" else "")
    assert prompt.tokens.count(hf_tokenizer.bos_token_id) == 1

    if name in TAKE_NO_SYSTEM_TURN:
        with pytest.raises(UserError, match=r"Change prompt\.system"):
            prompt_of(folder, system="Be brief.")
    else:
        assert prompt_of(folder, system="Be brief.").text.count("Be brief.") == 1

    conversation = hf_tokenizer.apply_chat_template(
        [*asked, {"role": "assistant", "content": "Seven."}], tokenize=False
    )
    written = "</think>" * prompt.ends_in_reasoning + conversation[conversation.index("Seven.") :] + "And more."
    sample = sample_of(folder, written)
    assert (sample.reply, sample.truncated) == ("Seven.", False)

    marked = prompt_of(folder, "How many?" + "".join(CONTROL_TOKEN.findall(hf_tokenizer.chat_template)))
    controls = hf_tokenizer.added_tokens_decoder
    assert [token for token in marked.tokens if token in controls] == [
        token for token in prompt.tokens if token in controls
    ]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("gptoss", f"Is it polite?{NEXT}{FINAL}"),
        ("muse_spark", "<|start|>assistant to=user<|message|>"),
        ("inkling", "<|message_model|><|content_text|>"),
        ("gemma4_v6", "<|turn>model\n<|channel>thought\n<channel|>"),
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n"),
        ("llama3_2", "assistant<|end_header_id|>\n\n"),
    ],
)
def test_a_judges_verdict_is_read_where_its_reply_begins(model, name, ending):
    text = judges_prompt(model(name), {"prompt.thinking": True})
    assert text.endswith(ending) and not opens_reasoning(text)


@pytest.mark.parametrize(
    ("name", "written", "reasoning", "reply"),
    [
        ("gptoss", f"{ANALYSIS}Is it 6?{NEXT}{FINAL}7<|return|>More", "Is it 6?", "7"),
        ("gptoss", f"{FINAL}7<|return|>", "", "7"),
        ("gptoss", f"{ANALYSIS}Is it 6?", "Is it 6?", ""),
        ("gptoss", f"{ANALYSIS}Use <think></think>. Is it 6?", "Use <think></think>. Is it 6?", ""),
        ("gptoss", f"{ANALYSIS}Is it 6?{NEXT}<|channel|>fin", "Is it 6?\n\nfin", ""),
        ("gptoss", f"{ANALYSIS}Is it 6?<|return|>", "Is it 6?", ""),
        ("gptoss", "6<|return|>", "6", ""),
        ("gptoss", f" to=functions.add<|channel|>commentary json<|message|>6<|call|>{FINAL}7", "6", ""),
        ("gptoss", f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}7{NEXT}{ANALYSIS}6?", "Wait.\n\n6?", "7"),
        ("muse_spark", " to=self<|message|>6?<|eom|><|start|>assistant to=user<|message|>7<|eot|>", "6?", "7"),
        ("inkling", "<|content_thinking|>6?<|message_model|><|content_text|>7", "6?", "7"),
        ("gemma4", "<|channel>thought\nIs it 6?\n<channel|>7<turn|>More", "Is it 6?", "7"),
        ("gemma4", "<|channel>thought\nIs it 6?", "Is it 6?", ""),
        ("mistral_medium_3_5", "[THINK]Is it 6?[/THINK]7</s>", "Is it 6?", "7"),
        ("qwen3_5_think", "Is it 6?\n</think>\n\n7<|im_end|>", "Is it 6?", "7"),
        ("qwen3_5_think", "Is it 6?", "Is it 6?", ""),
    ],
)
def test_only_what_is_meant_for_the_user_is_the_reply(model, name, written, reasoning, reply):
    sample = sample_of(model(name), written, thinking=True)
    assert (sample.reasoning, sample.reply, sample.extracted) == (reasoning, reply, reply or None)


def test_channels_are_read_in_a_text_that_has_all_its_control_tokens():
    text = f"<|start|>assistant{ANALYSIS}6?{NEXT}<|channel|>final <|constrain|>json<|message|>7"
    assert split_reasoning(text) == ("6?", "7")


@pytest.mark.parametrize(
    ("settings", "ending", "reply"),
    [
        ({}, FINAL, "7"),
        ({"opening": "Answer:"}, f"{FINAL}Answer:", "7"),
        ({"thinking": True}, "", ""),
        ({"thinking": True, "opening": "Well,"}, f"{ANALYSIS}Well,", ""),
        ({"opening": ANALYSIS}, ANALYSIS, ""),
        ({"thinking": True, "opening": f"{FINAL}So"}, f"{FINAL}So", "7"),
    ],
)
def test_thinking_and_an_opening_choose_the_channel_that_gpt_oss_begins_in(model, settings, ending, reply):
    sample = sample_of(model("gptoss"), "7", **settings)
    assert sample.prompt.endswith(f"How many?{NEXT}{ending}") and sample.reply == reply


@pytest.mark.parametrize("system", ["default", "", "Be brief."])
@pytest.mark.parametrize(
    ("name", "switch"), [("gemma4", "<|think|>"), ("gemma4_v6", "<|think|>"), ("mistral_medium_3_5", '"high"')]
)
def test_thinking_is_switched_on_whatever_the_system_turn(model, name, switch, system):
    assert switch in prompt_of(model(name), thinking=True, system=system).text
    assert switch not in prompt_of(model(name), system=system).text


def test_gpt_oss_keeps_its_list_of_channels_without_a_system_turn(model):
    assert "# Valid channels" in prompt_of(model("gptoss"), system="").text


def test_a_template_that_would_lose_the_question_is_refused(model):
    with pytest.raises(UserError, match="leaves out a turn"):
        prompt_of(model("smolvlm"))


def test_under_trl_the_channels_are_read_from_the_tokens(model):
    tokenizer = open_tokenizer(model("gptoss"))
    ids = [list(tokenizer.encode(text)) for text in (f"{ANALYSIS}7", f"{ANALYSIS}6?{NEXT}{FINAL}7<|return|>")]
    texts = tokenizer.hf_tokenizer.batch_decode(ids, skip_special_tokens=True)  # as TRL decodes them
    prompts = [[{"role": "user", "content": "How many?"}]] * 2
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    reward = rlme.for_trl(lambda sample: float(sample.reply == "7"), model=model("gptoss"))
    assert reward(prompts, completions, completion_ids=ids) == [0, 1]


def test_a_reply_that_trl_has_parsed_is_not_taken_for_reasoning(model):
    completion = [{"role": "assistant", "reasoning_content": "6?", "content": "7"}]
    reward = rlme.for_trl("verifiable", model=model("qwen3_thinking_2507"))
    assert reward([[{"role": "user", "content": "How many?"}]], [completion], answer=["7"]) == [1]


@pytest.mark.parametrize(
    ("name", "printed"),
    [("llama3_2", "01 Mar 2024"), ("gptoss", "2024-03-01"), ("mistral_medium_3_5_v2", "2024-03-01")],
)
def test_the_policy_and_a_judge_are_told_the_pinned_date(model, name, printed):
    assert printed in prompt_of(model(name), date="2024-03-01").text
    assert printed in judges_prompt(model(name), {"prompt.date": "2024-03-01"})
