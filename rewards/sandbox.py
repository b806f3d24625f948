"""Runs code_harness.py on a reply and its tests, in bubblewrap.

The sandbox has no network, no other processes and no environment. Its only files are Python and the
system's libraries, read-only, and a small /tmp of its own. The harness adds the limits on resources.
"""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlme import Score, UserError

_HARNESS = Path(__file__).with_name("code_harness.py")
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_TMP_BYTES = 64 * 2**20
_TRIAL_SECONDS = 60
_WITHOUT_SANDBOX = "To run the model's code with your own rights instead, pass --set rewards.code.sandbox=false."


class Job(NamedTuple):
    code: str  # the reply's
    tests: str
    prelude: str = ""  # the part of the program that the prompt gives
    entry_point: str = ""  # the function that the reply is to write


class Sandbox:
    """Making one tries it on a right answer, and raises `UserError` if it does not work on this machine."""

    def __init__(self, timeout: float, memory_mb: int, *, is_on: bool) -> None:
        self._timeout = timeout
        python = Path(sys.executable).resolve()
        limits = [str(memory_mb), str(math.ceil(timeout))]
        # Isolated, and without site-packages.
        self._command = [str(python), "-I", "-S", "-B", "-X", "utf8", "-c", _HARNESS.read_text("utf-8"), *limits]
        if is_on:
            self._command = [*_bubblewrap(python), *self._command]

        trial = self._run(Job(code="def one(): return 1", tests="assert one() == 1"), _TRIAL_SECONDS)
        if trial.value != 1:
            advice = (
                f"A container or AppArmor may forbid user namespaces. {_WITHOUT_SANDBOX}"
                if is_on
                else "Raise its memory_mb."
            )
            raise UserError(
                f"The reward code cannot run anything here ({trial.reason or 'a right answer failed'}). {advice}"
            )

    def run(self, job: Job) -> Score:
        """1 or 0. It is a failure, NaN, only where the harness did not start, which no reply can cause."""
        return self._run(job, self._timeout)

    def _run(self, job: Job, timeout: float) -> Score:
        # Two lines, so that the harness can start the reply's process before it has read the tests.
        lines = json.dumps([job.code, job.prelude, job.entry_point]) + "\n" + json.dumps(job.tests)
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryDirectory(prefix="rlme-code-") as folder,
            subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder, env={}, start_new_session=True
            ) as process,
        ):
            try:
                output, errors = process.communicate(lines.encode(), timeout)
            except subprocess.TimeoutExpired:
                return Score(0.0, parts={"timed_out": 1.0})
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not output.startswith(b"started"):
            return Score(
                math.nan, reason=errors.decode(errors="replace").strip().rpartition("\n")[2] or "it did not start"
            )
        return Score(float(output.endswith(b"passed") and process.returncode == 0), parts={"timed_out": 0.0})


def _bubblewrap(python: Path) -> list[str]:
    """The command that the harness's goes after."""
    program = shutil.which("bwrap")
    if not program:
        raise UserError(
            "The reward code runs a model's code in bubblewrap, which is not installed. Install it, as by "
            f"`apt install bubblewrap`; it needs Linux. {_WITHOUT_SANDBOX}"
        )
    command = [program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--hostname", "sandbox"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1"]
    # Only bubblewrap 0.7 and later can limit a folder's size. With an earlier one, no file can be written.
    can_limit_size = "--size" in subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    command += ["--size", str(_TMP_BYTES), "--tmpfs", "/tmp"] if can_limit_size else ["--dir", "/tmp"]
    python_libraries = Path(sys.base_prefix).resolve() / sys.platlibdir
    for path in dict.fromkeys([*_LIBRARIES, str(python_libraries), str(python)]):
        command += ["--ro-bind-try", path, path]
    for device in _DEVICES:
        command += ["--dev-bind", device, device]
    return [*command, "--remount-ro", "/", "--chdir", "/tmp", "--"]
