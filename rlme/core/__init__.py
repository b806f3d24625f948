"""The values and protocols that the parts of rlme pass to each other."""

from rlme.core.errors import RlmeError, UserError, first_line, suggest
from rlme.core.rewards import Context, Group, LanguageModel, Problem, Reward, Sample, Score, StartedReward, Turn
from rlme.core.seeds import derive_seed
from rlme.core.tokens import (
    Completion,
    Engine,
    Example,
    Lesson,
    Query,
    Request,
    Sampling,
    Tokens,
    TokenScorer,
    Trajectory,
    Weights,
)

__all__ = [
    "Completion",
    "Context",
    "Engine",
    "Example",
    "Group",
    "LanguageModel",
    "Lesson",
    "Problem",
    "Query",
    "Request",
    "Reward",
    "RlmeError",
    "Sample",
    "Sampling",
    "Score",
    "StartedReward",
    "TokenScorer",
    "Tokens",
    "Trajectory",
    "Turn",
    "UserError",
    "Weights",
    "derive_seed",
    "first_line",
    "suggest",
]
