"""Validated settings, and the layers that they come from."""

from rlme.config.layers import Flags, general_config, resolve, to_toml
from rlme.config.schema import Config, LearnerConfig

__all__ = ["Config", "Flags", "LearnerConfig", "general_config", "resolve", "to_toml"]
