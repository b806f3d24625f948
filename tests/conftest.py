import json
import os
import sys
from dataclasses import dataclass

import pytest
from helpers import SHARED_DATA
from tiny import save_model

import rlme
from rlme.cli import main
from rlme.data.lookup_task import lookup_rows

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
    for module in ("api.plan", "cluster.workers"):
        monkeypatch.setattr(f"rlme.{module}.start_workers", lambda *_, **__: pytest.fail("a model was loaded"))


@pytest.fixture
def public_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("GSM8K, MATH-500 and XQuAD are not in ../shared/data")
    return SHARED_DATA
