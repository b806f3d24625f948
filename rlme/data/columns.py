"""Turns rows into problems, once `roles` has recognised what each column is for.

A caller gives `read_options_for` to `readers.read_rows`, and the rows that come back to `to_problems`.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from rlme.config.schema import DataConfig
from rlme.core import Message, Problem, UserError
from rlme.data import names as usual
from rlme.data.cells import (
    cell_at,
    cell_passages,
    cell_references,
    cell_text,
    holds_passages,
    holds_references,
    holds_text,
)
from rlme.data.conversations import divide_conversation, read_conversation, read_tools, shared_prompt
from rlme.data.multiple_choice import answers_point_at_options, with_options
from rlme.data.options import LIST_NAMES
from rlme.data.roles import OFF, RoleFinder, Roles, configured_column
from rlme.data.rows import ReadOptions, Row, Warn, plain_name
from rlme.data.templates import TurnTemplate

_MAX_LISTED_CHARACTERS = 300  # of the columns' names, in a message


def read_options_for(
    config: DataConfig, warn: Warn, split: str = "train", *required: str, template: TurnTemplate | None = None
) -> ReadOptions:
    """Tell the readers which columns to look for.

    `required` is for rows that need something other than a question, such as `chosen` and
    `rejected`. Those columns mark a header just as the question's does.
    """
    columns_by_role = {}
    known_columns = set(required)
    for role, tiers in usual.USUAL_NAMES[config.rules].items():
        columns_by_role[role] = set(chain.from_iterable(tiers))
        known_columns |= columns_by_role[role]
        configured = configured_column(config, role)
        if configured and configured.lower() != OFF:
            columns_by_role[role] = {plain_name(configured), plain_name(configured.partition(".")[0])}
            known_columns |= columns_by_role[role]
    question_columns = columns_by_role["question"]

    if config.rules > 1:
        known_columns.update(LIST_NAMES, usual.PREFERENCES)
        if not config.question_column:
            question_columns.update(usual.NAMES_BESIDE_OPTIONS["question"], usual.PREFERENCES[:1])
            known_columns |= question_columns
        if template and not template.needs_question:
            template_columns = set(map(plain_name, template.columns))
            known_columns |= template_columns
            question_columns &= template_columns
    return ReadOptions(
        known_columns,
        question_columns | set(required),
        warn,
        split,
        required_columns=required or ("question",),
        is_question_named=bool(config.question_column),
        rules=config.rules,
    )


def to_problems(
    rows: Sequence[Row],
    config: DataConfig,
    warn: Warn,
    *,
    need_question: bool = True,
    template: TurnTemplate | None = None,
    reserved: Sequence[str] = (),
    for_environment: bool = False,
) -> list[Problem]:
    """Make a problem of each row.

    Without `need_question` the rows are only for rewards to read. A row may then lack a question,
    and a column that is not text plays no role. The `reserved` columns play none either.
    Rows `for_environment` may lack a question too, since the environment can give one.
    """
    if not rows:
        return []
    is_sure_to_ask = need_question and not (for_environment and (not template or template.needs_question))
    roles = RoleFinder(rows, config, warn).find(template, need_question=is_sure_to_ask, reserved=reserved)
    if for_environment and not roles.candidates["question"] and not roles.is_worded_by_template:
        need_question = False
    if need_question and not (roles.candidates["question"] or roles.preferences or roles.is_worded_by_template):
        raise _no_question(rows[0][0], roles.names)

    reader = _RowReader(roles, config, template, need_question, may_be_blank=for_environment)
    problems = [reader.read(location, row) for location, row in rows]

    if roles.options and not (roles.options.is_sure or answers_point_at_options(problems, roles.options)):
        roles.options = None
    reader.column_uses.update(roles.by_column(template))
    if any(problem.tools for problem in problems):
        reader.column_uses["tools"] = "tools"
    if roles.options:
        are_shown = bool(template and template.columns.intersection(roles.options.names))
        problems = with_options(problems, roles.options, config, warn, are_shown=are_shown)
    elif need_question and not config.choices_column and config.rules > 1:
        _warn_of_unread_options(problems[0], warn)
    return problems


def _warn_of_unread_options(problem: Problem, warn: Warn) -> None:
    for column, use in problem.column_uses.items():
        if not use and plain_name(column) in LIST_NAMES and problem.row.get(column):
            warn(f"`{column}` is left out of the prompts. If it holds options, make it a list, or part them with `|`.")


def _no_question(location: str, names: list[str]) -> UserError:
    listed = ", ".join(map(str, names))[:_MAX_LISTED_CHARACTERS] or "none"
    return UserError(
        f"{location} has no question: its columns are {listed}. "
        "Call one `question`, name it with --set data.question_column=NAME, "
        "or word it with --set prompt.template='... {{ row.NAME }} ...'."
    )


class _RowReader:
    """Makes a problem of each row of one source."""

    def __init__(
        self, roles: Roles, config: DataConfig, template: TurnTemplate | None, need_question: bool, may_be_blank: bool
    ) -> None:
        self._may_be_blank = may_be_blank
        self._roles = roles
        self._rules = config.rules
        self._template = template
        self._need_question = need_question
        self._has_answers = config.answer_column.lower() != OFF
        self._labels = roles.labels(config.rules, template)
        self._candidates = {role: columns for role, columns in roles.candidates.items() if columns}
        if template and template.columns.intersection(roles.candidates.get("input", ())):
            del self._candidates["input"]  # the template gives it its place
        self._reply_columns = set()
        if config.rules > 1:
            self._reply_columns = {name for name in roles.candidates["answer"] if plain_name(name) in usual.REPLIES}
        self.column_uses: dict[str, str] = {}  # every problem shares it

    def read(self, location: str, row: Mapping[str, Any]) -> Problem:
        names = {}  # this row's column for each role
        cells = {}
        for role, candidates in self._candidates.items():
            names[role] = _first_present(candidates, row)
            cells[role] = cell_at(row, names[role])
        question_column = names.get("question")

        history: list[Message] = []
        tool_turns: list[Message] = []
        opening = ""
        ends_in_reference = self._ends_in_reference(question_column)
        if turns := self._read_turns(location, row, cells.get("question")):
            history, cells["question"], tool_turns, last_reply = divide_conversation(location, turns)
            if not ends_in_reference and last_reply.tool_calls:
                raise UserError(f"{location} ends with a tool call. Add its result, or call the column `messages`.")
            if not ends_in_reference:
                opening = last_reply.content
            elif last_reply.content and self._has_answers:
                cells.setdefault("answer", last_reply.content)
        if names.get("answer") in self._reply_columns and (turns := read_conversation(location, cells["answer"])):
            cells["answer"] = turns[-1].content
        if not self._need_question:
            cells = _readable_cells(cells)

        question = cell_text(location, question_column, cells.get("question"), "question")
        context = cell_passages(location, names.get("context"), cells.get("context"))
        system = cell_text(location, names.get("system"), cells.get("system"), "system")
        if self._template and self._roles.is_worded_by_template:
            question_column = "prompt.template"
            question = cell_text(location, question_column, self._template.render(location, "", context, row))
            context = "" if context in question else context
        if self._need_question and not self._may_be_blank and not question.strip():
            raise UserError(f"{location} has nothing under `{question_column}`. Fill it in, or remove the row.")
        if "input" in cells and (text := cell_passages(location, names["input"], cells["input"])).strip():
            question = f"{question}\n\n{text}"

        return Problem(
            question=question,
            context=context,
            history=_full_history(location, question_column, system, history),
            tool_turns=_checked_turns(location, question_column, tool_turns),
            ends_in_reference=ends_in_reference,
            tools=read_tools(row.get("tools")) if self._rules > 2 else (),
            opening=cell_text(location, question_column, opening),
            answers=self._read_answers(location, names, cells),
            row=row,
            label_columns=self._labels,
            column_uses=self.column_uses,
            is_whole_turn=self._roles.is_worded_by_template,
            source=location,
        )

    def _read_turns(self, location: str, row: Mapping[str, Any], question_cell: Any) -> list[Message] | None:
        if self._roles.preferences:
            return shared_prompt(location, *(row.get(side) for side in self._roles.preferences))
        return read_conversation(location, question_cell)

    def _ends_in_reference(self, column: str | None) -> bool:
        name = plain_name(column)
        if self._rules == 1:
            return name in ("messages", "conversations")
        return self._roles.ends_in_reference or name in usual.WHOLE_CONVERSATIONS

    def _read_answers(self, location: str, names: dict[str, str], cells: dict[str, Any]) -> tuple[str, ...]:
        column = names.get("answer")
        if (
            column == "reward_model"
            and isinstance(cell := cells["answer"], dict)
            and "ground_truth" in cell
            and not holds_references(cell)
        ):
            return ()  # verl's ground truth may be any structure, which only its own reward function can read
        is_reply = column in self._reply_columns or (column is None and self._rules > 1)
        answers = cell_references(location, column, cells.get("answer"), self._rules, is_reply=is_reply)

        if alternatives := cells.get("alternatives"):
            if isinstance(alternatives, str) and not alternatives.startswith("["):
                alternatives = alternatives.split(";")
            answers += cell_references(location, names["alternatives"], alternatives, self._rules)
            answers = tuple(dict.fromkeys(answers))
        return answers


def _first_present(candidates: list[str], row: Mapping[str, Any]) -> str:
    """Pick the likeliest candidate that this row has, or else the likeliest of all."""
    for name in candidates:
        if name in row:
            return name
    return candidates[0]


def _readable_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Leave out the cells whose shape does not suit their role."""
    readable = {}
    for role, cell in cells.items():
        if role in ("answer", "alternatives"):
            suits_role = holds_references(cell)
        elif role in ("context", "input"):
            suits_role = holds_passages(cell)
        else:
            suits_role = holds_text(cell)
        if suits_role:
            readable[role] = cell
    return readable


def _full_history(location: str, column: str | None, system: str, turns: list[Message]) -> tuple[Message, ...]:
    """Put the row's system turn before the earlier turns, unless they open with one."""
    opens_with_system = bool(turns) and turns[0].role == "system"
    if system and not opens_with_system:
        turns = [Message("system", system), *turns]
    return _checked_turns(location, column, turns)


def _checked_turns(location: str, column: str | None, turns: list[Message]) -> tuple[Message, ...]:
    return tuple(turn._replace(content=cell_text(location, column, turn.content)) for turn in turns)
