"""The values and protocols that the parts of rlme pass to each other. Begin with episodes.py."""

from rlme.core.environment import Environment
from rlme.core.episodes import Episode, EpisodeScore, Problem, ScoredGroup, TrainSequence, make_sample
from rlme.core.errors import RlmeError, UserError, first_line, suggest
from rlme.core.messages import Interaction, Message, ToolCall, ToolSchema
from rlme.core.rewards import BaseReward, Classifier, Context, Group, LanguageModel, Sample, Score, StartedReward
from rlme.core.seeds import derive_seed
from rlme.core.tokens import Completion, Engine, LogprobQuery, Progress, Request, Sampling, Tokens, Turn, Weights

__all__ = [
    "BaseReward",
    "Classifier",
    "Completion",
    "Context",
    "Engine",
    "Environment",
    "Episode",
    "EpisodeScore",
    "Group",
    "Interaction",
    "LanguageModel",
    "LogprobQuery",
    "Message",
    "Problem",
    "Progress",
    "Request",
    "RlmeError",
    "Sample",
    "Sampling",
    "Score",
    "ScoredGroup",
    "StartedReward",
    "Tokens",
    "ToolCall",
    "ToolSchema",
    "TrainSequence",
    "Turn",
    "UserError",
    "Weights",
    "derive_seed",
    "first_line",
    "make_sample",
    "suggest",
]
