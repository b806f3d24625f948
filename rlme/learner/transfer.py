"""The learner's side of vLLM's weight-transfer API, which moves whole models from GPU to GPU."""

from typing import Any

from rlme.core import Weights


class WeightSender:
    """Over NCCL where there is a `meeting`, else through CUDA IPC to an engine on the same card.

    vLLM's sender would call the engines itself. Here the driver does, with deadlines, so its calls are only noted.
    """

    def __init__(self, model: Any, rank: int, meeting: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        self.is_broadcast, self.source = bool(meeting), ModuleSource(model)
        self.noted: dict[str, Any] = {}
        info = NCCLTrainerInitInfo(**meeting, rank=rank) if meeting else IPCTrainerInitInfo(rank=rank)
        self.engine = WeightTransferTrainerFactory.trainer_init(info, client=self, source=self.source)

    def announce(self) -> Weights:
        """Handles to the live tensors; or, for a broadcast that is still to come, what it will hold."""
        if not self.is_broadcast:
            self.engine.send_weights()
            return Weights({}, transfer=self.noted)
        tensors = self.source.metadata()
        layout = {
            "names": [tensor.name for tensor in tensors],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        return Weights({}, transfer=layout)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.noted = update_info

    def _left_to_the_driver(self, *_: Any) -> None:
        pass

    init_weight_transfer_engine = start_weight_update = finish_weight_update = _left_to_the_driver
