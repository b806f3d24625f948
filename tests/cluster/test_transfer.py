"""What can be checked of the GPU's weight transfer without one, against the real vLLM."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from helpers import config_for, load_reference, perturb, reference_logprobs

from rlme.cluster.engine_pool import EnginePool
from rlme.cluster.hosts import LocalHost
from rlme.cluster.learner_pool import LearnerPool
from rlme.cluster.placement import Machine, place_workers
from rlme.cluster.worker import Worker
from rlme.core import Request, Sampling, Weights
from rlme.engines import vllm_engine
from rlme.learner.learner import Learner
from rlme.learner.transfer import tensors_to_send

pytestmark = pytest.mark.vllm
WHOLE = {"rollout.engine": "vllm", "model.lora_rank": 0}


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def sleep_transfer_and_sample(config, tensors):
    """vLLM's whole life cycle for an update, with a back end that carries the tensors in its message."""
    vllm_engine._keep_local()
    import vllm
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine

    class Inline(IPCWeightTransferEngine):
        def update_weights(self, update_info):
            self.model.load_weights((name, torch.tensor(array)) for name, array in update_info.items())

    WeightTransferEngineFactory.register_engine("inline", Inline)
    llm = vllm.LLM
    vllm.LLM = lambda *given, **options: llm(*given, **options, weight_transfer_config={"backend": "inline"})
    engine = vllm_engine.VllmEngine(config, 99)
    requests = [Request((5, 6, 7), (1,))]
    sampling = Sampling(6, 1.0, ())
    engine.open_transfer({})
    engine.generate(requests, sampling)
    engine.sleep()
    was_asleep = engine.llm.llm_engine.is_sleeping()
    engine.load(Weights({}, transfer=tensors))
    return was_asleep, engine.generate(requests, sampling)[0][0]


@pytest.mark.parametrize("name", ["Qwen3", pytest.param("Qwen3-MoE", marks=pytest.mark.slow)])
def test_an_engine_sleeps_takes_a_transfer_and_wakes_with_the_new_weights(family, name):
    config = config_for(family(name), WHOLE)
    learner = perturb(Learner(config))
    weights = learner.weights()
    sent = {name: weights.tensors[name] for name in tensors_to_send(learner.policy.model)}
    was_asleep, reply = run_in_new_process(sleep_transfer_and_sample, config, sent)
    expected = reference_logprobs(load_reference(family(name), weights), (5, 6, 7), reply.tokens)
    assert was_asleep and reply.logprobs == pytest.approx(expected.tolist(), abs=3e-4)


@dataclass
class ParsingEngine:
    """Takes an engine's place, and reads each message with vLLM's own classes."""

    config: object

    def open_transfer(self, init_info):
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferInitInfo

        self.init_info = NCCLWeightTransferInitInfo(**init_info)

    def load(self, weights):
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo

        self.layout = NCCLWeightTransferUpdateInfo(**weights.transfer)


def broadcast_without_nccl(config):
    """vLLM's real sender, with only NCCL's communicator and its broadcast taken out."""
    vllm_engine._keep_local()
    from vllm.distributed.weight_transfer import nccl_engine
    from vllm.engine.arg_utils import EngineArgs

    from rlme.cluster import hosts

    EngineArgs(**vllm_engine.gpu_options(config, True, "nccl"))
    sent = []
    nccl_engine.open_trainer_endpoint = lambda info: sent.append(info) or info
    nccl_engine.packed_nccl_broadcast_producer = lambda iterator, **_: sent.extend(iterator)
    hosts.node_address = loopback_address

    placement = place_workers(config, [Machine("", 1, 8)], 8, 99, [])
    learner, *engines = (Worker(job, LocalHost, False, print) for job in placement.jobs)
    learner.begin_loading().result()
    for engine in engines:
        engine.host.holder.worker = ParsingEngine(config)
    LearnerPool([learner], EnginePool(engines), [], "nccl").publish()
    rendezvous, *tensors = sent
    sent_layout = [(name, list(tensor.shape)) for name, tensor in tensors]
    receivers = [engine.host.holder.worker for engine in engines]
    for receiver in receivers:
        assert list(zip(receiver.layout.names, receiver.layout.shapes, strict=True)) == sent_layout
        for field in ("master_address", "master_port", "world_size", "packed", "packed_buffer_size_bytes"):
            assert getattr(receiver.init_info, field) == getattr(rendezvous, field)
    return rendezvous.world_size, [receiver.init_info.rank_offset for receiver in receivers]


def loopback_address():
    return "127.0.0.1"


def test_both_sides_of_a_broadcast_agree_on_the_ranks_and_the_tensors(tiny):
    config = config_for(tiny("qwen3"), WHOLE | {"rollout.workers": 2, "rollout.tensor_parallel": 2})
    assert run_in_new_process(broadcast_without_nccl, config) == (5, [1, 3])
