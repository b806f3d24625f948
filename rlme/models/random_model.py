"""Makes a Qwen3 with random weights, and a tokenizer for it, so that a machine can be tried with no download.

`rlme doctor` uses the tiny default. The GPU tests and the benchmark also ask for real models' shapes.
"""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlme.models.architectures import quiet_transformers
from rlme.models.devices import best_device, release_memory

_END = "<|end|>"
_SPACE = "Ġ"  # as a byte-level vocabulary writes it
_TINY = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # a size that the GPU kernels of real models take
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}


def random_config(**changes: Any) -> Any:
    return AutoConfig.for_model("qwen3", **_TINY | changes, eos_token_id=0, pad_token_id=0)


def save_random_model(folder: Path, **changes: Any) -> str:
    """Save the model in bfloat16, as real ones are published, and return its folder. `changes` go to its config."""
    quiet_transformers()
    config = random_config(**changes)
    device = best_device()  # a CPU takes minutes to draw billions of weights
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    release_memory(device)

    _make_tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


def _make_tokenizer(size: int) -> Any:
    """The end token, the bytes, and then the words " a", " b", ... " aa", " ab" until there are `size` tokens."""
    tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    for length in count(1):
        for letters in islice(product(ascii_lowercase, repeat=length), size - len(tokens)):
            tokens.append(_SPACE + "".join(letters))
        if len(tokens) == size:
            break

    vocabulary = {token: index for index, token in enumerate(tokens)}
    # A word that is in the vocabulary is one token. Any other is spelt in bytes.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)
