"""The wheel and the source package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

import rlme

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    source = tmp_path_factory.mktemp("checkout") / "source"
    leftovers = shutil.ignore_patterns(".*", "runs", "build", "dist", "site", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=leftovers)
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return source / "dist"


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"])
def test_a_package_installs_and_trains_from_a_question(dist, tmp_path, pattern):
    site = tmp_path / "site"
    [package] = dist.glob(pattern)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, package], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"rlme", "bin"}

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment, text=True)

    assert run("-c", "import rlme.rewards; print(rlme.rewards.__file__)").startswith(str(site))
    job = ["--setup", "laptop", "--data", ROOT / "examples/scenes.csv", "--question", "Is the response sad?"]
    sizes = ["--steps=1", "--set=eval.size=3", "--set=audit.quick_prompts=3", "--set=rollout.max_tokens=8"]
    run(site / "bin/rlme", "train", *job, *sizes, "--out", "run")
    run(site / "bin/rlme", "report", "run")
    assert rlme.Run(tmp_path / "run").verdict and (tmp_path / "run/report.html").exists()
    assert (tmp_path / "run/curves.png").exists()
