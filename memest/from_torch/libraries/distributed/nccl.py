"""What NCCL holds on each GPU, outside PyTorch's allocator.

The measured figures are from calibration/nccl.py, with one rank on an H100 80GB HBM3: driver 580, torch 2.11.0+cu130,
NCCL 2.28.9. One GPU makes no connections, so their size and number come from NCCL's documentation and source.
"""

from __future__ import annotations

from memest.hardware.gpu import Gpu
from memest.units import MIB, format_size

# Measured. The first communicator took 494 MiB and the second 388 MiB, each with 64 channels of three 2 MiB pages.
_LIBRARY = 106 * MIB
_COMMUNICATOR = 4 * MIB
_CHANNEL = 6 * MIB

# Not measured. A ring receives into a buffer for each protocol: NCCL_BUFFSIZE of 4 MiB, 4.7 MiB for LL128 and 0.5 MiB
# for LL, which round up to 10 MiB. Its sending side takes one more page.
_RING_CONNECTION = 12 * MIB
_NVSWITCH_CHANNELS = {(7, 0): 12, (8, 0): 24, (9, 0): 24, (10, 0): 32, (10, 3): 32}  # by compute capability
_PCIE_CHANNELS = 4


def nccl_bytes(gpu: Gpu, communicators: int) -> int:
    return sum(_measured_and_derived(gpu, communicators))


def nccl_explained(gpu: Gpu, communicators: int) -> str:
    """Speaks of the latest communicator."""
    measured, derived = _measured_and_derived(gpu, 1)
    if communicators > 1:
        return f"Each further process group adds {format_size(measured + derived - _LIBRARY)} for NCCL."
    link = "NVLink" if gpu.capability in _NVSWITCH_CHANNELS else "PCIe"
    return (
        f"The process includes {format_size(measured + derived)} for NCCL, with {_channels(gpu)} channels assumed for "
        f"{link}. Of that, {format_size(measured)} follows from a measurement with one rank on an H100. The other "
        f"{format_size(derived)}, the buffers between GPUs, is from NCCL's documentation and was not measured."
    )


def _measured_and_derived(gpu: Gpu, communicators: int) -> tuple[int, int]:
    channels = communicators * _channels(gpu)
    return _LIBRARY + communicators * _COMMUNICATOR + channels * _CHANNEL, channels * _RING_CONNECTION


def _channels(gpu: Gpu) -> int:
    return _NVSWITCH_CHANNELS.get(gpu.capability, _PCIE_CHANNELS)
