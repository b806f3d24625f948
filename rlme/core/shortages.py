"""Turns a full disk or a lack of memory into a message that says which setting to change.

The driver and the workers run inside `explain_shortages`. Many libraries report a shortage only in
the words of an ordinary exception, so those words are recognised too.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rlme.core.errors import RlmeError

_FULL_DISK_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_DISK_WORDS = re.compile(r"no space left|quota exceeded|file too large", re.IGNORECASE)
_OUT_OF_MEMORY_WORDS = re.compile(
    r"out of memory|(?:can't|cannot) allocate memory|not enough memory|bad_alloc",
    re.IGNORECASE,
)

# What the user should lower, by the role of the process that ran out of memory.
MEMORY_SETTINGS = {
    "learner": "learner.micro_batch_tokens",
    "rollout": "rollout.batch_tokens (on vLLM, rollout.gpu_memory)",
    "judge": "rollout.max_tokens",
    "driver": "the number of rows",
}


def is_full_disk(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _FULL_DISK_CODES
    return bool(_FULL_DISK_WORDS.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_WORDS.search(str(error)))


@contextmanager
def explain_shortages(role: str) -> Iterator[None]:
    """Raise a shortage inside the block as an `RlmeError`, and any other error as it is.

    `role` is a key of `MEMORY_SETTINGS`, as in `with explain_shortages("learner"):`.
    """
    try:
        yield
    except RlmeError:
        raise
    except Exception as error:
        if is_full_disk(error):
            raise RlmeError(
                "The disk is full. Free some space or move the run folder; "
                "a lower checkpoint.keep, or monitor.keep_best=false, needs less."
            ) from error
        if is_out_of_memory(error):
            setting = MEMORY_SETTINGS[role]
            raise RlmeError(f"The {role} ran out of memory. Lower {setting}, or choose a smaller model.") from error
        raise
