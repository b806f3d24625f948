"""Recognises the question, the context and the answer among a row's columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlme.answers import reference_answer
from rlme.config.schema import DataConfig
from rlme.core import Problem, UserError, suggest
from rlme.data.readers import Row

_USUAL_NAMES = {
    "question": ("question", "prompt", "problem", "instruction", "query"),
    "context": ("context", "passage"),
    "answer": ("answer", "answers", "ground_truth", "reference", "solution", "target", "label"),
}
# These give the answer away even where another column is taken as the answer.
_LABEL_NAMES = {*_USUAL_NAMES["answer"], "plausible_answers", "reward_model", "extra_info"}


def to_problems(rows: Sequence[Row], config: DataConfig, *, need_question: bool = True) -> list[Problem]:
    """Without `need_question` the rows are only for rewards to read, and a column that is not text plays no role."""
    names = list(dict.fromkeys(str(name) for _, row in rows for name in row))
    question, context, answer = (_find(role, getattr(config, f"{role}_column"), names) for role in _USUAL_NAMES)
    if question is None and need_question:
        raise UserError(
            f"{rows[0][0]} has no question: its columns are {', '.join(names) or 'none'}. "
            "Call one `question`, or name it with --set data.question_column=NAME."
        )
    labels = tuple(name for name in names if name == answer or name.strip().lower() in _LABEL_NAMES)
    problems = []
    for place, row in rows:
        cells = row if need_question else {name: cell for name, cell in row.items() if _is_text(cell, name == answer)}
        problem = Problem(
            question=cell_text(place, cells, question),
            context=cell_text(place, cells, context),
            answers=_references(place, answer, cells[answer]) if answer in cells and answer else (),
            row=row,
            label_columns=labels,
            source=place,
        )
        if need_question and not problem.question.strip():
            raise UserError(f"{place} has nothing under `{question}`. Fill it in, or remove the row.")
        problems.append(problem)
    return problems


def cell_text(place: str, row: Mapping[str, Any], column: str | None) -> str:
    value = row.get(column) if column else None
    if isinstance(value, list | dict):
        raise UserError(f"{place} has a {type(value).__name__} under `{column}`. Put plain text there.")
    text = "" if value is None or value != value else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(
            f"{place} has half of a surrogate pair under `{column}`. Mend or remove that character."
        ) from None
    return text


def _is_text(cell: Any, is_answer: bool) -> bool:
    if is_answer and isinstance(cell, list):
        return all(_is_text(entry, True) for entry in cell)
    return not isinstance(cell, list | dict) or (is_answer and "text" in cell)


def _find(role: str, chosen: str, names: list[str]) -> str | None:
    by_usual_spelling = {name.strip().lower(): name for name in reversed(names)}
    if not chosen:
        return next((by_usual_spelling[name] for name in _USUAL_NAMES[role] if name in by_usual_spelling), None)
    if chosen in names:
        return chosen
    raise UserError(f"data.{role}_column is {chosen!r}, but the data has no such column. {suggest(chosen, names)}")


def _references(place: str, column: str, value: Any) -> tuple[str, ...]:
    """One reference, a list of accepted ones, or either of SQuAD's two forms."""
    if isinstance(value, dict) and "text" in value:
        return _references(place, column, value["text"])
    if isinstance(value, list):
        return tuple(dict.fromkeys(text for entry in value for text in _references(place, column, entry)))
    text = reference_answer(cell_text(place, {column: value}, column))
    return (text,) if text else ()
