"""`rlme export`: writes a run's weights as a plain model, which transformers and vLLM load as it is."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from rlme.config.dates import with_date
from rlme.core import UserError
from rlme.core.shortages import explain_shortages
from rlme.data.tokenizer import Tokenizer
from rlme.exporting.card import CURVES, describe_merge, model_card
from rlme.exporting.settings import generation_config, save_tokenizer
from rlme.planning.eval_settings import with_rows_system_turn
from rlme.planning.merging import load_merged
from rlme.reporting.terminal import Display
from rlme.run import Run
from rlme.store.checkpoints import list_checkpoints
from rlme.store.files import check_new_folder, replace_folder
from rlme.store.folder import RunFolder, has_ended
from rlme.store.saved_weights import SavedWeights, find_saved_weights


def export(
    folder: Path,
    out: Path,
    *,
    best: bool,
    trust_remote_code: bool,
    push_to_hub: str | None = None,
    public: bool = False,
) -> None:
    """`folder` is a run, or a folder of weights inside one, such as a checkpoint.

    The model is written in float32, since a small update would be rounded away in 16 bits.
    """
    display = Display(stderr=True)
    saved = choose_weights(folder, best)
    check_new_folder(out)
    if public and push_to_hub is None:
        raise UserError("--public is about the repository that --push-to-hub makes. Add that, or drop --public.")
    if saved.config.model.quantize != "none" and not find_spec("bitsandbytes"):
        raise UserError(
            "This run trained on quantized weights, which need bitsandbytes. Install rlme's `quantize` extra."
        )
    config = with_date(with_rows_system_turn(saved.config, saved.run))
    tokenizer = Tokenizer(str(saved.folder), trust_remote_code)
    repository = None
    if push_to_hub is not None:
        from rlme.exporting.hub import Repository

        repository = Repository(push_to_hub, public=public)

    model = load_merged(tokenizer, trust_remote_code)
    model.generation_config = generation_config(config, tokenizer, model.generation_config)

    def write(draft: Path) -> None:
        model.save_pretrained(draft)
        save_tokenizer(config, tokenizer, draft, display.warn, has_tools=bool(saved.run.info.get("tools")))
        if has_curves := bool(saved.run.metrics):
            Run(saved.run.path).plot(draft / CURVES)
        name = repository.name if repository else out.resolve().name
        (draft / "README.md").write_text(model_card(saved, config, name, has_curves), encoding="utf-8")

    with explain_shortages("learner"):
        replace_folder(out.resolve(), write)
    display.say(f"These are the weights of {saved.folder}. {describe_merge(saved)}")
    if repository:
        repository.upload(out)
        display.say(f"Uploaded to {repository.url}")


def choose_weights(folder: Path, best: bool) -> SavedWeights:
    is_run = (folder / "run.json").exists()
    if not is_run and (saved := find_saved_weights(folder)):
        if best:
            raise UserError(f"{folder} names the weights already. Drop --best, or give the run's folder.")
        return saved
    run = RunFolder(folder)
    saved = _best_weights(run) if best else _final_weights(run)
    saved.check()
    return saved


def _best_weights(run: RunFolder) -> SavedWeights:
    if not (run.path / "best").is_dir():
        raise UserError(
            f"{run.path} kept no best model: it held no rows out, or monitor.keep_best was off. Drop --best."
        )
    return SavedWeights(run, run.path / "best")


def _final_weights(run: RunFolder) -> SavedWeights:
    if not (run.path / "model").is_dir():
        checkpoints = list_checkpoints(run.path)
        other_way = f"Export its checkpoint {checkpoints[-1]} in its place. " if checkpoints else ""
        raise UserError(
            f"{run.path} has no model, since it did not finish. {other_way}To finish it: "
            f"rlme train --resume {shlex.quote(str(run.path))}"
        )
    if not has_ended(run.info):
        Display(stderr=True).warn(
            f"{run.path} has been resumed and not finished, so this is the model of its last finish."
        )
    return SavedWeights(run, run.path / "model")
