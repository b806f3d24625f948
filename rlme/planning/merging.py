"""Turns a run's saved weights into a plain model folder, for `rlme export` and `rlme eval`."""

from pathlib import Path

from rlme.core.shortages import explain_shortages
from rlme.data.tokenizer import Tokenizer
from rlme.store.files import replace_folder
from rlme.store.saved_weights import SavedWeights


def write_whole_model(saved: SavedWeights, out: Path, trust_remote_code: bool) -> None:
    """It is written in float32, since a small update would be rounded away in 16 bits."""
    name = str(saved.folder) if saved.is_whole_model else saved.config.model.name
    # Whether a model's code may run is this user's choice, not that of whoever made the run.
    model_settings = saved.config.model.changed({"name": name, "trust_remote_code": trust_remote_code})
    tokenizer = Tokenizer(name, trust_remote_code)

    import torch

    from rlme.models.loading import load_model, merge_trained_weights

    model = load_model(model_settings, torch.float32, torch.device("cpu"))
    if not saved.is_whole_model:
        merge_trained_weights(model, saved.read_weights())

    def write(folder: Path) -> None:
        model.save_pretrained(folder)
        tokenizer.save(folder)

    with explain_shortages("learner"):
        replace_folder(out.resolve(), write)
