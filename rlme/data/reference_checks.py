"""Warns of signs that a source's prompts or columns were misread, or that its references cannot be trained on."""

import re
from collections.abc import Sequence
from itertools import chain

from rlme.answers import is_checkable
from rlme.core import Problem
from rlme.core.text import one_line
from rlme.data.dataset import indices_by_dataset
from rlme.data.prompts import Prompts
from rlme.data.rows import Warn, plain_name
from rlme.data.templates import TurnTemplate

_MAX_QUOTED_CHARACTERS = 60
_JSON_OPENINGS = ('{"', "{'", "[{")
# The template's variable that brings a column of each use into the prompt.
_VARIABLE_OF_USE = {"context": "context", "input": "question", "choices": "question"}
# How the usual chat templates begin a turn. The data may have been made for another model than this.
_TURN_MARKER = re.compile(
    r"<\|(?:im_start|start_header_id|user|assistant)\|>|<start_of_turn>|\[INST\]|<｜(?:User|Assistant)｜>"
)


def warn_of_doubtful_rows(sides: Sequence[Prompts], warn: Warn) -> None:
    """`sides` are counted together: a run's training and held-out prompts, say."""
    for prompts in sides:
        _warn_if_templated(prompts, warn)
    for prompts in sides:
        for first_row, *_ in indices_by_dataset(prompts.problems).values():
            _warn_of_columns(prompts.problems[first_row], TurnTemplate(prompts.config.prompt.template), warn)
    if not sides[0].config.is_supervised:  # it imitates replies, and checks none
        if not sides[0].config.rollout.env:  # which makes the prompts differ
            _warn_of_conflicts(sides, warn)
        _warn_of_uncheckable(sides, warn)


def _warn_if_templated(prompts: Prompts, warn: Warn) -> None:
    """Rows that hold a chat template already would get a second one, and their own broken up."""
    if prompts.config.prompt.verbatim:
        return
    templated = []
    for problem in prompts.problems:
        text = f"{problem.context}\n{problem.question}"
        if marker := prompts.tokenizer.find_control_token(text) or _find_turn_marker(text):
            templated.append((problem.source, marker))
    if templated:
        source, marker = templated[0]
        warn(
            f"{len(templated)} of {len(prompts)} rows seem to hold a chat template already ({source} has "
            f"{marker}). They are read as a user's plain words, with this model's control tokens broken "
            "up. To give the prompts to the model as they are, pass --set prompt.verbatim=true."
        )


def _find_turn_marker(text: str) -> str:
    match = _TURN_MARKER.search(text)
    return match[0] if match else ""


def _warn_of_columns(problem: Problem, template: TurnTemplate, warn: Warn) -> None:
    unshown: dict[str, str] = {}  # a column for each variable that is missing
    for column, use in problem.column_uses.items():
        variable = _VARIABLE_OF_USE.get(use, "")
        is_in_question = variable == "question" and problem.is_whole_turn
        if variable and not (variable in template.variables or column in template.columns or is_in_question):
            unshown.setdefault(variable, column)
        if use == "answer" and column in template.columns:
            warn(
                f"prompt.template shows `{column}`, which is also the reference. "
                "If it is a part of the problem and not its answer, pass --set data.answer_column=none."
            )
        if use == "answer" and plain_name(column) == "answers_spans":
            warn(f"Any one span under `{column}` counts as right, even where a question asks for several.")
    for variable, column in unshown.items():
        warn(f"prompt.template has no {{{{ {variable} }}}}, so the model is not shown `{column}`.")


def _warn_of_conflicts(sides: Sequence[Prompts], warn: Warn) -> None:
    """Equal prompts with different references mostly mean that a part of the problem was left out."""
    first_with_prompt: dict[int, Problem] = {}  # by hash, since there may be millions
    conflicts = []
    for problem, user_turn in chain.from_iterable(zip(side.problems, side.user_turns, strict=True) for side in sides):
        if not problem.answers:
            continue
        first = first_with_prompt.setdefault(
            hash((problem.history, problem.tool_turns, user_turn, problem.opening)), problem
        )
        if first.answers != problem.answers and _folded(first).isdisjoint(_folded(problem)):
            conflicts.append((first, problem))
    if conflicts:
        first, other = conflicts[0]
        warn(
            f"{len(conflicts)} of {sum(map(len, sides))} rows repeat another's prompt with a different reference "
            f"({first.source} has {_quoted(first)}, and {other.source} has {_quoted(other)}). "
            "If a column that tells them apart is unused, name it with --set data.context_column=NAME."
        )


def _warn_of_uncheckable(sides: Sequence[Prompts], warn: Warn) -> None:
    labelled = [problem for side in sides for problem in side.problems if problem.answers]
    uncheckable = [problem for problem in labelled if not _can_be_checked(problem)]
    if uncheckable:
        warn(
            f"The verifier cannot check {len(uncheckable)} of {len(labelled)} references, which are proofs, prose or "
            f"placeholders ({uncheckable[0].source} has {_quoted(uncheckable[0])}), so a right reply will count as "
            "wrong. Remove those rows, or use a reward that can read them, such as judge."
        )


def _can_be_checked(problem: Problem) -> bool:
    """A reference in JSON, such as a list of constraints, is meant for a reward of one's own."""
    return any(is_checkable(answer) and not answer.startswith(_JSON_OPENINGS) for answer in problem.answers)


def _folded(problem: Problem) -> set[str]:
    return {answer.casefold() for answer in problem.answers}


def _quoted(problem: Problem) -> str:
    return f"`{one_line(problem.answers[0], _MAX_QUOTED_CHARACTERS)}`"
