"""The handle through which a reward, in the driver, asks a language model on a worker."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlme.answers.reasoning import opens_reasoning, split_reasoning
from rlme.config import Config
from rlme.core import Engine, LogprobQuery, Message, Request, RlmeError, Sampling, Tokens, UserError
from rlme.data.tokenizer import Tokenizer
from rlme.engines.choice import choose_judge_engine
from rlme.models.architectures import is_classifier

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
    engine: Engine | None = None  # set by planning/launch.py once the model is loaded
    warn: Callable[[str], None]

    has_logprobs = True

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def room(self, prompt: str) -> int:
        return self.max_length - len(self.encode(prompt))

    def logprobs(self, prompts: Sequence[str], replies: Sequence[str]) -> list[list[float] | None]:
        targets = [self.tokenizer.encode(reply) for reply in replies]
        distinct_targets = tuple(dict.fromkeys(targets))
        tokens_by_prompt = {prompt: self.encode(prompt) for prompt in set(prompts)}
        limit = self._max_prompt_length(targets)
        fitting_prompts = sorted({tokens for tokens in tokens_by_prompt.values() if len(tokens) <= limit})

        queries = [LogprobQuery(tokens, distinct_targets) for tokens in fitting_prompts]
        results = self._loaded_engine().score(queries, self.name != "self")  # `self` is without the adapter

        logprobs_by_tokens = {}
        for tokens, logprobs in zip(fitting_prompts, results, strict=True):
            # Two spellings may encode alike. Popping gives the probability to the first alone, so
            # that a sum over spellings counts it once.
            unclaimed = dict(zip(distinct_targets, logprobs, strict=True))
            logprobs_by_tokens[tokens] = [unclaimed.pop(target, -math.inf) for target in targets]
        return [logprobs_by_tokens.get(tokens_by_prompt[prompt]) for prompt in prompts]

    def write(self, prompts: Sequence[str], max_tokens: int) -> list[str | None]:
        limit = self.max_length - (0 if self.tokenizer.is_encoder_decoder else max_tokens)
        texts = {prompt: self._in_template(prompt) for prompt in prompts}
        requests = {}
        for prompt, text in texts.items():
            tokens = self.tokenizer.encode_prompt(text)
            if len(tokens) <= limit:
                requests[prompt] = Request(tokens, seeds=(0,))

        sampling = Sampling(max_tokens, temperature=0, stop=self.tokenizer.stop_tokens, adapter=self.name != "self")
        groups = self._loaded_engine().generate(list(requests.values()), sampling)
        writings = {}
        for prompt, (completion,) in zip(requests, groups, strict=True):
            text = self.tokenizer.decode(completion.tokens[:-1])
            writings[prompt] = split_reasoning(text, starts_inside=opens_reasoning(texts[prompt])).reply
            if completion.finish == "length":
                self.warn(f"The judge {self.name} is cut off before some verdicts. Raise rewards.judge.max_tokens.")
                writings[prompt] = ""
        return [writings.get(prompt) for prompt in prompts]

    def encode(self, prompt: str) -> Tokens:
        """The ids after which a verdict's log-probs are read. That is in the reply, and not in the reasoning."""
        lead_in = self.tokenizer.template.skip_to_reply if self._is_chat else ""
        return self.tokenizer.encode_prompt(self._in_template(prompt) + lead_in)

    @property
    def _is_chat(self) -> bool:
        return self.use_chat_template and self.tokenizer.has_chat_template

    def _in_template(self, prompt: str) -> str:
        if self._is_chat:
            return self.tokenizer.chat([Message("user", prompt)], date=self.date)
        return self.tokenizer.escape_control_tokens(prompt)

    def _loaded_engine(self) -> Engine:
        if self.engine is None:
            raise RlmeError(f"The model {self.name} loads after `start`. Call it from `score`.")
        return self.engine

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
    tokenizer = open_tokenizer_of(config.model.name if is_policy else name, config)
    if is_classifier(tokenizer.model_config):
        raise UserError(
            f"{tokenizer.name} is a sequence classifier, which cannot be asked a question. "
            f"Pass --reward reward_model --set rewards.reward_model.model={tokenizer.name}."
        )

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
        warn=warn,
    )


def open_tokenizer_of(name: str, config: Config) -> Tokenizer:
    """A folder's path is made absolute, since a worker may start elsewhere."""
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    return Tokenizer(source, config.model.trust_remote_code)
