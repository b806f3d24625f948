"""What happens inside an episode: tools, environments, limits and faults. The policy follows a script."""

import asyncio
import datetime
import enum
import os
import random
import signal
import sqlite3
import sys
import threading
import time
from typing import Literal

import numpy
import pytest
from episodes import add, call, play_scripts, scripted_sampler

import rlme
from rlme.core import Problem
from rlme.rollout.tools import Tool

LABELLED = Problem(question="How many?", answers=("7",), row={"level": 2, "answer": "7"}, label_columns=("answer",))


@pytest.fixture
def model(tiny):
    return tiny(max_position_embeddings=2048)


def results_of(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def test_drawn_ids_are_only_appended_to_and_only_they_are_masked_in(model):
    with scripted_sampler(model, [], tools=[add]) as (sampler, prompts):
        one_by_one = tuple(token for letter in call("add", a=1, b=2) for token in sampler.tokenizer.encode(letter))
        assert one_by_one != sampler.tokenizer.encode(call("add", a=1, b=2))
        sampler.engine.scripts = [[(*one_by_one, 0), call("add", a=3, b="4"), "7"]]
        [[episode]] = sampler.generate([prompts[0]], [[0]])
        [turns] = sampler.engine.seen.values()

    assert all(episode.tokens[: len(turn.tokens)] == turn.tokens for turn in turns)
    assert len({turn.seed for turn in turns}) == 3
    assert episode.sample.tokens == (
        *one_by_one,
        0,
        *sampler.tokenizer.encode(f"{call('add', a=3, b='4')}<|end|>7<|end|>"),
    )
    assert len(episode.logprobs) == sum(episode.mask)
    assert (results_of(episode), episode.sample.text, episode.truncated) == (["3", "7"], "7", False)
    assert episode.sample.written == f"{call('add', a=1, b=2)}\n{call('add', a=3, b='4')}\n7"
    assert episode.sample.messages[1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}


def test_the_model_is_told_of_each_fault_and_goes_on(model):
    spun = []

    def act(how: Literal["raise", "exit", "wait", "spin"]) -> str:
        """Misbehave."""
        if how == "wait":
            threading.Event().wait(30)
        while how == "spin":
            spun[:] = [time.monotonic()]
        return sys.exit(3) if how == "exit" else str(1 / 0)

    async def later(hangs: bool) -> dict:
        """Answer in time, or not."""
        await asyncio.sleep(30 * hangs)
        return {"é": None}

    cases = {
        '<tool_call>{"name": "add", "arguments": {"a": 1,</tool_call>': ("malformed_call", "not valid JSON"),
        '<tool_call>{"arguments": {}}</tool_call>': ("malformed_call", "names no tool"),
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}': ("malformed_call", "JSON cannot"),
        call("__init__"): ("unknown_tool", "Choose from: add, act, later"),
        call("add", a=1): ("bad_arguments", "b is missing"),
        call("add", a=1, b=2, c=3): ("bad_arguments", "no argument c"),
        call("add", a=1, b="two"): ("bad_arguments", "valid integer"),
        call("act", how="raise"): ("tool_error", "ZeroDivisionError"),
        call("act", how="exit"): ("tool_error", "SystemExit"),
        call("act", how="wait"): ("tool_timeout", "within 1 seconds"),
        call("act", how="spin"): ("tool_timeout", "within 1 seconds"),
        call("later", hangs=True): ("tool_timeout", "within 1 seconds"),
    }
    scripts = [[text, call("later", hangs=False), "Done."] for text in cases]
    episodes = play_scripts(model, scripts, {"rollout.tool_timeout": 1}, tools=[add, act, later])

    for episode, (fault, words) in zip(episodes, cases.values(), strict=True):
        told, next_result = results_of(episode)
        assert told.startswith("Error: ") and words in told
        assert (episode.interaction.faults, next_result, episode.sample.text) == ((fault,), '{"é": null}', "Done.")
    time.sleep(0.1)
    last_spin = spun[0]
    time.sleep(0.1)
    assert spun == [last_spin]


def test_a_huge_result_is_cut_with_a_mark(model):
    def dump() -> str:
        """Print it all."""
        return "user" * 10**7

    [episode] = play_scripts(model, [[call("dump"), "Done."]], {"rollout.result_tokens": 5}, tools=[dump])
    assert results_of(episode) == ["user" * 5 + "\n[The rest is cut off.]"]
    [episode] = play_scripts(model, [[call("dump"), "Done."]], {"rollout.result_tokens": 5000}, tools=[dump])
    assert len(episode.tokens) < 2048 and episode.sample.text == "Done."


@pytest.mark.parametrize(
    "limit", [{"rollout.max_turns": 3}, {"rollout.episode_tokens": 300}, {"rollout.max_turns": 99}]
)
def test_an_episode_that_reaches_a_limit_is_truncated_and_ends_in_a_reply(model, limit):
    [episode] = play_scripts(model, [[call("add", a=1, b=2)]], limit, tools=[add])
    assert episode.truncated and episode.mask[-1] and episode.messages[-1].role == "assistant"
    assert episode.interaction.reply_count <= limit.get("rollout.max_turns", 8)
    assert len(episode.mask) - episode.mask.index(True) <= limit.get("rollout.episode_tokens", 4096)
    assert len(episode.tokens) <= 2048


class Counter(rlme.Environment):
    """It ends at the reply "stop", and crashes where a reply or the row says so."""

    opened, closed = [], []

    def reset(self, row):
        self.opened.append(self)
        self.database = sqlite3.connect(":memory:")  # which only the thread that made it may use
        self.replies = []
        assert not row.get("breaks"), "it broke"
        return f"Your number is {self.seed}."

    def step(self, reply):
        self.database.execute("select 1")
        self.replies.append(reply)
        if reply == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        if reply in ("hang", "interrupt"):
            threading.Event().wait(30)
        return {"go": "Go on.", "stop": None, "number": 7, "bad reward": None}[reply]

    async def reward(self):
        assert self.replies[-1] != "bad reward"
        return len(self.replies)

    def close(self):
        self.closed.append(self)


@pytest.fixture
def counter():
    Counter.opened.clear()
    Counter.closed.clear()
    yield Counter
    assert sorted(map(id, Counter.closed)) == sorted(map(id, Counter.opened)) != []


def test_an_environment_that_crashes_fails_only_its_own_episode(model, counter):
    scripts = [["go", "<think>Hm.</think>stop"], ["go"], ["go", "crash"], ["hang"], ["number"], ["bad reward"]]
    warnings = []
    settings = {"rollout.tool_timeout": 1, "rollout.max_turns": 3}
    ended, endless, *failed = play_scripts(model, scripts, settings, env=counter, warnings=warnings)

    assert [(one.sample.env_reward, one.truncated) for one in (ended, endless)] == [(2, False), (3, True)]
    assert ended.sample.question.startswith("Your number is") and ended.sample.environment.replies == ["go", "stop"]
    reasons = ["step raised KeyError", "step did not finish within 1", "step returned 7", "reward raised"]
    assert all(one.interaction.failure.startswith(reason) for one, reason in zip(failed, reasons, strict=True))
    assert len(warnings) == 2


def test_a_failed_reset_is_refused_at_the_start_and_counted_later(model, counter):
    problems = [Problem(question="Play."), Problem(question="Play.", row={"breaks": True}, source="line 2")]
    with scripted_sampler(model, [["stop"]], env=counter, problems=problems) as (sampler, prompts):
        [good], [bad] = sampler.greedy(list(prompts))
    assert (good.interaction.failure, bad.interaction.failure) == ("", "reset raised AssertionError: it broke")
    with pytest.raises(rlme.UserError, match="Counter fails on line 2: reset raised"):
        play_scripts(model, [["stop"]], env=counter, problems=problems[1:])


def test_ctrl_c_closes_every_environment(model, counter, request):
    old_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, old_handler))
    with pytest.raises(KeyboardInterrupt):
        play_scripts(model, [["go"], ["hang"], ["go", "interrupt"], ["stop"]], env=counter)
    assert len(counter.closed) == 5  # one was only tried


class TrlGame:
    def reset(self, **kwargs):
        time.sleep(0.001)
        self.secret = (random.random(), numpy.random.rand())
        self.is_won = False
        return " Guess."

    def guess(self, row: int) -> str:
        """Make a guess.

        Args:
            row: Where.
        """
        self.is_won = row == 3
        return "Right." if self.is_won else "Wrong."

    def get_reward(self):
        return float(self.is_won)

    def _helper(self):
        pass


def test_a_class_for_trl_works_as_it_is(model):
    won, lost = play_scripts(model, [[call("guess", row=3), "Done."], [call("guess", row=1), "Done."]], env=TrlGame)
    assert [(results_of(one), one.sample.env_reward) for one in (won, lost)] == [(["Right."], 1), (["Wrong."], 0)]
    assert won.messages[0].content == "How many? Guess." and "Make a guess." in won.prompt and "reset" not in won.prompt


@pytest.mark.parametrize("kind", ["seed", "global"])
def test_a_group_has_one_start_which_differs_by_group_and_step_and_repeats(model, kind):
    class Seeded(rlme.Environment):
        def reset(self, row):
            self.secret = self.seed

    def secrets(step, at_once):
        settings = {"rollout.samples": 3, "rollout.episodes_at_once": at_once}
        with scripted_sampler(model, [["Done."]], settings, env=Seeded if kind == "seed" else TrlGame) as (
            sampler,
            prompts,
        ):
            state = random.getstate()
            groups = sampler.sample_groups([prompts[0]] * 2, (step,))
            assert random.getstate() == state
        return [{episode.sample.environment.secret for episode in group} for group in groups]

    first, second = secrets(1, 256), secrets(2, 256)
    assert [len(group) for group in first] == [1, 1] and len(set.union(*first, *second)) == 4
    assert secrets(1, 2) == first


def test_starts_that_cannot_be_seeded_are_warned_of(model):
    class Unseeded(rlme.Environment):
        def reset(self, row):
            return os.urandom(8).hex()

    warnings = []
    play_scripts(model, [["a"], ["b"]], env=Unseeded, warnings=warnings)
    assert ["began with different first turns" in warning for warning in warnings] == [True]


def test_an_environment_gets_labels_only_where_it_asks(model):
    class Blind(rlme.Environment):
        def reset(self, row):
            self.got = dict(row)

    class Asks(Blind):
        labels = "required"

    class BlindTrl:
        def reset(self, **kwargs):
            self.got = kwargs

    class ByParameter:
        def reset(self, level, answer):
            self.got = {"level": level, "answer": answer}

    class ByKey:
        def reset(self, **kwargs):
            self.got = {"level": kwargs["level"], "answer": kwargs.get("answer")}

    class Forgets(rlme.Environment):
        def reset(self, row):
            return row["answer"]

    def got(env):
        return play_scripts(model, [["7"]], env=env, problems=[LABELLED])[0].sample.environment.got

    assert [got(env) for env in (Blind, BlindTrl)] == [{"level": 2}] * 2
    assert [got(env) for env in (Asks, ByParameter, ByKey)] == [LABELLED.row] * 3
    with pytest.raises(rlme.UserError, match=r'`answer` is a label.*labels = "required"'):
        got(Forgets)


def test_one_slow_episode_holds_no_other_up(model):
    others_done = threading.Event()

    def work(kind: str) -> str:
        """The slow one ends only once another episode has taken all its turns."""
        if kind == "last":
            others_done.set()
        return str(kind != "slow" or others_done.wait(20))

    quick = [call("work", kind="quick")] * 4 + [call("work", kind="last"), "Done."]
    slow, _ = play_scripts(model, [[call("work", kind="slow"), "Done."], quick], tools=[work])
    assert results_of(slow) == ["True"]


def test_a_tools_schema_is_that_of_transformers_and_a_plain_docstring_will_do():
    from transformers.utils import get_json_schema

    def search(words: list[str], limit: int = 3) -> str:
        """Search the notes."""

    assert Tool(add).schema == get_json_schema(add)
    parameters = Tool(search).schema["function"]["parameters"]
    assert (parameters["properties"]["words"]["items"], parameters["required"]) == ({"type": "string"}, ["words"])
    assert Tool(search).check({"words": '["a", 1]', "limit": "2"}) == {"words": ["a", "1"], "limit": 2}


def test_a_schema_shows_what_the_check_will_take():
    class Unit(enum.Enum):
        METRE = "m"

    def convert(unit: Unit, day: datetime.date, to: str) -> str:
        """Convert.

        Args:
            unit: From.
            day: When.
            to: To (choices: ["km", "mi"])
        """

    tool = Tool(convert)
    shown = tool.schema["function"]["parameters"]["properties"]
    assert (shown["unit"]["enum"], shown["day"]["type"]) == (["m"], "string")
    assert tool.check({"unit": "m", "day": "2020-01-01", "to": "km"})["unit"] is Unit.METRE
    with pytest.raises(ValueError, match="to must be one of"):
        tool.check({"unit": "m", "day": "2020-01-01", "to": "ft"})


def test_a_result_that_cannot_be_written_and_async_code_that_blocks_cost_only_their_own_calls(model):
    async def act(blocks: bool) -> int:
        """Misbehave."""
        threading.Event().wait(30 * blocks)
        return 7

    def power() -> int:
        """Too many digits for `str`."""
        return 2**20000

    warnings = []
    script = [call("act", blocks=True), call("act", blocks=False), call("power"), "Done."]
    [episode] = play_scripts(model, [script], {"rollout.tool_timeout": 1}, tools=[act, power], warnings=warnings)
    assert (episode.interaction.faults, results_of(episode)[1]) == (("tool_timeout", "tool_error"), "7")
    assert "blocked all the others" in warnings[-1]


def test_one_slow_reset_holds_no_other_episode_up(model):
    has_stepped = threading.Event()

    class Slow(rlme.Environment):
        def reset(self, row):
            return str(not row or has_stepped.wait(20))

        def step(self, reply):
            has_stepped.set()

    problems = [Problem(question="Quick."), Problem(question="Slow.", row={"is_slow": True})]
    with scripted_sampler(model, [["Done."]], env=Slow, problems=problems) as (sampler, prompts):
        assert [episode.sample.question for (episode,) in sampler.greedy(list(prompts))] == ["True", "True"]


def test_a_class_for_trl_gets_its_prompt_and_its_last_turns_calls(model):
    class WithPrompt(TrlGame):
        def reset(self, prompt, **kwargs):
            self.prompt = prompt

    [episode] = play_scripts(model, [[call("guess", row=3)]], {"rollout.max_turns": 1}, env=WithPrompt)
    assert (episode.sample.environment.prompt[-1]["content"], episode.sample.env_reward) == ("How many?", 1)
