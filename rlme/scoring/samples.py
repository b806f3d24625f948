"""Makes the samples that rewards see."""

from types import MappingProxyType
from typing import Any

from rlme.answers import final_answer
from rlme.core import Problem, Sample


def make_sample(problem: Problem, text: str, **details: Any) -> Sample:
    earlier = [f"{role}: {content}" for role, content in problem.history if role != "system"]
    return Sample(
        text=text,
        question=problem.question,
        context="\n".join([*earlier, problem.context]).strip("\n") if earlier else problem.context,
        answer=problem.answers[0] if problem.answers else None,
        answers=problem.answers,
        row=MappingProxyType(problem.row),
        extracted=final_answer(text),
        _label_columns=problem.label_columns,
        **details,
    )
