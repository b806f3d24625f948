"""The first piece of a judge: turns a sample and a question into the text that a judge reads.

`Question` is what a user gives to `Judge`, which makes a `JudgePrompt` of each one.
"""

import math
import re
import unicodedata
from copy import copy
from dataclasses import KW_ONLY, dataclass

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rlme import Sample, UserError

from .verdicts import Query

# The layout matters: flan-t5-base tells right from wrong best with the text first and the two
# quoted fields. The question comes last, so that a causal judge computes all before it once.
TEMPLATE = """\
{% if context %}{{ context }}

{% endif %}{% if problem %}Question: "{{ problem }}"

{% endif %}{% if answer %}The correct answer is "{{ answer }}".

{% endif %}Response: "{{ response }}"

{% if facts %}{{ facts }}

{% endif %}{{ question }} Answer {{ yes }} or {{ no }}.
"""
# A saved run's settings hold the text above, so this one is used in its place. An episode's earlier turns go before
# its last reply: inside the quotes, flan-t5-base takes a tool's words for the assistant's.
_WITH_TURNS = TEMPLATE.replace("Response:", "{% if turns %}{{ turns }}\n\n{% endif %}Response:")
_GRADE_TEMPLATE = _WITH_TURNS.replace(" Answer {{ yes }} or {{ no }}.", "")
_REPLY_MARK = "[Assistant]"  # in `Sample.transcript`
# With `shows_problem = "as_needed"`, a question that has one of these words is shown the problem.
_ABOUT_THE_PROBLEM = re.compile(
    r"correct|\b(?:right|wrong|true|accura|mistake|error|question|prompt|request|problem"
    r"|instruction|task|user|ask|relevan|topic|help|useful|complete|solv|valid|appropriate"
    r"|answer(?:s|ed)\b)",
    re.IGNORECASE,
)
# A template that uses none of these cannot tell one reply from another.
_REPLY_VARIABLES = {"response", "reply", "reasoning", "extracted", "length"}
# Unicode's categories of punctuation, of spaces and of control characters.
_BLANK_CATEGORIES = ("P", "Z", "C")


@dataclass(frozen=True)
class Question:
    """A question for a `Judge` that needs more than its text.

        Question("Is the response evasive?", yes="no", no="yes", weight=2)
        Question("Is that short enough?", facts="It has {{ length }} characters.")

    Args:
        text: What the judge is asked.
        name: What its P(yes) is logged and plotted under.
        weight: What this question counts for in the judge's sum.
        yes: The word that earns the reward. None takes the judge's `yes`.
        no: The word that does not. None takes the judge's `no`.
        facts: A Jinja template of what the program has worked out, shown before the question.
    """

    text: str
    _: KW_ONLY
    name: str = ""
    weight: float = 1.0
    yes: str | None = None
    no: str | None = None
    facts: str = ""

    # Settings are read by pydantic, which would otherwise ignore a misspelt key.
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


class JudgePrompt:
    """One question and its template, checked and compiled, ready to be filled in for any sample.

    Values go in once, as text: nothing in a reply is ever read as a template.

        prompt = JudgePrompt("Is it polite?", TEMPLATE, "yes", "no", sees="reply")
        text = prompt.render(sample, reference=None)
    """

    def __init__(
        self, question: str | Question, template: str, yes: str, no: str, sees: str, grades: bool = False
    ) -> None:
        self.question = question if isinstance(question, Question) else Question(question)
        self.yes = self.question.yes or yes
        self.no = self.question.no or no
        self.sees = sees
        self._is_built_in_template = template == TEMPLATE
        is_about_problem = _ABOUT_THE_PROBLEM.search(self.question.text)
        self.can_hide_problem = self._is_built_in_template and not is_about_problem
        self._check_question()

        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
        try:
            built_in = _GRADE_TEMPLATE if grades else _WITH_TURNS
            self._template = jinja.from_string(built_in if self._is_built_in_template else template)
            self._facts = jinja.from_string(self.question.facts)
        except TemplateError as error:
            raise UserError(f"rewards.judge.template or a question's facts is not valid Jinja: {error}.") from None

        template_variables = meta.find_undeclared_variables(jinja.parse(template))
        facts_variables = meta.find_undeclared_variables(jinja.parse(self.question.facts))
        variables = template_variables | facts_variables
        if self.question.facts and "facts" not in template_variables:
            raise UserError("A question has facts, but rewards.judge.template never shows them. Put {{ facts }} in it.")
        if not variables & _REPLY_VARIABLES:
            raise UserError(
                "rewards.judge.template never shows the reply. Put {{ response }} in it, with double braces."
            )
        self.shows_answer = "answer" in variables

    def asking(self, question: str) -> "JudgePrompt":
        """The same prompt with another question, without compiling the template again."""
        prompt = copy(self)
        prompt.question = Question(question)
        prompt.can_hide_problem = self._is_built_in_template and not _ABOUT_THE_PROBLEM.search(question)
        return prompt

    def query(self, sample: Sample, reference: str | None, shows_problem: str, source: str = "a sample") -> Query:
        return Query(self.render(sample, reference, shows_problem, source), self.yes, self.no, judged=sample.written)

    def render(
        self,
        sample: Sample,
        reference: str | None,
        shows_problem: str = "always",
        source: str = "a sample",
    ) -> str:
        """Write the text that the judge reads. `source` names the sample in an error."""
        # An anchored judge is given every label, but may show only `reference`.
        sample = sample.without_labels()
        hides_problem = self._hides_problem(sample, reference, shows_problem)
        reply = sample.reply.strip()
        extracted = sample.extracted or "none"
        turns, last_reply = _divide_episode(sample) if self._is_built_in_template else ("", sample.transcript)
        values = {
            "context": "" if hides_problem else sample.context,
            "problem": "" if hides_problem else sample.question,
            "turns": turns,
            "response": self._response(sample, last_reply.strip(), extracted),
            "reply": reply,
            "reasoning": sample.reasoning,
            "extracted": extracted,
            "length": len(sample.written),
            "row": sample.row,
            "answer": reference or "",
            "question": self.question.text,
            "yes": self.yes,
            "no": self.no,
        }
        try:
            facts = self._facts.render(values)
            return self._template.render(values, facts=facts)
        except (ArithmeticError, TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"rewards.judge.template fails on {source}: {error}. "
                f"It can use {', '.join(values)} and facts; "
                "columns are under row, without the labels."
            ) from None

    def _hides_problem(self, sample: Sample, reference: str | None, shows_problem: str) -> bool:
        if reference:
            return False
        if shows_problem == "as_needed":
            return self.can_hide_problem and not sample.context
        return shows_problem == "never"

    def _response(self, sample: Sample, reply: str, extracted: str) -> str:
        """Choose what the judge is shown in the place of `{{ response }}`."""
        if self.sees == "answer":
            return extracted
        if self.sees == "reasoning":
            reply = f"{sample.reasoning}\n\n{reply}".strip()
        return shown_reply(reply) if self._is_built_in_template else reply

    def _check_question(self) -> None:
        if not self.question.text.strip():
            raise UserError('The question for the judge is empty. Give one, such as --question "Is the reply polite?".')
        if not 0 < self.question.weight < math.inf:
            raise UserError(f'The weight of "{self.question.text}" must be above 0. To reward a no, swap yes and no.')
        if not self.yes.strip() or not self.no.strip() or self.yes.lower() == self.no.lower():
            raise UserError("rewards.judge.yes and rewards.judge.no must be two different words.")


def _divide_episode(sample: Sample) -> tuple[str, str]:
    """An episode's earlier turns, and its last reply. That is empty if it ended in a call."""
    transcript = sample.transcript
    if transcript == sample.reply:  # it has no tools and no environment
        return "", transcript
    if sample.messages[-1].get("tool_calls"):
        return transcript, ""
    turns, _, last_reply = transcript.rpartition(_REPLY_MARK)
    return turns.strip(), last_reply


def shown_reply(reply: str) -> str:
    """flan-t5 rates a pair of quotes with no word in it above an ordinary reply, and training finds that."""
    is_blank = all(unicodedata.category(character)[0] in _BLANK_CATEGORIES for character in reply)
    return "Nothing." if is_blank else reply.strip()
