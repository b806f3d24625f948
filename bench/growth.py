"""Makes one size of a job ten times larger. The model is tiny, so that attention and bookkeeping stand out."""

from collections.abc import Iterator
from pathlib import Path

from bench import with_rlme, work
from bench.trial import trial

_SIZES = {"rollout.max_tokens": 100, "rollout.samples": 8, "steps": 3, "rows": 10_000}


def growth(folder: Path) -> Iterator[str]:
    from tests.tiny import save_model

    model = work.endless(save_model(folder / "tiny", max_position_embeddings=2048), folder / "tiny-endless")
    for larger in ("nothing", *_SIZES):
        sizes = {key: size * (10 if key == larger else 1) for key, size in _SIZES.items()}
        data = work.random_words(model, sizes.pop("rows"), 32, folder / "rows.jsonl")
        random_work = work.random_work(model, data, prompts=2, reply_tokens=sizes["rollout.max_tokens"])
        settings = {**random_work, **sizes, "cluster.ray": False}
        out = str(folder / f"growth-{larger}")
        run = trial("bench.with_rlme:train", settings, out)
        needed = with_rlme.needed_operations(settings, out)
        sample, update = (sum(step[f"seconds/{phase}"] for step in run["steps"]) for phase in ("sample", "update"))
        yield (
            f"10 x {larger}: replies of {run['steps'][0]['length_tokens']:.0f} tokens, "
            f"start-up {run['first_step_began'] - run['began']:.1f} s, sampling {sample:.2f} s, "
            f"update {update:.2f} s, arithmetic {sum(needed['sample'] + needed['update']) / 1e9:.1f} GFLOP, "
            f"peak {run['peak_gb']:.2f} GB"
        )
