"""The middle piece of a judge: asks one model or several, and joins what they make of a reply.

Every kind of judge is made of three pieces:

    make the prompt     judge_prompt.py, or a template of the kind's own
    call the models     `Panel`, here
    read the verdict    verdicts.py from log-probs, or written_verdicts.py from what a model writes

A kind subclasses `PanelJudge`, and says only what to ask and how verdicts become a score.
rubric.py and pairwise.py are short examples.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar, Literal

from rlme import Context, Group, LanguageModel, Reward, Score, UserError

from .verdicts import LogprobReader, Query, Verdict
from .written_verdicts import WrittenReader

_MODEL_DESCRIPTIONS = {"self": "the model's frozen self", "live": "the model as it trains"}


@dataclass(eq=False, kw_only=True)
class PanelJudge(Reward):
    """The options that all kinds of judge have.

    Args:
        model: Who judges: "self" (the untrained policy, and the default), "live" (the policy as it
            trains), a hub name, a folder or MODEL@URL. It may be a list, or a dict of weights.
        join: How several models' scores become one: their weighted "mean", or their "min".
        writes: Have the model write its verdict, after any reasoning. With "auto", only a model
            that gives no log-probs does.
        max_tokens: The most that it may write.
        any_spelling: Also count the log-probs of "Yes", " yes", "YES" and so on.
        min_mass: The least probability that yes and no should get together. A first batch below
            it stops the run. For a single reply, the shortfall counts as no.
    """

    model: str | list[str] | dict[str, float] | None = None
    join: Literal["mean", "min"] = "mean"
    writes: Literal["auto"] | bool = "auto"
    max_tokens: int = 512
    any_spelling: bool = True
    min_mass: float = 0.02

    # A run fills these in from [rewards.judge], so that `--judge` names the model of every kind.
    judge_options: ClassVar[tuple[str, ...]] = ("model", "join", "writes", "max_tokens", "any_spelling", "min_mass")

    def start(self, context: Context) -> None:
        self.panel = Panel(self, context)

    @abstractmethod
    def queries(self, group: Group) -> list[Query]:
        """The most that each model is asked about one group. A dry run estimates the cost from it."""

    def variants(self) -> dict[str, "PanelJudge"]:
        """A judge for each of the models alone, by its name, for the audit to compare."""
        return {model.name: replace(self, model=model.name) for model in self.panel.models}


class Panel:
    """A judge's models, each with the reader that suits it."""

    def __init__(
        self, options: PanelJudge, context: Context, *, normalise: bool = True, scale: tuple[int, int] | None = None
    ) -> None:
        """`normalise` and `scale` are as `Judge` describes them."""
        _check_options(options, scale)
        self._options = options
        self._warn = context.warn
        self._is_first_batch = True

        weights = _model_weights(options)
        self.weights = list(weights.values())
        self.models = [context.model(name) for name in weights]
        written = WrittenReader(max_tokens=options.max_tokens, scale=scale)
        by_logprobs = LogprobReader(any_spelling=options.any_spelling, normalise=normalise, min_mass=options.min_mass)
        self.readers: list[WrittenReader | LogprobReader] = [
            written if scale or self._writes(model) else by_logprobs for model in self.models
        ]

    def ask(self, queries: Sequence[Query]) -> list[dict[Query, Verdict]]:
        """For each model, its verdict on each query."""
        # Queries keep their order, since those about one reply share a prefix.
        batches = defaultdict(list)
        for query in queries:
            batches[query.yes, query.no].append(query)

        verdicts_by_model = []
        for model, reader in zip(self.models, self.readers, strict=True):
            verdicts: dict[Query, Verdict] = {}
            for batch in batches.values():
                batch_verdicts = reader.read(model, batch)
                if self._is_first_batch:
                    self._check_model_answers(model, batch[0], batch_verdicts)
                verdicts.update(zip(batch, batch_verdicts, strict=True))
            verdicts_by_model.append(verdicts)
        self._is_first_batch = False
        return verdicts_by_model

    def weights_for(self, values: Sequence[float]) -> list[float]:
        """What each model counts for, given its score of a reply. With "min", only the lowest counts."""
        if self._options.join == "mean":
            return self.weights
        lowest = values.index(min(values))
        return [float(index == lowest) for index in range(len(values))]

    def diagnose(self, verdicts: Sequence[Verdict]) -> dict[str, float]:
        """Tell how judging one reply went, for the log, and warn if it was too long to judge."""
        is_too_long = any(verdict.is_too_long for verdict in verdicts)
        if is_too_long:
            self._warn("Some replies are too long for the judge, and get its lowest score. Lower rollout.max_tokens.")
        parts = {"too_long": float(is_too_long)}
        if masses := [verdict.mass for verdict in verdicts if verdict.mass is not None]:
            parts["mass"] = min(masses)
        return parts

    def check_fits(self, prompt: str, source: str) -> None:
        """Refuse a row whose prompt fills a model's context before any reply is added to it."""
        for model, reader in zip(self.models, self.readers, strict=True):
            # No token is shorter than a byte, so a text this short fits and need not be tokenised.
            if len(prompt.encode()) <= (model.room("") - reader.max_tokens) // 2:
                continue
            room = model.room(prompt) - reader.max_tokens
            if room < 1:
                fix = "Lower rewards.judge.max_tokens, shorten" if reader.max_tokens else "Shorten"
                raise UserError(
                    f"{source} is {1 - room} tokens too long for the judge {model.name}, even with no "
                    f"reply. {fix} or remove the row, or choose a --judge with a longer context."
                )

    def describe(self) -> str:
        names = []
        for model, reader in zip(self.models, self.readers, strict=True):
            name = _MODEL_DESCRIPTIONS.get(model.name, model.name)
            names.append(f"{name} (which writes its verdict)" if reader.max_tokens else name)
        if len(names) == 1:
            return names[0]
        lowest = ", of whose scores the lowest counts," if self._options.join == "min" else ""
        return f"each of {', '.join(names)}{lowest}"

    def _writes(self, model: LanguageModel) -> bool:
        has_logprobs = getattr(model, "has_logprobs", True)  # a user's stand-in for a model need not say
        if self._options.writes == "auto":
            return not has_logprobs
        if not self._options.writes and not has_logprobs:
            raise UserError(f"The judge {model.name} returns no log-probs. Set rewards.judge.writes to auto.")
        return self._options.writes

    def _check_model_answers(self, model: LanguageModel, query: Query, verdicts: Sequence[Verdict]) -> None:
        """Refuse a model that mostly says neither yes nor no, as one that thinks first does."""
        masses = [verdict.mass for verdict in verdicts if verdict.mass is not None]
        if masses and fmean(masses) < self._options.min_mass:
            raise UserError(
                f'The judge {model.name} is not answering: it gives "{query.yes}" and "{query.no}" '
                f"together only {fmean(masses):.2%} of its probability. If it thinks first, pass --set "
                "rewards.judge.writes=true. Otherwise choose an instruction-tuned --judge, change "
                "rewards.judge.template, or lower rewards.judge.min_mass to go on."
            )


def failure_among(verdicts: Sequence[Verdict]) -> Score | None:
    """The score that leaves a reply out of training, if any of its verdicts is missing."""
    for verdict in verdicts:
        if verdict.failure:
            return Score(math.nan, reason=verdict.failure)
    return None


def _check_options(options: PanelJudge, scale: tuple[int, int] | None) -> None:
    if not 0 <= options.min_mass <= 1:
        raise UserError(f"rewards.judge.min_mass cannot be {options.min_mass}. Give a probability from 0 to 1.")
    if options.max_tokens < 1:
        raise UserError(f"rewards.judge.max_tokens cannot be {options.max_tokens}. Give 1 or more.")
    if options.join == "min" and isinstance(options.model, dict):
        raise UserError("A minimum over judges has no use for weights. Give rewards.judge.model as a list.")
    if scale and scale[0] >= scale[1]:
        raise UserError(f"rewards.judge.scale cannot be {list(scale)}. Give [lowest, highest], such as [1, 5].")
    if scale and options.writes is False:
        raise UserError("A grade is read from what the judge writes. Drop rewards.judge.scale or rewards.judge.writes.")


def _model_weights(options: PanelJudge) -> dict[str, float]:
    """Turn any form of the `model` option into a weight for each name."""
    model = "self" if options.model is None else options.model
    if isinstance(model, str):
        weights = {model: 1.0}
    elif isinstance(model, dict):
        weights = model
    else:
        weights = {name: 1 / len(set(model)) for name in model}
    are_valid = all(name.strip() and 0 < weight < math.inf for name, weight in weights.items())
    if not weights or not are_valid:
        raise UserError("rewards.judge.model needs a name, a list of names, or a table of weights above 0.")
    return weights
