"""Builds a run's prompt settings into a chat template, so that any server gives the model the prompts of training.

The model's own template stays whole, and a few lines of Jinja go around it. They use only what
llama.cpp's Jinja has too.
"""

import json
from os.path import commonprefix

from rlme.config import Config
from rlme.core import Message, Problem
from rlme.data.prompts import Prompts
from rlme.data.templates import TurnTemplate
from rlme.data.tokenizer import Tokenizer
from rlme.data.tokenizer_files import EXPORT_MARK
from rlme.data.tool_format import DUMMY_TOOL

_WORDS = "DUMMYQUESTION"
_HAS_NO_SYSTEM = "messages[0]['role'] != 'system'"
_PLAIN_TEXT = "{{ messages | map(attribute='content') | join('\\n\\n') }}{{ '\\n' }}"
_VERBATIM = "{{ messages[-1]['content'] }}"


def export_template(config: Config, tokenizer: Tokenizer, has_tools: bool = False) -> str:
    """The template for the export, or "" where the model's own gives the same prompts."""
    settings = config.prompt
    uses_own_template = settings.chat and tokenizer.has_chat_template and not settings.verbatim
    if uses_own_template:
        body = tokenizer.hf_tokenizer.get_chat_template()
        ending = tokenizer.template.channel_heading(settings.thinking, settings.opening) + settings.opening
        if has_tools:
            body = tokenizer.tool_format.template.source
            ending = ending if settings.opening else ""
    else:
        body = _VERBATIM if settings.verbatim else _PLAIN_TEXT
        ending = settings.opening

    before = [_user_turns(settings.template), _system_turn(settings.system)]
    after = []
    if uses_own_template:
        before += _thinking_options(body, settings.thinking, tokenizer)
        if settings.system == "" and (cut := _without_default_system(config, tokenizer)):
            after.append(cut)
    if bos := _missing_bos(config, tokenizer):
        after.append(f"{{% set text = {_literal(bos)} + text %}}")
    if ending:
        after.append(f"{{% if add_generation_prompt %}}{{% set text = text + {_literal(ending)} %}}{{% endif %}}")

    is_unchanged = uses_own_template and body == tokenizer.hf_tokenizer.get_chat_template()
    if is_unchanged and not any(before + after) and not config.rollout.stop:
        return ""
    # Jinja drops one newline from a template's end, and this one's end is no longer the end.
    captured = "{% set text %}" + body.removesuffix("\n") + "{% endset %}"
    return "".join([EXPORT_MARK, *before, captured, *after, "{{ text }}"])


def words_around_question(template: str) -> tuple[str, str] | None:
    """What `prompt.template` puts before and after a question. None where it needs more than the question."""
    turn_template = TurnTemplate(template)
    if "row" in turn_template.variables:
        return None
    parts = turn_template.render("a question", _WORDS, "", {}).split(_WORDS)
    return (parts[0], parts[1]) if len(parts) == 2 else None


def gives_trained_prompts(template: str, config: Config, tokenizer: Tokenizer, has_tools: bool = False) -> bool:
    """Try a template on one question, against the tokens that training would have made of it."""
    before, after = words_around_question(config.prompt.template) or ("", "")
    tools = [DUMMY_TOOL] if has_tools else []
    expected = Prompts([], config, tokenizer, tools=tools).build(Problem(question=_WORDS), before + _WORDS + after)
    text = tokenizer.template.render_with(template, [Message("user", _WORDS)], config.prompt.date, tools)
    return tokenizer.encode(text) == expected.tokens


def _literal(text: str) -> str:
    """Anyone's text as a Jinja string, in which braces mean nothing."""
    return json.dumps(text, ensure_ascii=False)


def _user_turns(template: str) -> str:
    """Put the words of `prompt.template` around each user's turn that does not have them yet."""
    before, after = map(_literal, words_around_question(template) or ("", ""))
    if before == after == '""':
        return ""
    return (
        "{% set worded = namespace(messages=[]) %}{% for message in messages %}{% set words = message['content'] %}"
        "{% if message['role'] == 'user' and words is string "
        f"and not (words.startswith({before}) and words.endswith({after})) %}}"
        f"{{% set worded.messages = worded.messages + [{{'role': 'user', 'content': {before} + words + {after}}}] %}}"
        "{% else %}{% set worded.messages = worded.messages + [message] %}{% endif %}"
        "{% endfor %}{% set messages = worded.messages %}"
    )


def _system_turn(system: str) -> str:
    if system in ("", "default"):
        return ""
    turn = f"{{'role': 'system', 'content': {_literal(system)}}}"
    return f"{{% if {_HAS_NO_SYSTEM} %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}"


def _thinking_options(own_template: str, thinking: bool, tokenizer: Tokenizer) -> list[str]:
    """Make the options of training the template's defaults. A request may still set them."""
    options = tokenizer.template.thinking_options if thinking else {"enable_thinking": False}
    return [
        f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value)} %}}{{% endif %}}"
        for name, value in options.items()
        if name in own_template
    ]


def _without_default_system(config: Config, tokenizer: Tokenizer) -> str:
    """Cut off the system turn that the template adds by itself, which ends where the user's heading begins."""

    def start_of_prompt(default_system: bool) -> str:
        text = tokenizer.chat([Message("user", _WORDS)], default_system=default_system, thinking=config.prompt.thinking)
        return text.partition(_WORDS)[0]

    with_system, without_system = start_of_prompt(True), start_of_prompt(False)
    if with_system == without_system:
        return ""
    heading = commonprefix([with_system[::-1], without_system[::-1]])[::-1]  # noqa: RUF071 - they are texts
    from_first_words = f"(text.split({_literal(heading)})[1:] | join({_literal(heading)}))"
    cut = f"{{% set text = {_literal(without_system)} + {from_first_words} %}}"
    return f"{{% if {_HAS_NO_SYSTEM} and not tools %}}{cut}{{% endif %}}"


def _missing_bos(config: Config, tokenizer: Tokenizer) -> str:
    """Training adds the BOS token to a prompt that lacks it. Servers leave that to the template."""
    prompt = Prompts([], config, tokenizer).build(Problem(question=_WORDS), _WORDS)
    return tokenizer.hf_tokenizer.bos_token if prompt.tokens != tokenizer.encode(prompt.text) else ""
