"""Writes files and folders so that a crash never leaves one half written, and checks places early."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from rlme.core import UserError
from rlme.core.shortages import is_full_disk

# A run that died before its run.json was in place leaves only these, and its folder counts as empty.
_FIRST_DRAFTS = {".config.toml.partial", ".run.json.partial"}


def check_new_folder(path: Path) -> None:
    """Refuse, before any work, a folder that holds something or cannot be made."""
    if path.exists() and not _is_empty_folder(path):
        advice = "Choose another --out"
        if (path / "run.json").exists():
            advice += f", or go on with --resume {shlex.quote(str(path))}"
        raise UserError(f"{path} exists and is not an empty folder; rlme overwrites nothing. {advice}.")
    _check_writable(path, path)


def check_run_is_writable(path: Path) -> None:
    for entry in (path, *path.glob("*.jsonl"), *path.glob("checkpoints")):
        if entry.exists() and not os.access(entry, os.W_OK):
            raise UserError(f"{entry} is read-only, and a resume writes to it. Resume a copy that you can write to.")


def check_file(path: Path) -> None:
    """Refuse, before any work, a file that could not be written. One that exists may be replaced."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    _check_writable(path, path.parent)


def write_text(path: Path, text: str) -> Path:
    return replace_file(path, lambda draft: draft.write_text(text, encoding="utf-8", errors="replace"))


def replace_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make the file under a hidden name, and then rename it."""
    draft = path.with_name(f".{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.unlink(missing_ok=True)
        write(draft)
        draft.replace(path)
    except OSError as error:
        if is_full_disk(error):
            raise  # `explain_shortages` words this one
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    return path


def replace_folder(path: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a folder under a hidden name, and then rename it."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        write(draft)
        _set_usual_permissions(draft)
        flush_to_disk([*draft.rglob("*"), draft])
        remove_folder(path)
        draft.rename(path)
        flush_to_disk([path.parent])
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """It is renamed first, so that it is never found half removed."""
    if path.exists():
        trash = path.with_name(f".{path.name}.old.partial")
        shutil.rmtree(trash, ignore_errors=True)
        path.rename(trash)
        shutil.rmtree(trash)


def flush_to_disk(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _set_usual_permissions(folder: Path) -> None:
    """safetensors writes files that only their owner can read. The new folder's own mode shows the umask."""
    mode = folder.stat().st_mode & 0o666
    for path in folder.rglob("*"):
        if path.is_file():
            with suppress(PermissionError):  # some file systems have no modes
                path.chmod(mode)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(entry.name in _FIRST_DRAFTS for entry in path.iterdir())


def _check_writable(path: Path, folder: Path) -> None:
    """`folder` must be writable, or else the nearest folder above it that exists."""
    candidates = (folder, *folder.absolute().parents)
    nearest = next(candidate for candidate in candidates if candidate.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot make {path}: {nearest} is not a folder that you can write to. Choose another --out.")
