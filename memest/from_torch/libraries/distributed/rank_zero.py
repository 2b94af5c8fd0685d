"""Makes torch.distributed treat this process as rank 0, with no other process and no network.

The later stages of a pipeline are runs of their own, each as another rank.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.cuda.nccl
import torch.distributed as dist

from memest.errors import OptionError
from memest.from_torch.gpu.device.device import active_dispatch, active_recorder
from memest.from_torch.gpu.device.streams import STREAM_POOL
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.record.traffic import Turn
from memest.from_torch.libraries.distributed.checkpoints import skip_distributed_checkpoints
from memest.from_torch.libraries.distributed.device_numbers import name_fsdp_devices
from memest.from_torch.libraries.distributed.exchange import Exchange
from memest.from_torch.libraries.distributed.functional import follow_functional_collectives
from memest.from_torch.libraries.distributed.names import DISTRIBUTED
from memest.from_torch.libraries.distributed.nccl import nccl_bytes, nccl_explained
from memest.from_torch.libraries.distributed.offloading import follow_fsdp_offloading
from memest.from_torch.libraries.distributed.pipelining import follow_pipelining
from memest.from_torch.libraries.distributed.refusals import refuse_other_parallelism
from memest.from_torch.libraries.distributed.variables import of_first_rank
from memest.notes import Note, Setting, deciding
from memest.options import Options
from memest.patching.patches import TracePatches

_BACKEND = "memest"
_NCCL_VERSION = (2, 28, 9)  # the one that nccl.py was measured with


@contextmanager
def as_rank_zero(recorder: Recorder | None) -> Iterator[None]:
    """Any process group made inside the block is pretended, and ends with it. Without a recorder, the GPU is real."""
    if not dist.is_available():
        yield
        return
    if dist.is_initialized():
        raise OptionError("This process has joined a real process group. Call memest before init_process_group.")
    with TracePatches() as patches:
        patches.callback(setattr, sys, "excepthook", sys.excepthook)  # init_process_group replaces it
        DISTRIBUTED.when_imported(
            patches,
            "torch.distributed",
            lambda _: _pretend_groups(patches, recorder),
            needed_by="init_process_group distributed_c10d.rendezvous",
        )
        patches.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        yield


def _pretend_groups(patches: TracePatches, recorder: Recorder | None) -> None:
    c10d: Any = dist.distributed_c10d
    groups = _Groups(recorder)
    patches.answer(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"))
    DISTRIBUTED.check()
    patches.set(c10d, "rendezvous", groups.rendezvous)
    patches.wrap(c10d, "_new_process_group_helper", groups.make)
    for owner in (dist, c10d):
        patches.answer(owner, "split_group", _split_group)
    # DDP's logger would warn that it has no timer for this device.
    patches.answer(vars(dist)["Logger"], "set_runtime_stats_and_log", lambda _: None)
    if not dist.is_nccl_available():  # libraries ask, and a CPU build would raise
        patches.answer(torch.cuda.nccl, "version", lambda: _NCCL_VERSION)
        patches.answer(dist, "is_nccl_available", lambda: True)
        patches.answer(c10d, "_get_default_timeout", lambda _: c10d.default_pg_timeout)
    if recorder:  # DTensor works out shapes on fake tensors, and a fake CUDA tensor starts the driver
        patches.answer(sys.modules["torch._subclasses.fake_tensor"], "init_gpu_context", lambda _: None)
        schemas = sys.modules["torch.distributed.tensor._op_schema"]
        patches.answer(schemas, "_rebuild_tensor_from_dtensor_meta", _fake_tensor_on_the_cpu)
        follow_fsdp_offloading(patches, recorder)
        name_fsdp_devices(patches)
        follow_pipelining(patches, recorder)
        follow_functional_collectives(recorder)


def _split_group(parent_pg: Any = None, split_ranks: Any = (), *_: Any, **__: Any) -> Any:
    """NCCL would split a communicator. The groups that come of it are the same as new ones."""
    members = dist.get_process_group_ranks(parent_pg)
    return dist.new_subgroups_by_enumeration([[members[at] for at in each] for each in split_ranks])[0]


def _fake_tensor_on_the_cpu(spec: Any) -> torch.Tensor:
    meta = spec.tensor_meta
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")


@contextmanager
def under_torchrun(options: Options, recorder: Recorder | None) -> Iterator[None]:
    """For a script. Given --devices, it finds the variables that torchrun sets."""
    devices = options.devices
    with TracePatches() as patches:
        if devices > 1 or "devices" in options.given:
            patches.enter_context(mock.patch.dict(os.environ, of_first_rank(devices)))
        for name in ("spawn", "start_processes"):
            patches.answer(torch.multiprocessing, name, _run_one_process)
        refuse_other_parallelism(patches)
        skip_distributed_checkpoints(patches)
        patches.enter_context(as_rank_zero(recorder))
        yield


def take_turn(recorder: Recorder, turn: Turn) -> None:
    """Makes the coming run that of another rank. Call it inside `under_torchrun`, in a process of its own."""
    recorder.turn, dispatch = turn, active_dispatch()
    if turn.rank and dispatch:
        machine, local = divmod(turn.rank, int(os.environ.get("LOCAL_WORLD_SIZE") or turn.rank + 1))
        dispatch.device = torch.device("cuda", local)
        ranks = {"RANK": turn.rank, "ROLE_RANK": turn.rank, "LOCAL_RANK": local, "GROUP_RANK": machine}
        os.environ.update({name: str(rank) for name, rank in ranks.items() if name in os.environ})


def _run_one_process(fn: Callable[..., Any], args: tuple[Any, ...] = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    recorder = active_recorder()
    fn(recorder.turn.rank % nprocs if recorder else 0, *args)


class _Groups:
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._connected: set[str] = set()
        self._exchange = Exchange(recorder) if recorder else None
        if recorder and self._exchange:
            recorder.traffic = self._exchange.traffic

    def rendezvous(self, _url: str, _rank: int, size: int, **_: Any) -> Iterator[tuple[Any, int, int]]:
        c10d: Any = dist.distributed_c10d
        recorder, size = self._recorder, size if size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        if recorder and size == 1 and "devices" not in recorder.options.given:
            note = "The script joins a process group, here of one GPU. Give their number with {}."
            recorder.warn(Note(note, Setting("devices")))
        elif recorder and size != recorder.options.devices:
            recorder.assume(f"The figures are for one of the {size} GPUs that the script asks for.")
        rank = recorder.turn.rank if recorder else 0
        yield getattr(dist, "HashStore", c10d.Store)(), rank, size  # Windows has no HashStore

    def make(
        self, original: Any, size: int, rank: int, ranks: list[int], backend: str, store: Any, name: str, **options: Any
    ) -> Any:
        from memest.from_torch.libraries.distributed.group import PretendGroup

        def create(_store: Any, rank: int, size: int, _timeout: timedelta) -> PretendGroup:
            connect = (lambda _: None) if backend == "gloo" else self._connect
            return PretendGroup(rank, ranks or range(size), name, connect, self._exchange)

        dist.Backend.register_backend(_BACKEND, create, devices=["cpu", "cuda"])
        options.update(device_id=None, backend_options=None)
        group, group_store = original(size, rank, ranks, dist.Backend(_BACKEND), store, name, **options)
        if isinstance(group, PretendGroup):  # libraries ask for the backend's name, and expect the one they gave
            dist.distributed_c10d._world.pg_map[group] = ("nccl" if backend == _BACKEND else backend, group_store)
        return group, group_store

    def _connect(self, group: str) -> None:
        if (recorder := self._recorder) and group not in self._connected:
            self._connected.add(group)
            recorder.outside_allocator.update(streams=STREAM_POOL, nccl=nccl_bytes(recorder.gpu, len(self._connected)))
            recorder.assume(
                deciding(nccl_explained(recorder.gpu, len(self._connected)), size=recorder.outside_allocator["nccl"])
            )
