"""What the logs say about replies, be they training episodes or held-out ones."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from rlme.core import Group, Sample, Score
from rlme.monitor.episode_metrics import episode_fields, episode_metrics, length_of

_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, Japanese and Chinese


def reply_fields(sample: Sample, accuracy: Score | None) -> dict[str, Any]:
    """The fields that every log of replies has for one reply."""
    return {
        **({"data": sample.dataset} if sample.dataset else {}),
        "prompt": sample.prompt,
        "text": sample.text,
        "extracted": sample.extracted,
        "finish_reason": "length" if sample.truncated else "stop",
        "correct": accuracy.value if accuracy else None,
        **episode_fields(sample),
    }


def reply_metrics(groups: Sequence[Group], accuracies: Sequence[Sequence[Score | None]]) -> dict[str, Any]:
    """The accuracy and the length of a batch of replies."""
    samples = list(chain.from_iterable(groups))
    measured = [score for score in chain.from_iterable(accuracies) if score]
    return {
        "accuracy": mean_of_known(score.value for score in measured),
        **mean_of_parts("accuracy", [score.parts for score in measured]),
        "length_chars": fmean(len(sample.written) for sample in samples),
        "length_tokens": fmean(len(sample.tokens) for sample in samples),
        "truncated_share": fmean(sample.truncated for sample in samples),
        **episode_metrics(samples),
    }


def dataset_metrics(reply_lines: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Where a run has several datasets: each one's main figures, under `data/NAME/FIGURE`, from replies' log lines."""
    lines_by_dataset = defaultdict(list)
    for line in reply_lines:
        if "data" in line:
            lines_by_dataset[line["data"]].append(line)
    metrics: dict[str, Any] = {}
    for name, lines in lines_by_dataset.items():
        metrics[f"data/{name}/accuracy"] = mean_of_known(line["correct"] for line in lines)
        metrics[f"data/{name}/reward"] = mean_of_known(line["reward"] for line in lines)
        metrics[f"data/{name}/length_chars"] = fmean(map(length_of, lines))
        metrics[f"data/{name}/replies"] = len(lines)
    return metrics


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_of_parts(prefix: str, parts_by_reply: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each part's mean over the replies that have it, under the key `PREFIX/PART`."""
    values_by_part: dict[str, list[float]] = {}
    for parts in parts_by_reply:
        for name, value in parts.items():
            values_by_part.setdefault(name, []).append(value)
    return {f"{prefix}/{name}": fmean(values) for name, values in values_by_part.items()}


def words(text: str) -> list[str]:
    """The text's words in lower case, without punctuation. In a script with no spaces, each character."""
    text = _UNSPACED_SCRIPTS.sub(r" \g<0> ", text).lower()
    return "".join(" " if _is_punctuation(character) else character for character in text).split()


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
