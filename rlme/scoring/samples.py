"""Makes the samples that rewards see, with and without labels."""

from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

from rlme.answers import final_answer
from rlme.core import Problem, Sample


@dataclass(frozen=True, kw_only=True)
class _LabelledSample(Sample):
    label_columns: tuple[str, ...]


def make_sample(problem: Problem, text: str, **details: Any) -> Sample:
    return _LabelledSample(
        text=text,
        question=problem.question,
        context=problem.context,
        answer=problem.answers[0] if problem.answers else None,
        answers=problem.answers,
        row=MappingProxyType(problem.row),
        extracted=final_answer(text),
        label_columns=problem.label_columns,
        **details,
    )


def without_labels(sample: Sample) -> Sample:
    hidden = sample.label_columns if isinstance(sample, _LabelledSample) else ("answer",)
    kept = {field.name: getattr(sample, field.name) for field in fields(Sample)}
    row = MappingProxyType({column: value for column, value in sample.row.items() if column not in hidden})
    return Sample(**kept | {"answer": None, "answers": (), "row": row})
