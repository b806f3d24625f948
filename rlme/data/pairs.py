"""Reads a user's better and worse replies, in the layouts of TRL's preference datasets or of LLMBar.

The audit checks a judge against these pairs. A row looks like
`{"prompt": "2+2?", "chosen": "4", "rejected": "5"}`, and any of the three may be a conversation. In
LLMBar's layout it is `{"input": "2+2?", "output_1": "5", "output_2": "4", "label": 2}`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlme.config.schema import DataConfig
from rlme.core import Message, Problem, UserError
from rlme.data.cells import cell_text
from rlme.data.columns import read_options_for, to_problems
from rlme.data.conversations import read_conversation, read_transcript
from rlme.data.dataset import sample_in_order
from rlme.data.readers import Source, read_rows
from rlme.data.roles import OFF
from rlme.data.rows import Warn, plain_name

_MAX_PAIRS = 500
_SIDES = ("chosen", "rejected")
_NUMBERED_SIDES = ("output_1", "output_2")
_PROMPT_COLUMNS = ("prompt", "question", "messages")
_COLUMN_SETTINGS = ("question_column", "context_column", "system_column")


@dataclass(frozen=True)
class Pair:
    """Two replies to one problem, of which a person prefers `chosen`."""

    problem: Problem  # its question is empty where the file gives no prompt
    chosen: str
    rejected: str


class _Side(NamedTuple):
    """What a row holds under `chosen` or under `rejected`."""

    earlier_turns: list[Message]  # empty unless the cell is a conversation
    reply: str


def read_pairs(source: Source, data: DataConfig, warn: Warn) -> list[Pair]:
    """Read the distinct pairs of a source, or a random sample where there are too many.

    A pair's prompt is in a usual column, in the one that the training data's settings name, or
    inside its conversations.
    """
    options = read_options_for(data, warn, "train", *_SIDES)
    options = replace(options, known_columns={*options.known_columns, *_NUMBERED_SIDES})
    rows = read_rows(source, options)
    pairs = [_read_pair(location, _with_named_sides(location, row), data, warn) for location, row in rows]

    distinct = _without_repeats(pairs)
    repeat_count = len(pairs) - len(distinct)
    if repeat_count:
        warn(f"{repeat_count} of the {len(pairs)} pairs repeat another, and each counts once.")
    if len(distinct) > _MAX_PAIRS:
        warn(f"The audit reads {_MAX_PAIRS} of the {len(distinct)} pairs, chosen at random.")
    return sample_in_order(distinct, _MAX_PAIRS, seed=0)


def _without_repeats(pairs: list[Pair]) -> list[Pair]:
    by_texts = {}
    for pair in pairs:
        texts = (pair.problem.context, pair.problem.question, pair.chosen, pair.rejected)
        by_texts[texts] = pair
    return list(by_texts.values())


def _with_named_sides(location: str, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn a row in LLMBar's layout into one in TRL's."""
    cells = {plain_name(name): cell for name, cell in row.items()}
    if "chosen" in cells or not cells.keys() >= set(_NUMBERED_SIDES):
        return row
    label = cell_text(location, "label", cells.get("label")).strip()
    if label not in ("1", "2"):
        raise UserError(f"{location} has the `label` {label or 'nothing'}. Give 1 or 2, for the better of the outputs.")
    better, worse = _NUMBERED_SIDES if label == "1" else reversed(_NUMBERED_SIDES)
    sides = {"chosen": cells[better], "rejected": cells[worse] or ""}
    return _without_columns(row, (*_NUMBERED_SIDES, "label")) | sides


def _read_pair(location: str, row: Mapping[str, Any], data: DataConfig, warn: Warn) -> Pair:
    chosen = _read_side(location, row, "chosen")
    rejected = _read_side(location, row, "rejected")
    if not chosen.reply.strip():
        raise UserError(f"{location} has nothing under `chosen`. Put the better reply there, or remove the row.")
    if chosen.reply.strip() == rejected.reply.strip():
        raise UserError(f"{location} has the same reply under `chosen` and `rejected`. Change one, or remove the row.")

    prompt_row = _without_columns(row, _SIDES)
    if chosen.earlier_turns:
        prompt_row = _with_turns_as_prompt(location, prompt_row, chosen.earlier_turns)
    settings = _settings_for(prompt_row, data)
    (problem,) = to_problems([(location, prompt_row)], settings, warn, need_question=False)
    return Pair(problem, chosen.reply, rejected.reply)


def _read_side(location: str, row: Mapping[str, Any], side: str) -> _Side:
    column = next((name for name in row if plain_name(name) == side), None)
    if column is None or row[column] is None:
        raise UserError(
            f"{location} has no `{side}`. "
            "Give each pair a `prompt`, the better reply as `chosen` and the worse as `rejected`."
        )

    turns = read_conversation(location, row[column]) or read_transcript(row[column])
    if turns is None:
        return _Side([], cell_text(location, column, row[column]))
    if turns[-1].role != "assistant":
        raise UserError(
            f"{location} has a conversation under `{column}` that does not end with a reply. Add the reply."
        )
    return _Side(turns[:-1], cell_text(location, column, turns[-1].content))


def _without_columns(row: Mapping[str, Any], columns: tuple[str, ...]) -> dict[str, Any]:
    return {name: cell for name, cell in row.items() if plain_name(name) not in columns}


def _with_turns_as_prompt(location: str, row: dict[str, Any], turns: list[Message]) -> dict[str, Any]:
    """Make the turns before the reply the row's prompt.

    Many datasets give the prompt twice: in its column, and as the start of each conversation. So
    the column's turns are put first only where the conversation does not begin with them.
    """
    prompt_turns = read_conversation(location, row.get("prompt")) or []
    if turns[: len(prompt_turns)] != prompt_turns:
        turns = prompt_turns + turns
    messages = [turn._asdict() for turn in turns]
    return _without_columns(row, _PROMPT_COLUMNS) | {"prompt": messages}


def _settings_for(row: dict[str, Any], data: DataConfig) -> DataConfig:
    """Keep the training data's column settings only where this row has such a column."""
    present = {plain_name(name) for name in row}
    cleared = {"answer_column": "", "choices_column": OFF}  # one row cannot settle which option is right
    for setting in _COLUMN_SETTINGS:
        outer_column = getattr(data, setting).partition(".")[0]
        if plain_name(outer_column) not in present and outer_column.lower() != OFF:
            cleared[setting] = ""
    if data.question_column.lower() == OFF:  # a template words the training rows, and pairs have a prompt
        cleared["question_column"] = ""
    return data.changed(cleared)
