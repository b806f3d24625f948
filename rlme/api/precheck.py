"""Refuses mistakes in the settings before anything slow is imported."""

from rlme.config import Config
from rlme.core.names import FROM_PYTHON, plugin_names
from rlme.scoring import registry


def notices(config: Config) -> list[str]:
    """What settings, which may be someone else's, are about to run."""
    inner = [options.get(key) for options in config.rewards.values() for key in ("use", "reward")]
    named = (*config.reward, *config.monitor.rewards, config.eval.measure, *config.log.to, *inner)
    names = [name for name in named if isinstance(name, str) and not name.startswith(FROM_PYTHON)]
    code = {name.rpartition(":")[0] for name in names if ":" in name}
    return [f"Running the code in {source}, which the settings name." for source in sorted(code)]


def check_reward_settings(config: Config) -> None:
    """Of the installed plugins only: a reward from a file or from Python is checked when it starts."""
    plugins, named = plugin_names(), [*config.reward, *config.monitor.rewards]
    for name in named:
        if ":" not in name and name not in plugins and "use" not in config.rewards.get(name, {}):
            registry.find(name)
    for name, options in config.rewards.items():
        if name in plugins and "use" not in options:
            registry.check_options(name, registry.find(name), options)
