"""The handle through which a reward, in the driver, reads a sequence classifier on a worker."""

from collections.abc import Sequence

from rlme.cluster.engine_pool import EnginePool
from rlme.config import Config
from rlme.core import RlmeError, UserError
from rlme.engines.choice import CLASSIFIER, check_float16
from rlme.models.architectures import is_classifier
from rlme.scoring.handles import open_tokenizer_of


class ClassifierHandle:
    """Implements `rlme.Classifier`. It exists before its model loads, so that rewards can check fit."""

    engine_name = CLASSIFIER
    needs_worker = True

    def __init__(self, name: str, config: Config) -> None:
        if "://" in name:
            raise UserError("A reward model cannot be behind an endpoint. Give a hub name or a folder.")
        self.name = name
        self.tokenizer = open_tokenizer_of(name, config)
        self.engine: EnginePool | None = None  # set by planning/launch.py once the model is loaded
        self._date = config.prompt.date

        model_config = self.tokenizer.model_config
        if not is_classifier(model_config):
            raise UserError(
                f"{name} is no sequence classifier, so it has no trained scores to give. Name one that "
                "is, or use a language model as a --judge."
            )
        check_float16(config.model.dtype, name, model_config)
        self.labels = [str(model_config.id2label[index]) for index in range(model_config.num_labels)]
        self.is_multi_label = model_config.problem_type == "multi_label_classification"
        # RoBERTa has two positions more than it can use.
        self.max_length = min(self.tokenizer.context_length, self.tokenizer.hf_tokenizer.model_max_length)

    def room(self, prompt: str, reply: str) -> int:
        return self.max_length - len(self._encode(prompt, reply)["input_ids"])

    def logits(self, exchanges: Sequence[tuple[str, str]]) -> list[list[float] | None]:
        if self.engine is None:
            raise RlmeError(f"The model {self.name} loads after `start`. Call it from `score`.")
        fitting = {}
        for exchange in dict.fromkeys(exchanges):
            encoding = self._encode(*exchange)
            if len(encoding["input_ids"]) <= self.max_length:
                fitting[exchange] = encoding
        logits = dict(zip(fitting, self.engine.classify(list(fitting.values())), strict=True))
        return [logits.get(exchange) for exchange in exchanges]

    def _encode(self, prompt: str, reply: str) -> dict[str, list[int]]:
        """As such models are trained: a conversation where there is a chat template, and else a pair of texts."""
        hf_tokenizer = self.tokenizer.hf_tokenizer
        prompt = self.tokenizer.escape_control_tokens(prompt)
        reply = self.tokenizer.escape_control_tokens(reply) or " "  # with no text, a pair would be one text
        if self.tokenizer.has_chat_template:
            text = self.tokenizer.template.render_exchange(prompt, reply, self._date)
            return dict(hf_tokenizer(text, add_special_tokens=False))
        if prompt and hf_tokenizer.sep_token:
            return dict(hf_tokenizer(prompt, reply))
        return dict(hf_tokenizer(f"{prompt}\n\n{reply}" if prompt else reply))
