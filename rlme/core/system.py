"""Refuses an operating system that rlme cannot run on."""

import sys

from rlme.core.errors import UserError


def refuse_windows() -> None:
    """Call this before importing anything that locks files or sets timers, since that import would fail."""
    if sys.platform == "win32":
        raise UserError(
            "rlme needs Linux or macOS, so on Windows it needs WSL 2, which can use an NVIDIA GPU too. "
            "Run `wsl --install`, and then install and run rlme inside WSL."
        )
