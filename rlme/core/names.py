"""How the settings name rewards and other plugins, and which setting each flag stands for."""

from collections import Counter
from collections.abc import Iterable
from importlib.metadata import entry_points

# The entry-point groups in pyproject.toml. Only the first is open to other packages.
REWARD_GROUP = "rlme.rewards"
METHOD_GROUP = "rlme.methods"
ARCHITECTURE_GROUP = "rlme.architectures"

# In saved settings, this prefix marks a reward or rows that Python passed as an object.
FROM_PYTHON = "python:"
# This prefix marks data or a model that rlme makes itself.
BUILTIN = "builtin:"
# The reward that keeps replies about their prompts. It is a guard: not a judge, and not a goal.
ON_TASK = "on_task"
# The reward that an environment gives itself.
ENV_REWARD = "env"
# Rows with no prompt, for an environment that makes its own.
BARE_EPISODES = "builtin:episodes"

# A flag or an argument that is not here, such as --steps, has its setting's own name.
SETTING_OF_FLAG = {
    "model": "model.name",
    "judge": "rewards.judge.model",
    "question": "rewards.judge.question",
    "rubric": "rewards.rubric.criteria",
    "tools": "rollout.tools",
    "env": "rollout.env",
    "data": "data.train",
    "eval_data": "data.eval",
    "pairs": "audit.pairs",
    "engine": "rollout.engine",
    "workers": "rollout.workers",
    "learners": "learner.workers",
    "address": "cluster.address",
    "monitor": "monitor.rewards",
    "monitor_judge": "monitor.judge",
    "stop_on_alarm": "monitor.stop",
    "log_to": "log.to",
    "ray": "cluster.ray",
    "batch_size": "rollout.prompts",
    "system": "prompt.system",
    "temperature": "rollout.temperature",
    "max_tokens": "rollout.max_tokens",
}


def installed_rewards() -> set[str]:
    """The names of the built-in rewards, and of those that other installed packages add."""
    return set(entry_points(group=REWARD_GROUP).names)


def short_name(name: str) -> str:
    """The name under which a reward is configured and logged: `polite` for `my_file.py:polite`."""
    return name.rpartition(":")[2]


def unique_names(names: Iterable[str]) -> list[str]:
    """Number any name that repeats: `judge, judge` becomes `judge, judge_2`."""
    uses: Counter[str] = Counter()
    numbered = []
    for name in names:
        uses[name] += 1
        numbered.append(name if uses[name] == 1 else f"{name}_{uses[name]}")
    return numbered
