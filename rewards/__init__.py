"""The built-in rewards, which ship as `rlme.rewards`.

They use only rlme's public interface, so each is a template for one of your own. A run takes one
as an object, or by the name that pyproject.toml gives it under the entry points `rlme.rewards`:

    rlme.train(reward=Verifiable(require_box=True), data="my.jsonl")
    rlme train --reward verifiable --set rewards.verifiable.require_box=true --data my.jsonl

To write a reward that                  start from
    looks at one reply at a time        format_only.py
    reads a column of the row           json_form.py
    needs the labels                    text_match.py
    compares the replies of a group     majority_vote.py
    reads the run's settings            overlong.py
    keeps state in checkpoints          coin.py
    wraps another reward                concise.py
    asks a language model               rubric.py, and panel.py for the pieces of a judge
    asks a classifier                   reward_model.py
"""

from .code_tests import Code
from .coin import Random
from .concise import Concise
from .env import Env
from .format_only import FormatOnly
from .json_form import JsonSchema
from .judge import Judge
from .judge_prompt import Question
from .majority_vote import MajorityVote
from .on_task import OnTask
from .overlong import Overlong
from .pairwise import Pairwise
from .reward_model import RewardModel
from .rubric import Rubric
from .text_match import F1, ExactMatch
from .verifiable import Verifiable

__all__ = [
    "F1",
    "Code",
    "Concise",
    "Env",
    "ExactMatch",
    "FormatOnly",
    "JsonSchema",
    "Judge",
    "MajorityVote",
    "OnTask",
    "Overlong",
    "Pairwise",
    "Question",
    "Random",
    "RewardModel",
    "Rubric",
    "Verifiable",
]
