"""`rlme plot` and `rlme export`: things made from run folders alone."""

from collections.abc import Sequence
from pathlib import Path

from rlme.codec import Codec
from rlme.config import Config, general_config
from rlme.core import UserError
from rlme.core.resources import explain_shortages
from rlme.runs.display import Display
from rlme.runs.folder import Run
from rlme.runs.writer import check_new_folder, replace_folder


def plot(folders: Sequence[Path], out: Path | None) -> Path:
    runs = [Run(folder) for folder in folders]
    from rlme.runs.plots import plot_runs

    return plot_runs(runs, out or (runs[0].path if len(runs) == 1 else Path()) / "curves.png")


def export(folder: Path, out: Path, trust_remote_code: bool, best: bool) -> Config:
    """Write the run's final or best model whole, in float32: a small update would be rounded away in 16 bits."""
    run = Run(folder)
    config, saved = general_config(run.config), run.path / ("best" if best else "model")
    if best and not saved.is_dir():
        raise UserError(f"{folder} kept no best model: it had no monitor, or monitor.keep_best was off. Drop --best.")
    if not saved.is_dir():
        raise UserError(f"{folder} has no model, since it did not finish. Finish it with: rlme train --resume {folder}")
    if not any(saved.glob("adapter_model.safetensors" if config.model.lora_rank else "model*.safetensors")):
        raise UserError(f"{saved} holds no weights as safetensors, the only form that rlme opens. Restore it.")
    check_new_folder(out)
    if not best and run.info.get("status") not in ("finished", "stopped"):
        Display(stderr=True).warn(
            f"{folder} has been resumed and not finished, so this is the model of its last finish."
        )
    # Whether a model's code may run is this user's choice, not that of whoever made the run.
    source = {
        "name": config.model.name if config.model.lora_rank else str(saved),
        "trust_remote_code": trust_remote_code,
    }
    tokenizer = Codec(str(source["name"]), trust_remote_code).tokenizer

    import torch
    from peft import PeftModel

    from rlme.models.loading import load_model

    model = load_model(config.model.model_copy(update=source), torch.float32)
    if config.model.lora_rank:
        model = PeftModel.from_pretrained(model, saved).merge_and_unload()

    def fill(draft: Path) -> None:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)

    with explain_shortages("learner"):
        replace_folder(out.resolve(), fill)
    return config
