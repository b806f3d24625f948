"""Loads a run's tools and its environment, and tries them before any model loads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from rlme.config import Config
from rlme.core import Environment, Problem, UserError
from rlme.core.names import BARE_EPISODES, FROM_PYTHON, short_name
from rlme.data import records_task
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.planning.checks import announce_sources
from rlme.planning.python_arguments import PythonObjects
from rlme.reporting.terminal import Display
from rlme.rollout.conversation import Conversation
from rlme.rollout.playing import tried
from rlme.rollout.tools import Tool
from rlme.rollout.turn_format import TurnFormat
from rlme.rollout.world import World
from rlme.scoring import registry


@contextmanager
def open_world(
    config: Config, objects: PythonObjects, tokenizer: Tokenizer, problem: Problem, warn: Callable[[str], None]
) -> Iterator[World | None]:
    """Gives None for a run with neither. The environment is tried on `problem`."""
    if not config.is_interactive:
        yield None
        return
    functions = [Tool(_find(entry, "tool")) for entry in objects.tools or config.rollout.tools]
    with closing(World(tell_user=warn, functions=functions)) as world:
        if environment := objects.env or config.rollout.env:
            world.make_environment = _find(environment, "env")
            if not callable(world.make_environment):
                raise UserError(
                    f"The environment {config.rollout.env} is not a class. Give the class, and no instance."
                )
            _try_environment(world, config, tokenizer, problem)
        TurnFormat(Prompts([], config, tokenizer, tools=world.schemas))  # it refuses a template that cannot go on
        if world.tools and (reason := tokenizer.tool_format.plain_reason):
            warn(
                f"The chat template of {tokenizer.base_name} {reason}, so they are given in a plain format of rlme's. "
                "A model that has not learned it needs a warm start with `rlme sft`."
            )
        yield world


@contextmanager
def open_tools(config: Config, tokenizer: Tokenizer, display: Display) -> Iterator[World | None]:
    """For `rlme chat`, where a person takes the environment's part. If that has tools, one instance serves them."""
    entries = [*config.rollout.tools, config.rollout.env]
    if any(entry.startswith(FROM_PYTHON) for entry in entries):
        display.warn("This run's tools or environment were given from Python. Name any tools with --tool.")
    tools = [entry for entry in config.rollout.tools if not entry.startswith(FROM_PYTHON)]
    env = "" if config.rollout.env.startswith(FROM_PYTHON) else config.rollout.env
    announce_sources([*tools, env], display.say)

    with closing(World(tell_user=display.warn)) as world, ExitStack() as stack:
        functions = [_find(entry, "tool") for entry in tools]
        make_environment = _find(env, "env") if env else None
        if make_environment and not (isinstance(make_environment, type) and issubclass(make_environment, Environment)):
            prompts = Prompts([Problem(question="Hello")], config, tokenizer)
            owner = replace(world, make_environment=make_environment)
            session = stack.enter_context(tried(lambda: Conversation(prompts[0], owner, TurnFormat(prompts)), owner))
            if session.failure:
                display.warn(f"The environment's tools are left out, since with no row its {session.failure}.")
            elif session.environment:
                functions += session.environment.tools
        world.functions = list(map(Tool, functions))
        yield world if functions else None


def schemas_of(world: World | None) -> Sequence[Any]:
    return world.schemas if world else ()


def describe_world(world: World, prompts: Prompts) -> dict[str, str]:
    """Lines for the table that a run prints first."""
    rollout = prompts.config.rollout
    lines = {}
    if world.tools:
        form = "rlme's plain format" if prompts.tokenizer.tool_format.plain_reason else "the model's own format"
        lines["tools"] = f"{', '.join(world.tools)}, in {form}"
    if prompts.config.is_supervised:
        return lines
    if world.make_environment:
        hidden = f", which is not shown {', '.join(world.hidden_columns)}" if world.hidden_columns else ""
        lines["env"] = short_name(rollout.env) + hidden
    lines["episodes"] = (
        f"up to {rollout.max_turns} turns (rollout.max_turns) and {prompts.config.episode_tokens} tokens, "
        f"with results cut at {rollout.result_tokens}; any judge reads the earlier turns too"
    )
    if TurnFormat(prompts).rewrites_earlier_turns:
        lines["episodes"] += "; earlier turns stay as they were drawn, though the chat template would rewrite them"
    return lines


def _find(entry: Any, argument: str) -> Any:
    if not isinstance(entry, str):
        return entry
    if entry == records_task.TOOL:
        return records_task.look_up
    if entry.startswith(FROM_PYTHON):
        keyword = "tools" if argument == "tool" else argument
        raise UserError(
            f"{short_name(entry)} was given from Python. Pass `{keyword}=` again, or --{argument} file.py:NAME."
        )
    if ":" not in entry:
        raise UserError(f"--{argument} takes file.py:NAME or module:NAME, but got {entry}. Add the name.")
    return registry.find(entry)


def _try_environment(world: World, config: Config, tokenizer: Tokenizer, problem: Problem) -> None:
    """Reset one and close it. That shows its tools, whether it has a reward, and how long its first turn is."""
    prompts = Prompts([problem], config, tokenizer)
    turn_format = TurnFormat(prompts)
    with tried(lambda: Conversation(prompts[0], world, turn_format), world) as trial:
        hidden = trial.environment.hidden_columns(problem) if trial.environment else []
        if trial.failure or not trial.environment:
            raise UserError(
                f"The environment {short_name(config.rollout.env)} fails on {problem.source or 'a row'}: "
                f"{trial.failure.rstrip('.')}. {_advice(trial.failure, hidden, config)}"
            )
        world.methods = [Tool(method) for method in trial.environment.tools]
        world.has_reward = trial.environment.reward is not None
        world.hidden_columns = hidden
    first_turn = trial.prompt.problem
    world.first_prompt = (
        Prompts([first_turn], config, tokenizer, tools=world.schemas)[0] if first_turn.is_whole_turn else None
    )


def _advice(failure: str, hidden_columns: Sequence[str], config: Config) -> str:
    for column in hidden_columns:
        if repr(column) in failure:
            return f'`{column}` is a label, so it is hidden. To ask for it, put `labels = "required"` in the class.'
    if config.data.train == BARE_EPISODES:
        return "With no --data, its rows are empty. Pass --data, or mend it."
    return "Mend it."
