"""What is made of a GPU's readings. torch.cuda and NVML are stand-ins here; test_gpu.py has the real ones."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from memest.errors import MeasureError
from memest.from_torch import real_gpu
from memest.from_torch.command.devices import RealDevice
from memest.hardware import nvml, own_process
from memest.hardware.gpu import GpuUser
from memest.measure.probe import Probe
from memest.units import GIB, MIB
from tests.from_torch.cards import H100


@pytest.fixture
def card(monkeypatch):
    """An 8 GiB card whose allocator peaked at 300 MiB reserved and now holds 100 MiB, in a process of 700 MiB."""
    card = SimpleNamespace(allocated=250 * MIB, reserved=300 * MIB, fraction=None)

    def stats():
        peaks = {f"{name}_bytes": {"all": {"peak": getattr(card, name)}} for name in ("allocated", "reserved")}
        return peaks | {"allocation": {"all": {"allocated": 7}}}

    for name, function in {
        "memory_stats_as_nested_dict": stats,
        "reset_peak_memory_stats": lambda: vars(card).update(allocated=MIB, reserved=100 * MIB),
        "reset_accumulated_memory_stats": lambda: None,
        "memory_reserved": lambda: 100 * MIB,
        "mem_get_info": lambda: (7 * GIB, 8 * GIB),
        "set_per_process_memory_fraction": lambda fraction: setattr(card, "fraction", fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    users = GpuUser(os.getpid() + 1, "other", GIB), GpuUser(os.getpid(), "python", 700 * MIB)
    monkeypatch.setattr(own_process, "read_gpus", lambda: nvml.Reading((replace(H100, users=users),)))
    return card


@pytest.mark.parametrize(("cap", "fraction"), [(None, None), (2 * GIB, 0.25), (9 * GIB, 1), (-MIB, 0)])
def test_the_cap_is_a_share_of_the_whole_card(card, cap, fraction):
    real_gpu.start_cuda(cap)
    assert card.fraction == fraction


def test_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(MeasureError, match="has no CUDA"):
        real_gpu.start_cuda(None)


def test_the_probe_keeps_a_peak_that_it_has_reset(card):
    probe = Probe(real_gpu.read_and_reset_peaks)
    for phase in ("forward", "backward"):
        probe.enter(None, phase)
    assert (probe.allocated, probe.reserved, card.allocated) == (250 * MIB, 300 * MIB, MIB)


@pytest.mark.parametrize(
    ("error", "is_full", "requested"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has"), True, 3 * GIB // 2),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True, None),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False, None),
    ],
)
def test_a_script_is_read_with_its_peaks_and_its_refusal(card, error, is_full, requested):
    reading = RealDevice().reading(error)
    assert (reading.allocated, reading.reserved, reading.process) == (250 * MIB, 300 * MIB, (700 - 100 + 300) * MIB)
    assert (reading.out_of_memory is not None, reading.requested) == (is_full, requested)
