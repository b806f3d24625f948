"""Tells glibc's allocator when a worker's freed memory should go back to the system. Elsewhere it does nothing."""

import ctypes
import platform

_TRIM_THRESHOLD = -1  # the numbers of two of mallopt's parameters
_MMAP_THRESHOLD = -3
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Have each pass use the memory of the one before. Fresh pages would each cost a page fault."""
    if _HAS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows


def return_freed_memory() -> None:
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
