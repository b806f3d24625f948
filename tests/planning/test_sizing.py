"""How a card is divided among models of real sizes, and what is said where they cannot fit. No GPU is needed."""

import json
import os
import random
import re
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, config_for, write_jsonl
from tiny import make_tokenizer

import rlme
from rlme.cluster.hardware import Hardware, find_hardware
from rlme.cluster.placement import Card, JudgeModel, Machine, place_workers
from rlme.cluster.private_ray import private_ray
from rlme.planning import model_size
from rlme.planning.fitting import fit_workers
from rlme.planning.memory import estimate_memory
from rlme.planning.sizing import peaks
from rlme.planning.workload import Workload

# From the models' published configs and cards: hidden, feed-forward, layers, heads, tied, and the count of weights.
QWEN3 = {
    "0.6B": (1024, 3072, 28, 16, True, 0.596e9),
    "4B": (2560, 9728, 36, 32, True, 4.02e9),
    "8B": (4096, 12288, 36, 32, False, 8.19e9),
}
CARDS = {16: 15 * 2**30, 24: 22.5 * 2**30, 48: 45 * 2**30, 80: 79.6 * 2**30}  # what cards sold as these sizes offer
FULL = {"model.lora_rank": 0}
TRANSFORMERS = {"rollout.engine": "transformers"}
SIZES = ("learner.micro_batch_tokens", "rollout.batch_tokens", "rollout.max_sequences", "rollout.gpu_memory")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """`qwen("4B")` is a folder with that model's config, and no weights."""

    @cache
    def folder(name):
        hidden, inner, layers, heads, is_tied, _ = QWEN3[name]
        config = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
        config |= {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
        config |= {"num_attention_heads": heads, "tie_word_embeddings": is_tied, "max_position_embeddings": 32768}
        path = tmp_path_factory.mktemp("qwen")
        make_tokenizer().save_pretrained(path)
        (path / "config.json").write_text(json.dumps(config))
        return str(path)

    return folder


@pytest.fixture(scope="module", autouse=True)
def sizes_read_once():
    read = model_size.model_size
    sizes = {}

    def remembered(settings):
        if settings.name not in sizes:
            sizes[settings.name] = read(settings)
        return sizes[settings.name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_size, "model_size", remembered)
        yield


@pytest.fixture
def fit(qwen):
    """Size a run on cards of so many GB. Returns the placement and the warnings."""

    def fitted(model, card, settings=None, judge=None, gpus=1, prompt_tokens=200, task="train"):
        config = config_for(qwen(model), {"model.dtype": "bfloat16", "rollout.engine": "vllm"} | (settings or {}))
        machine = Machine("here", 16, gpus, cards=(Card(int(CARDS.get(card, card * 1e9)), (8, 0)),))
        max_length = 2 * (prompt_tokens + config.rollout.max_tokens) + 2048
        workload = Workload(
            config=config,
            hardware=Hardware([machine], gpus),
            task=task,
            judges=[JudgeModel(qwen(judge), config.rollout.engine, max_length)] if judge else [],
            prompt_tokens=prompt_tokens,
            max_length=max_length,
        )
        warnings = []
        return fit_workers(workload, warnings.append), warnings

    return fitted


@pytest.fixture
def cards(monkeypatch):
    """Has torch describe cards of these sizes. Only planning can run with them."""

    def describe(*sizes, capability=(8, 0)):
        found = [
            SimpleNamespace(total_memory=int(CARDS[size]), major=capability[0], minor=capability[1]) for size in sizes
        ]
        monkeypatch.setattr(torch.cuda, "device_count", found.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)

    return describe


def config_of(placement, role):
    return next(job.config for job in placement.jobs if job.role == role)


def peak(device, prompt_tokens):
    def estimate(job):
        return estimate_memory(job, device, prompt_tokens, model_size.model_size(job.config.model))

    return peaks(device, estimate).highest


@pytest.mark.parametrize("name", QWEN3)
def test_the_weights_are_counted_as_the_makers_count_them(qwen, name):
    size = model_size.model_size(config_for(qwen(name)).model)
    assert size.weights == pytest.approx(QWEN3[name][-1], rel=0.005)
    assert size.key_width == QWEN3[name][2] * 8 * 128


@pytest.mark.parametrize(
    ("model", "card", "settings", "judge"),
    [
        ("0.6B", 16, {}, None),
        ("0.6B", 16, {}, "0.6B"),
        ("0.6B", 24, FULL, None),
        ("4B", 24, {}, None),
        ("4B", 48, {}, "4B"),
        ("4B", 80, FULL | {"learner.recompute": True}, None),
        ("8B", 48, {}, None),
        ("8B", 80, {}, "8B"),
    ],
)
def test_vllms_share_holds_its_weights_and_a_sequence_and_is_free_when_it_starts(
    fit, qwen, model, card, settings, judge
):
    placement, warnings = fit(model, card, settings, judge)
    assert warnings == []
    learner_bytes = (12 if settings.get("model.lora_rank") == 0 else 2) * QWEN3[model][-1]
    free = CARDS[card] - learner_bytes - 0.5e9
    for role, name in {"rollout": model, "judge": judge}.items():
        if name:
            share = config_of(placement, role).rollout.gpu_memory * CARDS[card]
            one_sequence = 3472 * QWEN3[name][2] * 8 * 128 * 2 * 2
            free -= 0.5e9  # its CUDA context
            assert 2 * QWEN3[name][-1] + one_sequence + 1e9 < share < free
            free -= share


@pytest.mark.parametrize(("model", "card", "most"), [("0.6B", 24, 8), ("0.6B", 80, 3), ("4B", 80, 4), ("8B", 80, 8)])
def test_a_step_of_the_default_sizes_takes_a_few_passes(fit, model, card, most):
    from rlme.models.logprobs import split_by_prompt

    tokens = config_of(fit(model, card)[0], "learner").micro_batch_tokens
    pairs = [((prompt,) * 200, (reply,) * 512) for prompt in range(8) for reply in range(8)]
    assert sum(len(split.micro_batches) for split in split_by_prompt(pairs, tokens)) <= most


@pytest.mark.parametrize("seed", range(16))
def test_what_is_sized_without_a_warning_fits_and_a_larger_card_is_never_worse(fit, seed):
    rng = random.Random(seed)
    settings = {
        "rollout.engine": rng.choice(["vllm", "transformers"]),
        "model.lora_rank": rng.choice([0, 16, 16, 64]),
        "learner.recompute": rng.random() < 0.4,
        "learner.kl": rng.choice([0, 0.1]),
        "rollout.prompts": rng.choice([2, 8, 128]),
        "rollout.max_tokens": rng.choice([16, 512, 4096]),
    }
    model = rng.choice(list(QWEN3))
    arguments = {"judge": rng.choice([None, None, *QWEN3]), "gpus": rng.choice([1, 1, 2, 3])}
    arguments |= {"prompt_tokens": rng.choice([30, 300, 3000]), "task": rng.choice(["train", "train", "sample"])}

    has_fitted = False
    for card in (*CARDS, 400):
        try:
            placement, warnings = fit(model, card, settings, **arguments)
        except rlme.UserError:
            assert not has_fitted
            continue
        assert not (has_fitted and warnings)
        has_fitted = not warnings
        for device in placement.devices:
            assert peak(device, arguments["prompt_tokens"]) <= (1.11 if warnings else 0.925) * device.memory
            for job in device.jobs:
                if job.is_vllm:
                    assert 0 < job.config.rollout.gpu_memory < 1 and job.config.rollout.max_sequences >= 8
    assert has_fitted


def test_a_users_own_numbers_win_and_turn_a_refusal_into_a_warning(fit):
    with pytest.raises(rlme.UserError, match=r"give learner.micro_batch_tokens and rollout.gpu_memory a number"):
        fit("8B", 16)
    placement, warnings = fit("8B", 16, dict(zip(SIZES, (777, 888, 9, 0.5), strict=True)))
    engine = config_of(placement, "rollout").rollout
    assert config_of(placement, "learner").micro_batch_tokens == 777
    assert (engine.batch_tokens, engine.max_sequences, engine.gpu_memory) == (888, 9, 0.5)
    assert "may not fit" in warnings[0] and "gpu_memory is 0.5, and vLLM needs about" in warnings[1]


def test_an_engine_alone_is_refused_a_card_that_cannot_hold_it(fit):
    with pytest.raises(rlme.UserError, match=r"2 such GPUs \(rollout.tensor_parallel=2\)"):
        fit("8B", 16, task="sample")


def test_a_hybrid_model_decodes_no_more_sequences_than_it_has_states_for(tmp_path):
    """Qwen3.5-4B, whose 24 linear-attention layers each keep 32 x 128 x 128 float32 numbers for a sequence."""
    config = {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    config = config_for(str(tmp_path), {"model.dtype": "bfloat16", "rollout.engine": "vllm"})
    hardware = Hardware([Machine("here", 2, 1, cards=(Card(int(CARDS[16]), (8, 0)),))], 1)
    workload = Workload(config=config, hardware=hardware, task="sample", judges=[], prompt_tokens=9, max_length=999)
    rollout = config_of(fit_workers(workload, pytest.fail), "rollout").rollout
    assert rollout.max_sequences * 24 * 32 * 128 * 128 * 4 < rollout.gpu_memory * CARDS[16] - 2 * 4.2e9


def test_a_judge_takes_no_more_than_it_can_use_beside_a_trainer_of_the_users(fit):
    placement, _ = fit("8B", 80, judge="0.6B", task="score")
    assert [job.role for job in placement.jobs] == ["judge"]
    assert config_of(placement, "judge").rollout.gpu_memory < 0.15


@pytest.mark.parametrize(
    ("model", "card", "settings", "judge", "words", "remedy"),
    [
        ("4B", 16, {}, None, "a card of 24 GB", {"card": 24}),
        ("4B", 48, FULL, None, "LoRA (model.lora_rank=16)", {"settings": {}}),
        ("4B", 24, {}, "8B", "as its own judge", {"judge": None}),
        ("0.6B", 16, {}, "8B", "a judge of up to", {"judge": "0.6B"}),
        ("8B", 24, {}, None, "recompute=true with 2 such GPUs", {"gpus": 2, "settings": {"learner.recompute": True}}),
        (
            "4B",
            24,
            {"rollout.max_tokens": 4096},
            None,
            "rollout.max_tokens=1024",
            {"settings": {"rollout.max_tokens": 1024}},
        ),
        (
            *("8B", 80, FULL, None, "5 such GPUs (learner.workers=4, learner.shard=true, learner.recompute=true)"),
            {"gpus": 5, "settings": FULL | {"learner.workers": 4, "learner.shard": True, "learner.recompute": True}},
        ),
    ],
)
def test_a_refusal_names_what_would_fit_and_that_does(fit, model, card, settings, judge, words, remedy):
    arguments = {"model": model, "card": card, "settings": settings, "judge": judge}
    with pytest.raises(rlme.UserError, match="cannot fit on GPU 0") as refusal:
        fit(**arguments)
    assert words in str(refusal.value)
    assert fit(**arguments | remedy)[1] == []


@pytest.mark.parametrize("command", ["train --reward random", "audit --reward random", "eval", "score"])
def test_every_command_refuses_before_loading(cli, qwen, cards, no_weights, tmp_path, command):
    cards(16)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "How many?", "answer": 1, "completion": "1"}])
    arguments = {
        "eval": [qwen("8B"), "--data", data, "--engine", "transformers"],
        "score": [data, "--judge", qwen("8B"), "--set", "model.dtype=bfloat16"],
    }
    usual = ["--model", qwen("8B"), "--data", data, "--eval-data", data, "--engine", "transformers"]
    outcome = cli(*command.split(), *arguments.get(command, usual))
    assert outcome.status == 2 and "cannot fit on GPU 0" in outcome.err


def test_a_dry_run_shows_the_numbers_and_the_settings_keep_auto(cli, qwen, cards, no_weights, tmp_path):
    cards(80, 24)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "How many?", "answer": 1}])
    flags = [
        "train",
        "--reward",
        "random",
        "--data",
        data,
        "--eval-data",
        data,
        "--engine",
        "transformers",
        "--dry-run",
    ]
    text = cli(*flags, "--model", qwen("4B")).out
    assert "of its 24 GB" in text and "TOO MUCH" not in text
    assert re.search(r"learner.micro_batch_tokens=\d+", text) and re.search(r"rollout.batch_tokens=\d+", text)
    assert all(f'{key.partition(".")[2]} = "auto"' in text for key in SIZES)

    outcome = cli(*flags, "--model", qwen("8B"), "--set", "model.lora_rank=0")
    assert outcome.status == 0 and "TOO MUCH" in outcome.out and "cannot fit" in outcome.out + outcome.err


@pytest.mark.slow
def test_the_nodes_of_a_cluster_describe_their_cards_to_a_driver_that_has_none(monkeypatch):
    driver = os.getpid()
    on_the_node = (Card(80, (9, 0)), Card(16, (7, 5)))
    monkeypatch.setattr("rlme.cluster.hardware.find_cards", lambda: () if os.getpid() == driver else on_the_node)
    config = config_for("model", TRANSFORMERS)
    with private_ray(gpus=2), find_hardware(config, dry_run=False) as hardware:
        devices = place_workers(config, hardware.machines, hardware.gpus, 99, []).devices
    assert [device.memory for device in devices] == [16, 16] and not hardware.has_bfloat16


def test_without_a_card_the_sizes_are_the_cpus(qwen):
    hardware = Hardware([Machine("here", 2, 0)], 0)
    config = config_for(qwen("8B"), TRANSFORMERS)
    workload = Workload(config=config, hardware=hardware, task="train", judges=[], prompt_tokens=9, max_length=99)
    for job in fit_workers(workload, pytest.fail).jobs:
        assert (job.config.micro_batch_tokens, job.config.batch_tokens) == (512, 32768)


@pytest.mark.parametrize(("capability", "has_bfloat16"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_cards_before_ampere_have_no_bfloat16(cards, capability, has_bfloat16):
    cards(16, capability=capability)
    with find_hardware(config_for("model"), dry_run=False) as hardware:
        assert (hardware.gpus, hardware.has_bfloat16) == (1, has_bfloat16)


def sized_for_one_card(folder, model_config, card, settings):
    (folder / "config.json").write_text(json.dumps(model_config))
    hardware = Hardware([Machine("here", 8, 1, cards=(card,))], 1)
    config = config_for(str(folder), settings)
    warnings = []
    workload = Workload(config=config, hardware=hardware, judges=[], max_length=3000, prompt_tokens=200, task="train")
    return fit_workers(workload, warnings.append, dry_run=True), warnings


def test_gpt_oss_20b_fits_an_h100_since_vllm_keeps_its_experts_packed(tmp_path):
    shape = {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
    card = Card(CARDS[80], (9, 0))
    settings = {"model.dtype": "bfloat16", "rollout.engine": "vllm"}
    placement, warnings = sized_for_one_card(tmp_path, {"model_type": "gpt_oss"} | shape, card, settings)
    share = placement.jobs[1].config.rollout.gpu_memory
    assert not warnings
    assert 14e9 < share * card.memory < card.memory - 42e9  # the checkpoint's size, and the learner's unpacked copy


def test_float16_is_no_remedy_for_a_model_that_overflows_in_it(tmp_path):
    _, (warning,) = sized_for_one_card(tmp_path, {"model_type": "gemma2"}, Card(CARDS[16], (7, 5)), TRANSFORMERS)
    assert "cannot fit" in warning and "float16" not in warning


def largest_judge(fit, model, card):
    for judge in ("8B", "4B", None):
        with suppress(rlme.UserError):
            _, warnings = fit(model, card, judge=judge)
            if not warnings:
                return f"Qwen3-{judge}" if judge else "Only `self`"
    return "Does not fit"


def test_the_manuals_table_of_models_and_judges_is_the_estimates(fit):
    rows = [f"| Qwen3-{model} | {' | '.join(largest_judge(fit, model, card) for card in CARDS)} |\n" for model in QWEN3]
    assert "".join(rows) in (ROOT / "docs/gpus.md").read_text()
