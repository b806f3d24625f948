"""Finds and reads the weights that a run saved: its last (model/), its best (best/) or a checkpoint's."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlme.config import Config, general_config
from rlme.core import UserError, Weights, suggest
from rlme.core.tokens import ADAPTER_FILE, adapter_name
from rlme.store.checkpoints import LEARNER_FILE, list_checkpoints
from rlme.store.folder import START, RunFolder, has_ended, run_folders


@dataclass(frozen=True)
class SavedWeights:
    """One folder of weights inside a run."""

    run: RunFolder
    folder: Path

    @property
    def config(self) -> Config:
        """The run's settings, in which `model.name` is the whole model that these weights were trained on."""
        return with_own_start(general_config(self.run.config), self.run.path)

    @property
    def is_checkpoint(self) -> bool:
        return self.folder.parent.name == "checkpoints"

    @property
    def is_whole_model(self) -> bool:
        """Whether transformers can open the folder. If not, it holds only the tensors that trained."""
        return not self.is_checkpoint and not self.config.model.lora_rank

    def check(self) -> None:
        """Refuse a folder whose weights are missing."""
        if self.is_checkpoint:
            pattern = LEARNER_FILE
        elif self.is_whole_model:
            pattern = "model*.safetensors"
        else:
            pattern = ADAPTER_FILE
        if not any(self.folder.glob(pattern)):
            raise UserError(
                f"{self.folder} holds no weights as safetensors, the only form that rlme opens. Restore it."
            )

    def read_weights(self) -> Weights:
        """The tensors that trained, from a folder that is not a whole model."""
        tensors = self._read_tensors()
        model = self.config.model
        if not model.lora_rank:
            return Weights(tensors)
        if self.is_checkpoint:
            tensors = {adapter_name(name): tensor for name, tensor in tensors.items()}
        lora_config = {
            "peft_type": "LORA",
            "r": model.lora_rank,
            "lora_alpha": model.lora_alpha,
            "target_modules": sorted({_adapted_module(name) for name in tensors}),
        }
        return Weights(tensors, lora_config)

    def _read_tensors(self) -> dict[str, Any]:
        from safetensors import SafetensorError, safe_open

        path = self.folder / (LEARNER_FILE if self.is_checkpoint else ADAPTER_FILE)
        prefix = "weight/" if self.is_checkpoint else ""  # a checkpoint also holds AdamW's tensors
        try:
            with safe_open(path, "numpy") as file:
                keys = file.keys()
                return {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def with_own_start(config: Config, run: Path) -> Config:
    """Name the run's own copy of the model that it began with, if it has one. The original may have changed."""
    folder = run.resolve() / START
    return config.changed({"model.name": str(folder)}) if folder.is_dir() else config


def find_saved_weights(name: str | Path) -> SavedWeights | None:
    """The weights that a path means, if it is a run or a folder of weights in one. Otherwise None."""
    path = Path(name).expanduser()
    if not os.path.isdir(path):  # noqa: PTH112 - pathlib raises on a name that is too long
        _refuse_mistyped_run(path)
        return None
    path = path.resolve()
    saved = _latest_weights(path, name) if (path / "run.json").is_file() else _weights_inside_run(path)
    if saved:
        saved.check()
    return saved


def _latest_weights(path: Path, name: str | Path) -> SavedWeights:
    """A run's final model if it has ended, and otherwise its last checkpoint."""
    run = RunFolder(path)
    if has_ended(run.info) and (path / "model").is_dir():
        return SavedWeights(run, path / "model")
    checkpoints = list_checkpoints(path)
    if not checkpoints:
        raise UserError(f"{name} has saved no weights yet. Go on with: rlme train --resume {shlex.quote(str(name))}")
    return SavedWeights(run, checkpoints[-1])


def _weights_inside_run(path: Path) -> SavedWeights | None:
    if path.parent.name == "checkpoints":
        run_path = path.parent.parent
    elif path.name in ("model", "best"):
        run_path = path.parent
    else:
        return None
    return SavedWeights(RunFolder(run_path), path) if (run_path / "run.json").is_file() else None


def _refuse_mistyped_run(path: Path) -> None:
    """A missing folder inside a run, or among runs, is a mistake and not a name on the hub."""
    for parent in path.parents[:2]:
        if os.path.isfile(parent / "run.json"):  # noqa: PTH113
            folders = list_checkpoints(parent)
            folders += [parent / name for name in ("best", "model") if (parent / name).is_dir()]
            listing = ", ".join(map(str, folders)) or "no weights yet"
            raise UserError(f"There is no folder {path}. That run has: {listing}.")
    if len(path.parts) > 1 and (runs := run_folders(path.parent)):
        raise UserError(f"There is no run {path}. {suggest(str(path), map(str, runs))}")


def _adapted_module(tensor_name: str) -> str:
    """`q_proj` for `base_model.model.layers.0.self_attn.q_proj.lora_A.weight`."""
    module_path, _, _ = tensor_name.partition(".lora_")
    return module_path.rpartition(".")[2]
