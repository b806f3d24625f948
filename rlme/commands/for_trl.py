"""`rlme.for_trl`: any rlme reward as a reward function for TRL's trainers."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, groupby
from statistics import fmean
from typing import Any

from rlme.answers.reasoning import opens_reasoning
from rlme.config import general_config
from rlme.core import EpisodeScore, Interaction, Message, Sample, UserError, make_sample
from rlme.data.columns import to_problems
from rlme.data.conversations import read_conversation
from rlme.data.roles import OFF
from rlme.data.tokenizer import Tokenizer
from rlme.planning.launch import load_judges
from rlme.planning.python_arguments import as_weighted_rewards
from rlme.scoring.context import RewardContext
from rlme.scoring.weighted import WeightedRewards


def for_trl(reward: Any, *, model: str | None = None, settings: Mapping[str, Any] | None = None) -> "TrlFunction":
    """Wrap anything that `rlme.train` takes as `reward`.

        judge = rlme.for_trl(Judge("Is the response polite?", model="google/flan-t5-base"))
        trainer = GRPOTrainer(model=policy, reward_funcs=judge, train_dataset=rows)

    `model` names the policy. A judge that is its frozen self needs that, and so does a policy whose
    chat template opens a <think> block or whose reasoning is marked by control tokens, as gpt-oss's is.
    """
    return TrlFunction(as_weighted_rewards(reward), {"model.name": model or "", **(settings or {})})


class TrlFunction:
    """A callable with TRL's signature. Its models load at the first call, in the caller's process."""

    def __init__(self, rewards: Sequence[tuple[Any, float]], settings: Mapping[str, Any]) -> None:
        self._config = general_config(settings)
        self._resources = ExitStack()
        self.close = weakref.finalize(self, self._resources.close)  # TRL never closes a reward
        self._context = RewardContext(self._config, [], warnings.warn)
        self._resources.callback(self._context.close)
        self._rewards = WeightedRewards(self._context, rewards, [])
        self._context.check_all_options()
        if "live" in self._context.handles:
            raise UserError("A `live` judge needs rlme's own loop. Under TRL, use `self` or another model.")
        self._are_models_loaded = False
        self.__name__ = "+".join(self._rewards.names)  # TRL logs a reward under this

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        samples = self._to_samples(prompts, completions, columns)
        rows = [(f"completion {number}", sample.answers) for number, sample in enumerate(samples, 1)]
        self._rewards.require_labels(rows)
        if not self._are_models_loaded:
            self._resources.enter_context(load_judges(self._context))
            self._are_models_loaded = True

        # TRL puts a prompt's completions side by side.
        groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample.prompt)]
        with self._context.training(steps_done=getattr(columns.get("trainer_state"), "global_step", 0)):
            scores = list(chain.from_iterable(self._rewards.score(groups)))
        if self._rewards.has_failed and any(score.reward is None for score in scores):
            warnings.warn(f"A reward failed ({self._rewards.last_failure}), and returns None.", stacklevel=2)
        if log_metric := columns.get("log_metric"):
            _log_parts(scores, log_metric)
            for name, total in self._context.ledger.totals.items():
                log_metric(f"rlme/endpoints/{name}", total)
        return [score.training_reward for score in scores]

    def _to_samples(
        self, prompts: Sequence[Any], completions: Sequence[Any], arguments: Mapping[str, Any]
    ) -> list[Sample]:
        # The dataset's columns are the arguments that have an entry for each completion.
        columns = {}
        for name, values in arguments.items():
            if isinstance(values, list) and len(values) == len(prompts):
                columns[name] = values
        token_lists = columns.pop("completion_ids", [()] * len(prompts))

        rows = []
        for index, prompt in enumerate(prompts):
            cells = {name: values[index] for name, values in columns.items()}
            rows.append((f"completion {index + 1}", {"prompt": _last_turn(prompt, "user"), **cells}))
        # TRL's prompt is the user's own work, so no options are added to it unless a setting asks.
        data = self._config.data.changed({"choices_column": self._config.data.choices_column or OFF})
        problems = to_problems(rows, data, lambda _: None, need_question=False)

        samples = []
        for problem, prompt, completion, tokens in zip(problems, prompts, completions, token_lists, strict=True):
            text, starts_in_reasoning = self._read_completion(prompt, completion, tokens)
            turns = read_conversation(problem.source, completion) or []
            sample = make_sample(
                problem,
                text,
                interaction=Interaction.of(turns) if any(turn.is_about_tools for turn in turns) else None,
                prompt=prompt if isinstance(prompt, str) else "\n".join(map(_text_of, prompt)),
                starts_in_reasoning=starts_in_reasoning,
                tokens=tuple(tokens),
                truncated=len(tokens) >= self._config.rollout.max_tokens,
            )
            samples.append(sample)
        return samples

    def _read_completion(self, prompt: Any, completion: Any, tokens: Sequence[int]) -> tuple[str, bool]:
        """The policy's last turn, and whether that text starts inside its reasoning."""
        text = _last_turn(completion, "assistant")
        is_conversation = not isinstance(completion, str)
        if is_conversation and len(completion) > 1:
            return text, False  # TRL has parsed the turns of a tool's use, and taken their reasoning out
        if tokens and self._tokenizer and self._tokenizer.has_reasoning_tokens:
            return self._tokenizer.decode(tokens), self._opens_reasoning(prompt)  # TRL's text lacks those tokens
        is_parsed = is_conversation and any(key in completion[0] for key in ("reasoning_content", "thinking"))
        return text, not is_parsed and self._opens_reasoning(prompt)

    def _opens_reasoning(self, prompt: Any) -> bool:
        """TRL passes a conversation without its chat template, which only a named model can supply."""
        if isinstance(prompt, str):
            return opens_reasoning(prompt)
        return self._template_opens_reasoning

    @cached_property
    def _template_opens_reasoning(self) -> bool:
        tokenizer = self._tokenizer
        if not tokenizer or not tokenizer.has_chat_template:
            return False
        return opens_reasoning(tokenizer.chat([Message("user", "?")], thinking=self._config.prompt.thinking))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        model = self._config.model
        return Tokenizer(model.name, model.trust_remote_code) if model.name else None


def _log_parts(scores: Sequence[EpisodeScore], log_metric: Callable[[str, float], None]) -> None:
    for part in sorted(set(chain.from_iterable(score.parts for score in scores))):
        log_metric(f"rlme/{part}", fmean(score.parts[part] for score in scores if part in score.parts))


def _last_turn(value: Any, role: str) -> str:
    """TRL passes plain text, or a conversation. Of a conversation, this is that role's last turn."""
    if isinstance(value, str):
        return value
    for message in reversed(value):
        if message.get("role", role) == role:
            return _text_of(message)
    return ""


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
