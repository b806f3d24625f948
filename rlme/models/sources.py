"""What a model's name may stand for: a whole model, a run's weights, or a PEFT adapter.

The last two build on a whole model, whose config they share. A plan reads that config, and
planning/merging.py makes them whole just before they load.
"""

import json
import os
from functools import cache
from pathlib import Path

from rlme.core import UserError, first_line
from rlme.store.saved_weights import find_saved_weights

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def whole_model_behind(name: str) -> str:
    """The whole model that this name is, or that it builds on."""
    if saved := find_saved_weights(name):
        return str(saved.folder) if saved.is_whole_model else saved.config.model.name
    if folder := adapter_folder(name):
        return _base_of_adapter(name, folder)
    return name


def is_run_or_adapter(name: str) -> bool:
    return bool(find_saved_weights(name) or adapter_folder(name))


def tokenizer_behind(name: str) -> str:
    """Where its tokenizer is. An adapter may bring one, with further tokens or another chat template."""
    folder = None if find_saved_weights(name) else adapter_folder(name)
    return str(folder) if folder and (folder / "tokenizer_config.json").is_file() else whole_model_behind(name)


def adapter_folder(name: str) -> Path | None:
    """The folder with the adapter's files, or None if the name is not an adapter's."""
    folder = Path(name) if os.path.isdir(name) else _download_adapter(name)  # noqa: PTH112 - pathlib raises on long names
    if not folder or not (folder / _ADAPTER_CONFIG).is_file():
        return None
    is_whole = any(any(folder.glob(pattern)) for pattern in _WHOLE_WEIGHTS)
    return None if is_whole else folder


@cache
def _download_adapter(name: str) -> Path | None:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from transformers.utils import cached_file

    try:
        is_known_model = isinstance(try_to_load_from_cache(name, "config.json"), str)
        if is_known_model or not cached_file(name, _ADAPTER_CONFIG):
            return None
        return Path(
            snapshot_download(name, allow_patterns=["adapter_*", "*token*", "*template*"], ignore_patterns="*/*")
        )
    except (OSError, ValueError):
        return None  # opening it as a whole model says what is wrong


def _base_of_adapter(name: str, folder: Path) -> str:
    """This also refuses an adapter that could not be merged."""
    path = folder / _ADAPTER_CONFIG
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Restore it from a copy.") from None

    if "num_virtual_tokens" in settings:
        raise UserError(
            f"{name} is a tuned prompt, which cannot be merged into weights. Give a LoRA adapter or the like."
        )
    if not any((folder / file_name).is_file() for file_name in _ADAPTER_WEIGHTS):
        raise UserError(f"{name} has no {_ADAPTER_WEIGHTS[0]}. Give the folder that PEFT saved, with all its files.")
    base = str(settings.get("base_model_name_or_path") or "")
    if not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
        raise UserError(
            f"{name} is an adapter for the model {base or '(none is named)'}, which is not there. "
            f"Set base_model_name_or_path in {path} to that model's folder or hub name."
        )
    return base
