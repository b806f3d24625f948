"""`rlme plot`, `report` and `export`: things made from run folders alone."""

from collections.abc import Sequence
from pathlib import Path

from rlme.codec import Codec
from rlme.core import UserError
from rlme.core.resources import explain_shortages
from rlme.runs.display import Display
from rlme.runs.folder import Run
from rlme.runs.saved import Saved, find_saved
from rlme.runs.writer import check_file, check_new_folder, replace_folder, write_text


def plot(folders: Sequence[Path], out: Path | None, keys: Sequence[str], smoothing: int) -> Path:
    runs = [Run(folder) for folder in folders]
    from rlme.runs.plots import plot_runs

    return plot_runs(runs, _beside(runs, out, "curves.png"), keys, smoothing)


def report(folders: Sequence[Path], out: Path | None) -> Path:
    runs = [Run(folder) for folder in folders]
    check_file(out := _beside(runs, out, "report.html"))
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"Cannot write the report to {out}. Give a file name that ends in .html.")
    from rlme.report.page import render

    with explain_shortages("driver"):
        return write_text(out, render(runs))


def _beside(runs: Sequence[Run], out: Path | None, name: str) -> Path:
    return out.expanduser() if out else (runs[0].path if len(runs) == 1 else Path()) / name


def export(folder: Path, out: Path, trust_remote_code: bool, best: bool) -> Saved:
    """Of a run's last or best weights, or of the folder in it that is named."""
    is_inside = not (folder / "run.json").exists() and not best
    saved = (find_saved(folder) if is_inside else None) or _finished(folder, best)
    check_new_folder(out)
    write_whole(saved, out, trust_remote_code)
    return saved


def _finished(folder: Path, best: bool) -> Saved:
    run = Run(folder)
    saved = Saved(run, run.path / ("best" if best else "model"))
    if best and not saved.folder.is_dir():
        raise UserError(f"{folder} kept no best model: it had no monitor, or monitor.keep_best was off. Drop --best.")
    if not saved.folder.is_dir():
        raise UserError(f"{folder} has no model, since it did not finish. Finish it with: rlme train --resume {folder}")
    if not best and run.info.get("status") not in ("finished", "stopped"):
        Display(stderr=True).warn(
            f"{folder} has been resumed and not finished, so this is the model of its last finish."
        )
    return saved.check()


def write_whole(saved: Saved, out: Path, trust_remote_code: bool) -> None:
    """In float32: a small update would be rounded away in 16 bits."""
    settings = saved.config.model
    # Whether a model's code may run is this user's choice, not that of whoever made the run.
    source = {"name": str(saved.folder) if saved.is_whole else settings.name, "trust_remote_code": trust_remote_code}
    tokenizer = Codec(str(source["name"]), trust_remote_code).tokenizer

    import torch

    from rlme.models.loading import add_trained, load_model

    model = load_model(settings.model_copy(update=source), torch.float32)
    if not saved.is_whole:
        add_trained(model, saved.weights())

    def fill(draft: Path) -> None:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)

    with explain_shortages("learner"):
        replace_folder(out.resolve(), fill)
