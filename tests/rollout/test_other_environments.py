"""Other people's environments, through the adapters in examples/. They need `pip install skyrl-gym openenv`."""

import socket
import threading
import time

import pytest
from episodes import play_scripts
from helpers import ROOT

from rlme.core import Problem

pytestmark = pytest.mark.slow


def test_skyrl_gyms_gsm8k_takes_turns_and_grades_them(tiny, train, public_data):
    pytest.importorskip("skyrl_gym")
    env = f"{ROOT}/examples/skyrl_adapter.py:Gsm8kInTurns"
    problem = Problem(question="6 x 3?", row={"answer": "So it is.\n#### 18"}, label_columns=("answer",))
    late, never = play_scripts(tiny(), [["#### 17", "#### 18"], ["No idea."]], env=env, problems=[problem])
    assert (late.sample.env_reward, late.interaction.reply_count) == (pytest.approx(1 + 0.2 / 3), 2)
    assert (never.sample.env_reward, never.interaction.reply_count, never.truncated) == (0, 3, False)

    run = train(env=env, data=next((public_data / "gsm8k").glob("test*")), model=tiny(max_position_embeddings=2048))
    assert [(line["turns"], line["env_failures"]) for line in run.metrics] == [(3, 0)] * 2


def test_an_openenv_server_on_loopback_gets_a_session_for_each_episode(train, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    pytest.importorskip("openenv")
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Words(Action):
        message: str

    class Answer(Observation):
        message: str

    seeds, closed = [], []

    class PaysForLength(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()
        steps = None

        def reset(self, seed=None, **_):
            self.steps = 0
            seeds.append(seed)
            return Answer(message=f"Game {seed}.")

        def step(self, action, **_):
            self.steps += 1
            return Answer(message="Again.", reward=len(action.message), done=self.steps == 2)

        def close(self):
            closed.extend([self] * (self.steps is not None))

    server = uvicorn.Server(uvicorn.Config(create_fastapi_app(PaysForLength, Words, Answer, 64), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("OPENENV_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while not server.started:
            time.sleep(0.05)
        try:
            run = train(env=f"{ROOT}/examples/openenv_adapter.py:OpenEnv")
        finally:
            server.should_exit = True
            thread.join(20)

    for line in run.rollouts:
        replies = [message["content"] for message in line["messages"] if message["role"] == "assistant"]
        assert (len(replies), line["reward"]) == (2, len("".join(replies)))
    assert len(closed) == len(seeds) and len({line["prompt"] for line in run.rollouts}) == 4
