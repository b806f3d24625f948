"""The built-in rewards. They use only rlme's public interface, so each is a template for one of your own."""

from .concise import Concise
from .judge import Judge
from .text_match import F1, ExactMatch
from .verifiable import Verifiable

__all__ = ["F1", "Concise", "ExactMatch", "Judge", "Verifiable"]
