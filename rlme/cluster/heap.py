"""Tells a worker's process which memory to hold on to. The parts for glibc's allocator do nothing without it."""

import ctypes
import os
import platform

_TRIM_THRESHOLD = -1  # the numbers of two of mallopt's parameters
_MMAP_THRESHOLD = -3
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"

# glibc's caches of small chunks keep freed tensors from merging with their neighbours, so the heap
# grows in fragments. They can be turned off only as a process starts.
STARTING_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


def keep_freed_memory() -> None:
    """Have each pass use the memory of the one before. Fresh pages would each cost a page fault."""
    if _HAS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows


def return_freed_memory() -> None:
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """oneDNN compiles a kernel for each new shape, in 0.7 ms and 0.6 MB, and by default keeps 1,024 of them.

    A pass needs about ten, and hardly two passes have the same number of rows. Call this before the first.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "48")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "48")  # torch's own cache of the same
