"""Turns a run's weights or a PEFT adapter into a whole model, which is all that a worker can load.

`rlme export` writes such a model. Every other command comes through `with_whole_models`.
"""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlme.cluster.placement import Job, Placement
from rlme.config.schema import ModelConfig
from rlme.core import UserError, first_line
from rlme.core.shortages import explain_shortages
from rlme.data.tokenizer import Tokenizer
from rlme.models.sources import adapter_folder, is_run_or_adapter
from rlme.store.files import replace_folder
from rlme.store.saved_weights import find_saved_weights


@contextmanager
def with_whole_models(placement: Placement, start_folder: Path | None = None) -> Iterator[Placement]:
    """The placement, with a whole model's folder in place of each run and each adapter that its jobs name.

    The model that is to be trained goes to `start_folder`, where it stays. Any other lasts until the block ends.
    """
    with ExitStack() as stack:
        folders: dict[str, str] = {}
        for job in sorted(placement.jobs, key=lambda job: job.role != "learner"):
            model = job.config.model
            if model.name not in folders:
                folders[model.name] = whole_model(model, stack, start_folder if job.role == "learner" else None)

        def renamed(job: Job) -> Job:
            return replace(job, config=job.config.changed({"model.name": folders[job.config.model.name]}))

        devices = [replace(device, jobs=list(map(renamed, device.jobs))) for device in placement.devices]
        yield replace(placement, devices=devices)


def whole_model(settings: ModelConfig, stack: ExitStack, folder: Path | None = None) -> str:
    """The name under which the model loads. If it has to be written, that is to `folder`, or until `stack` closes."""
    if not is_run_or_adapter(settings.name):
        return settings.name
    saved = find_saved_weights(settings.name)
    if saved and saved.is_whole_model and not folder:
        return str(saved.folder)

    import torch

    folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlme-")), "model")
    tokenizer = Tokenizer(settings.name, settings.trust_remote_code)
    # Quantizing weights that lie on the grid again would round a small update away altogether.
    model = load_merged(tokenizer, settings.trust_remote_code, into_quantized=settings.quantize == "none")
    if settings.lora_rank and settings.dtype != "auto":  # the workers keep no more than this
        model.to(getattr(torch, settings.dtype))

    def write(draft: Path) -> None:
        model.save_pretrained(draft)
        tokenizer.save(draft)

    with explain_shortages("driver"):
        replace_folder(folder, write)
    return str(folder)


def load_merged(tokenizer: Tokenizer, trust_remote_code: bool, *, into_quantized: bool = True) -> Any:
    """Load the run or the adapter that the tokenizer was opened for, as a whole model in float32 on the CPU.

    A run under `model.quantize` trained on rounded weights. `into_quantized` merges into those, and not the originals.
    """
    import torch

    from rlme.models.loading import load_model, merge_trained_weights

    # Whether a model's code may run is this user's choice, not that of whoever made the run.
    base = ModelConfig(name=tokenizer.base_name, trust_remote_code=trust_remote_code)
    with explain_shortages("driver"):
        model = load_model(base, torch.float32, torch.device("cpu"))
    saved = find_saved_weights(tokenizer.name)
    if not saved:
        return _merge_adapter(model, tokenizer)
    if into_quantized and saved.config.model.quantize != "none":
        _round_as_quantized(model, saved.config.model)
    if not saved.is_whole_model:
        merge_trained_weights(model, saved.read_weights())
    return model


def _round_as_quantized(model: Any, settings: ModelConfig) -> None:
    import torch

    from rlme.models.loading import adapted_layers
    from rlme.models.quantized import QuantizedLinear

    for layer in adapted_layers(model).values():
        as_loaded = deepcopy(layer).to(getattr(torch, settings.dtype))
        rounded = QuantizedLinear(as_loaded, settings.quantize, model.device).weight
        layer.weight.data.copy_(rounded if isinstance(layer, torch.nn.Linear) else rounded.T)


def _merge_adapter(model: Any, tokenizer: Tokenizer) -> Any:
    """PEFT merges anyone's adapter, of whatever kind and rank, and with any whole layers that it holds."""
    from peft import PeftModel
    from safetensors import SafetensorError

    if len(tokenizer.hf_tokenizer) > model.get_input_embeddings().num_embeddings:  # it was trained with new tokens
        model.resize_token_embeddings(len(tokenizer.hf_tokenizer), mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            # PEFT only warns of this, and would pass the untrained model off as the trained one.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            adapted = PeftModel.from_pretrained(model, str(adapter_folder(tokenizer.name)), torch_device="cpu")
            merged = adapted.merge_and_unload()
    except (AttributeError, KeyError, RuntimeError, SafetensorError, TypeError, UserWarning, ValueError) as error:
        raise UserError(
            f"The adapter {tokenizer.name} cannot be merged into {tokenizer.base_name} ({first_line(error)[:300]}). "
            "Check that its adapter_config.json names the model that it was trained on."
        ) from None
    merged.config.tie_word_embeddings = merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    return merged
