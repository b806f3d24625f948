"""The figures of `rlme eval`: greedy accuracy, avg@k, pass@k, majority@k and lengths."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from statistics import fmean

from rlme.monitor.episode_metrics import episode_metrics
from rlme.monitor.held_out import ProblemResult
from rlme.monitor.intervals import Interval, are_shares, of_shares, of_values


def summarise_results(results: Sequence[ProblemResult]) -> dict[str, Interval]:
    """Each figure's mean and 95% interval. Problems are the units, since a problem's replies are related."""
    values_by_figure = defaultdict(list)
    for result in results:
        for name, value in problem_figures(result).items():
            values_by_figure[name].append(value)
    return {name: _interval(name, values) for name, values in values_by_figure.items()}


def problem_figures(result: ProblemResult) -> dict[str, float]:
    """The figures of one problem. Those that cannot be measured on it are left out."""
    figures: dict[str, float] = {}
    if accuracy := result.greedy_accuracy:
        figures["accuracy"] = accuracy.value
        for part, value in accuracy.parts.items():
            figures[f"accuracy/{part}"] = value
    figures |= _sampled_accuracy_figures(result)
    for name, reading in result.readings.items():
        if reading is not None:
            figures[f"monitor/{name}"] = reading

    figures["length_chars"] = len(result.greedy.written)
    figures["length_tokens"] = len(result.greedy.tokens)
    figures["truncated_share"] = result.greedy.truncated
    episode_figures = episode_metrics([result.greedy])
    figures |= {name: episode_figures[name] for name in ("turns", "tool_calls", "env_failures") if episode_figures}
    if sampled := result.replies[1:]:
        figures["sampled/length_chars"] = fmean(len(reply.written) for reply in sampled)
        figures["sampled/length_tokens"] = fmean(len(reply.tokens) for reply in sampled)
        figures["sampled/truncated_share"] = fmean(reply.truncated for reply in sampled)
    return figures


def pass_at(k: int, scores: Sequence[float]) -> float:
    """The best of k replies, averaged over every choice of k. For scores of 0 and 1, the unbiased pass@k."""
    total = 0.0
    for rank, score in enumerate(sorted(scores)):
        # This score is the best of a choice whose other k - 1 come from the `rank` scores below it.
        total += comb(rank, k - 1) * score
    return total / comb(len(scores), k)


def _sampled_accuracy_figures(result: ProblemResult) -> dict[str, float]:
    accuracies = result.accuracies[1:]
    scores = [accuracy.value for accuracy in accuracies if accuracy]
    if not scores or len(scores) < len(accuracies):
        return {}

    count = len(scores)
    figures = {f"avg@{count}": fmean(scores)}
    for k in range(2, count + 1):
        is_power_of_two = k.bit_count() == 1
        if is_power_of_two or k == count:
            figures[f"pass@{k}"] = pass_at(k, scores)
    # A tie counts as the mean of its answers, as a draw among them would. No vote at all is wrong.
    winners = [score for score, has_won in zip(scores, result.in_majority, strict=True) if has_won]
    figures[f"majority@{count}"] = fmean(winners or [min(0, *scores)])
    return figures


def _interval(name: str, values: Sequence[float]) -> Interval:
    if "length" in name or name in ("turns", "tool_calls"):
        return of_values(values).at_least(0)
    return of_shares(values) if are_shares(values) else of_values(values)
