"""The vLLM engine. A rollout worker or a judge's worker calls it through the `Engine` protocol.

vLLM takes over its process's threads and seeds, so this engine needs a process of its own.
"""

import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.numpy import save_file

from rlme.config import Config
from rlme.core import (
    Completion,
    LogprobQuery,
    Progress,
    Request,
    RlmeError,
    Sampling,
    Tokens,
    Turn,
    UserError,
    Weights,
    first_line,
)
from rlme.core.tokens import ADAPTER_FILE, TokenPair
from rlme.engines import vllm_cpu, vllm_weights
from rlme.models.architectures import load_model_config
from rlme.models.devices import compute_dtype
from rlme.models.loading import empty_model

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM can reserve
_SHORT_TARGET_TOKENS = 8  # a target up to this length is scored a token at a time

# How vLLM says, as it starts, that the memory is taken, or that its own share is too small.
_MEMORY_IS_TAKEN = re.compile(r"Free memory on device|Available memory on node|out of memory")
_SHARE_IS_TOO_SMALL = re.compile(r"No available memory for the cache|available KV cache|available Mamba cache")

# vLLM's sleep levels. Both drop the KV cache.
_SLEEP_OFFLOADING_WEIGHTS = 1
_SLEEP_DROPPING_WEIGHTS = 2


class VllmEngine:
    """Samples and scores with vLLM, and takes new weights from the learner."""

    def __init__(self, config: Config, max_length: int, sleeps: bool = False, transfer: str = "") -> None:
        """Start vLLM, for sequences of up to `max_length` tokens.

        An engine `sleeps` if it shares its GPU with a learner. `transfer` names the back end of
        vLLM's weight transfer, if weights are to come that way.
        """
        _keep_local()
        self.model_name = config.model.name
        # Before vLLM starts, since it puts config classes of its own in the place of transformers'.
        trust_remote_code = config.model.trust_remote_code
        skeleton = empty_model(load_model_config(self.model_name, trust_remote_code), trust_remote_code)

        self.on_gpu = torch.cuda.is_available()
        options = gpu_options(config, sleeps, transfer) if self.on_gpu else vllm_cpu.options(skeleton)
        if not self.on_gpu:
            vllm_cpu.use_plain_experts()
        if config.model.lora_rank:
            layers = vllm_weights.checkpoint_layer_names(skeleton)
            self.llm = _start(config, max_length, options | _lora_options(config.model.lora_rank, layers))
            find_names = partial(vllm_weights.vllm_layer_names, checkpoint_names=layers)
            self.layer_names = self.llm.apply_model(find_names)[0]
        else:
            self.llm = _start(config, max_length, options)
            self.llm.apply_model(partial(vllm_weights.accept_learners_weights, skeleton=skeleton))

        self.adapter_version = 0
        self.lora_request: Any = None  # names the current adapter to vLLM
        self.sleeping_parts: list[str] = []
        self.unfinished_turns: dict[str, int] = {}  # each one's episode, by the id of its request
        self.has_transfer = False
        self.adapter_folder = tempfile.TemporaryDirectory(prefix="rlme-adapters-")

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Return a completion for each seed of each request."""
        # Each sample is a request of its own to vLLM, which with `n` would derive the seeds itself.
        prompts = []
        settings = []
        for request in requests:
            for seed in request.seeds:
                prompts.append(request.prompt)
                settings.append(_sample_settings(sampling, seed))
        results = iter(self._run(prompts, settings, self.lora_request if sampling.adapter else None))

        groups = []
        for request in requests:
            groups.append([_completion(next(results), sampling) for _ in request.seeds])
        return groups

    def advance(self, turns: Mapping[int, Turn], live: Collection[int], sampling: Sampling, seconds: float) -> Progress:
        """Go on with episodes of several turns. Their earlier turns are in vLLM's prefix cache."""
        deadline = time.monotonic() + seconds
        self._abort_turns(live)
        for episode, turn in turns.items():
            self._wake("weights", "kv_cache")
            request_id = f"episode-{episode}-at-{len(turn.tokens)}"
            self.unfinished_turns[request_id] = episode
            self.llm.llm_engine.add_request(
                request_id,
                {"prompt_token_ids": list(turn.tokens)},
                _sampling_params(_sample_settings(sampling, turn.seed) | {"max_tokens": turn.max_tokens}),
                lora_request=self.lora_request if sampling.adapter else None,
            )

        finished = {}
        while self.unfinished_turns:
            for result in self.llm.llm_engine.step():
                finished[self.unfinished_turns.pop(result.request_id)] = _completion(result, sampling)
            if finished or time.monotonic() > deadline:
                break
        return Progress(finished, list(self.unfinished_turns.values()))

    def _abort_turns(self, live: Collection[int] = ()) -> None:
        """Drop the unfinished turns of all but the `live` episodes. Only an interrupted step leaves any."""
        for request_id, episode in list(self.unfinished_turns.items()):
            if episode not in live:
                self.llm.llm_engine.abort_request([request_id])
                del self.unfinished_turns[request_id]

    def score(self, queries: Sequence[LogprobQuery], adapter: bool = True) -> list[list[float]]:
        """Return the summed log-prob of each target of each query.

        With `adapter` false, a LoRA policy scores under its initial weights.
        """
        pairs = []
        for query in queries:
            for target in query.targets:
                pairs.append((query.prompt, target))

        short_pairs = []
        long_pairs = []
        for prompt, target in dict.fromkeys(pairs):  # without repeats
            if len(target) <= _SHORT_TARGET_TOKENS:
                short_pairs.append((prompt, target))
            else:
                long_pairs.append((prompt, target))

        lora_request = self.lora_request if adapter else None
        totals = self._score_short(short_pairs, lora_request)
        totals |= self._score_long(long_pairs, lora_request)

        scores = []
        for query in queries:
            scores.append([totals[query.prompt, target] for target in query.targets])
        return scores

    def _score_short(self, pairs: Sequence[TokenPair], lora_request: Any) -> dict[TokenPair, float]:
        """Score short targets, such as verdicts, with a request for each of their tokens.

        Unlike a request for `prompt_logprobs`, these can use vLLM's prefix cache.
        """
        next_tokens: dict[Tokens, set[int]] = {}  # the tokens to score after each prefix
        for prompt, target in pairs:
            for index, token in enumerate(target):
                next_tokens.setdefault(prompt + target[:index], set()).add(token)

        prefixes = list(next_tokens)
        settings = [
            {"max_tokens": 1, "temperature": 1.0, "seed": 0, "logprob_token_ids": sorted(tokens)}
            for tokens in next_tokens.values()
        ]
        results = self._run(prefixes, settings, lora_request)
        candidates_after = {}
        for prefix, result in zip(prefixes, results, strict=True):
            candidates_after[prefix] = result.outputs[0].logprobs[0]

        totals = {}
        for prompt, target in pairs:
            logprobs = []
            for index, token in enumerate(target):
                candidates = candidates_after[prompt + target[:index]]
                logprobs.append(candidates[token].logprob)
            totals[prompt, target] = sum(logprobs)
        return totals

    def _score_long(self, pairs: Sequence[TokenPair], lora_request: Any) -> dict[TokenPair, float]:
        """Score long targets, such as replies, with one request for each."""
        sequences = [prompt + target for prompt, target in pairs]
        settings = [{"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}] * len(pairs)
        results = self._run(sequences, settings, lora_request)

        totals = {}
        for (prompt, target), result in zip(pairs, results, strict=True):
            candidates = result.prompt_logprobs[len(prompt) :]
            totals[prompt, target] = sum(_pick_logprobs(target, candidates))
        return totals

    def _run(self, prompts: list[Tokens], settings: list[dict[str, Any]], lora_request: Any) -> list[Any]:
        """Send vLLM a request for each prompt, with its settings, and return the results."""
        self._abort_turns()
        self._wake("weights", "kv_cache")
        if not prompts:
            return []
        return self.llm.generate(
            [{"prompt_token_ids": list(prompt)} for prompt in prompts],
            list(map(_sampling_params, settings)),
            lora_request=lora_request,
            use_tqdm=False,
        )

    def sleep(self) -> None:
        """Give the GPU's memory back until the next call."""
        if self.sleeping_parts:
            return
        # Weights that a transfer will replace need not be kept.
        level = _SLEEP_DROPPING_WEIGHTS if self.has_transfer else _SLEEP_OFFLOADING_WEIGHTS
        self.llm.sleep(level=level)
        self.sleeping_parts = ["weights", "kv_cache"]

    def _wake(self, *parts: str) -> None:
        to_wake = [part for part in parts if part in self.sleeping_parts]
        if to_wake:
            self.llm.wake_up(to_wake)
            self.sleeping_parts = [part for part in self.sleeping_parts if part not in to_wake]

    def open_transfer(self, rendezvous: dict[str, Any]) -> None:
        """Get ready to take weights from the learner's GPU. The rendezvous is empty for IPC."""
        self.llm.init_weight_transfer_engine({"init_info": rendezvous})
        self.has_transfer = True

    def load(self, weights: Weights) -> None:
        """Serve these weights from now on, with nothing cached from the earlier ones."""
        self._abort_turns()
        self._wake("weights")
        if weights.transfer:
            self.llm.start_weight_update()
            self.llm.update_weights({"update_info": dict(weights.transfer)})
            self.llm.finish_weight_update()
        elif weights.lora:
            self._load_adapter(weights)
        else:
            self._load_whole_model(weights)
        if not weights.lora and not self.on_gpu:
            self.llm.apply_model(vllm_cpu.repack_weights)
        self._wake("kv_cache")
        if not self.llm.reset_prefix_cache():
            raise RlmeError("vLLM could not clear its prefix cache, so it would mix old weights with new ones.")

    def _load_adapter(self, weights: Weights) -> None:
        """Put this adapter in the place of the one before, by way of a folder from which vLLM reads it."""
        from vllm.lora.request import LoRARequest

        if self.lora_request:
            self.llm.llm_engine.remove_lora(self.lora_request.lora_int_id)
            shutil.rmtree(self.lora_request.lora_path)
            self.lora_request = None
        tensors = vllm_weights.rename_adapters(weights.tensors, self.layer_names)
        if not tensors:  # nothing has been learnt yet
            return

        # vLLM caches an adapter by name, id and path, so each version gets new ones.
        self.adapter_version += 1
        path = Path(self.adapter_folder.name, str(self.adapter_version))
        path.mkdir()
        save_file(tensors, path / ADAPTER_FILE)
        (path / "adapter_config.json").write_text(json.dumps(weights.lora))
        self.lora_request = LoRARequest(f"policy-{self.adapter_version}", self.adapter_version, str(path))
        if problem := self._activate_adapter():
            raise RlmeError(
                f"vLLM cannot apply all of the adapter to {self.model_name} ({problem}), so it would not serve "
                "the trained model. Use --engine transformers."
            )

    def _activate_adapter(self) -> str:
        """Have vLLM read the adapter now. Say what went wrong, unless every part of it reached a layer."""
        try:
            self.llm.llm_engine.add_lora(self.lora_request)
        except ValueError as error:
            return first_line(error)
        ignored = self.llm.apply_model(partial(vllm_weights.ignored_adapters, adapter_id=self.adapter_version))[0]
        return f"it has no layer for {len(ignored)} of its parts, such as {ignored[0]}" if ignored else ""

    def _load_whole_model(self, weights: Weights) -> None:
        tensors = ((name, torch.tensor(array)) for name, array in weights.tensors.items())
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})


def _start(config: Config, max_length: int, options: dict[str, Any]) -> Any:
    """Make the `vllm.LLM`, or say in one message why it did not start."""
    from vllm import LLM

    if config.rollout.max_sequences != "auto":
        options = options | {"max_num_seqs": config.rollout.max_sequences}
    try:
        return LLM(
            config.model.name,
            dtype=compute_dtype(config.model),
            trust_remote_code=config.model.trust_remote_code,
            max_model_len=max_length,
            logprobs_mode="processed_logprobs",  # after the temperature, top-k and top-p, as in the learner
            generation_config="vllm",  # not the checkpoint's top-k or penalty
            hf_overrides=_with_float32_head,
            language_model_only=True,  # no vision tower, and no image processor
            # Mistral publishes a second format beside the learner's, with other names, and vLLM prefers it.
            config_format="hf",
            load_format="hf",
            tokenizer_mode="hf",
            **options,
        )
    except (ValueError, RuntimeError) as error:
        if message := _explain_failed_start(error, config, max_length):
            raise UserError(message) from error
        raise


def _explain_failed_start(error: Exception, config: Config, max_length: int) -> str:
    name = config.model.name
    if _SHARE_IS_TOO_SMALL.search(str(error)):
        return (
            f"vLLM's share of the memory cannot hold {name} and a cache for sequences of {max_length} tokens. "
            "Raise rollout.gpu_memory, lower rollout.max_tokens or rollout.max_sequences, or choose a smaller model."
        )
    if _MEMORY_IS_TAKEN.search(str(error)):
        return (
            f"There is too little free memory for vLLM to start {name}. Stop other programs that use it, "
            "lower rollout.gpu_memory or rollout.max_sequences, or choose a smaller model."
        )
    if isinstance(error, ValueError):  # how vLLM refuses a model or a setting
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else first_line(error)
        return f"vLLM cannot serve {name} here ({reason}). Use --engine transformers."
    return ""


def _with_float32_head(model_config: Any) -> Any:
    """Ask for float32 logits. In 16 bits a judge's close verdicts would tie."""
    model_config.head_dtype = "float32"
    model_config.get_text_config().head_dtype = "float32"  # which a model with a vision tower reads
    return model_config


def _keep_local() -> None:
    """Set the environment variables that keep vLLM on this machine. It reads them on import.

    Without them it reports usage, and finds its own address by way of a public one.
    """
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    interfaces = [name for _, name in socket.if_nameindex()]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if "lo0" in interfaces else "lo"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

    if not torch.cuda.is_available() and hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        # Engines that share the machine must not all bind to its first cores.
        has_all_cores = torch.get_num_threads() == len(cores)
        binding = ",".join(map(str, cores)) if has_all_cores else "nobind"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", binding)


def gpu_options(config: Config, sleeps: bool, transfer: str) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM` that are for GPUs alone."""
    options: dict[str, Any] = {
        "gpu_memory_utilization": config.rollout.gpu_memory,
        "enable_prefix_caching": True,
        "enable_sleep_mode": sleeps,
    }
    if config.rollout.tensor_parallel > 1:
        options["tensor_parallel_size"] = config.rollout.tensor_parallel
        options["distributed_executor_backend"] = "mp"
    if transfer:
        options["weight_transfer_config"] = {"backend": transfer}
    return options


def _lora_options(rank: int, layers: dict[str, str]) -> dict[str, Any]:
    if rank > _LORA_RANKS[-1]:
        raise UserError(f"vLLM serves LoRA ranks up to {_LORA_RANKS[-1]}. Lower model.lora_rank.")
    return {
        "enable_lora": True,
        "max_lora_rank": min(size for size in _LORA_RANKS if size >= rank),
        # Left alone, vLLM also keeps room for adapters on the head, the embeddings and every expert.
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in [*layers, *layers.values()]}),
    }


def _sampling_params(settings: dict[str, Any]) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    detokenize = bool(settings.get("stop"))
    return SamplingParams(detokenize=detokenize, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY, **settings)


def _sample_settings(sampling: Sampling, seed: int) -> dict[str, Any]:
    return {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "logprobs": 0,  # the drawn token's, and no others
        "seed": seed,
        "stop_token_ids": list(sampling.stop),
        "stop": list(sampling.stop_strings),
        "skip_special_tokens": False,  # or a stop string could not hold a reasoning tag
    }


def _completion(result: Any, sampling: Sampling) -> Completion:
    output = result.outputs[0]
    tokens = tuple(output.token_ids)
    logprobs = tuple(_pick_logprobs(tokens, output.logprobs))
    is_stopped = tokens[-1] in sampling.stop or output.stop_reason in sampling.stop_strings
    return Completion(tokens, logprobs, "stop" if is_stopped else "length")


def _pick_logprobs(tokens: Tokens, candidates: Sequence[Any]) -> list[float]:
    """Read each token's log-prob from vLLM's candidates at its position, a dict by token id."""
    return [by_token[token].logprob for token, by_token in zip(tokens, candidates, strict=True)]
