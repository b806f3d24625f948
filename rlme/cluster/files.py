"""Carries folders between the driver and a worker on another machine, in pieces, through Ray."""

import fcntl
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PIECE_BYTES = 2**26
_PREFIX, _LOCK = "rlme-copy-", "lock"
_locks: dict[Path, Any] = {}
Run = Callable[..., Any]
"""Runs one of this module's functions on a machine, and returns its result."""


def listing(folder: str) -> list[tuple[str, int, int]]:
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file() and ".git" not in path.parts)
    return [(str(path.relative_to(folder)), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def make_scratch() -> str:
    """A worker locks its folders, so those with no lock were left by one that failed or died."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), (old / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old)
    holder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    lock = _locks[holder] = (holder / "new").open("w")
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(lock, fcntl.LOCK_EX)
        (holder / "new").rename(holder / _LOCK)
    (holder / "files").mkdir()
    return str(holder / "files")


def remove(folder: str) -> None:
    shutil.rmtree(Path(folder).parent, ignore_errors=True)
    _locks.pop(Path(folder).parent).close()


def read_piece(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def append_piece(path: Path, piece: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(piece)


def here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@contextmanager
def readable_by(there: Run, folder: str) -> Iterator[str]:
    """The folder itself where that machine sees it too; else a copy there, for as long as it is needed."""
    if there is here or there(listing, folder) == listing(folder):
        yield folder
        return
    with _scratch(there) as copy:
        _carry(here, folder, there, copy)
        yield copy


@contextmanager
def writable_by(there: Run, folder: str) -> Iterator[str]:
    """The folder itself where that machine sees it too; else one there, whose files are then brought here."""
    mark = Path(folder, f".{secrets.token_hex(8)}")
    mark.touch()
    is_shared = there(listing, folder) == listing(folder)
    mark.unlink()
    if is_shared:
        yield folder
        return
    with _scratch(there) as copy:
        yield copy
        _carry(there, copy, here, folder)


@contextmanager
def _scratch(there: Run) -> Iterator[str]:
    """Not removed after an error, when the worker may be stuck waiting for a lost one."""
    yield (folder := there(make_scratch))
    there(remove, folder)


def _carry(source: Run, source_folder: str, target: Run, target_folder: str) -> None:
    for name, size, _ in source(listing, source_folder):
        for start in range(0, max(1, size), PIECE_BYTES):
            piece = source(read_piece, Path(source_folder, name), start, PIECE_BYTES)
            target(append_piece, Path(target_folder, name), piece)
