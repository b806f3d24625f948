"""Refuses mistakes in the settings before anything slow is imported."""

from rlme.config import Config
from rlme.scoring import registry


def check_reward_settings(config: Config) -> None:
    """Of the installed plugins only: a reward from a file or from Python is checked when it starts."""
    plugins, named = registry.plugin_names(), [*config.reward, *config.monitor.rewards]
    for name in named:
        if ":" not in name and name not in plugins and "use" not in config.rewards.get(name, {}):
            registry.find(name)
    for name, options in config.rewards.items():
        if name in plugins and "use" not in options:
            registry.check_options(name, registry.find(name), options)
