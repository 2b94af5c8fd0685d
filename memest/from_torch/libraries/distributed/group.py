"""A process group in which this process is rank 0, and every other rank is taken to hold the same tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from memest.from_torch.libraries.distributed.refusals import not_modelled


class PretendGroup(dist.ProcessGroup):
    """Sends nothing. It allocates what ProcessGroupNCCL would, and calls `on_gpu_use` when NCCL would connect.

    Several methods have two names, because torch 2.14 renamed them.
    """

    def __init__(self, rank: int, size: int, name: str, on_gpu_use: Callable[[str], None]) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name, self._on_gpu_use = name, on_gpu_use

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cuda"), torch.device("cpu")]

    def getGroupName(self) -> str:
        return self._name

    def getBackendName(self) -> str:
        return "nccl"

    def _done(self, tensors: list[Tensor]) -> Any:
        if any(each.is_cuda for each in tensors):
            self._on_gpu_use(self._name)
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    def _in_place(self, tensors: list[Tensor] | Tensor, *_: Any, **__: Any) -> Any:
        return self._done([tensors] if isinstance(tensors, Tensor) else tensors)

    def _barrier(self, *_: Any, **__: Any) -> Any:
        return self._done([])

    def _gather_lists(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: Any, **__: Any) -> Any:
        for pieces, ours in zip(outputs, inputs):
            flat = _flat_buffer(pieces)
            for piece in pieces:
                if piece.shape == ours.shape:
                    piece.detach().copy_(ours.detach())
            del flat
        return self._done([piece for pieces in outputs for piece in pieces])

    def _gather_into(self, output: Tensor, ours: Tensor, *_: Any, **__: Any) -> Any:
        if not output.is_cuda or not output.is_floating_point():  # counts and sizes, which the code goes on to read
            output.detach().view(self.size(), -1).copy_(ours.detach().reshape(1, -1))
        return self._done([output])

    def _gather_each_into(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any, **__: Any) -> Any:
        for output, ours in zip(outputs, inputs):
            self._gather_into(output, ours)
        return self._done(outputs)

    def _scatter_lists(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any, **__: Any) -> Any:
        for output, pieces in zip(outputs, inputs):
            output.detach().copy_(pieces[0].detach())
        return self._done(outputs)

    def _reduce_scatter_lists(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any, **__: Any) -> Any:
        for pieces in inputs:
            _flat_buffer(pieces)
        return self._scatter_lists(outputs, inputs)

    def _point_to_point(self, *_: Any, **__: Any) -> Any:
        raise not_modelled("pipeline parallelism (send and recv between GPUs)")

    def _all_to_all(self, *_: Any, **__: Any) -> Any:
        raise not_modelled("expert or sequence parallelism (all_to_all)")


def _flat_buffer(pieces: list[Tensor]) -> Tensor | None:
    """NCCL works on one contiguous tensor, so a collective on a list goes through a temporary one."""
    return pieces[0].new_empty(len(pieces), *pieces[0].shape) if pieces[0].is_cuda else None


_METHODS = {
    "_in_place": (
        "allreduce allreduce_coalesced broadcast reduce _reduce_scatter_base reduce_scatter_single "
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced"
    ),
    "_barrier": "barrier monitored_barrier",
    "_gather_lists": "allgather gather",
    "_gather_into": "_allgather_base all_gather_single",
    "_gather_each_into": "allgather_into_tensor_coalesced all_gather_single_coalesced",
    "_scatter_lists": "scatter",
    "_reduce_scatter_lists": "reduce_scatter",
    "_point_to_point": "send recv recv_anysource",
    "_all_to_all": "alltoall alltoall_base all_to_all_single",
}
for _method, _names in _METHODS.items():
    for _name in _names.split():
        setattr(PretendGroup, _name, getattr(PretendGroup, _method))
