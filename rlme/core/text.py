"""Reads a text file as editors and spreadsheets save it, and shortens text for a terminal."""

import json
from collections.abc import Callable
from pathlib import Path

from rlme.core.errors import UserError


def read_text(path: Path, warn: Callable[[str], None] = lambda _: None) -> str:
    """UTF-8, -16 or -32, else Windows-1252. Every line ends in a plain newline."""
    try:
        content = path.read_bytes()
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError as error:
            if not content[: error.start].isascii():
                raise  # Unicode with a broken byte, which another encoding would garble throughout
            text = content.decode("cp1252")
            warn(f"{path} is not Unicode, and is read as Windows-1252. If its accents look wrong, save it as UTF-8.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line} is not valid text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path} is not a text file. Unpack it, or give it the suffix of its format.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def one_line(text: str, width: int = 200) -> str:
    """With no line breaks, and cut at about `width` characters."""
    line = " ".join(text.split()) or "(empty)"
    return line if len(line) <= width else f"{line[:width]}..."
