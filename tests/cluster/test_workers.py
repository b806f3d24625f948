"""Real Ray, with workers and drivers that die."""

import ipaddress
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import assert_same_run, config_for, launch, tiny_flags, wait_for, workers_for

import rlme
from rlme.cluster.engine_pool import EnginePool
from rlme.cluster.worker import Worker
from rlme.config.schema import ClusterConfig
from rlme.core import Request, Sampling
from rlme.learner.learner import Learner

SPY = """
import os, sys
def spy(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple):
            with open(os.environ["ADDRESS_LOG"], "a") as log:
                print(address[0], file=log)
sys.addaudithook(spy)
"""


def survivors(processes):
    """Return the processes that do not end within 30 seconds.

    A zombie counts as ended: an orphan stays one where nothing reaps it, as in a container.
    """
    deadline = time.monotonic() + 30
    while True:
        alive = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        if not alive or time.monotonic() > deadline:
            return alive
        time.sleep(0.2)


def open_addresses(processes):
    """Return the IP addresses at both ends of these processes' sockets."""
    addresses = set()
    for process in processes:
        for connection in process.net_connections():
            addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    return addresses


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def kill_at(monkeypatch, countdown):
    """Have each role's process die just before its nth call of a method."""
    call = Worker.call

    def killing(self, method, *given):
        key = (self.job.role, method)
        if key in countdown:
            countdown[key] -= 1
            if countdown[key] == 0:
                os.kill(self.pid, signal.SIGKILL)
        return call(self, method, *given)

    monkeypatch.setattr(Worker, "call", killing)


def deaths(run):
    return [warning for warning in run.info["warnings"] if "died" in warning]


@pytest.mark.slow
def test_killed_engines_are_replaced_and_redo_all_that_was_queued_with_the_same_weights(train, tiny, monkeypatch):
    arguments = {"settings": {"rollout.overlap": 2}, "reward": ["judge", "random"], "judge": tiny("t5"), "steps": 6}
    whole = train(**arguments)
    kill_at(monkeypatch, {("rollout", "load"): 4, ("judge", "score"): 8})
    broken = train(**arguments, ray=True)
    assert_same_run(whole, broken)
    judge, rollout = sorted(deaths(broken))
    assert judge == "The judge worker 1 died during judging, and is being replaced."
    assert re.fullmatch("The rollout worker 1 died during (sampling|the weight sync), and is being replaced.", rollout)


@pytest.mark.slow
def test_the_learners_process_restarts_from_a_checkpoint_with_its_guests(train, tiny, monkeypatch):
    arguments = {"settings": {"checkpoint.every": 2}, "reward": ["judge", "random"], "judge": tiny("t5"), "steps": 4}
    whole = train(**arguments)
    kill_at(monkeypatch, {("rollout", "load"): 4, ("learner", "update"): 5})
    broken = train(**arguments, ray=True)
    assert_same_run(whole, broken)
    assert deaths(broken) == [
        "The rollout worker 1 died during the weight sync, and restarts from step 2.",
        "The learner died during the update, and restarts from step 2.",
    ]


@pytest.mark.slow
def test_an_engine_draws_ahead_while_another_is_held_up(tiny):
    config = config_for(tiny(), {"rollout.engine": "transformers", "rollout.workers": 2})
    sampling = Sampling(max_tokens=4, temperature=1.0, stop=())
    requests = [Request((5, 6, 7), (1, 2)), Request((8, 9, 10), (3, 4))]
    with workers_for(config) as (held_up, free):
        engines = EnginePool([held_up, free])
        expected = engines.generate(requests, sampling)
        os.kill(held_up.pid, signal.SIGSTOP)
        steps = [engines.begin_generate(requests, sampling) for _ in range(3)]
        assert free.call("generate", requests[1:], sampling).result() == expected[1:]  # behind its three shares
        os.kill(held_up.pid, signal.SIGCONT)
        assert [step.result() for step in steps] == [expected] * 3


def test_a_run_that_is_refused_after_its_head_start_leaves_no_process_and_no_folder(tiny, tmp_path):
    process = launch(*tiny_flags(tiny()), "--set", "rollout.max_tokens=9999", "--out", tmp_path / "run")
    family = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            family |= set(process.children(recursive=True))
        time.sleep(0.1)
    assert (process.returncode, len(process.communicate()[0].strip().splitlines())) == (2, 1)
    assert family and survivors(family) == []
    assert not (tmp_path / "run").exists()


def test_a_stuck_or_lost_worker_ends_the_wait_with_its_name_and_its_phase(tiny):
    config = config_for(tiny(), {"rollout.engine": "transformers"})
    weights = Learner(config).weights()
    with workers_for(config) as (worker,):
        worker.limits = ClusterConfig(timeout=1, restarts=0)
        os.kill(worker.pid, signal.SIGSTOP)
        with pytest.raises(rlme.RlmeError, match="rollout worker 1 did not finish the weight sync within 1 seconds"):
            worker.call("load", weights).result()
        worker.limits = ClusterConfig(timeout=60, restarts=0)
        os.kill(worker.pid, signal.SIGKILL)
        with pytest.raises(rlme.RlmeError, match="rollout worker 1 died during the weight sync"):
            worker.call("load", weights).result()


def test_gpus_that_do_not_exist_are_refused_at_once(train, no_weights):
    with pytest.raises(rlme.UserError, match=r"cluster.gpus is 99, but this machine has \d+"):
        train({"cluster.gpus": 99})


def test_a_driver_keeps_to_loopback_leaves_no_process_and_resumes_after_each_signal(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    log = tmp_path / "addresses"
    folder = tmp_path / "my rün"
    addresses = set()
    spied = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]), "ADDRESS_LOG": str(log)}
    flags = [*tiny_flags(tiny()), "--steps", 9999, "--set", "checkpoint.every=0", "--out", folder]
    for signal_number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        process = launch(*flags, **spied)
        wait_for(process, "step ")
        family = process.children(recursive=True)
        addresses |= open_addresses([process, *family])
        if signal_number == signal.SIGINT:
            os.killpg(process.pid, signal_number)  # Ctrl-C goes to the whole group
        else:
            os.kill(process.pid, signal_number)
        output = process.communicate(timeout=60)[0]
        assert (process.returncode, survivors(family)) == (status, [])
        if signal_number != signal.SIGKILL:
            done = len(rlme.Run(folder).metrics)
            assert output.endswith(f"Stopped. To go on from step {done}: rlme train --resume '{folder}'\n")
        flags = ["--resume", folder]
    assert [line["step"] for line in rlme.Run(folder).metrics] == list(range(1, done + 1))
    addresses |= set(log.read_text().splitlines())
    addresses.discard("localhost")
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []


@pytest.mark.slow
def test_disk_and_memory_stay_flat_over_500_steps(train, tmp_path):
    readings = {}
    calls = []

    def watch(sample):
        calls.append(None)
        if len(calls) in (8 * 100, 8 * 500):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            rays = [part for member in family for part in member.cmdline() if part.startswith("--temp_dir=")]
            folders = [tmp_path, Path(rays[0].partition("=")[2])]
            files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
            disk = sum(path.stat().st_size for path in files if path.suffix not in (".jsonl", ".png"))
            readings[len(calls) // 8] = sum(member.memory_info().rss for member in family) / 1e6, disk / 1e6
        return len(sample.text) / 20

    # Each version of these weights is 0.4 MB, and each checkpoint 1.3 MB.
    train({"model.lora_rank": 0, "learner.learning_rate": 1e-4}, reward=watch, steps=500, ray=True)
    print(f"memory and disk in MB, by step: {readings}")
    assert readings[500][0] - readings[100][0] < 80 and readings[500][1] - readings[100][1] < 5
