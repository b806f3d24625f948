"""Opens a model's tokenizer as an ordinary Hugging Face one, also where it comes in Mistral's own format.

Where the package mistral-common is installed, as it is beside vLLM, transformers would otherwise open
a tekken.json with a class that has no chat template and never reads a control token in a text.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from rlme.core import UserError

# An export's chat template begins with this mark if it builds a run's prompts. The file has the model's own.
EXPORT_MARK = "{# rlme: the prompts of training #}"
EXPORT_FILE = "rlme.json"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def open_tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    tekken_file = _find_file(name, "tekken.json")
    if tekken_file and not _find_file(name, "tokenizer.json"):
        return _convert_tekken(name, tekken_file)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, mistral_format=False)
    if tekken_file and not tokenizer.chat_template:
        tokenizer.chat_template = _read_chat_template(name)
    return tokenizer


def undo_export(tokenizer: Any) -> dict[str, Any]:
    """Give an export's tokenizer the model's own chat template back, and return the settings that changed it.

    rlme builds prompts from settings. A template that did so too would add an opening twice, and to a judge's prompt.
    """
    is_marked = str(tokenizer.chat_template).startswith(EXPORT_MARK)
    path = _find_file(tokenizer.name_or_path, EXPORT_FILE) if is_marked else None
    if not path:
        return {}
    exported = json.loads(path.read_bytes())
    tokenizer.chat_template = exported["chat_template"]
    return exported["settings"]


def copy_processors(name: str, folder: str | Path) -> None:
    """Copy the files that say how a model's images are prepared. No model has them all."""
    for file_name in _PROCESSOR_FILES:
        if path := _find_file(name, file_name):
            shutil.copyfile(path, Path(folder, file_name))


def _convert_tekken(name: str, tekken_file: Path) -> Any:
    """`AutoTokenizer` can convert it too, but then knows no BOS or end token."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    needs_package = UserError(
        f"{name} has its tokenizer only as a tekken.json, and the mistral-common package must supply "
        "the control tokens or the chat template for it. Run `pip install mistral-common`."
    )
    try:
        tokenizer = convert_tekken_tokenizer(str(tekken_file), _read_chat_template(name))
    except ImportError:
        raise needs_package from None
    if not tokenizer.chat_template:  # plain prompts here would differ from those of a machine with the package
        raise needs_package
    tokenizer.add_bos_token = True
    return tokenizer


def _read_chat_template(name: str) -> str | None:
    """Models with vision may keep theirs in chat_template.json, where no tokenizer looks."""
    if path := _find_file(name, "chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    for file_name in ("tokenizer_config.json", "chat_template.json"):
        path = _find_file(name, file_name)
        if path and (template := json.loads(path.read_bytes()).get("chat_template")):
            return template
    return None


def _find_file(name: str, file_name: str) -> Path | None:
    """A file of a model's folder or of its repository on the hub, if it has that file."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file_name)
    except OSError:
        return None
    return Path(path) if path else None
