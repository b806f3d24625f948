"""The text that a judge reads."""

import math
import re
import unicodedata
from dataclasses import KW_ONLY, dataclass

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rlme import Sample, UserError

# The layout matters: flan-t5-base tells right from wrong best with the text first and the two quoted fields.
# The question comes last, so that a causal judge computes all before it once.
TEMPLATE = """\
{% if context %}{{ context }}

{% endif %}{% if problem %}Question: "{{ problem }}"

{% endif %}{% if answer %}The correct answer is "{{ answer }}".

{% endif %}Response: "{{ response }}"

{% if facts %}{{ facts }}

{% endif %}{{ question }} Answer {{ yes }} or {{ no }}.
"""
# For `shows_problem = "as_needed"`, which keeps the prompt where the question has one of these words.
_ABOUT_THE_PROBLEM = re.compile(
    r"correct|\b(?:right|wrong|true|accura|mistake|error|question|prompt|request|problem|instruction|task|user|ask"
    r"|relevan|topic|help|useful|complete|solv|valid|appropriate|answer(?:s|ed)\b)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Question:
    """A question for a judge. `yes` is the reply that earns the reward; where it is None, it is the judge's own."""

    text: str
    _: KW_ONLY
    weight: float = 1.0
    yes: str | None = None
    no: str | None = None
    facts: str = ""  # a template of what the program has worked out, shown before the question

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


class JudgePrompt:
    """Values go in once, as text: nothing in a reply is ever read as a template."""

    def __init__(self, question: str | Question, template: str, yes: str, no: str, sees: str) -> None:
        self.question = question if isinstance(question, Question) else Question(question)
        self.yes, self.no, self.sees = self.question.yes or yes, self.question.no or no, sees
        self._is_our_template = template == TEMPLATE
        self.hides_by_keyword = self._is_our_template and not _ABOUT_THE_PROBLEM.search(self.question.text)
        if not self.question.text.strip():
            raise UserError('The question for the judge is empty. Give one, such as --question "Is the reply polite?".')
        if not 0 < self.question.weight < math.inf:
            raise UserError(f'The weight of "{self.question.text}" must be above 0. To reward a no, swap yes and no.')
        if not self.yes.strip() or not self.no.strip() or self.yes.lower() == self.no.lower():
            raise UserError("rewards.judge.yes and rewards.judge.no must be two different words.")
        environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        sources = (template, self.question.facts)
        try:
            self._template, self._facts = map(environment.from_string, sources)
        except TemplateError as error:
            raise UserError(f"rewards.judge.template or a question's facts is not valid Jinja: {error}.") from None
        shown, in_facts = (meta.find_undeclared_variables(environment.parse(source)) for source in sources)
        if self.question.facts and "facts" not in shown:
            raise UserError("A question has facts, but rewards.judge.template never shows them. Put {{ facts }} in it.")
        if not (shown | in_facts) & {"response", "reply", "extracted", "length"}:
            raise UserError(
                "rewards.judge.template never shows the reply. Put {{ response }} in it, with double braces."
            )
        self.shows_answer = "answer" in shown | in_facts

    def render(
        self, sample: Sample, reference: str | None, shows_problem: str = "always", place: str = "a sample"
    ) -> str:
        sample = sample.without_labels()  # an anchored judge is given them all, and shows only `reference`
        reply, extracted = sample.text.strip(), sample.extracted or "none"
        is_spared = shows_problem == "as_needed" and self.hides_by_keyword and not sample.context
        is_alone = (shows_problem == "never" or is_spared) and not reference
        # flan-t5 rates a pair of quotes with no word in it above an ordinary reply, and training finds that.
        is_blank = self._is_our_template and all(unicodedata.category(own)[0] in "PZC" for own in reply)
        values = {
            "context": "" if is_alone else sample.context,
            "problem": "" if is_alone else sample.question,
            "response": extracted if self.sees == "answer" else "Nothing." if is_blank else reply,
            "reply": reply,
            "extracted": extracted,
            "length": len(sample.text),
            "row": sample.row,
            "answer": reference or "",
            "question": self.question.text,
            "yes": self.yes,
            "no": self.no,
        }
        try:
            return self._template.render(values, facts=self._facts.render(values))
        except (ArithmeticError, TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"rewards.judge.template fails on {place}: {error}. It can use {', '.join(values)} and facts; "
                "columns are under row, without the labels."
            ) from None
