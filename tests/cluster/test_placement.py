"""Where the workers go, how work is shared among them, and how folders reach them."""

import json
import random
import re
import shutil
import socket

import pytest
from helpers import config_for, write_jsonl

import rlme
from rlme.cluster import files
from rlme.cluster.placement import JudgeModel, Machine, place_workers
from rlme.config import Flags, resolve
from rlme.core.batching import balance
from rlme.engines.choice import choose_engine

VLLM = {"rollout.engine": "vllm"}
WHOLE = VLLM | {"model.lora_rank": 0}
# From Qwen3-4B's published config.
QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "model_type": "qwen3",
}


@pytest.fixture
def closed_port():
    """A port that refuses connections. It stays bound, so that no other program can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def placed(gpus, learners, workers, settings, judges=0, machines=None):
    config = config_for("model", settings | {"learner.workers": learners, "rollout.workers": workers})
    machines = machines or [Machine("here", 16, gpus)]
    return place_workers(config, machines, gpus, 99, [JudgeModel("judge", "transformers", 99)] * judges)


def names(placement):
    jobs_by_device = {}
    for device in placement.devices:
        job_names = [job.name.replace(" worker", "") for job in device.jobs]
        jobs_by_device[device.name] = ", ".join(job_names)
    return jobs_by_device


@pytest.mark.parametrize("seed", range(20))
def test_no_worker_gets_more_than_one_item_above_another(seed):
    rng = random.Random(seed)
    loads = [rng.choice([1, 10, 1000]) * rng.randint(1, 9) for _ in range(rng.randint(1, 30))]
    shares = balance(loads, rng.randint(1, 8))
    totals = [sum(loads[index] for index in share) for share in shares]
    assert sorted(index for share in shares for index in share) == list(range(len(loads)))
    for total, share in zip(totals, shares, strict=True):
        if share:
            assert total - min(totals) <= min(loads[index] for index in share)


def test_prompts_are_split_over_engines_by_their_tokens(train, monkeypatch):
    from rlme.engines.transformers_engine import TransformersEngine

    generate = TransformersEngine.generate
    counts = []

    def counting_generate(self, requests, sampling):
        counts.append(len(requests))
        return generate(self, requests, sampling)

    monkeypatch.setattr(TransformersEngine, "generate", counting_generate)
    rows = [{"question": "Why? " * 80}, {"question": "Who?"}, {"question": "How?"}, {"question": "When?"}]
    train({"rollout.prompts": 4, "eval.size": 0}, reward="random", data=rows, workers=2, steps=1)
    assert counts == [1, 3]


def test_one_gpu_is_shared_by_sleeping_and_whole_weights_go_through_ipc():
    placement = placed(1, 1, 1, WHOLE, judges=1)
    assert (names(placement), placement.transfer) == ({"GPU 0": "learner, rollout 1, judge 1"}, "ipc")
    assert placement.jobs[-1].arguments == (99, True, "ipc")
    assert placed(1, 1, 1, VLLM).transfer == ""


def test_with_enough_gpus_each_has_its_own_and_whole_weights_go_over_nccl():
    placement = placed(8, 2, 2, WHOLE | {"rollout.tensor_parallel": 2}, judges=1)
    assert names(placement) == {
        "GPU 0": "learner 1",
        "GPU 1": "learner 2",
        "GPUs 2 to 3": "rollout 1",
        "GPUs 4 to 5": "rollout 2",
        "GPU 6": "judge 1",
    }
    assert placement.jobs[-1].arguments == (99, False, "nccl")


def test_with_fewer_gpus_engines_join_the_learners():
    assert list(names(placed(3, 2, 2, WHOLE)).values()) == ["learner 1, rollout 1", "learner 2, rollout 2"]
    assert list(names(placed(3, 2, 2, VLLM)).values()) == ["learner 1, rollout 2", "learner 2", "rollout 1"]


@pytest.mark.parametrize(
    ("gpus", "learners", "workers", "settings", "cause"),
    [
        (1, 2, 1, {}, "need 3 GPUs, but there is 1 to use, and no GPU takes two"),
        (1, 1, 1, {"rollout.overlap": True}, "rollout.overlap"),
        (2, 1, 1, VLLM | {"rollout.tensor_parallel": 2}, "cannot share its GPUs"),
        (2, 2, 2, WHOLE | {"learner.shard": True}, "unsharded learner"),
    ],
)
def test_what_cannot_be_placed_is_refused(gpus, learners, workers, settings, cause):
    with pytest.raises(rlme.UserError, match=cause):
        placed(gpus, learners, workers, settings)


def test_an_engine_is_never_split_over_machines():
    with pytest.raises(rlme.UserError, match="needs 2 GPUs on one machine"):
        placed(4, 1, 1, VLLM | {"rollout.tensor_parallel": 2}, machines=[Machine(str(n), 4, 1) for n in range(4)])


@pytest.mark.parametrize(("overlap", "threads"), [(False, [8, 4, 4]), (True, [2, 2, 2])])
def test_cores_are_divided_only_among_workers_that_run_at_once(overlap, threads):
    (device,) = placed(0, 1, 2, VLLM | {"rollout.overlap": overlap}, machines=[Machine("here", 8, 0)]).devices
    assert [device.threads(job) for job in device.jobs] == threads


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--setup paper", "Qwen/Qwen3-4B-Base needs one GPU with over 80 GB"),
        ("--learners 2 --no-ray", "pass --learners 1, or --set cluster.ray=true"),
        ("--address http://127.0.0.1:{port}", "ray job submit"),
        ("--address 127.0.0.1:{port}", "No Ray cluster answers at 127.0.0.1:{port}"),
        ("--set rollout.overlap=true --set learner.sampler_cap=0", "needs learner.sampler_cap"),
        ("--set rollout.tensor_parallel=2 --set cluster.gpus=3 --dry-run", "9 attention heads"),
        ("--set rollout.tensor_parallel=2", "needs vLLM on GPUs"),
    ],
)
def test_a_placement_that_cannot_work_is_refused_before_any_model_loads(
    cli, no_weights, monkeypatch, closed_port, flags, cause
):
    monkeypatch.setattr("rlme.cluster.hardware.find_cards", tuple)
    outcome = cli("train", *flags.format(port=closed_port).split())
    assert outcome.status == 2
    assert cause.format(port=closed_port) in outcome.err


def test_another_model_does_not_inherit_the_papers_need_of_a_gpu_nor_other_data_its_test_set():
    assert resolve(Flags(setup="paper", values={"model.name": "other"})).model.gpu_needed == ""
    assert resolve(Flags(setup="paper", values={"data.train": "mine.jsonl"})).data.eval == ""


def test_a_dry_run_plans_the_papers_model_for_gpus_that_are_not_here(cli, tiny, tmp_path, no_weights, monkeypatch):
    from tiny import make_tokenizer

    monkeypatch.setattr("rlme.cluster.hardware.find_cards", tuple)
    make_tokenizer().save_pretrained(tmp_path / "qwen")
    (tmp_path / "qwen/config.json").write_text(json.dumps(QWEN3_4B))
    data = write_jsonl(tmp_path / "rows.jsonl", [{"question": "How many?", "answer": 1}])
    flags = ["train", "--setup", "paper", "--model", "qwen", "--data", data, "--eval-data", data, "--dry-run"]

    def peaks(*more):
        outcome = cli(*flags, *more)
        print(outcome.out[: outcome.out.find("steps =")])
        return outcome.out, [float(peak) for peak in re.findall(r"^  GPU.*?: ([\d.]+) GB", outcome.out, re.MULTILINE)]

    text, (alone,) = peaks("--set", "cluster.gpus=1")
    assert "CUDA IPC" in text and 16 * 4.02 < alone < 80  # 16 bytes for each weight, and some to work in
    text, several = peaks("--set", "cluster.gpus=8", "--learners", 4, "--workers", 4, "--set", "learner.shard=true")
    assert "NCCL" in text and len(several) == 8 and 4 * 4.02 < several[0] < 40


def test_folders_are_carried_in_pieces_only_to_a_machine_that_does_not_see_them(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 7)
    source, target = tmp_path / "source", tmp_path / "target"
    contents = {"a": random.Random(0).randbytes(21), "deep/b": b"12345678", "empty": b""}
    for name, content in contents.items():
        files.append_piece(source / name, content)
    target.mkdir()

    def run_remotely(function, *arguments):
        """As on a machine that sees nothing under tmp_path."""
        if function is files.list_files and str(tmp_path) in arguments[0]:
            return []
        return function(*arguments)

    with files.readable_by(run_remotely, str(source)) as copy, files.writable_by(run_remotely, str(target)) as draft:
        shutil.copytree(copy, draft, dirs_exist_ok=True)
    assert {file.name: (target / file.name).read_bytes() for file in files.list_files(str(target))} == contents
    assert str(tmp_path) not in copy + draft and files.list_files(copy) == files.list_files(draft) == []
    with files.writable_by(lambda function, *given: function(*given), str(target)) as draft:
        assert draft == str(target)


def test_lora_in_float32_on_a_gpu_takes_the_transformers_engine():
    assert choose_engine(config_for("model"), 1, assume_vllm=True)[0].rollout.engine == "transformers"
    assert choose_engine(config_for("model", {"model.dtype": "auto"}), 1, assume_vllm=True)[0].rollout.engine == "vllm"


@pytest.mark.parametrize(
    ("gpus", "settings", "guests"),
    [
        (0, {}, ["judge", "rollout"]),
        (0, {"rollout.engine": "vllm"}, ["judge"]),
        (0, {"rollout.workers": 2}, ["judge"]),
        (0, {"rollout.overlap": 1}, []),
        (0, {"learner.workers": 2}, []),
        (1, {}, []),
    ],
)
def test_only_engines_that_take_turns_with_one_learner_on_its_cores_are_its_guests(gpus, settings, guests):
    config = config_for("model", {"rollout.engine": "transformers"} | settings)
    placement = place_workers(config, [Machine("here", 8, gpus)], gpus, 512, [JudgeModel("judge", "transformers", 512)])
    assert [job.role for job in placement.jobs if job.is_guest] == guests
