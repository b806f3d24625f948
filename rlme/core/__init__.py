"""The values and protocols that the parts of rlme pass to each other. Begin with episodes.py."""

from rlme.core.episodes import Episode, EpisodeScore, Message, Problem, ScoredGroup, TrainSequence, make_sample
from rlme.core.errors import RlmeError, UserError, first_line, suggest
from rlme.core.rewards import BaseReward, Classifier, Context, Group, LanguageModel, Sample, Score, StartedReward
from rlme.core.seeds import derive_seed
from rlme.core.tokens import Completion, Engine, LogprobQuery, Request, Sampling, Tokens, Weights

__all__ = [
    "BaseReward",
    "Classifier",
    "Completion",
    "Context",
    "Engine",
    "Episode",
    "EpisodeScore",
    "Group",
    "LanguageModel",
    "LogprobQuery",
    "Message",
    "Problem",
    "Request",
    "RlmeError",
    "Sample",
    "Sampling",
    "Score",
    "ScoredGroup",
    "StartedReward",
    "Tokens",
    "TrainSequence",
    "UserError",
    "Weights",
    "derive_seed",
    "first_line",
    "make_sample",
    "suggest",
]
