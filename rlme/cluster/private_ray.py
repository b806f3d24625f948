"""Starts a Ray of our own that talks only to loopback, and stops it afterwards.

`startup` starts the workers inside it:

    with private_ray():
        host = RayHost(options, environment)
"""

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
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from rlme.cluster import heap

# For any Ray that rlme starts or joins.
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_PRIVATE_RAY = QUIET_RAY | {
    # This selects loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # At Ray's low priority, one busy program starves a thread that the others wait for.
    "RAY_worker_niceness": "0",
}
# The autoscaler, the forwarder of logs, and the dashboard, which runs even when it is off. `ray.init`
# cannot leave them out. They take 50 MB each, and wake often enough to disturb the workers' threads.
_UNNEEDED_PROGRAMS = {"monitor.py", "log_monitor.py", "dashboard.py"}
# Ray puts Unix sockets below its temporary folder, and their paths are limited to about 100 bytes.
_LONGEST_TEMP_PATH = 24


@contextmanager
def private_ray(gpus: int | None = None) -> Iterator[None]:
    """Run Ray on this machine until the block ends. It offers `gpus`, or those that it finds.

    Where Ray is running already, that one is used and left running.
    """
    with temporary_environment(_PRIVATE_RAY):
        import ray
        from ray._private import ray_constants

    if ray.is_initialized():
        yield
        return

    # Ray reads its loopback setting on import, which the caller may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    temp_folder = _make_temp_folder()
    variables = _PRIVATE_RAY | {
        "HOME": str(_private_home()),
        "PYTHONUSERBASE": site.getuserbase(),  # packages in the real home must still be found
        "TMPDIR": temp_folder,  # workers end by being killed, and so leave their temporary files
    }
    for name, value in heap.STARTING_ENVIRONMENT.items():
        variables[name] = os.environ.get(name, value)
    with _start_janitor(temp_folder) as janitor:
        earlier_children = psutil.Process().children(recursive=True)
        try:
            with (
                temporary_environment(variables),
                warnings.catch_warnings(action="ignore"),
                keeping_sigterm(),
            ):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    # Actors take turns on all the cores. This also keeps Ray from starting idle
                    # workers.
                    num_cpus=0,
                    num_gpus=gpus,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=temp_folder,
                )
            for process in psutil.Process().children(recursive=True):
                if process not in earlier_children:
                    print(process.pid, file=janitor.stdin, flush=True)
                    _end_if_unneeded(process)
            yield
        finally:
            ray.shutdown()


def _end_if_unneeded(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        program = [Path(word).name for word in process.cmdline()[:3]]  # as in: python -u monitor.py
        if _UNNEEDED_PROGRAMS.intersection(program):
            process.kill()
            process.wait()


@cache
def _private_home() -> Path:
    """Make a home folder that keeps Ray from asking three cloud metadata addresses.

    Ray asks them before it reads the opt-out, unless its home holds `ray_bootstrap_config.yaml`.
    There is one home for the whole process, because Ray keeps its auth token there and reads it
    only once.
    """
    home = Path(tempfile.mkdtemp(prefix="rlme-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")

    # Without a token, Ray makes one and prints that it did.
    token_file = home / ".ray" / "auth_token"
    token_file.parent.mkdir(mode=0o700)
    token_file.touch(mode=0o600)
    token_file.write_text(secrets.token_hex(32))
    return home


def _make_temp_folder() -> str:
    is_short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    return tempfile.mkdtemp(prefix="rlme", dir=None if is_short_enough else "/tmp")


def _start_janitor(temp_folder: str) -> subprocess.Popen[str]:
    """Start `janitor.py` in a session of its own, which the driver's signals do not reach."""
    script = Path(__file__).with_name("janitor.py")
    command = [sys.executable, "-P", str(script), temp_folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Keep the driver's handler of SIGTERM through a call of `ray.init`.

    Ray would answer the signal in our place, with a stack dump and an abort.
    """
    from ray._private import ray_constants

    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def temporary_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables until the block ends."""
    earlier_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
