"""Trains the runs behind the manual's tables, keeps their metrics in results/, and rewrites the tables from those."""

import argparse
import subprocess
import sys
from pathlib import Path

from results import collapse, headline, intents, one_loop, own_job, xquad
from results.publish import ROOT, SCRIPTS, keep_metrics, write_pages

# Seed 0, of the runs and of the data, is the one that settings were tuned on.
_FRESH = "--seed 1 --set data.seed=1"
_INTENT_RECIPES = " ".join(
    f"results/intents_recipes/{name}.toml" for name in ("rlme_concise", "rlme", "rlvr", "format_only")
)
EXPERIMENTS = {
    "intents": f"{_INTENT_RECIPES} --setup results/intents.toml --seeds 3 --seed 1 --no-ray",
    "small": f"rlvr rlme rlme_concise format_only --seeds 3 {_FRESH} --set eval.every=20",
    "xquad": "rlme_concise rlvr --seeds 1 --seed 1 --steps 40 --set rollout.max_tokens=24 "
    "--set rewards.judge.sees=reply --set eval.size=1000 --set eval.every=20",
    "mel": f"grpo mel --seeds 1 {_FRESH} --steps 40",
    "mel_360m": f"grpo mel --seeds 1 {_FRESH} --steps 12 --set eval.every=6 --no-ray "
    "--setup small --model HuggingFaceTB/SmolLM2-360M-Instruct",
    "looped": f"grpo looped_rltt --seeds 6 {_FRESH} --model builtin:looped --set model.lora_rank=0 --no-ray",
}
_AFTERWARDS = {"intents": headline.draw, "looped": one_loop.keep_figures}
_NAMES = [*EXPERIMENTS, "collapse", *SCRIPTS, *own_job.TABLE_NAMES]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make results", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_NAMES)}; else all")
    parser.add_argument("--out", type=Path, default=Path("runs/results"), help="where the runs go")
    parser.add_argument("--xquad", type=Path, default=ROOT.parent / "shared/data/xquad/xquad.en.json")
    parser.add_argument("--banking77", type=Path, default=ROOT.parent / "shared/data/banking77/train.csv")
    parser.add_argument("--seed", help="train this seed alone, and keep the others' metrics as they are")
    parser.add_argument("--no-training", action="store_true", help="only rewrite the tables and figures")
    asked = parser.parse_args()
    names = [] if asked.no_training else asked.names or _NAMES
    if unknown := set(names) - set(_NAMES):
        parser.error(f"There is no experiment {min(unknown)}. Choose from: {', '.join(_NAMES)}.")
    if "xquad" in names and not asked.xquad.is_file():
        parser.error(f"There is no file {asked.xquad}. Give XQuAD's xquad.en.json as --xquad.")
    if set(names) & {"intents", *own_job.TABLE_NAMES} and not asked.banking77.is_file():
        parser.error(f"There is no file {asked.banking77}. Give BANKING77's train.csv as --banking77.")
    if "intents" in names and not asked.banking77.with_name("test.csv").is_file():
        parser.error(f"There is no test.csv beside {asked.banking77}. Put BANKING77's there.")
    for name in names:
        if name in own_job.TABLE_NAMES:
            own_job.keep_figures(name, asked.banking77, asked.out / name)
            continue
        if name in SCRIPTS:
            SCRIPTS[name].keep_figures(asked.out / name)
            continue
        if name == "collapse":
            collapse.train(asked.out / name, [int(asked.seed)] if asked.seed else collapse.SEEDS)
            keep_metrics(asked.out / name, name)
            continue
        folder, flags = asked.out / name, EXPERIMENTS[name].split()
        if asked.seed:
            flags += ["--seeds", "1", "--seed", asked.seed]
        if name == "xquad":
            train, test = xquad.write_splits(asked.xquad, folder)
            flags += ["--data", str(train), "--eval-data", str(test)]
        if name == "intents":
            train, test = intents.write_splits(asked.banking77.parent, folder)
            flags += ["--data", str(train), "--eval-data", str(test)]
        if status := subprocess.run([sys.executable, "-m", "rlme", "compare", *flags, "--out", folder]).returncode:
            sys.exit(status)
        keep_metrics(folder, name)
        if name in _AFTERWARDS and not asked.seed:  # these need every seed
            _AFTERWARDS[name](folder)
    write_pages()


if __name__ == "__main__":
    main()
