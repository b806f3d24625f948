"""The checks that `Judge` makes of its options and its first batch.

Each raises a `UserError`, or warns, in words that say what to change. None alters a score.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Literal

from rlme import Sample, UserError

from .judge_prompt import JudgePrompt
from .question_form import is_yes_or_no

_Warn = Callable[[str], None]


def check_anchor_is_shown(anchor: float, prompts: Sequence[JudgePrompt]) -> None:
    if anchor and not any(prompt.shows_answer for prompt in prompts):
        raise UserError("rewards.judge.anchor has no effect, since the template never shows {{ answer }}. Add it.")


def check_pay_limits(enough: Literal["auto"] | float, floor: Literal["auto"] | float) -> None:
    if enough != "auto" and not 0 < enough <= 1:
        raise UserError(
            f"rewards.judge.enough cannot be {enough}. Give the P(yes) at which a reply is paid "
            "in full, such as 0.6, or auto; 1 turns the cap off."
        )
    ceiling = 1 if enough == "auto" else enough
    if floor != "auto" and not 0 <= floor < ceiling:
        raise UserError(f"rewards.judge.floor cannot be {floor}. Give 0, or a P(yes) below the judge's enough.")


def check_names_differ(prompts: Sequence[JudgePrompt]) -> None:
    names = [prompt.question.name for prompt in prompts if prompt.question.name]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"The judge has two questions called {name}. Give one another name.")


def warn_of_open_questions(prompts: Sequence[JudgePrompt], warn: _Warn) -> None:
    """Warn of each question that is scored by yes and no, but seems to ask for something else."""
    for prompt in prompts:
        expects_yes_or_no = {prompt.yes.lower(), prompt.no.lower()} == {"yes", "no"}
        if expects_yes_or_no and not is_yes_or_no(prompt.question.text):
            warn(
                f'"{prompt.question.text}" does not read as a yes/no question, and the reward is '
                'only the probability of "yes". Ask it so that yes is what you want, as in '
                '"Is the response polite?". For a grade, set rewards.judge.scale.'
            )


def warn_of_missing_numbers(samples: Sequence[Sample], warn: _Warn) -> None:
    """Warn where the judge sees only the extracted number, and most replies have none."""
    missing_share = fmean(sample.extracted is None for sample in samples)
    if missing_share > 0.5:
        warn(
            f"{missing_share:.0%} of the replies hold no number, and the judge is shown only the "
            "extracted number. For answers in words, pass --set rewards.judge.sees=reply, or ask "
            "a --question of your own."
        )
