"""Runs a function in a fresh process, and watches the time and the memory of its whole process tree.

run = trial("bench.with_rlme:train", settings, "runs/timed", seconds=120)
"""

import json
import math
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_LOCAL_ONLY = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_SECONDS_BETWEEN_POLLS = 0.2
_POLLS_BETWEEN_SHARED_COUNTS = 25
_LOG_CHARACTERS = 3000


class TrialFailed(Exception):
    """The function gave no result. The message is the end of what its process printed."""

    @property
    def cause(self) -> str:
        """The last line that names an error, or else the last of all."""
        lines = str(self).strip().splitlines() or ["it printed nothing"]
        error_lines = [line for line in lines if "Error" in line]
        return (error_lines or lines)[-1]


def trial(function: str, *arguments: Any, python: str = sys.executable, seconds: float = math.inf) -> dict[str, Any]:
    """The function's result, with when its process `began`, its `wall` time and its `peak_gb`.

    The process is killed after so many `seconds`.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        result_file = Path(folder, "result.json")
        command = [python, "-m", "bench.trial", function, json.dumps(arguments), str(result_file)]
        began = time.time()
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | _LOCAL_ONLY)
        peak = _watch(process, deadline=began + seconds)
        is_late = process.poll() is None
        if is_late:
            _kill_tree(process)

        if result_file.exists():
            measured = {"began": began, "wall": time.time() - began, "peak_gb": peak / 1e9}
            return json.loads(result_file.read_text()) | measured
        if is_late:
            raise TrialFailed(f"it was stopped after {seconds:.0f} s")
        log.seek(0)
        raise TrialFailed(log.read()[-_LOG_CHARACTERS:])


def call(function: str, arguments: list[Any]) -> dict[str, Any]:
    """What a trial's process does. Where the function used a GPU, its result gains torch's peaks there."""
    result = pkgutil.resolve_name(function)(*arguments)
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        result["allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
        result["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return result


def _watch(process: psutil.Popen, deadline: float) -> int:
    """Wait for the process's end or the deadline, and return the most bytes that its tree held."""
    peak = shared = polls = 0
    while process.poll() is None and time.time() < deadline:
        with suppress(psutil.Error):
            tree = [process, *process.children(recursive=True)]
            # Pages that processes share count once. Finding them is slow, and they hardly change.
            if polls % _POLLS_BETWEEN_SHARED_COUNTS == 0:
                shared = sum(map(_bytes_counted_by_others, tree))
            resident = sum(member.memory_info().rss for member in tree)
            peak = max(peak, resident - shared)
        polls += 1
        time.sleep(_SECONDS_BETWEEN_POLLS)
    return peak


def _bytes_counted_by_others(process: psutil.Process) -> int:
    memory = process.memory_full_info()
    return memory.rss - getattr(memory, "pss", memory.rss)


def _kill_tree(process: psutil.Popen) -> None:
    tree = [process, *process.children(recursive=True)]
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs([process], timeout=10)  # the next trial needs its memory


if __name__ == "__main__":
    function_name, arguments_json, result_path = sys.argv[1:]
    Path(result_path).write_text(json.dumps(call(function_name, json.loads(arguments_json))))
