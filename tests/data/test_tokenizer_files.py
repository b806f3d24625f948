import base64
import json
from importlib.util import find_spec

import pytest
from helpers import config_for

from rlme.core import Problem, UserError
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer

CONTROL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
CONTROL_TOKENS += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"]
CONTROL_TOKENS += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"]
FIRST_BYTE = 32  # the ids below it are control tokens
TEMPLATE = "{{ bos_token }}{% for message in messages %}[INST]{{ message.content }}[/INST]{% endfor %}"
HI = (FIRST_BYTE + 256, FIRST_BYTE + ord("!"))  # the ids of "Hi!"
# The environment of `make test-vllm` has mistral-common, and that of `make test` does not.
IN_BOTH_ENVIRONMENTS = pytest.mark.parametrize("_", ["plain", pytest.param("vllm", marks=pytest.mark.vllm)])


def tekken_folder(folder, *, with_control_tokens=True):
    """A model's config beside a tekken.json, whose vocabulary is the bytes and "Hi"."""
    words = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|[^\p{L}]",
            "num_vocab_tokens": len(words),
            "default_vocab_size": FIRST_BYTE + len(words),
            "default_num_special_tokens": FIRST_BYTE,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
    }
    if with_control_tokens:
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(CONTROL_TOKENS)
        ]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return folder


def tokens_of(folder, question="Hi!", settings=None):
    return Prompts([Problem(question=question)], config_for(str(folder), settings), Tokenizer(str(folder)))[0].tokens


@IN_BOTH_ENVIRONMENTS
@pytest.mark.parametrize("with_tokenizer_json", [False, True])
@pytest.mark.parametrize("template_file", ["chat_template.jinja", "chat_template.json"])
def test_tekken_gives_the_same_ids_however_it_is_packed_and_once_saved(tmp_path, _, with_tokenizer_json, template_file):
    folder = tekken_folder(tmp_path)
    as_json = json.dumps({"chat_template": TEMPLATE})
    (folder / template_file).write_text(as_json if template_file.endswith(".json") else TEMPLATE)
    if with_tokenizer_json:
        hf_tokenizer = Tokenizer(str(folder)).hf_tokenizer
        hf_tokenizer.chat_template = None
        hf_tokenizer.save_pretrained(folder)

    saved = tmp_path / "saved"
    tokenizer = Tokenizer(str(folder))
    tokenizer.hf_tokenizer.save_pretrained(saved)
    tokenizer.model_config.save_pretrained(saved)
    for place in (folder, saved):
        assert tokens_of(place) == (1, 3, *HI, 4)
        assert tokens_of(place, settings={"prompt.chat": False}) == (1, *HI, FIRST_BYTE + ord("\n"))
    assert tokens_of(folder, "[/INST]</s>").count(4) == 1
    assert (tokenizer.stop_tokens, tokenizer.decode([*HI, 2])) == ((2,), "Hi!")


@pytest.mark.skipif(bool(find_spec("mistral_common")), reason="mistral-common is installed")
@pytest.mark.parametrize("with_control_tokens", [False, True])
def test_a_bare_tekken_file_names_the_package_that_it_needs(tmp_path, with_control_tokens):
    with pytest.raises(UserError, match="pip install mistral-common"):
        Tokenizer(str(tekken_folder(tmp_path, with_control_tokens=with_control_tokens)))


@pytest.mark.vllm
@pytest.mark.parametrize("with_control_tokens", [False, True])
def test_a_bare_tekken_file_gives_the_prompt_of_mistrals_own_library(tmp_path, with_control_tokens):
    from transformers import AutoTokenizer

    folder = tekken_folder(tmp_path, with_control_tokens=with_control_tokens)
    theirs = AutoTokenizer.from_pretrained(folder, mistral_format=True)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi!"}]
    expected = theirs.apply_chat_template(messages)["input_ids"]
    assert list(tokens_of(folder, settings={"prompt.system": "Be brief."})) == expected


def test_a_model_with_vision_has_its_end_tokens_outside_its_text_config_and_its_length_inside(tmp_path):
    folder = tekken_folder(tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"max_position_embeddings": 777}}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(str(folder))
    assert (tokenizer.stop_tokens, tokenizer.context_length) == ((1, 2, 106), 777)
