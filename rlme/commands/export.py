"""`rlme export`: writes a run's weights as a plain model, which transformers and vLLM load as it is."""

import shlex
import sys
from pathlib import Path

from rlme.config.schema import PromptConfig
from rlme.core import UserError
from rlme.planning.merging import write_whole_model
from rlme.reporting.terminal import Display
from rlme.store.checkpoints import list_checkpoints
from rlme.store.files import check_new_folder
from rlme.store.folder import RunFolder, has_ended
from rlme.store.saved_weights import SavedWeights, find_saved_weights


def export(folder: Path, out: Path, *, best: bool, trust_remote_code: bool) -> None:
    """`folder` is a run, or a folder of weights inside one, such as a checkpoint."""
    saved = _choose_weights(folder, best)
    check_new_folder(out)
    write_whole_model(saved, out, trust_remote_code)
    if saved.config.prompt.changed({"date": ""}) != PromptConfig():
        command = f"rlme data FILE --recipe {saved.run.path}/config.toml"
        print(f"It was trained on prompts of a form of its own. See them with: {command}", file=sys.stderr)


def _choose_weights(folder: Path, best: bool) -> SavedWeights:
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
