"""The built-in rewards. They use only rlme's public interface, so each is a template for one of your own."""

from .coin import Random
from .concise import Concise
from .format_only import FormatOnly
from .judge import Judge
from .judge_prompt import Question
from .majority_vote import MajorityVote
from .on_task import OnTask
from .overlong import Overlong
from .text_match import F1, ExactMatch
from .verifiable import Verifiable

__all__ = [
    "F1",
    "Concise",
    "ExactMatch",
    "FormatOnly",
    "Judge",
    "MajorityVote",
    "OnTask",
    "Overlong",
    "Question",
    "Random",
    "Verifiable",
]
