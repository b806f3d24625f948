import json
import math
import os
import sys
from dataclasses import dataclass, field
from functools import cache

import pytest
from families import save_family
from helpers import SHARED_DATA
from servers import KEY, scripted_server
from tiny import save_model

import rlme
from rlme.cli import main
from rlme.data.lookup_task import lookup_rows
from rlme.scoring.context import RewardContext

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that it makes


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3", **changes)` is the folder of a tiny random model."""
    folders = {}

    def folder(kind="llama", **changes):
        key = json.dumps([kind, changes], sort_keys=True)
        if key not in folders:
            folders[key] = save_model(tmp_path_factory.mktemp(kind), kind, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """`family("Gemma 3")` is the folder of a tiny random model of that family."""
    return cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


@pytest.fixture
def rows():
    return lookup_rows(16, 7, held_out=False)


@pytest.fixture
def train(tiny, tmp_path):
    """`rlme.train` on a tiny model, without Ray unless asked."""
    runs = []

    def run(settings=None, **arguments):
        runs.append(tmp_path / f"run{len(runs)}")
        defaults = {"model": tiny(), "steps": 2, "ray": False, "engine": "transformers", "out": runs[-1]}
        sizes = {
            "rollout.prompts": 2,
            "rollout.samples": 4,
            "rollout.max_tokens": 8,
            "learner.learning_rate": 0.01,
            "eval.size": 4,
            "audit.quick_prompts": 2,
            "rewards.judge.min_mass": 0,  # a random judge gives yes and no next to nothing
        }
        return rlme.train(**defaults | arguments, settings=sizes | (settings or {}))

    return run


@dataclass
class Scripted:
    """A model whose probabilities are given by a function of the prompt. It keeps what it was shown."""

    name: str
    probabilities: object
    prompts: list = field(default_factory=list)

    def count_tokens(self, text):
        return 1

    def close(self):
        pass

    def room(self, prompt):
        return 1000

    def logprobs(self, prompts, replies):
        self.prompts += prompts
        tables = [self.probabilities(prompt) for prompt in prompts]
        return [[math.log(table[reply]) if reply in table else -math.inf for reply in replies] for table in tables]


@pytest.fixture
def scripted(monkeypatch):
    models = {}
    real_model = RewardContext.model

    def model(context, name):
        if name not in models:
            return real_model(context, name)
        context._endpoints["://"] = models[name]  # like an endpoint, it needs no worker
        return real_model(context, "://")

    monkeypatch.setattr(RewardContext, "model", model)

    def add(name="self", probabilities=lambda prompt: {"yes": 0.5, "no": 0.5}):
        models[name] = Scripted(name, probabilities)
        return models[name]

    return add


@pytest.fixture
def server(monkeypatch):
    """An endpoint, whose faults are retried a hundred times sooner than a real one's."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("rlme.scoring.endpoint_requests._FIRST_WAIT", 0.005)
    monkeypatch.setattr("rlme.scoring.endpoint_requests._LONGEST_WAIT", 0.02)
    with scripted_server() as server:
        yield server


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """The command line, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rlme", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any worker starts."""
    monkeypatch.setattr("rlme.planning.launch.start_workers", lambda *_, **__: pytest.fail("a model was loaded"))


@pytest.fixture
def public_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("GSM8K, MATH-500, XQuAD and BANKING77 are not in ../shared/data")
    return SHARED_DATA


def pytest_collection_modifyitems(items):
    """Start the real training runs first, so that the short tests fill the gaps and both workers end together."""
    items.sort(key=lambda item: not (item.path.name == "test_learning.py" and item.get_closest_marker("slow")))
