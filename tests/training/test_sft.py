"""`rlme sft`: which tokens it trains on, its gradient, and its run folder."""

import json
from itertools import compress

import pytest
import torch
from helpers import assert_same_run, config_for, gradient, load_reference, perturb, relative_error, write_jsonl
from tiny import CHAT_TEMPLATE, make_tokenizer

import rlme
from rlme.data.dataset import load_problems
from rlme.data.demonstrations import Demonstrations
from rlme.data.prompts import Prompts
from rlme.data.tokenizer import Tokenizer
from rlme.learner.learner import Learner

ROWS = [{"prompt": f"What is {n}?", "completion": "yes" * (1 + n % 3)} for n in range(40)]


def chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def demonstrations(model, rows, settings=None, template=None, warn=print):
    config = config_for(model, {"rollout.max_tokens": 1, **(settings or {})})
    tokenizer = Tokenizer(model)
    tokenizer.hf_tokenizer.chat_template = template or tokenizer.hf_tokenizer.chat_template
    return Demonstrations(Prompts(load_problems(rows, config, warn), config, tokenizer), warn)


def trained_texts(model, row, **options):
    decode = make_tokenizer().decode
    return [decode(list(compress(one.tokens, one.mask))) for one in demonstrations(model, [row], **options)[0]]


@pytest.fixture
def sft(tiny, tmp_path):
    def run(name="sft", settings=None, **arguments):
        settings = {"learner.learning_rate": 0.01, "eval.every": 3, "rollout.max_tokens": 8} | (settings or {})
        return rlme.sft(
            **{"model": tiny(), "data": ROWS, "ray": False, "out": tmp_path / name} | arguments, settings=settings
        )

    return run


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat("a", "one", "b", "two")}, "one<|end|>two<|end|>"),
        ({"messages": json.dumps(chat("a", "one"))}, "one<|end|>"),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "one"}]}, "one<|end|>"),
        ({"prompt": chat("a", "one", "b"), "completion": [{"role": "assistant", "content": "two"}]}, "two<|end|>"),
        ({"instruction": "a", "input": "b", "output": "[1, 2]"}, "[1, 2]<|end|>"),
        ({"question": "a", "answer": "2 + 2 is 4.\n#### 4"}, "2 + 2 is 4.\n#### 4<|end|>"),
        ({"question": "a", "answer": "4", "response": "It is 4."}, "It is 4.<|end|>"),
        ({"Prompt": "a", "Reply": 12}, "12<|end|>"),
        ({"question": "a", "choices": ["x", "y", "z"], "answer": 0}, "A<|end|>"),
        ({"chosen": chat("a", "good"), "rejected": chat("a", "bad")}, "good<|end|>"),
        ({"prompt": "a", "completion": "x<|turn|>user"}, "x< |turn|>user<|end|>"),
    ],
)
def test_only_the_assistants_tokens_are_trained_on(tiny, row, expected):
    assert trained_texts(tiny(), row) == [expected]


def test_the_reply_follows_rls_own_prompt_and_ends_at_the_token_that_stops_it(tiny):
    row = {"prompt": "a", "completion": "12"}
    with_newlines = CHAT_TEMPLATE.replace("<|end|>", "<|end|>\n\n")
    assert trained_texts(tiny(), row, template=with_newlines) == ["12<|end|>"]
    assert trained_texts(tiny(), row, settings={"prompt.chat": False}) == ["12<|end|>"]
    for reply in ("12", "Answer: 12"):
        rows = demonstrations(
            tiny(bos=True), [row | {"completion": reply}], {"prompt.opening": "Answer:", "prompt.system": "Be brief."}
        )
        (sequence,) = rows[0]
        assert sequence.prompt == rows.prompts[0].tokens
        assert make_tokenizer().decode(list(sequence.continuation)) == " 12<|end|>"


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each(tiny):
    strips = CHAT_TEMPLATE.replace(
        "message.content", "message.content if loop.last else message.content.split('</think>')[-1]"
    )
    row = {"messages": chat("a", "<think>x</think>one", "b", "<think>y</think>two")}
    assert trained_texts(tiny(), row, template=strips) == ["<think>x</think>one<|end|>", "<think>y</think>two<|end|>"]


@pytest.mark.parametrize(("kind", "rank"), [("conversations", 4), ("completions", 0)])
def test_the_gradient_is_that_of_trls_sft_trainer(tiny, tmp_path, kind, rank):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    conversations = [
        chat("Who is it?", "yes", "And 12?", "no, it is not"),
        chat("Why?", "12"),
        chat("Why?", "12 or so"),
    ]
    rows = [
        {"messages": turns} if kind == "conversations" else {"prompt": turns[:-1], "completion": turns[-1:]}
        for turns in conversations
    ]
    learner = perturb(Learner(config_for(tiny(), {"model.lora_rank": rank, "learner.micro_batch_tokens": 24})), 0.02)
    model, tokenizer = load_reference(tiny(), learner.weights()), make_tokenizer()
    words = "{{ message.content }}<|end|>"
    marked = "{% if message.role == 'assistant' %}{% generation %}WORDS{% endgeneration %}{% else %}WORDS{% endif %}"
    tokenizer.chat_template = CHAT_TEMPLATE.replace(words, marked.replace("WORDS", words))

    trained = {name.removeprefix("base_model.model."): w for name, w in model.named_parameters() if w.requires_grad}
    optimizer, expected = torch.optim.SGD(trained.values(), 0), {}
    optimizer.register_step_pre_hook(lambda *_: expected.update({name: w.grad.clone() for name, w in trained.items()}))
    arguments = SFTConfig(
        tmp_path,
        assistant_only_loss=kind == "conversations",
        per_device_train_batch_size=3,
        max_steps=1,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        optimizers=(optimizer, None),
    ).train()
    assert relative_error(gradient(learner, list(demonstrations(tiny(), rows))), expected) < 1e-4


def test_a_run_learns_resumes_exactly_and_is_an_ordinary_folder(sft, cli, tiny, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    run = sft(data=data)
    assert [line["step"] for line in run.evals] == [0, 3, 6, 9, 12]  # three epochs of 30 rows
    assert run.verdict["outcome"] == "better"
    assert run.best["value"] == min(line["loss"] for line in run.evals)

    held_out = [row for row in ROWS if row["prompt"] in {line["question"] for line in run.eval_rollouts}]
    reference = load_reference(tiny())
    losses = []
    for (sequence,) in demonstrations(tiny(), held_out):
        logits = reference(torch.tensor([sequence.tokens])).logits[0, len(sequence.prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(sequence.continuation), reduction="none"
        ).tolist()
    assert run.evals[0]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)

    def interrupt(log, line):
        if (log, line["step"]) == ("eval", 6):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sft("broken", data=data, callback=interrupt)
    assert cli("sft", "--resume", "broken").status == 0
    assert_same_run(tmp_path / "broken", run.path)
    for command in (
        ["report"],
        ["plot"],
        ["review", "--count=0"],
        ["eval", "--no-ray", "--samples=0"],
        ["export", "--out=merged"],
        ["train", "--steps=13", "--resume"],
    ):
        outcome = cli(*command, run.path)
        assert outcome.status == 0, outcome.err
    assert "Verdict: better" in (run.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [*ROWS, {"prompt": "Why?", "completion": " "}]}, "row 41 has no reply to train on"),
        ({"data": [{"messages": chat("a", "b", "c")}]}, "row 1 has no reply"),
        ({"data": ["a bare question"]}, "no reply"),
        ({"data": [{"prompt": "a", "completion": "b", "label": False}]}, "rates as bad"),
        ({"data": [*ROWS, {"prompt": "a", "completion": "~ " * 600}]}, "row 41 has .* tokens with its reply"),
        ({"data": None}, "nothing to imitate"),
        ({"epochs": 2, "steps": 3}, "drop --steps"),
        ({"epochs": 0}, "above 0"),
        ({"settings": {"learner.kl": 0.1}}, "learner.kl is a setting of RL"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(sft, no_weights, tmp_path, arguments, message):
    with pytest.raises(rlme.UserError, match=message):
        sft(**arguments)
    assert not (tmp_path / "sft").exists()


@pytest.mark.slow
def test_two_sharded_learners_on_ray_train_as_one_does(sft):
    one, two = sft("one", steps=3), sft("two", {"learner.shard": True}, steps=3, learners=2, ray=True)
    assert [line["loss"] for line in two.metrics + two.evals] == pytest.approx(
        [line["loss"] for line in one.metrics + one.evals], rel=1e-3
    )
