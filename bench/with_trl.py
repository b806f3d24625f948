"""TRL's side of the benchmark: `GRPOTrainer` on the same model, prompts, sizes, LoRA, loss and precision."""

import gc
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

import rlme
from bench.work import Settings, chance, config_of, prompts_in_order
from rlme.config import Config, Flags, resolve
from rlme.data.records_task import look_up

_HAS_GPU = torch.cuda.is_available()
_LARGEST_MICRO_BATCH = 32  # replies
SAMPLERS: dict[str, dict[str, Any]] = {
    "generate": {},
    "continuous batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.4 if _HAS_GPU else 0.1},
    },
    "vLLM": {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 512,
        "vllm_enable_sleep_mode": _HAS_GPU,
    },
}


class Clock(TrainerCallback):
    """Times each step, under the keys that rlme's metrics have."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({"began": time.time()})

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Rewards are called as sampling ends. This one adds nothing."""
        self.steps[-1]["seconds/sample"] = time.time() - self.steps[-1]["began"]
        self.steps[-1]["length_tokens"] = fmean(map(len, completion_ids))
        if not isinstance(completions[0], str):
            self.steps[-1]["tool_calls"] = fmean(sum(turn["role"] == "tool" for turn in one) for one in completions)
        return [0.0] * len(completion_ids)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if _HAS_GPU:
            torch.cuda.synchronize()
        self.steps[-1]["seconds"] = time.time() - self.steps[-1]["began"]
        self.steps[-1]["seconds/update"] = self.steps[-1]["seconds"] - self.steps[-1]["seconds/sample"]


def train(settings: Settings, choice: Mapping[str, Any], out: str) -> dict[str, Any]:
    trainer, clock = _trainer(config_of(settings), choice, out)
    trainer.train()
    trainer.save_model(out)
    return {"steps": clock.steps, "first_step_began": clock.steps[0]["began"]}


def train_with_tool(settings: Settings, micro_batch: int) -> dict[str, Any]:
    """The setup `records`. TRL reads calls in rlme's plain format with its parser for Qwen3, whose form is the same."""
    config = resolve(Flags(recipe="rlvr", setup="records", values={**settings, "model.dtype": "float32"}))
    tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    tokenizer.response_template = qwen3_template
    with tempfile.TemporaryDirectory() as out:
        choice = {"micro_batch": micro_batch, "sampler": "generate"}
        trainer, clock = _trainer(config, choice, out, tools=[look_up], processing_class=tokenizer)
        trainer.train()
    return {"steps": clock.steps}


def time_sampling(settings: Settings, sampler: str) -> dict[str, Any]:
    """Seconds for each token of one step's replies."""

    class Sampled(Exception):
        pass

    def stop(**_: Any) -> None:
        raise Sampled

    with tempfile.TemporaryDirectory() as out:
        trainer, clock = _trainer(config_of(settings), {"micro_batch": 4, "sampler": sampler}, out, stop)
        try:
            trainer.train()
        except Sampled:
            return {"seconds": clock.steps[0]["seconds/sample"] / clock.steps[0]["length_tokens"]}
    raise AssertionError("the trainer never scored its samples")


def time_micro_batches(settings: Settings, sizes: list[int]) -> dict[str, Any]:
    """The update's seconds at each size, on the same replies of full length."""
    seconds = {}
    for size in [max(sizes), *sizes]:  # the first only warms up, and is overwritten
        seconds[size] = _time_update(settings, replies=max(sizes), micro_batch=size)
    return {"seconds": seconds}


def train_as_large_as_fits(settings: Settings, sampler: str, out: str) -> dict[str, Any]:
    """Train with the largest micro-batch that the card holds. On a GPU that stands in for timing each size."""
    rollout = config_of(settings).rollout
    micro_batch = min(_LARGEST_MICRO_BATCH, rollout.prompts * rollout.samples)
    while micro_batch > 1 and not _fits(settings, micro_batch):
        micro_batch //= 2

    _forget_earlier_trainers()
    run = train(settings, {"sampler": sampler, "micro_batch": micro_batch}, out)
    return run | {"micro_batch": f"{micro_batch} replies"}


def _fits(settings: Settings, micro_batch: int) -> bool:
    _forget_earlier_trainers()
    one_group = config_of(settings).rollout.samples
    try:
        _time_update(settings, replies=max(micro_batch, one_group), micro_batch=micro_batch)
    except torch.OutOfMemoryError:
        return False
    return True


def _forget_earlier_trainers() -> None:
    gc.collect()
    if _HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _time_update(settings: Settings, *, replies: int, micro_batch: int) -> float:
    """The seconds of one step whose replies are given, so that nothing is sampled."""
    prompt_count = replies // config_of(settings).rollout.samples
    config = config_of({**settings, "steps": 1, "rollout.prompts": prompt_count})
    reply = list(range(100, 100 + config.rollout.max_tokens))

    def give_replies(prompts: list[str], trainer: Any) -> dict[str, Any]:
        prompt_ids = trainer.processing_class(prompts).input_ids
        return {"prompt_ids": prompt_ids, "completion_ids": [reply] * len(prompts), "logprobs": None}

    with tempfile.TemporaryDirectory() as out:
        choice = {"micro_batch": micro_batch, "sampler": "generate"}
        trainer, clock = _trainer(config, choice, out, rollout_func=give_replies)
        trainer.train()
    return clock.steps[0]["seconds"]


def _trainer(config: Config, choice: Mapping[str, Any], out: str, reward: Any = None, **more: Any) -> tuple[Any, Clock]:
    """A trainer for rlme's settings, with the `sampler` and `micro_batch` of `choice`, and the clock on its steps."""
    rollout = config.rollout
    learner = config.learner
    clock = Clock()
    if choice["sampler"] == "vLLM":
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "1"}
    arguments = GRPOConfig(
        out,
        model_init_kwargs={"dtype": config.model.dtype},
        bf16=config.model.dtype == "bfloat16",
        fp16=config.model.dtype == "float16",
        use_cpu=not _HAS_GPU,
        gradient_checkpointing=False,
        per_device_train_batch_size=choice["micro_batch"],
        gradient_accumulation_steps=rollout.prompts * rollout.samples // choice["micro_batch"],
        num_generations=rollout.samples,
        max_completion_length=rollout.max_tokens + (rollout.result_tokens if config.is_interactive else 0),
        max_tool_calling_iterations=rollout.max_turns - 1,
        shuffle_dataset=False,
        max_steps=config.steps,
        seed=config.seed,
        loss_type="cispo",
        epsilon_high=learner.ratio_cap,
        importance_sampling_level="sequence",
        scale_rewards="none",
        learning_rate=config.learning_rate,
        lr_scheduler_type="constant",
        adam_beta2=learner.betas[1],
        adam_epsilon=learner.epsilon,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **SAMPLERS[choice["sampler"]],
    )
    rows = []
    for prompt in prompts_in_order(config):
        messages = [message.to_dict() for message in prompt.messages]
        rows.append(
            {"prompt": messages if config.is_interactive else prompt.text, "answer": "".join(prompt.problem.answers)}
        )
    reward = reward or (rlme.for_trl("verifiable") if "verifiable" in config.reward else chance)
    lora = LoraConfig(
        r=config.model.lora_rank, lora_alpha=config.model.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = GRPOTrainer(
        config.model.name,
        [clock.reward, reward],
        arguments,
        Dataset.from_list(rows),
        peft_config=lora,
        callbacks=[clock],
        **more,
    )
    return trainer, clock
