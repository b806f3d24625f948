"""The settings that `rlme eval` and `rlme chat` take over from a run, so that its model is tried as it was trained."""

from pathlib import Path
from typing import Any

from rlme.config import Config, Flags, resolve
from rlme.core.names import FROM_PYTHON, ON_TASK
from rlme.store.folder import RunFolder
from rlme.store.saved_weights import SavedWeights

# These shape a reply or grade it. A run's cluster, and the rewards that it trained on, do neither.
_INHERITED_SECTIONS = ("model", "data", "prompt", "eval", "judging", "rewards")
_INHERITED_OF_ROLLOUT = (
    "max_tokens", "stop", "tools", "env", "max_turns", "result_tokens", "episode_tokens", "episodes_at_once",
    "tool_timeout",
)  # fmt: skip
_JUDGES = ("judge", "rubric", "reward_model")  # those that score a reply alone


def model_to_open(name: str, saved: SavedWeights | None) -> str:
    """The model that an engine must open. A run's adapters stay apart from it, as in training."""
    if not saved:
        return name
    return saved.config.model.name if saved.config.model.lora_rank else str(saved.folder)


def eval_config(flags: Flags, template: SavedWeights | None, lora_rank: int, *, with_columns: bool = True) -> Config:
    """The flags on top of the `template` run's settings. Without its columns, the usual names apply."""
    inherited = _inherited_settings(template, flags, with_columns) if template else None
    config = resolve(flags, inherited)
    measure = "auto" if config.eval.measure == "none" else config.eval.measure
    return config.changed({"model.lora_rank": lora_rank, "model.gpu_needed": "", "eval.measure": measure})


def with_rows_system_turn(config: Config, run: RunFolder) -> Config:
    """Where every training row had one and the same system turn, that is the run's own."""
    return config.changed({"prompt.system": run.info.get("system_turn") or config.prompt.system})


def trained_rewards_to_read(template: SavedWeights) -> list[str]:
    """The judges and on_task, if the run trained on them and reading them is safe.

    It is not safe if it would run the run's own code or call its endpoints, as it may be someone else's.
    """
    config = _trained_config(template)
    trained = {name.removeprefix(FROM_PYTHON) for name in config.reward}
    if "concise" in trained:
        trained.add(str(config.rewards.get("concise", {}).get("reward", "judge")))

    names = []
    for name in (*_JUDGES, ON_TASK):
        options = config.rewards.get(name, {})
        borrowed_model = config.rewards.get("judge", {}).get("model") if name == "rubric" else None
        calls_endpoint = "://" in str(options.get("model", borrowed_model))
        if name in trained and not _may_name_code(options) and not calls_endpoint:
            names.append(name)
    return names


def _inherited_settings(template: SavedWeights, flags: Flags, with_columns: bool) -> dict[str, Any]:
    trained = _trained_config(template).changed({"model.dtype": "auto"}).model_dump()
    settings = {section: trained[section] for section in _INHERITED_SECTIONS}
    settings["judging"] |= {"request_limit": 0, "token_limit": 0}
    settings["rollout"] = {key: trained["rollout"][key] for key in _INHERITED_OF_ROLLOUT}
    if Path(flags.values["model.name"]).resolve() != Path(trained["model"]["name"]).resolve():
        settings["model"]["quantize"] = "none"  # only the model that the run began with was quantized

    monitors = flags.values.get("monitor.rewards") or []
    asked_for = {trained["eval"]["measure"], *([monitors] if isinstance(monitors, str) else monitors)}
    settings["rewards"] = {}
    for name, options in trained["rewards"].items():
        if name in asked_for or not _may_name_code(options):
            settings["rewards"][name] = options

    if not with_columns:
        about_columns = ("_column", "answer_form")
        settings["data"] = {key: value for key, value in settings["data"].items() if not key.endswith(about_columns)}
    return settings


def _trained_config(saved: SavedWeights) -> Config:
    """The run's settings, with the options of any reward objects from Python, which run.json holds."""
    config = saved.config
    python_options = saved.run.info.get("python_options") or {}
    rewards = dict(config.rewards)
    for name in _JUDGES:
        if name in python_options:
            rewards[name] = rewards.get(name, {}) | python_options[name]
    wrapped_reward = python_options.get("concise", {}).get("reward")
    if isinstance(wrapped_reward, str):  # the name of a function, say
        rewards["concise"] = rewards.get("concise", {}) | {"reward": wrapped_reward}
    return config.changed({"rewards": rewards})


def _may_name_code(options: dict[str, Any]) -> bool:
    """Whether a reward's section points at another reward, which could be `file.py:object`."""
    return "use" in options or "reward" in options
