"""Starts all the rewards of a run: those that it trains on, and those that only measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlme.config import Config, Flags
from rlme.config.question import trains_on
from rlme.core import Problem, UserError
from rlme.core.names import ENV_REWARD, ON_TASK
from rlme.monitor.audit.calibration import open_choices
from rlme.planning.checks import SECOND_JUDGE, refuse_unused_judge
from rlme.planning.python_arguments import PythonObjects
from rlme.reporting.terminal import Display
from rlme.rollout.world import World
from rlme.scoring.checked import CheckedReward
from rlme.scoring.context import RewardContext
from rlme.scoring.handles import POLICY_NAMES
from rlme.scoring.held_out_reward import HeldOutReward
from rlme.scoring.measures import Measure, start_accuracy, start_monitors
from rlme.scoring.weighted import WeightedRewards


@dataclass(frozen=True, kw_only=True)
class RunRewards:
    context: RewardContext
    trained: WeightedRewards
    judges: list[CheckedReward]  # the trained rewards that ask a model, which the audit examines
    has_live_judge: bool  # one of them asks the policy as it trains
    accuracy: Measure
    monitors: dict[str, Measure]
    held_out: HeldOutReward  # the trained reward, as evaluation reads it
    has_open_choices: bool  # some judge has an option that is left to the audit
    options: dict[str, dict[str, Any]]  # the `rewards` settings, with the defaults written in


def reward_context(config: Config, problems: Sequence[Problem], engine_length: int, display: Display) -> RewardContext:
    # With LoRA the engine still holds the initial model, so a frozen `self` needs no second copy.
    on_policy_engine = POLICY_NAMES if config.model.lora_rank else ("live",)
    return RewardContext(config, problems, display.warn, engine_length=engine_length, on_policy_engine=on_policy_engine)


def start_rewards(
    context: RewardContext,
    flags: Flags,
    objects: PythonObjects,
    problems: Sequence[Problem],
    held_out: Sequence[Problem],
    world: World | None,
    *,
    trains: bool,
) -> RunRewards:
    """The order here must not change: a checkpoint lists the rewards' states in it."""
    config = context.config
    trained = WeightedRewards(context, objects.rewards or list(config.reward.items()), problems)
    # Noted now, before a monitor can add a judge of its own.
    judges = list(context.judges)
    has_live_judge = "live" in context.handles
    if not flags.is_shared:
        refuse_unused_judge(flags, context)

    accuracy = start_accuracy(context, [*problems, *held_out])
    monitor_rewards = list(objects.monitors or config.monitor.rewards)
    if config.monitor.judge:
        monitor_rewards.append(SECOND_JUDGE)
    # Beside a judge, the environment's own reward is the best witness of gaming that there is.
    if world and world.has_reward and held_out and ENV_REWARD not in [*monitor_rewards, *trained.names]:
        monitor_rewards.append(ENV_REWARD)
    monitors = start_monitors(context, monitor_rewards, held_out)
    check_env_reward(context, world)

    options = dict(context.resolved_options)  # before on_task starts, where it only measures
    on_task = _start_on_task(trained, judges, held_out) if trains else None
    held_out_reward = HeldOutReward(trained, on_task)
    context.check_all_options()
    return RunRewards(
        context=context,
        trained=trained,
        judges=judges,
        has_live_judge=has_live_judge,
        accuracy=accuracy,
        monitors=monitors,
        held_out=held_out_reward,
        has_open_choices=any(map(open_choices, context.judges)),
        options=options,
    )


def check_env_reward(context: RewardContext, world: World | None) -> None:
    if not any(reward.name == ENV_REWARD for reward in context.started) or (world and world.has_reward):
        return
    if not context.config.rollout.env:
        raise UserError("The reward env is an environment's own. Pass --env file.py:Class, or choose another reward.")
    raise UserError("The environment has no `reward` method. Write one, or pass a --question or another --reward.")


def with_second_judge(config: Config) -> Config:
    """`monitor.judge` is short for a copy of the trained judge that has another model, and sees no references."""
    if not config.monitor.judge:
        return config
    trained_kinds = [kind for kind in ("judge", "rubric", "pairwise") if trains_on(config, [kind])]
    kind = trained_kinds[0] if trained_kinds else "judge"
    copy = {"use": kind, "anchor": 0.0} if kind == "judge" else {"use": kind}
    options = {**copy, **config.rewards.get(SECOND_JUDGE, {}), "model": config.monitor.judge}
    return config.changed({"rewards": config.rewards | {SECOND_JUDGE: options}})


def asks_own_question(judge: CheckedReward) -> bool:
    """Whether it is asked a user's question, and not the default one about correctness."""
    return bool(getattr(judge.reward, "own_question", ""))


def _start_on_task(
    trained: WeightedRewards, judges: Sequence[CheckedReward], held_out: Sequence[Problem]
) -> CheckedReward | None:
    """The reward that tells whether held-out replies fit their prompts, if that is to be measured."""
    if trained.on_task:
        return trained.on_task.reward
    is_wanted = trained.context.config.eval.on_task
    if is_wanted == "auto":  # on a question of correctness, labels show the same at no cost
        has_labels = any(problem.answers for problem in held_out)
        is_wanted = any(map(asks_own_question, judges)) or not has_labels
        is_wanted &= not trained.context.config.rollout.env  # a move in a game need not fit its prompt
    return trained.context.reward(ON_TASK) if is_wanted and len(held_out) > 1 else None
