"""A pool of processes for comparisons that may never end, such as towers of powers."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue

from rlme import RlmeError


class MathPool:
    """Processes start when first needed. One that runs out of time or memory ends, and is replaced."""

    def __init__(self, size: int, seconds: float, memory_mb: int) -> None:
        script = Path(__file__).with_name("math_worker.py")
        self.command = [sys.executable, "-P", str(script), str(memory_mb * 2**20), str(seconds)]
        self.idle: LifoQueue[subprocess.Popen[str] | None] = LifoQueue()
        for _ in range(size):
            self.idle.put(None)

    def are_equal(self, answer: str, reference: str) -> bool:
        """Raises TimeoutError where the process did not live to answer. Any thread may call it."""
        process = self.idle.get()
        verdict = ""
        try:
            if process is None or process.poll() is not None:
                _end(process)
                process = self._start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([answer, reference]), file=process.stdin, flush=True)
                verdict = process.stdout.readline()
        finally:
            if not verdict:
                _end(process)
            self.idle.put(process if verdict else None)
        if not verdict:
            raise TimeoutError
        return bool(json.loads(verdict))

    def close(self) -> None:
        for process in [self.idle.get() for _ in range(self.idle.qsize())]:
            _end(process)
            self.idle.put(None)

    def _start(self) -> subprocess.Popen[str]:
        # Each BLAS thread reserves address space, which would count against the memory cap.
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            self.command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
            env=environment,
            start_new_session=True,  # else Ctrl-C would end it, and count as a wrong answer
        )
        if not (process.stdout and process.stdout.readline()):
            _end(process)
            raise RlmeError('The verifier could not start. Check that `python -c "import math_verify"` works.')
        return process


def _end(process: subprocess.Popen[str] | None) -> None:
    if process:
        process.kill()
        with suppress(BrokenPipeError), process:  # closes its pipes and waits for it
            pass
