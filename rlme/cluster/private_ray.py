"""Starts a Ray of our own that talks only to loopback, and stops it afterwards."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil

_LONGEST_TEMP_PATH = 24  # Ray puts Unix sockets below it, and their paths are limited to about 100 bytes
QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


@contextmanager
def private_ray(gpus: int | None = None) -> Iterator[None]:
    """It offers `gpus`, or those that Ray finds. Where Ray is running already, that one is used and left running."""
    settings = QUIET_RAY | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects loopback, on Linux too
        "RAY_worker_niceness": "0",  # at Ray's low priority, one busy program starves a thread that the others wait for
    }
    with environment(settings):
        import ray
        from ray._private import ray_constants

    if ray.is_initialized():
        yield
        return
    ray_constants.ENABLE_RAY_CLUSTER = False  # it is read on import, which the caller may have done already
    settings |= {"HOME": str(_private_home()), "PYTHONUSERBASE": site.getuserbase()}
    is_short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    temp = tempfile.mkdtemp(prefix="rlme", dir=None if is_short else "/tmp")
    command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), temp]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as janitor:
        others = psutil.Process().children(recursive=True)
        try:
            with environment(settings), warnings.catch_warnings(action="ignore"), keeping_sigterm():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_cpus=0,  # actors take turns on all the cores; this also keeps Ray from starting idle workers
                    num_gpus=gpus,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=temp,
                )
            for process in psutil.Process().children(recursive=True):
                if process not in others:
                    print(process.pid, file=janitor.stdin, flush=True)
            yield
        finally:
            ray.shutdown()


@cache
def _private_home() -> Path:
    """Ray asks three cloud metadata addresses, before it reads the opt-out, unless its home holds this file.

    There is one home for the whole process, because Ray keeps its auth token there and reads it only once.
    """
    home = Path(tempfile.mkdtemp(prefix="rlme-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = home / ".ray" / "auth_token"  # else Ray makes one, and prints that it did
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    return home


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Around `ray.init`, which would answer SIGTERM in our place, with a stack dump and an abort."""
    from ray._private import ray_constants

    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
