"""A process that compares expressions with math-verify: a JSON pair on each line in, a verdict on each line out.

It runs as a script, so that it imports nothing of rlme and the user's main module is not run again.
"""

import json
import logging
import os
import re
import resource
import signal
import sys
from contextlib import suppress

_RELATIVE_TOLERANCE = 5e-6
_ROUNDED_DIGITS = 6
_SECONDS_TO_START = 300


def are_equal(answer: str, reference: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    given, wanted = (
        parse(
            f"$\\boxed{{{text}}}$", [LatexExtractionConfig(boxed_match_priority=0)], "no_fallback", parsing_timeout=None
        )
        for text in (answer, reference)
    )
    if not (given and wanted):
        return False
    for text, other in ((answer, wanted[0]), (reference, given[0])):
        is_rounded = re.fullmatch(r"-?\d*\.\d+", text) and len(text.replace(".", "").lstrip("-0")) >= _ROUNDED_DIGITS
        if is_rounded and getattr(other, "is_number", False):
            last_place = max(10.0 ** -len(text.partition(".")[2]), 1e-14 * abs(float(text)))
            return bool(2 * abs(other.evalf() - float(text)) <= last_place)
    if not verify(wanted, given, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    # math-verify rounds to six decimal places, which makes all small numbers equal.
    if all(getattr(side[0], "is_number", False) and side[0].is_finite for side in (given, wanted)):
        first, second = given[0].evalf(), wanted[0].evalf()
        return bool(abs(first - second) <= _RELATIVE_TOLERANCE * abs(second))
    return True


def serve(memory_bytes: int, seconds: float) -> None:
    logging.disable()
    verdicts = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_TO_START)
    are_equal("1+1", "2")  # the first call is slow, and must not count against an answer's time
    signal.setitimer(signal.ITIMER_REAL, 0)
    with suppress(ValueError, OSError):  # macOS does not enforce it
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    print("ready", file=verdicts)
    for line in sys.stdin:
        # With no handler the kernel ends the process, even inside a C call and even if our parent is gone.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            verdict = are_equal(*json.loads(line))
        except Exception:
            verdict = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(verdict), file=verdicts)


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
