"""A process group in which every other rank is taken to hold the same tensors as this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.gpu.values.data_dependent import EQUAL_SHARES, UPPER_BOUNDS
from memest.from_torch.gpu.values.skipped_kernels import note_written
from memest.from_torch.libraries.distributed.exchange import Exchange
from memest.from_torch.libraries.distributed.refusals import not_modelled
from memest.notes import Note

_GUESSES = EQUAL_SHARES, UPPER_BOUNDS
_UNEVEN = (
    "all_to_all at {} sends each rank a share of its own size, as expert parallelism does. memest takes every rank to "
    "send the same, and a rank that gets more needs more. Measure the job on its GPUs."
)


class PretendGroup(dist.ProcessGroup):
    """Sends nothing. It allocates what ProcessGroupNCCL would, and calls `on_gpu_use` when NCCL would connect.

    Several methods have two names, because torch 2.14 renamed them.
    """

    supports_splitting = supports_coalescing = False

    def __init__(
        self, rank: int, ranks: Sequence[int], name: str, on_gpu_use: Callable[[str], None], exchange: Exchange | None
    ) -> None:
        """`ranks` has the global rank of each member. On a real GPU there is no exchange."""
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._ranks, self._name, self._on_gpu_use, self._exchange = tuple(ranks), name, on_gpu_use, exchange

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

    def _get_backend(self, _device: torch.device) -> Any:
        return self

    def note_use(self, tensors: list[Tensor]) -> None:
        if any(each.is_cuda for each in tensors):
            self._on_gpu_use(self._name)

    def _done(self, tensors: list[Tensor]) -> Any:
        self.note_use(tensors)
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    def _in_place(self, tensors: list[Tensor] | Tensor, *_: Any, **__: Any) -> Any:
        return self._done([tensors] if isinstance(tensors, Tensor) else tensors)

    def broadcast(self, tensors: Any, options: Any = 0, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        root = getattr(options, "rootRank", options)
        for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
            if self._exchange and root == self.rank():
                self._exchange.send(tensor, self._ranks, is_broadcast=True)
            elif self._exchange:
                self._exchange.receive(tensor, self._ranks[root], self._ranks, is_broadcast=True)
        return self._in_place(tensors)

    def send(self, tensors: list[Tensor], peer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        for tensor in tensors:
            self._between_ranks().send(tensor, (self._ranks[peer],))
        return self._done(tensors)

    def recv(self, tensors: list[Tensor], peer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        for tensor in tensors:
            self._between_ranks().receive(tensor, self._ranks[peer], (self._ranks[self.rank()],))
        return self._done(tensors)

    def recv_anysource(self, *_: Any, **__: Any) -> Any:
        raise not_modelled("recv from any rank")

    def _between_ranks(self) -> Exchange:
        if self._exchange is None:
            raise OptionError("The script sends tensors between ranks, so it can't be measured on one GPU.")
        return self._exchange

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
        if self._exchange is None:  # on a real GPU, unset weights would overflow, and fp16 would skip its steps
            for piece in output.detach().view(self.size(), -1):
                if piece.data_ptr() != ours.data_ptr():  # FSDP and ZeRO gather in place
                    piece.copy_(ours.detach().reshape(-1))
        elif not output.is_cuda or not output.is_floating_point():  # counts and sizes, which the code goes on to read
            output.detach().view(self.size(), -1).copy_(ours.detach().reshape(1, -1))
        return self._done([output])

    def _gather_each_into(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any, **__: Any) -> Any:
        for output, ours in zip(outputs, inputs):
            self._gather_into(output, ours)
        return self._done(outputs)

    def _scatter_lists(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any, **__: Any) -> Any:
        for output, pieces in zip(outputs, inputs):
            output.detach().copy_(pieces[self.rank()].detach())
        return self._done(outputs)

    def _reduce_scatter_lists(self, outputs: list[Tensor], inputs: list[list[Tensor]], *_: Any, **__: Any) -> Any:
        for pieces in inputs:
            _flat_buffer(pieces)
        return self._scatter_lists(outputs, inputs)

    def _all_to_all_lists(self, outputs: list[Tensor], inputs: list[Tensor], *_: Any, **__: Any) -> Any:
        ours = inputs[self.rank()]
        doubt_if_uneven([each.numel() for each in (*outputs, *inputs)])
        for output in outputs:
            if output.shape == ours.shape:
                output.detach().copy_(ours.detach())
        return self._done(outputs)

    def _all_to_all(self, output: Tensor, ours: Tensor, taken: list[int], given: list[int], *_: Any, **__: Any) -> Any:
        doubt_if_uneven([*taken, *given])
        if output.is_floating_point() or output.shape != ours.shape or len({*taken, *given}) > 1:
            _forget_values(output)
        else:  # counts, which the code goes on to read
            output.view(self.size(), -1).copy_(ours.view(self.size(), -1)[self.rank()])
        return self._done([output])


def _forget_values(tensor: Tensor) -> None:
    """A tensor from `torch.empty` would read as zeros."""
    if recorder := active_recorder():
        note_written(recorder, tensor, "the other ranks")


def doubt_if_uneven(shares: list[int]) -> None:
    """Shares that follow from a router's choice are equal in a trace, but not in a real run."""
    recorder = active_recorder()
    if recorder and shares and (len(set(shares)) > 1 or any(map(recorder.lines_that_guessed, _GUESSES))):
        recorder.doubt(Note(_UNEVEN, recorder.lines.place()))


def _flat_buffer(pieces: list[Tensor]) -> Tensor | None:
    """NCCL works on one contiguous tensor, so a collective on a list goes through a temporary one."""
    return pieces[0].new_empty(len(pieces), *pieces[0].shape) if pieces[0].is_cuda else None


_METHODS = {
    "_in_place": (
        "allreduce allreduce_coalesced reduce _reduce_scatter_base reduce_scatter_single "
        "reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced gather_single gather_into_tensor"
    ),
    "_barrier": "barrier monitored_barrier _start_coalescing _end_coalescing",
    "_gather_lists": "allgather gather",
    "_gather_into": "_allgather_base all_gather_single",
    "_gather_each_into": "allgather_into_tensor_coalesced all_gather_single_coalesced",
    "_scatter_lists": "scatter",
    "_reduce_scatter_lists": "reduce_scatter",
    "_all_to_all_lists": "alltoall",
    "_all_to_all": "alltoall_base all_to_all_single",
}
for _method, _names in _METHODS.items():
    for _name in _names.split():
        setattr(PretendGroup, _name, getattr(PretendGroup, _method))
