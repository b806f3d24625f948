"""The worker of a sequence classifier, such as a trained reward model. It is called as an engine is."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from rlme.config import Config
from rlme.core.batching import padded_batches
from rlme.engines.transformers_engine import GPU_PASS_TOKENS, SCORING_TOKENS
from rlme.models.devices import compute_dtype, device_for, release_memory
from rlme.models.loading import load_model

Encoding = Mapping[str, Sequence[int]]  # a tokenizer's output for one text: input_ids, attention_mask and so on


class ClassifierEngine:
    def __init__(self, config: Config) -> None:
        self.model = load_model(config.model, compute_dtype(config.model), device_for(config))
        self.pad_token = getattr(self.model.config.get_text_config(), "pad_token_id", None)

    @torch.inference_mode()
    def classify(self, encodings: Sequence[Encoding]) -> list[list[float]]:
        """Return the logits of each text."""
        lengths = [len(encoding["input_ids"]) for encoding in encodings]
        budget = GPU_PASS_TOKENS if self.model.device.type == "cuda" else SCORING_TOKENS
        if self.pad_token is None:  # a decoder finds a text's last token by the padding after it
            budget = 1

        logits: dict[int, list[float]] = {}
        for batch in padded_batches(lengths, lengths, budget):
            inputs = {}
            for name in encodings[0]:
                rows = [torch.tensor(encodings[index][name]) for index in batch]
                padding = (self.pad_token or 0) if name == "input_ids" else 0
                inputs[name] = pad_sequence(rows, batch_first=True, padding_value=padding).to(self.model.device)
            logits.update(zip(batch, self.model(**inputs).logits.float().tolist(), strict=True))
        return [logits[index] for index in range(len(encodings))]

    def sleep(self) -> None:
        """Give the memory that scoring took back to a shared GPU. The weights stay on it."""
        release_memory(self.model.device)
