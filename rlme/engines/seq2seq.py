"""Runs a judge that is an encoder-decoder model, such as flan-t5, for the transformers engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import NewGELUActivation

from rlme.core import Completion, LogprobQuery, Request, Sampling, Tokens
from rlme.core.batching import padded_batches

_DecoderRow = tuple[int, Tokens]  # the index of a query, and a target without its last token


def fuse_activations(model: Any) -> None:
    """flan-t5 spells its GELU out in eight operations. torch has the same function as one."""
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def score_seq2seq(model: Any, queries: Sequence[LogprobQuery], batch_tokens: int) -> list[list[float]]:
    """Return the summed log-prob of each target of each query. `batch_tokens` counts the padded prompts."""
    lengths = [len(query.prompt) for query in queries]
    scores: dict[int, list[float]] = {}
    for batch in padded_batches(lengths, lengths, batch_tokens):
        batch_scores = _score_batch(model, [queries[index] for index in batch])
        scores.update(zip(batch, batch_scores, strict=True))
    return [scores[index] for index in range(len(queries))]


def write_seq2seq(
    model: Any, requests: Sequence[Request], sampling: Sampling, batch_tokens: int
) -> list[list[Completion]]:
    """Return each request's greedy completion. Such a model is never trained, so it has no log-probs."""
    lengths = [len(request.prompt) for request in requests]
    completions = {}
    for batch in padded_batches(lengths, lengths, batch_tokens):
        prompts = [requests[index].prompt for index in batch]
        rows = model.generate(
            input_ids=_padded(prompts, model.device),
            attention_mask=_padded([[1] * len(prompt) for prompt in prompts], model.device),
            max_new_tokens=sampling.max_tokens,
            decoder_start_token_id=model.config.decoder_start_token_id,
            eos_token_id=list(sampling.stop),
            pad_token_id=sampling.stop[0],
        )
        for index, tokens in zip(batch, rows[:, 1:].tolist(), strict=True):
            ends = [place + 1 for place, token in enumerate(tokens) if token in sampling.stop]
            completions[index] = Completion(tuple(tokens[: min(ends, default=None)]), (), "stop" if ends else "length")
    return [[completions[index]] for index in range(len(requests))]


def _score_batch(model: Any, queries: list[LogprobQuery]) -> list[list[float]]:
    logprobs_by_row = _decoder_logprobs(model, queries)
    scores = []
    for query_index, query in enumerate(queries):
        query_scores = []
        for target in query.targets:
            logprobs = logprobs_by_row[query_index, target[:-1]]
            target_logprobs = logprobs[range(len(target)), list(target)]
            query_scores.append(target_logprobs.sum().item())
        scores.append(query_scores)
    return scores


def _decoder_logprobs(model: Any, queries: list[LogprobQuery]) -> dict[_DecoderRow, Tensor]:
    """Encode each prompt once, and return the log-probs of each decoder row, [token, vocabulary].

    Targets that differ only in their last token, as yes and no do, are read off one row.
    """
    prompts = [query.prompt for query in queries]
    mask = _padded([[1] * len(prompt) for prompt in prompts], model.device)  # [query, token]
    input_ids = _padded(prompts, model.device)
    encoder = model.get_encoder()
    encoded = encoder(input_ids=input_ids, attention_mask=mask)[0]  # [query, token, hidden]

    decoder_inputs: dict[_DecoderRow, Tokens] = {}
    start_token = model.config.decoder_start_token_id
    for query_index, query in enumerate(queries):
        for target in query.targets:
            decoder_inputs[query_index, target[:-1]] = (start_token, *target[:-1])
    query_of_row = [query_index for query_index, _ in decoder_inputs]

    logits = model(
        encoder_outputs=(encoded[query_of_row],),
        attention_mask=mask[query_of_row],
        decoder_input_ids=_padded(list(decoder_inputs.values()), model.device),
        use_cache=False,
    ).logits  # [row, token, vocabulary]
    logprobs = logits.float().log_softmax(-1).cpu()  # in one copy, and not one for each target
    return dict(zip(decoder_inputs, logprobs, strict=True))


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)
