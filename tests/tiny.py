"""Tiny random models with a tokenizer of their own, so that most tests download nothing."""

from functools import cache

from rlme.data.lookup_task import lookup_rows

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
END, SECOND_END = 0, 1
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
GPT2_SIZES = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 512, "initializer_range": 0.1}


@cache
def _trained_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [f"{row['context']}\n{row['question']}" for row in lookup_rows(50, 99, held_out=False)]
    texts += ["yes", "no", " yes", " no", "Yes", "No", "YES", "12", "user", "assistant"] * 100
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|end|>", "<|stop|>", "<|turn|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def make_tokenizer(bos=False, chat=True):
    """Padding and the end share an id."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(_trained_tokenizer())
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", bos_token="<s>" if bos else None
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def save_model(folder, kind="llama", *, bos=False, chat=True, generation=None, seed=0, **changes):
    """The output layer is wider than the tokenizer, as in many real models."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    sizes = SIZES
    if kind == "ouro":
        import rlme.looped.ouro  # noqa: F401
    if kind == "gpt2":
        sizes = GPT2_SIZES
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 2}
    tokens = {"vocab_size": 512, "eos_token_id": END, "pad_token_id": END, "bos_token_id": 3 if bos else None}
    config = AutoConfig.for_model(kind, **sizes | tokens | changes)
    torch.manual_seed(seed)
    model = (AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM).from_config(config)
    for name, value in (generation or {}).items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(folder)
    make_tokenizer(bos, chat and kind != "t5").save_pretrained(folder)
    return str(folder)
