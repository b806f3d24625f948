"""Plays one episode of several turns. Begin at `Conversation.play`.

It is a generator, so that many can be in progress at once. Where it has to wait, it yields what it
waits for: a `Turn` for the engine, or a `Call` of the user's code. scheduler.py sends the outcome back.
"""

import json
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from rlme.answers.reasoning import split_reasoning
from rlme.core import Completion, Episode, Interaction, Message, ToolCall, Turn, UserError, derive_seed, first_line
from rlme.core.messages import Fault
from rlme.data.prompts import Prompt
from rlme.rollout.environments import OwnKind, adapt
from rlme.rollout.tools import result_text
from rlme.rollout.turn_format import ReadReply, TurnFormat
from rlme.rollout.user_code import Call, EpisodeThread, Overdue
from rlme.rollout.world import World

Result = TypeVar("Result")
Waiting = Generator[Turn | Call, Any, Result]

_FEWEST_RESULT_TOKENS = 32


class Crashed(Exception):
    """The environment failed, which is not the policy's doing."""


class Conversation:
    """One episode in progress. Call `begin_reset`, `play` and `close`, in that order, and then read `episode`."""

    def __init__(self, prompt: Prompt, world: World, turn_format: TurnFormat, *, group: int = 0, seed: int = 0) -> None:
        """`seed` is for the policy's draws. The environment's comes with the prompt, so a group has only one."""
        self.prompt = prompt
        self.group = group
        self.start_seed = prompt.start_seed % 2**31  # as numpy and most games want it
        self.failure = ""
        self.environment: OwnKind | None = None
        self.reset_call: Call | None = None
        self._world = world
        self._format = turn_format
        self._settings = turn_format.prompts.config.rollout
        self._seed = seed
        self.thread = EpisodeThread(world.loop, self._settings.tool_timeout)

        self._tokens: list[int] = []  # after the prompt
        self._mask: list[bool] = []
        self.turns: list[Message] = []
        self._replies: list[tuple[Completion, ReadReply]] = []
        self._faults: list[Fault] = []
        self._has_ended = False  # by itself, and not at a limit
        self._env_reward: Any = None
        self._is_closed = False
        self._max_length = 0

    def begin_reset(self) -> None:
        """Begin to make and reset the environment, on the episode's thread."""

        def make_and_reset(make_environment: Callable[[], Any]) -> Any:
            self.environment = adapt(make_environment())
            return self.environment.reset(self.prompt, self.start_seed)

        if self._world.make_environment:
            self.reset_call = self.thread.begin(partial(make_and_reset, self._world.make_environment))

    def finish_reset(self) -> Waiting[None]:
        """Wait for that, unless it has been waited for. The environment may give the user's first turn."""
        call, self.reset_call = self.reset_call, None
        if not call:
            return
        try:
            observation = self._result_of("reset", (yield call))
            assert self.environment
            if observation is not None:
                rows_own = [message.content for message in self.prompt.messages if message.role == "user"][-1]
                first_turn = self.environment.first_turn(rows_own, _checked(observation, "reset"))
                self.prompt = self._format.prompts.with_user_turn(self.prompt, first_turn)
            elif not self.prompt.problem.question:
                raise Crashed("reset returned None, and the row has no prompt of its own")
        except Crashed as error:
            self.failure = str(error)

    def play(self, max_length: int) -> Waiting[None]:
        """Take turns until the policy or the environment ends the episode, or a limit does."""
        yield from self.finish_reset()
        self._max_length = min(max_length, len(self.prompt.tokens) + self._format.prompts.config.episode_tokens)
        if self._room < 1:
            self.failure = f"its first turn makes a prompt of {len(self.prompt.tokens)} tokens, which leaves no room"
        if self.failure:
            return
        try:
            yield from self._take_turns()
            if self.environment and self.environment.reward:
                self._env_reward = yield from self._ask_environment("reward", self.environment.reward)
        except Crashed as error:
            self.failure = str(error)

    def close(self) -> Waiting[None]:
        """Only the first call closes the environment."""
        if self._is_closed and self.thread.last_call and not self.thread.last_call.done():
            yield self.thread.last_call  # an interrupt came while it was closing
        close = self.environment.close if self.environment and not self._is_closed else None
        self._is_closed = True
        try:
            if close:
                yield from self._ask_environment("close", close)
        except Crashed as error:
            self._world.warn(f"The environment could not be closed: {error}.", "close")
        finally:
            self.thread.end()

    def _take_turns(self) -> Waiting[None]:
        for number in range(1, self._settings.max_turns + 1):
            completion, reply = yield from self._draw_reply(number)
            is_last = number == self._settings.max_turns or self._room < 1

            if reply.error or reply.message.tool_calls:
                # The policy would never see the last turn's results, but an environment may be changed by its calls.
                if is_last and not (reply.error or self._world.methods):
                    return
                answers = yield from self._run_calls(reply)
                if is_last:
                    return
            else:
                answers = yield from self._step_environment(reply)
                self._has_ended = not answers
                if self._has_ended or is_last:
                    return

            # Half of the room stays, so that one long result does not end the episode.
            share = max(self._room // (2 * len(answers)), _FEWEST_RESULT_TOKENS)
            limit = min(self._settings.result_tokens, share)
            answers = [answer._replace(content=self._format.cut(answer.content, limit)) for answer in answers]
            tokens = self._format.between(completion, answers)
            if len(tokens) >= self._room:
                return
            self.turns += answers
            self._tokens += tokens
            self._mask += [False] * len(tokens)

    def _draw_reply(self, number: int) -> Waiting[tuple[Completion, ReadReply]]:
        seed = self._seed if number == 1 else derive_seed("turn", self._seed, number)
        max_tokens = min(self._settings.max_tokens, self._room)
        completion = yield Turn(self.group, (*self.prompt.tokens, *self._tokens), seed, max_tokens)
        reply = self._format.read(completion, self.prompt, self._world.schemas)

        self._replies.append((completion, reply))
        self.turns.append(reply.message)
        self._tokens += completion.tokens
        self._mask += [True] * len(completion.tokens)
        return completion, reply

    def _run_calls(self, reply: ReadReply) -> Waiting[list[Message]]:
        """A reply's calls run in order, since one may depend on what another did."""
        if reply.error:
            told = self._fault("malformed_call", f"the call cannot be read, since {reply.error}")
            return [Message("tool", told, name=next(iter(self._world.tools)))]
        results = []
        for call in reply.message.tool_calls:
            results.append(Message("tool", (yield from self._run_call(call)), name=call.name))
        return results

    def _run_call(self, call: ToolCall) -> Waiting[str]:
        tool = self._world.tools.get(call.name)
        if not tool:
            return self._fault("unknown_tool", f"there is no such tool. Choose from: {', '.join(self._world.tools)}")
        try:
            arguments = tool.check(json.loads(call.arguments))
        except ValueError as mistake:
            return self._fault("bad_arguments", f"{tool.name} cannot be called so: {mistake}")

        owner = self.environment.instance if self.environment and tool in self._world.methods else None
        outcome = yield self.thread.begin(tool.bound(arguments, owner))
        if isinstance(outcome.exception(), Overdue):
            self._world.warn(
                f"The tool {tool.name} did not answer in time (rollout.tool_timeout).", f"{tool.name} hung"
            )
            return self._fault("tool_timeout", f"{tool.name} did not answer within {self.thread.timeout:g} seconds")
        try:
            return result_text(outcome.result())
        except Exception as error:  # its own, or that of a result which cannot be written
            self._world.warn(f"The tool {tool.name} raised {first_line(error):.200}. The model is told so.", tool.name)
            return self._fault("tool_error", f"{tool.name} raised {type(error).__name__}: {error}")

    def _fault(self, fault: Fault, explanation: str) -> str:
        self._faults.append(fault)
        return f"Error: {explanation.rstrip('.')}."

    def _step_environment(self, reply: ReadReply) -> Waiting[list[Message]]:
        """The user's next turn, if there is one."""
        if not self.environment or not self.environment.step:
            return []
        words = split_reasoning(reply.text, starts_inside=self.prompt.ends_in_reasoning).reply
        observation = yield from self._ask_environment("step", partial(self.environment.step, words))
        return [] if observation is None else [Message("user", _checked(observation, "step"))]

    def _ask_environment(self, name: str, function: Callable[[], Any]) -> Waiting[Any]:
        return self._result_of(name, (yield self.thread.begin(function)))

    def _result_of(self, name: str, outcome: Call) -> Any:
        if isinstance(error := outcome.exception(), Overdue):
            raise Crashed(f"{name} did not finish within {self.thread.timeout:g} seconds (rollout.tool_timeout)")
        if isinstance(error, UserError):
            raise Crashed(str(error))
        if error:
            raise Crashed(f"{name} raised {first_line(error)}")
        return outcome.result()

    @property
    def _room(self) -> int:
        return self._max_length - len(self.prompt.tokens) - len(self._tokens)

    @property
    def episode(self) -> Episode:
        last_completion = self._replies[-1][0] if self._replies else Completion((), (), "stop")
        turns = tuple(self.turns) or (Message("assistant", ""),)
        interaction = Interaction(
            turns=turns,
            written="\n".join(reply.text for _, reply in self._replies),
            last_reply_tokens=len(last_completion.tokens),
            faults=tuple(self._faults),
            failure=self.failure,
            environment=self.environment.instance if self.environment else None,
            env_reward=self._env_reward,
        )
        return Episode(
            problem=self.prompt.problem,
            prompt=self.prompt.text,
            opening=self.prompt.opening,
            messages=self.prompt.messages + turns,
            tokens=(*self.prompt.tokens, *self._tokens),
            mask=(False,) * len(self.prompt.tokens) + tuple(self._mask),
            logprobs=tuple(logprob for completion, _ in self._replies for logprob in completion.logprobs),
            truncated=not self.failure and (not self._has_ended or last_completion.finish == "length"),
            interaction=interaction,
            starts_in_reasoning=self.prompt.ends_in_reasoning,
        )


def _checked(observation: Any, method: str) -> str:
    if not isinstance(observation, str):
        raise Crashed(f"{method} returned {observation!r:.60}, where it must return text or None")
    return observation.encode(errors="replace").decode()
