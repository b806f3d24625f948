"""The defaults that come with `--question`, which means "do this, and otherwise stay as good as you were"."""

from typing import Any

from rlme.config.schema import Config
from rlme.core.names import ON_TASK, short_name

ON_TASK_WEIGHT = 1.0
KL = 0.1


def protective_defaults(config: Config) -> dict[str, Any]:
    """They go beneath the setup, so that any layer can change them."""
    defaults: dict[str, Any] = {"rewards": {"judge": {"enough": "auto"}}}
    if config.looped.credit == "last":  # credit over loops has no KL term
        defaults["learner"] = {"kl": KL}
    return defaults


def with_on_task(config: Config) -> Config:
    if ON_TASK in map(short_name, config.reward):
        return config
    return config.changed({"reward": config.reward | {ON_TASK: ON_TASK_WEIGHT}})


def trains_on_judge(config: Config) -> bool:
    """Directly, as a copy or inside `concise`. Otherwise a question is only for a monitor."""

    def leads_to_judge(name: str) -> bool:
        options = config.rewards.get(short_name(name), {})
        used = options.get("use", short_name(name))
        inner = options.get("reward", "judge") if used == "concise" else used
        return bool(inner == "judge")

    return any(map(leads_to_judge, config.reward))
