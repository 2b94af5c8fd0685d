"""A stand-in for pynvml, with the calls and the failures that a real driver has."""

from dataclasses import dataclass, field
from types import SimpleNamespace

MIB = 2**20


@dataclass
class Device:
    name: str
    uuid: str
    total: int  # MiB, as nvidia-smi shows it
    reserved: int = 0
    capability: tuple = (8, 9)
    computing: dict = field(default_factory=dict)  # pid -> MiB
    drawing: dict = field(default_factory=dict)
    instances: list | None = None
    shares_host_memory: bool = False
    cores: int | None = None
    slice_multiprocessors: int | None = None


class FakeNvml:
    nvmlMemory_v2 = 0x02000028

    class NVMLError(Exception):
        pass

    def __init__(self, devices, programs=None, *, old_driver=False, failure=None):
        self.devices, self.programs, self.old_driver, self.failure = devices, programs or {}, old_driver, failure
        self.running = False

    def nvmlInit(self):
        if self.failure:
            raise self.failure if isinstance(self.failure, Exception) else self.NVMLError(self.failure)
        self.running = True

    def nvmlShutdown(self):
        self.running = False

    def nvmlDeviceGetCount(self):
        return len(self.devices)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.devices[index]

    def nvmlDeviceGetName(self, device):
        return device.name.decode() if isinstance(device.name, bytes) else device.name

    def nvmlDeviceGetNumGpuCores(self, device):
        if device.cores is None:
            raise self.NVMLError("Not Supported")
        return device.cores

    def nvmlDeviceGetAttributes(self, device):
        if device.slice_multiprocessors is None:
            raise self.NVMLError("Not Supported")
        return SimpleNamespace(multiprocessorCount=device.slice_multiprocessors)

    def nvmlDeviceGetUUID(self, device):
        return device.uuid

    def nvmlDeviceGetCudaComputeCapability(self, device):
        return device.capability

    def nvmlDeviceGetMemoryInfo(self, device, version=None):
        if device.shares_host_memory or (version and self.old_driver):
            raise self.NVMLError("Not Supported")
        held = sum(size or 0 for size in (device.computing | device.drawing).values())
        sizes = {"total": device.total, "free": device.total - device.reserved - held}
        sizes |= {"used": held, "reserved": device.reserved} if version else {"used": held + device.reserved}
        return SimpleNamespace(**{name: size * MIB for name, size in sizes.items()})

    def nvmlDeviceGetComputeRunningProcesses(self, device):
        return _processes(device.computing)

    def nvmlDeviceGetGraphicsRunningProcesses(self, device):
        return _processes(device.drawing)

    def nvmlSystemGetProcessName(self, pid):
        if pid not in self.programs:
            raise self.NVMLError("Not Found")
        return self.programs[pid]

    def nvmlDeviceGetMigMode(self, device):
        if device.instances is None:
            raise self.NVMLError("Not Supported")
        return [1, 1]

    def nvmlDeviceGetMaxMigDeviceCount(self, device):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, device, slot):
        if slot >= len(device.instances):
            raise self.NVMLError("Not Found")
        return device.instances[slot]


def _processes(held):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size and size * MIB) for pid, size in held.items()]
