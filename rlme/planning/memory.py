"""Estimates the memory that one worker needs, from its model's dimensions and its settings.

Every reply is taken to run to `rollout.max_tokens`, and every prompt to be the longest. The terms for
the learner and the transformers engine are checked against measured peaks in tests/planning. Those for
vLLM are read from its source, with round numbers for what only a GPU could tell.
"""

import math
from dataclasses import dataclass, replace

from rlme.cluster.placement import Device, Job
from rlme.config import Config
from rlme.engines.transformers_engine import GPU_PASS_TOKENS, PREFILL_TOKENS, SCORING_TOKENS
from rlme.models.attention import UNFUSED_QUERIES
from rlme.models.head import chunk_logits
from rlme.planning.model_size import ModelSize, model_size

# All sizes are in bytes.
GB = 1e9
PROCESS = 0.6 * GB  # Python and torch, or a CUDA context
_FLOAT32 = 4
_QUANTIZED_BITS = {"4bit": 4.5, "8bit": 8}  # for a weight, with its share of the scales
_STATISTICS_COPIES = 7  # of a chunk of logits, in `chunked_statistics` and its backward pass

# Linear attention as transformers computes it without special kernels, measured on Qwen3.5.
_RECURRENT_CHUNK = 64  # tokens; a sequence is padded to a multiple of it
_RECURRENT_PASSING = 20  # float32 tensors of the values' width, in a pass with no gradient
_RECURRENT_KEPT = 23  # the same, kept for the backward pass

_VLLM_GRAPHS = 0.6 * GB  # CUDA graphs and the kernels' workspaces, which stay while it sleeps
_VLLM_CPU_CACHE = 2**30
_VLLM_PASS_TOKENS = 8192  # its max_num_batched_tokens, which is twice this on a large card
_VLLM_LARGE_CARD = 70 * 2**30
_VLLM_SAMPLER_COPIES = 8  # of the float32 logits, as its trial of top-k and top-p sorts them
_VLLM_PROMPT_LOGITS = 1024  # tokens whose logits it holds at once, to score a whole reply


@dataclass(frozen=True)
class Memory:
    """What one worker holds, on each of its device's GPUs."""

    resting: float  # while others work
    working: float


def estimate_memory(job: Job, device: Device, prompt_tokens: int, size: ModelSize | None = None) -> Memory:
    """Give `size` where it is at hand, since reading it takes a while."""
    size = size or model_size(job.config.model)
    if job.role == "learner":
        return _learner_memory(job.config, device, size, prompt_tokens)
    if job.is_vllm:
        return _vllm_memory(job, device, size, prompt_tokens)
    return _transformers_memory(job, device, size, prompt_tokens)


def sequences_at_once(job: Job) -> int:
    """The most replies that one engine is asked for in one call: a step's, or an evaluation's."""
    rollout = job.config.rollout
    in_a_step = math.ceil(rollout.prompts / rollout.workers) * rollout.samples
    return max(in_a_step, math.ceil(job.config.eval.size / rollout.workers))


def _bytes_per_number(config: Config, device: Device) -> int:
    is_float32 = config.model.dtype == "float32" or (config.model.dtype == "auto" and not device.gpus)
    return _FLOAT32 if is_float32 else 2


def _adapter_weights(config: Config, size: ModelSize) -> int:
    return config.model.lora_rank * (size.linear_inputs + size.linear_outputs)


def _saved_by_quantizing(config: Config, device: Device, size: ModelSize) -> float:
    """What `model.quantize` takes off the frozen weights. One layer's worth is unpacked at a time."""
    if config.model.quantize == "none":
        return 0
    number = _bytes_per_number(config, device)
    packed = size.linear_weights * _QUANTIZED_BITS[config.model.quantize] / 8
    return number * size.linear_weights * (1 - 1 / size.layers) - packed


def _shares_prefixes(config: Config, size: ModelSize) -> bool:
    return config.learner.share_prefixes and size.can_share_prefixes


def _feed_forward_width(size: ModelSize) -> float:
    """A gate before and after its activation, and what it gates. A stepwise activation makes three more tensors."""
    return (1.5 if size.has_fused_activation else 4.5) * size.inner_width


def _experts_width(size: ModelSize) -> float:
    """The same for the experts, with the copies of the tokens that go to each."""
    return (1 if size.has_fused_activation else 1.6) * size.expert_width


def _padded(size: ModelSize, length: int) -> int:
    """The length that the layers work on."""
    return math.ceil(length / _RECURRENT_CHUNK) * _RECURRENT_CHUNK if size.recurrent_width else length


def _copied_key_width(config: Config, device: Device, size: ModelSize) -> float:
    """The copies of keys and values that attention is given.

    A tree's blocks copy them about twice, and only the CPU's fused kernel does without one for each query head.
    """
    width = size.key_width if size.has_fused_attention and not device.gpus else size.query_width
    return 2 * width * (2 if _shares_prefixes(config, size) else 1)


def _passing_per_token(size: ModelSize, number: int, copied_key_width: float = 0) -> float:
    """What a token takes in a pass with no gradient: the widest part of one layer, beside the residual stream."""
    feed_forward = number * (_feed_forward_width(size) + _experts_width(size) + size.expert_width)
    attention = number * (4 * size.query_width + 4 * size.key_width + copied_key_width)
    recurrence = _FLOAT32 * _RECURRENT_PASSING * size.recurrent_width
    return max(feed_forward, attention, recurrence) / size.layers + 4 * number * size.hidden_size


def _logits_at_once(device: Device, size: ModelSize, tokens: float) -> float:
    """What one copy takes of the chunk of these tokens' logits that the head works on."""
    return _FLOAT32 * min(tokens * size.vocabulary, chunk_logits(on_gpu=device.gpus > 0))


def _attention_scores(size: ModelSize, queries: float, keys: float) -> float:
    """What a few copies of one layer's scores take, where no fused kernel hides them."""
    return 4 * _FLOAT32 * size.attention_heads * queries * keys


def _tokens_in_a_pass(config: Config, size: ModelSize, budget: int, prompt_tokens: int) -> tuple[int, int]:
    """The most tokens that `micro_batches` puts in one pass, and how many of them are replies'."""
    rollout = config.rollout
    reply = config.episode_tokens
    if not _shares_prefixes(config, size):
        rows = min(max(1, budget // (prompt_tokens + reply)), rollout.prompts * rollout.samples)
        return rows * _padded(size, prompt_tokens + reply), rows * reply

    # A reply that is shorter than its prompt may stretch a pass to twice its budget.
    limit = 2 * max(budget, prompt_tokens) if prompt_tokens >= reply else budget
    tokens = replies = 0
    for _ in range(rollout.prompts):
        if tokens and tokens + prompt_tokens + reply > budget:
            break
        samples = min(rollout.samples, max(1, (limit - tokens - prompt_tokens) // reply))
        tokens += prompt_tokens + samples * reply
        replies += samples * reply
    return tokens, replies


# vLLM


def vllm_needs(job: Job, device: Device, size: ModelSize, cached_tokens: float) -> float:
    """What vLLM's share of each of its cards must hold, for a KV cache of this many tokens.

    It measures its weights, the peak of a trial pass and its CUDA graphs, and fills the rest of its share with
    cache. It does not start unless that holds a sequence of the full length, and a state for each sequence.
    """
    number = _bytes_per_number(job.config, device)
    max_length = job.arguments[0]
    sequences = job.config.rollout.max_sequences
    if sequences == "auto":
        sequences = sequences_at_once(job)

    unpacked_weights = size.weights - size.tower_weights - size.packed_weights + _adapter_weights(job.config, size)
    weights = number * unpacked_weights + size.packed_weights * size.packed_bits / 8
    pass_tokens = _VLLM_PASS_TOKENS * (2 if device.memory >= _VLLM_LARGE_CARD else 1)
    # It has kernels for linear attention, which then takes no more than the other kind.
    as_attention = replace(size, query_width=size.query_width + size.recurrent_width, recurrent_width=0)
    activations = 2 * pass_tokens * _passing_per_token(as_attention, number)  # doubled, for gaps between tensors
    sampler = _VLLM_SAMPLER_COPIES * _FLOAT32 * sequences * size.vocabulary

    cache = 2 * number * size.key_width * max(cached_tokens, max_length)
    states = 2 * _FLOAT32 * size.state * sequences  # with prefix caching, each keeps its last one too
    split_over_gpus = weights + activations + cache + states
    return split_over_gpus / max(1, device.gpus) + sampler + _VLLM_GRAPHS


def outside_vllm_share(job: Job, size: ModelSize) -> float:
    """What vLLM takes beside its share: its CUDA context, and the logits of prompts, which it never tries out."""
    return PROCESS + _FLOAT32 * _VLLM_PROMPT_LOGITS * size.vocabulary


def _vllm_memory(job: Job, device: Device, size: ModelSize, prompt_tokens: int) -> Memory:
    if not device.gpus:  # where sleep frees nothing
        total = PROCESS + _bytes_per_number(job.config, device) * size.weights + _VLLM_CPU_CACHE
        return Memory(resting=total, working=total)

    share = job.config.rollout.gpu_memory
    if share != "auto" and device.memory:
        taken = share * device.memory
    else:
        cached_tokens = sequences_at_once(job) * (prompt_tokens + job.config.episode_tokens)
        taken = vllm_needs(job, device, size, cached_tokens)
    return Memory(resting=PROCESS + _VLLM_GRAPHS, working=taken + outside_vllm_share(job, size))


# The transformers engine


def _transformers_memory(job: Job, device: Device, size: ModelSize, prompt_tokens: int) -> Memory:
    config = job.config
    number = _bytes_per_number(config, device)
    weights = size.weights + _adapter_weights(config, size)
    # A tied head gets a copy of its own when it is packed for the CPU, or when a whole model is loaded into it.
    is_packed = not device.gpus and number == _FLOAT32 and _shares_prefixes(config, size)
    if size.is_tied and (is_packed or (job.role == "rollout" and not config.model.lora_rank)):
        weights += size.head_weights
    resting = number * weights - _saved_by_quantizing(config, device, size) + (0 if job.is_guest else PROCESS)

    work = _scoring_memory(config, device, size, prompt_tokens)  # the policy's engine may be a judge too
    if job.role == "rollout":
        work = max(work, _sampling_memory(job, device, size, prompt_tokens))
    if job.is_guest and job.role == "rollout" and config.model.lora_rank:  # it borrows the learner's weights
        resting = number * _adapter_weights(config, size)
        work += number * size.linear_weights if is_packed and config.model.quantize == "none" else 0
    return Memory(resting, resting + work)


def _scoring_memory(config: Config, device: Device, size: ModelSize, prompt_tokens: int) -> float:
    budget = GPU_PASS_TOKENS if device.gpus else SCORING_TOKENS
    tokens, reply_tokens = _tokens_in_a_pass(config, size, budget, prompt_tokens)
    layers = _pass_memory(config, device, size, tokens, prompt_tokens + config.episode_tokens)
    logits = _logits_at_once(device, size, reply_tokens)
    return max(layers, (3 if size.caps_logits else 2) * logits + 2 * _FLOAT32 * tokens * size.hidden_size)


def _pass_memory(config: Config, device: Device, size: ModelSize, tokens: int, length: int) -> float:
    """For a pass with no gradient, over sequences of this length."""
    number = _bytes_per_number(config, device)
    # A tree's block sees its ancestors, and as many tokens of its own.
    masks = number * length * (2 if _shares_prefixes(config, size) else 1)
    memory = tokens * (masks + _passing_per_token(size, number, _copied_key_width(config, device, size)))
    if not size.has_fused_attention:
        queries = min(tokens, UNFUSED_QUERIES) if _shares_prefixes(config, size) else tokens
        memory += _attention_scores(size, queries, length)
    return memory


def _sampling_memory(job: Job, device: Device, size: ModelSize, prompt_tokens: int) -> float:
    """The larger of a step's batch and an evaluation's, which has one reply for each prompt."""
    rollout = job.config.rollout
    step_prompts = math.ceil(rollout.prompts / rollout.workers)
    held_out_prompts = math.ceil(job.config.eval.size / rollout.workers)
    return max(
        _batch_memory(job.config, device, size, prompt_tokens, step_prompts, rollout.samples),
        _batch_memory(job.config, device, size, prompt_tokens, held_out_prompts, samples=1),
    )


def _batch_memory(
    config: Config, device: Device, size: ModelSize, prompt_tokens: int, prompts: int, samples: int
) -> float:
    """For decoding as many of these prompts as `rollout.batch_tokens` allows."""
    number = _bytes_per_number(config, device)
    is_shared = _shares_prefixes(config, size)
    length = prompt_tokens + config.episode_tokens
    prompt_copies = 1 if is_shared else samples
    group_tokens = prompt_copies * prompt_tokens + samples * config.episode_tokens
    groups = min(prompts, max(1, config.batch_tokens // group_tokens))
    rows = groups * samples

    layer_cache = 2 * number * size.key_width / size.layers * groups * group_tokens
    cache = size.passes * size.layers * layer_cache + _FLOAT32 * size.state * rows

    prefill_tokens = groups * prompt_copies * _padded(size, prompt_tokens)
    if is_shared:
        budget = GPU_PASS_TOKENS if device.gpus else PREFILL_TOKENS
        prefill_tokens = min(prefill_tokens, max(budget, prompt_tokens))
    prefill = _pass_memory(config, device, size, prefill_tokens, prompt_tokens)

    logits = (3 if is_shared else 5) * _FLOAT32 * rows * size.vocabulary
    attention = layer_cache + _attention_scores(size, rows, length)  # one layer's cache is copied at a time
    return cache + max(prefill, logits, attention)


# The learner


def _learner_memory(config: Config, device: Device, size: ModelSize, prompt_tokens: int) -> Memory:
    learner = config.learner
    number = _bytes_per_number(config, device)
    shards = learner.workers if learner.shard else 1
    if config.model.lora_rank:
        trained_weights = _adapter_weights(config, size)
        frozen = number * size.weights - _saved_by_quantizing(config, device, size)
    else:
        trained_weights = size.weights - size.tower_weights
        reference_weights = size.weights if learner.kl else 0
        frozen = _FLOAT32 * (size.tower_weights + reference_weights)
    weights_and_moments = 3 * _FLOAT32 * trained_weights
    resting = PROCESS + (frozen + weights_and_moments) / shards

    gradients = _FLOAT32 * trained_weights / shards
    # FSDP2 holds the head and one layer whole, with their gradients.
    gathered = 2 * _FLOAT32 * (size.head_weights + size.weights / size.layers) if shards > 1 else 0
    return Memory(resting, resting + gradients + gathered + _training_pass_memory(config, device, size, prompt_tokens))


def _training_pass_memory(config: Config, device: Device, size: ModelSize, prompt_tokens: int) -> float:
    """What a forward pass keeps for its backward pass, and the most that either works with beside that."""
    number = _bytes_per_number(config, device)
    trains_all = not config.model.lora_rank
    tokens, reply_tokens, live_passes = _training_pass(config, size, prompt_tokens)

    kept = tokens * _kept_per_token(config, device, size)
    if number < _FLOAT32:  # autocast rounds each float32 weight in each pass, and keeps the copy
        rounded_weights = size.linear_weights if trains_all else _adapter_weights(config, size)
        kept += live_passes * number * rounded_weights
    in_a_layer = _pass_memory(config, device, size, tokens, prompt_tokens + config.episode_tokens)
    if config.learner.recompute:  # the input of every layer is kept, and the rest of one layer at a time
        in_a_layer += kept / size.layers
        kept = size.layers * tokens * number * size.hidden_size
    else:
        in_a_layer *= 0.6  # the rest of it is among what is kept

    logits = _logits_at_once(device, size, reply_tokens)
    if config.learner.entropy_bonus or config.rollout.top_p < 1 or config.rollout.top_k:
        in_the_head = _STATISTICS_COPIES * logits
    elif number == _FLOAT32 and not trains_all and not size.caps_logits:
        # `_FrozenHead` takes quarter chunks, and makes no gradient of the logits.
        in_the_head = min(logits, _logits_at_once(device, size, math.inf) / 4)
    else:
        in_the_head = (5 if size.caps_logits else 3) * logits

    # The head's gradient is made whole, for each chunk and for tied embeddings, before it is added up.
    head_gradient = _FLOAT32 * size.head_weights if trains_all else 0
    work = size.passes * kept + max(in_the_head, in_a_layer)
    return 2 * head_gradient + max(work, head_gradient if size.is_tied else 0)


def _training_pass(config: Config, size: ModelSize, prompt_tokens: int) -> tuple[int, int, int]:
    """The most tokens that are kept at once, how many of them are replies', and how many passes they are in."""
    learner = config.learner
    rollout = config.rollout
    budget = config.micro_batch_tokens
    if not _shares_prefixes(config, size) or learner.recompute or (learner.shard and learner.workers > 1):
        return *_tokens_in_a_pass(config, size, budget, prompt_tokens), 1

    # As `split_by_prompt` does it. Where a group's replies take several passes, its prompt's pass outlives them.
    group_tokens = prompt_tokens + rollout.samples * config.episode_tokens
    groups = min(rollout.prompts, max(1, budget // group_tokens))
    samples = min(rollout.samples, max(1, budget // config.episode_tokens))
    reply_tokens = groups * samples * config.episode_tokens
    return groups * prompt_tokens + reply_tokens, reply_tokens, 2 if samples < rollout.samples else 1


def _kept_per_token(config: Config, device: Device, size: ModelSize) -> float:
    """What the layers keep of one token for the backward pass."""
    number = _bytes_per_number(config, device)
    trains_all = not config.model.lora_rank

    # A norm keeps its input in float32, and its normalised input too if its weight trains.
    norms = size.norm_width * (_FLOAT32 + (number if trains_all else 0))
    # Under autocast each linear layer keeps a rounded copy of its input. In float32, neighbours share one.
    shared_inputs = 3 * size.hidden_size * size.layers if number == _FLOAT32 else 0
    linear = number * max(size.linear_inputs - shared_inputs, size.linear_inputs / 2)
    feed_forward = number * _feed_forward_width(size)
    experts = (_FLOAT32 if trains_all else number) * _experts_width(size)  # autocast does not reach them
    attention = number * (2 * size.query_width + _copied_key_width(config, device, size))  # queries and outputs too
    recurrence = _FLOAT32 * _RECURRENT_KEPT * size.recurrent_width

    is_float32_on_cpu = number == _FLOAT32 and not device.gpus
    if size.has_lean_layers and is_float32_on_cpu and _shares_prefixes(config, size) and not config.learner.recompute:
        linear = number * size.query_width  # the other layers' inputs are computed again
        feed_forward = number * size.inner_width
    return norms + linear + feed_forward + experts + attention + recurrence
