"""The learner's side of vLLM's weight-transfer API, which moves whole models from GPU to GPU.

The engine's side is `VllmEngine.open_transfer` and `VllmEngine.load`.
"""

from types import SimpleNamespace
from typing import Any

from rlme.core import Weights


def tensors_to_send(model: Any) -> dict[str, Any]:
    """All that a checkpoint holds, with a tied weight once.

    That includes buffers, such as the bias of some routers. vLLM keeps those as weights, which it drops as it sleeps.
    """
    saved_names = model.state_dict(keep_vars=True).keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved_names}
    return dict(model.named_parameters()) | buffers


class WeightSender:
    """Sends the model's weights to vLLM engines.

    With a `rendezvous`, it broadcasts them over NCCL. With an empty one, it shares them through
    CUDA IPC with an engine on the same GPU.

    vLLM's sender expects a client through which it calls the engines itself. In rlme the driver
    makes those calls, with deadlines. So this class is a client that only records what to pass on.
    """

    def __init__(self, model: Any, rank: int, rendezvous: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        self.is_broadcast = bool(rendezvous)
        self.source = ModuleSource(SimpleNamespace(named_parameters=lambda: tensors_to_send(model).items()))
        self.update_info: dict[str, Any] = {}
        info = NCCLTrainerInitInfo(**rendezvous, rank=rank) if rendezvous else IPCTrainerInitInfo(rank=rank)
        self.engine = WeightTransferTrainerFactory.trainer_init(info, client=self, source=self.source)

    def transfer_info(self) -> Weights:
        """Return what an engine needs in order to fetch the weights.

        For IPC, that is handles to the live tensors. For a broadcast, which is still to come, it is
        the name, dtype and shape of each tensor.
        """
        if not self.is_broadcast:
            self.engine.send_weights()  # calls `update_weights` with the handles
            return Weights({}, transfer=self.update_info)

        tensors = self.source.metadata()
        layout = {
            "names": [tensor.name for tensor in tensors],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        return Weights({}, transfer=layout)

    # vLLM's sender calls the methods below on its client.

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.update_info = update_info

    def init_weight_transfer_engine(self, *_: Any) -> None:
        """Leave this call to the driver."""

    def start_weight_update(self, *_: Any) -> None:
        """Leave this call to the driver."""

    def finish_weight_update(self, *_: Any) -> None:
        """Leave this call to the driver."""
