"""What the policy can act on in a run: the user's tools, and their environment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlme.core import ToolSchema, UserError
from rlme.data.prompts import Prompt
from rlme.rollout.tools import Tool
from rlme.rollout.user_code import EventLoop


@dataclass(kw_only=True)
class World:
    """planning/world.py makes it, and tries it before any model loads."""

    tell_user: Callable[[str], None]
    functions: Sequence[Tool] = ()
    make_environment: Callable[[], Any] | None = None
    methods: Sequence[Tool] = ()  # the tools of an environment that was written for TRL
    has_reward: bool = False
    hidden_columns: Sequence[str] = ()  # the labels that the environment does not get
    first_prompt: Prompt | None = None  # as the environment made it of the first row, if it makes them
    draws_global_random: bool = False  # its `reset` has been seen to
    loop: EventLoop = field(default_factory=EventLoop)
    _warned_topics: set[str] = field(default_factory=set)

    @property
    def tools(self) -> dict[str, Tool]:
        tools = {}
        for tool in (*self.functions, *self.methods):
            if tool.name in tools:
                raise UserError(f"Two tools are called {tool.name}. Rename one, or give it only once.")
            tools[tool.name] = tool
        return tools

    @property
    def schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self.tools.values()]

    @property
    def prompt_tokens(self) -> int:
        return len(self.first_prompt.tokens) if self.first_prompt else 0

    def warn(self, message: str, topic: str) -> None:
        """Only the first warning on each topic is shown."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            self.tell_user(message)

    def close(self) -> None:
        self.loop.close()
