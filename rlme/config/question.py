"""What follows in the settings when a user asks a question of their own.

`--question` means "do this, and otherwise stay as good as you were". So it turns on three
protections: a cap on the judge's pay, the reward `on_task`, and a KL term. It also undoes whatever
was chosen for the question that it replaces.
"""

from collections.abc import Collection, Mapping
from typing import Any

from rlme.config.schema import Config
from rlme.config.tables import Table, lookup, with_value
from rlme.core.names import ON_TASK, short_name

QUESTION = "rewards.judge.question"
ON_TASK_WEIGHT = 1.0
KL_WEIGHT = 0.1


def protective_defaults(config: Config) -> Table:
    """The cap and the KL term. They go beneath the setup, so that any layer can change them."""
    defaults: Table = {"rewards": {"judge": {"enough": "auto"}}}
    if all(method.allows_kl for method in config.active_methods):
        defaults["learner"] = {"kl": KL_WEIGHT}
    return defaults


def with_on_task(config: Config) -> Config:
    if any(short_name(name) == ON_TASK for name in config.reward):
        return config
    return config.changed({"reward": config.reward | {ON_TASK: ON_TASK_WEIGHT}})


def trains_on(config: Config, kinds: Collection[str]) -> bool:
    """Whether a trained reward is one of these kinds of judge. If none is, a question is only for a monitor."""
    for name in map(short_name, config.reward):
        options = config.rewards.get(name, {})
        reward = options.get("use", name)  # a section may be a copy of another reward
        if reward == "concise":
            reward = options.get("reward", "judge")  # the reward that it wraps
        if reward in kinds:
            return True
    return False


def forget_old_question(settings: Table, layer: Table) -> Table:
    """Undo what `settings` chose for their judge and question, where the next layer replaces those."""
    replaces_question = _replaces(layer, settings, QUESTION)
    replaces_judge = _replaces(layer, settings, "rewards.judge.model")
    if lookup(settings, QUESTION) and (replaces_question or replaces_judge):
        settings = _reopen_audits_choices(settings)
    if lookup(layer, QUESTION) and lookup(settings, "rewards.judge.sees"):
        settings = with_value(settings, "rewards.judge.sees", "reply")
    return settings


def inherit_options(original: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a reward's copy. What a judge `sees` does not carry over to another question."""
    inherited = dict(original)
    if "question" in overrides:
        inherited.pop("sees", None)
    return inherited | dict(overrides)


def _replaces(layer: Table, settings: Table, key: str) -> bool:
    return lookup(layer, key) not in (None, lookup(settings, key))


def _reopen_audits_choices(settings: Table) -> Table:
    """A run's config.toml holds what its audit measured. For another judge it is measured again."""
    judge = settings["rewards"]["judge"]
    if judge.get("shows_problem") in ("always", "never"):
        settings = with_value(settings, "rewards.judge.shows_problem", "auto")
    if judge.get("enough", 1) != 1:
        settings = with_value(settings, "rewards.judge.enough", "auto")
        settings = with_value(settings, "rewards.judge.floor", "auto")
    return settings
