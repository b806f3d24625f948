"""Times sampling and judging alone, each beside the plain way to do it."""

import random
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, cast

import torch

from bench.work import Settings, config_of, prompts_in_order
from rlme.config import Config
from rlme.core import Request, Sampling
from rlme.data.tokenizer import Tokenizer
from rlme.models.devices import compute_dtype
from rlme.models.loading import load_model

_REPEATS = 2


def sampling(settings: Settings, sampler: str) -> dict[str, Any]:
    """Reply tokens a second, for a step's prompts. The engines carry an adapter, as in training."""
    config = config_of({**settings, "steps": _REPEATS, "rollout.gpu_memory": 0.5})
    tokenizer, prompts = Tokenizer(config.model.name), prompts_in_order(config)
    draw = (_generate if sampler == "generate" else _engine)(config, tokenizer, sampler)
    draw([prompts[0].tokens[:8]], 2)
    rates = []
    for step in range(_REPEATS):
        began = time.perf_counter()
        tokens = draw([prompt.tokens for prompt in prompts[step::_REPEATS]], config.rollout.max_tokens)
        rates.append(tokens / (time.perf_counter() - began))
    return {"rates": rates}


def _engine(config: Config, tokenizer: Tokenizer, sampler: str) -> Callable[[list[Any], int], int]:
    from rlme.engines.transformers_engine import TransformersEngine
    from rlme.engines.vllm_engine import VllmEngine
    from rlme.learner.policy import Policy

    policy = Policy(config)
    engine: Any = VllmEngine(config, 512) if sampler == "vLLM" else TransformersEngine(config, None, policy.base_model)
    for weight in policy.parameters.values():
        weight.data += 1e-6  # an adapter of zeros would be skipped
    engine.load(policy.weights())

    def draw(prompts: list[Any], max_tokens: int) -> int:
        requests = [Request(prompt, tuple(random.sample(range(10**9), config.rollout.samples))) for prompt in prompts]
        if sampler == "rlme":
            engine.sleep()  # so that it folds the adapter in again, as at each step of training
        # vLLM refuses a stop token that the model does not have.
        stop = tuple(token for token in tokenizer.stop_tokens if token < tokenizer.model_config.vocab_size)
        groups = engine.generate(requests, Sampling(max_tokens, 1.0, stop))
        return sum(len(reply.tokens) for group in groups for reply in group)

    return draw


def _generate(config: Config, tokenizer: Tokenizer, _: str) -> Callable[[list[Any], int], int]:
    model = load_model(config.model, compute_dtype(config.model))

    def draw(prompts: list[Any], max_tokens: int) -> int:
        batch = tokenizer.hf_tokenizer.pad(
            {"input_ids": list(map(list, prompts))}, padding_side="left", return_tensors="pt"
        )
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": config.rollout.samples}
        replies = model.generate(**batch.to(model.device), max_new_tokens=max_tokens, **options)
        ends = torch.isin(replies[:, batch.input_ids.shape[1] :].cpu(), torch.tensor(tokenizer.stop_tokens))
        return int((ends.cumsum(1) - ends.int() == 0).sum())

    return draw


def judging(settings: Settings) -> dict[str, Any]:
    """The seconds that the policy's frozen self takes over two questions about one group, as rlme and plainly."""
    from rlme.rewards import Judge
    from rlme.rewards.judge_prompt import TEMPLATE, JudgePrompt

    from rlme.core import make_sample
    from rlme.planning.launch import load_judges
    from rlme.scoring.context import RewardContext
    from rlme.scoring.handles import ModelHandle

    config, rng = config_of({**settings, "rewards.judge.shows_problem": "always"}), random.Random(0)
    questions = ["Does the response correctly answer the question?", "Is the response polite?"]
    model, seconds = load_model(config.model, compute_dtype(config.model)), {"rlme": list[float](), "plain": []}
    with closing(RewardContext(config, [], print)) as context:
        judge = context.reward(Judge([*questions], model="self", min_mass=0))
        with load_judges(context), torch.inference_mode():
            for prompt in prompts_in_order(config)[:_REPEATS]:
                replies = [" ".join(rng.sample(prompt.text.split(), config.rollout.max_tokens)) for _ in range(8)]
                group = [make_sample(prompt.problem, reply) for reply in replies]
                began = time.perf_counter()
                judge.score([group])
                seconds["rlme"].append(time.perf_counter() - began)
                began = time.perf_counter()
                for question in questions:
                    for sample in group:
                        text = JudgePrompt(question, TEMPLATE, "yes", "no", "reply").render(sample, None)
                        ids = torch.tensor([cast(ModelHandle, context.model("self")).encode(text)], device=model.device)
                        model(ids, use_cache=False, logits_to_keep=1).logits.log_softmax(-1).cpu()
                seconds["plain"].append(time.perf_counter() - began)
    return seconds
