"""The handle through which a reward, in the driver, reads log-probs from a model on a worker."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlme.config import Config
from rlme.core import LogprobQuery, Message, RlmeError, Tokens, TokenScorer, UserError
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_judge_engine

POLICY_NAMES = ("self", "live")  # the policy with its initial weights, and as it trains


@dataclass(eq=False, kw_only=True)
class ModelHandle:
    """Implements `rlme.LanguageModel`. It exists before its model loads, so that rewards can check fit."""

    name: str  # as the reward asked for it
    tokenizer: Tokenizer
    max_length: int
    engine_name: str  # of the engine that runs it, if it gets a worker
    needs_worker: bool  # if not, the policy's own engine serves it
    use_chat_template: bool
    date: str = ""  # for a chat template that prints one
    engine: TokenScorer | None = None  # set by planning/launch.py once the model is loaded

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def room(self, prompt: str) -> int:
        return self.max_length - len(self.encode(prompt))

    def logprobs(self, prompts: Sequence[str], replies: Sequence[str]) -> list[list[float] | None]:
        if self.engine is None:
            raise RlmeError(f"The model {self.name} loads after `start`. Call it from `score`.")
        targets = [self.tokenizer.encode(reply) for reply in replies]
        distinct_targets = tuple(dict.fromkeys(targets))
        tokens_by_prompt = {prompt: self.encode(prompt) for prompt in set(prompts)}
        limit = self._max_prompt_length(targets)
        fitting_prompts = sorted({tokens for tokens in tokens_by_prompt.values() if len(tokens) <= limit})

        queries = [LogprobQuery(tokens, distinct_targets) for tokens in fitting_prompts]
        results = self.engine.score(queries, self.name != "self")  # `self` is without the adapter

        logprobs_by_tokens = {}
        for tokens, logprobs in zip(fitting_prompts, results, strict=True):
            # Two spellings may encode alike. Popping gives the probability to the first alone, so
            # that a sum over spellings counts it once.
            unclaimed = dict(zip(distinct_targets, logprobs, strict=True))
            logprobs_by_tokens[tokens] = [unclaimed.pop(target, -math.inf) for target in targets]
        return [logprobs_by_tokens.get(tokens_by_prompt[prompt]) for prompt in prompts]

    def encode(self, prompt: str) -> Tokens:
        if self.use_chat_template and self.tokenizer.has_chat_template:
            text = self.tokenizer.chat([Message("user", prompt)], date=self.date)
            text += self.tokenizer.template.skip_to_reply  # a verdict is read in the reply, not in the reasoning
        else:
            text = self.tokenizer.escape_control_tokens(prompt)
        return self.tokenizer.encode_prompt(text)

    def _max_prompt_length(self, targets: Sequence[Tokens]) -> int:
        limit = self.max_length
        if not self.tokenizer.is_encoder_decoder:
            limit -= max(map(len, targets))
        if self.engine_name == "vllm":
            limit -= 1  # it scores by generating one more token
        return limit


def make_handle(
    name: str, config: Config, engine_length: int | None, needs_worker: bool, warn: Callable[[str], None]
) -> ModelHandle:
    """Open the tokenizer of the model that a reward names, and choose its engine and context length."""
    is_policy = name in POLICY_NAMES
    if is_policy and not config.model.name:
        raise UserError(f"The judge is `{name}`, but no policy is named. Give the judge a model of its own.")
    if is_policy:
        source = config.model.name
    elif Path(name).is_dir():
        source = str(Path(name).resolve())
    else:
        source = name
    tokenizer = Tokenizer(source, config.model.trust_remote_code)

    engine_name: str = config.rollout.engine
    if needs_worker:
        engine_name, note = choose_judge_engine(config, name, tokenizer.model_config)
        if note:
            warn(note)

    max_length = tokenizer.context_length
    if engine_length and (is_policy or engine_name == "vllm"):
        max_length = min(max_length, engine_length)
    return ModelHandle(
        name=name,
        tokenizer=tokenizer,
        max_length=max_length,
        engine_name=engine_name,
        needs_worker=needs_worker,
        use_chat_template=config.judging.chat,
        date=config.prompt.date,
    )
