"""Takes what is private out of a text that the user is asked to paste in public."""

import os
import re
from pathlib import Path

_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value is a switch, as in TOKENIZERS_PARALLELISM=false
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_URL_QUERY = re.compile(r"(://[^?\s]+)\?\S+")  # a download's address may be signed


def redacted(text: str) -> str:
    """The text without the home folder's path, the environment's secrets, or a URL's password and query."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    text = _URL_CREDENTIALS.sub("", text)
    text = _URL_QUERY.sub(r"\1", text)
    for home in (Path.home().resolve(), Path.home()):
        if home.name:  # in a container it may be /
            text = re.sub(rf"{re.escape(str(home))}\b", "~", text)
    return text
