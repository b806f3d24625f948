"""Trains the runs behind the manual's tables, keeps their metrics in results/, and rewrites the tables from those."""

import argparse
from pathlib import Path

from results import audits, collapse, headline, intents, llmbar, one_loop, own_job, xquad
from results.commands import run_rlme
from results.kept import ROOT
from results.publish import SCRIPTS, keep_metrics, write_pages

_DATA = ROOT.parent / "shared/data"
# Settings were tuned on seed 0, of the runs and of the data. Those of `intents` were tuned on seeds 0 to 3.
_FRESH = "--seed 1 --set data.seed=1"
_INTENT_RECIPES = " ".join(
    f"results/intents_recipes/{name}.toml" for name in ("rlme_concise", "rlme", "rlvr", "format_only")
)
EXPERIMENTS = {
    "intents": f"{_INTENT_RECIPES} --setup results/intents.toml --seeds 3 --seed 4 --no-ray",
    "small": f"rlvr rlme rlme_concise format_only --seeds 3 {_FRESH} --set eval.every=20",
    "xquad": "rlme_concise rlvr --seeds 1 --seed 1 --steps 40 --set rollout.max_tokens=24 "
    "--set rewards.judge.sees=reply --set eval.size=1000 --set eval.every=20",
    "mel": f"grpo mel --seeds 1 {_FRESH} --steps 40",
    "mel_360m": f"grpo mel --seeds 1 {_FRESH} --steps 12 --set eval.every=6 --no-ray "
    "--setup small --model HuggingFaceTB/SmolLM2-360M-Instruct",
    "looped": f"grpo looped_rltt --seeds 6 {_FRESH} --model builtin:looped --set model.lora_rank=0 --no-ray",
}
_AFTERWARDS = {"intents": headline.draw, "looped": one_loop.keep_figures}
_NAMES = [*EXPERIMENTS, "collapse", "audits", "llmbar", *SCRIPTS, *own_job.TABLE_NAMES]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make results", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_NAMES)}; else all")
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="where the runs go")
    parser.add_argument("--xquad", type=Path, default=_DATA / "xquad/xquad.en.json")
    parser.add_argument("--banking77", type=Path, default=_DATA / "banking77/train.csv", help="test.csv lies beside it")
    parser.add_argument("--llmbar", type=Path, default=_DATA / "llmbar", help=f"holds {' and '.join(llmbar.PARTS)}")
    parser.add_argument("--seed", help="train this seed alone, and keep the others' metrics as they are")
    parser.add_argument("--no-training", action="store_true", help="only rewrite the tables and figures")
    asked = parser.parse_args()
    names = [] if asked.no_training else asked.names or _NAMES
    for name in names:
        if name not in _NAMES:
            parser.error(f"There is no experiment {name}. Choose from: {', '.join(_NAMES)}.")
        for path, flag in _public_files(name, asked).items():
            if not path.is_file():
                parser.error(f"{name} needs the file {path}, which is not there. Say where the data is with {flag}.")
    for name in names:
        _repeat(name, asked)
    write_pages()


def _public_files(name: str, asked: argparse.Namespace) -> dict[Path, str]:
    """The files that an experiment reads, each with the flag that locates it."""
    if name == "xquad":
        return {asked.xquad: "--xquad"}
    if name == "llmbar":
        return {asked.llmbar / part: "--llmbar" for part in llmbar.PARTS}
    if name == "intents":
        return {asked.banking77.with_name(split): "--banking77" for split in ("train.csv", "test.csv")}
    if name in own_job.TABLE_NAMES:
        return {asked.banking77: "--banking77"}
    return {}


def _repeat(name: str, asked: argparse.Namespace) -> None:
    folder = asked.out / name
    if name in own_job.TABLE_NAMES:
        own_job.keep_figures(name, asked.banking77, folder)
    elif name in SCRIPTS:
        SCRIPTS[name].keep_figures(folder)
    elif name == "audits":
        audits.keep_figures()
    elif name == "llmbar":
        llmbar.keep_figures(asked.llmbar)
    elif name == "collapse":
        collapse.train(folder, [int(asked.seed)] if asked.seed else collapse.SEEDS)
        keep_metrics(folder, name)
    else:
        _compare(name, folder, asked)


def _compare(name: str, folder: Path, asked: argparse.Namespace) -> None:
    """Run an experiment that is one `rlme compare` command."""
    flags = EXPERIMENTS[name].split()
    if asked.seed:
        flags += ["--seeds", "1", "--seed", asked.seed]
    splitters = {"xquad": (xquad, asked.xquad), "intents": (intents, asked.banking77.parent)}
    if name in splitters:
        task, source = splitters[name]
        train, test = task.write_splits(source, folder)
        flags += ["--data", str(train), "--eval-data", str(test)]
    run_rlme("compare", *flags, "--out", folder)
    keep_metrics(folder, name)
    if name in _AFTERWARDS and not asked.seed:  # these need every seed
        _AFTERWARDS[name](folder)


if __name__ == "__main__":
    main()
