"""The child process in which vLLM runs without Ray."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from rlme.cluster.hosts import ChildHost, ProcessDied


def run_script(folder, code):
    """Run a script with no `__main__` guard. Return what it printed, and how many times it began."""
    script = folder / "script.py"
    script.write_text(f"print('began', file=open('starts', 'a'), flush=True)\n{code}")
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout, (folder / "starts").read_text().count("began")


def test_a_child_does_not_run_the_users_script_and_ends_with_its_driver_even_while_busy(tmp_path):
    code = """
import os
from rlme.cluster.hosts import ChildHost
host = ChildHost()
print(host.call("os:getpid").result(60).value, flush=True)
host.call("time:sleep", 600)
os._exit(0)
"""
    output, starts = run_script(tmp_path, code)
    assert starts == 1
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(output))
        with suppress(psutil.TimeoutExpired):  # an orphan stays a zombie where nothing reaps it
            child.wait(2)
        assert child.status() == psutil.STATUS_ZOMBIE


def test_a_child_passes_on_errors_and_its_death_and_can_be_stopped_while_busy():
    host = ChildHost()
    with pytest.raises(ValueError, match="math domain error"):
        host.call("math:sqrt", -1).result(60)
    assert host.call("math:sqrt", 4).result(60).value == 2
    for _ in range(2):
        with pytest.raises(ProcessDied):
            host.call("os:_exit", 1).result(60)
    host.stop()

    host = ChildHost()
    with pytest.raises(TimeoutError):
        host.call("time:sleep", 600).result(0.1)
    host.stop()
    host.stop()
    assert host.process.returncode < 0


@pytest.mark.slow
@pytest.mark.vllm
def test_an_unguarded_script_trains_on_vllm_without_ray(tiny, tmp_path):
    code = f"""
import rlme
def length(sample):
    return len(sample.text)
settings = {{"rollout.prompts": 2, "rollout.max_tokens": 8, "eval.size": 0}}
run = rlme.train(model={tiny()!r}, reward=length, steps=2, engine="vllm", ray=False, settings=settings)
print(run.info["engine"], run.info["status"])
"""
    output, starts = run_script(tmp_path, code)
    assert starts == 1
    assert output.endswith("vllm finished\n")
