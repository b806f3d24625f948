"""The text that a judge reads."""

from typing import Any

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rlme import Sample, UserError

# The layout matters: flan-t5-base tells right from wrong best with the text first and the two quoted fields.
TEMPLATE = """\
{% if context %}{{ context }}

{% endif %}Question: "{{ problem }}"

Response: "{{ response }}"

{{ question }} Answer {{ yes }} or {{ no }}.
"""


def facts(sample: Sample, sees: str) -> dict[str, Any]:
    """What a template may show of a sample."""
    reply, extracted = sample.text.strip(), sample.extracted or "none"
    return {
        "context": sample.context,
        "problem": sample.question,
        "response": extracted if sees == "answer" else reply,
        "reply": reply,
        "extracted": extracted,
        "length": len(sample.text),
        "row": sample.row,
    }


class JudgePrompt:
    """Values go in once, as text: nothing in a reply is ever read as a template."""

    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        try:
            self.template = environment.from_string(source)
        except TemplateError as error:
            raise UserError(f"rewards.judge.template is not a valid Jinja template: {error}.") from None
        self.variables = meta.find_undeclared_variables(environment.parse(source))
        if not self.variables & {"response", "reply", "extracted", "length"}:
            raise UserError(
                "rewards.judge.template never shows the reply. Put {{ response }} in it, with double braces."
            )

    def render(self, values: dict[str, Any], place: str = "a sample") -> str:
        try:
            return self.template.render(values)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"rewards.judge.template fails on {place}: {error}. It can use {', '.join(values)}; "
                "columns are under row, without the labels."
            ) from None
