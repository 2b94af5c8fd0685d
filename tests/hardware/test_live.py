import json
import sys

import pytest

from memest.cli import main
from memest.errors import OptionError
from memest.hardware.gpu import GpuUser
from memest.hardware.nvml import read_gpus
from memest.hardware.select import choose_gpu, gpus, select_gpu
from tests.hardware.fake_nvml import MIB, Device, FakeNvml

DESKTOP = Device("NVIDIA GeForce RTX 4090", "GPU-aa11", 24564, 480, drawing={10: 900, 11: 2100}, computing={11: 2100})
IDLE = Device("NVIDIA GeForce RTX 4090", "GPU-ab22", 24564, 480)
PROGRAMS = {10: "/usr/lib/xorg/Xorg", 11: "/opt/google/chrome/chrome --type=gpu-process --dir=/tmp/x"}


@pytest.fixture
def install(monkeypatch):
    def install(*devices, programs=PROGRAMS, visible=None, order=None, **faults):
        for name, value in (("CUDA_VISIBLE_DEVICES", visible), ("CUDA_DEVICE_ORDER", order)):
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
        monkeypatch.setitem(sys.modules, "pynvml", FakeNvml(devices, programs, **faults))
        return sys.modules["pynvml"]

    return install


def test_of_two_cards_the_freer_is_picked_and_the_others_users_are_named(install):
    nvml = install(DESKTOP, IDLE)
    gpu, assumptions = choose_gpu(None)
    assert (gpu.index, gpu.uuid, gpu.free, gpu.multiprocessors) == (1, "GPU-ab22", (24564 - 480) * MIB, 128)
    assert "chrome (pid 11, 2.05 GiB), Xorg (pid 10, 900.0 MiB)" in " ".join(map(str, assumptions))
    assert not nvml.running


def test_an_index_is_the_live_card_with_what_is_free_on_it(install):
    install(DESKTOP, IDLE)
    gpu = select_gpu(0)
    assert (gpu.total, gpu.free) == ((24564 - 480) * MIB, (24564 - 480 - 3000) * MIB)
    assert gpu.users == (GpuUser(11, "chrome", 2100 * MIB), GpuUser(10, "Xorg", 900 * MIB))
    assert select_gpu("cuda:0") == select_gpu("GPU-aa") == gpu


def test_a_name_is_an_empty_card_even_beside_a_live_one(install):
    install(DESKTOP)
    gpu = select_gpu("rtx4090")
    assert gpu.index is None and gpu.free == gpu.total
    assert [gpu.index for gpu in gpus()[:2]] == [0, None]


@pytest.mark.parametrize(
    ("visible", "uuids"),
    [
        ("1,0", ["GPU-ab22", "GPU-aa11"]),
        (" 1 ", ["GPU-ab22"]),
        ("GPU-ab,0", ["GPU-ab22", "GPU-aa11"]),
        ("0,7,1", ["GPU-aa11"]),
        *((none, []) for none in ("", "-1", "0,0", "GPU-a", "all")),
    ],
)
def test_cuda_visible_devices_narrows_and_renumbers(install, visible, uuids):
    install(DESKTOP, IDLE, visible=visible)
    assert [(gpu.index, gpu.uuid) for gpu in read_gpus().gpus] == list(enumerate(uuids))


@pytest.mark.parametrize(("visible", "total"), [(None, 9984), ("0", 9984), ("MIG-b", 40448)])
def test_a_mig_instance_has_its_own_memory(install, visible, total):
    parts = [Device("NVIDIA H100 MIG 1g.10gb", "MIG-a", 9984), Device("NVIDIA H100 MIG 3g.40gb", "MIG-b", 40448)]
    install(Device("NVIDIA H100", "GPU-h", 81559, capability=(9, 0), instances=parts), visible=visible)
    (gpu,) = read_gpus().gpus
    assert (gpu.total, gpu.capability, gpu.multiprocessors) == (total * MIB, (9, 0), None)


@pytest.mark.parametrize(("order", "warned"), [(None, True), ("FASTEST_FIRST", True), ("PCI_BUS_ID", False)])
def test_the_order_of_unlike_cards_is_in_doubt(install, order, warned):
    install(Device("Tesla T4", "GPU-t", 15360), IDLE, order=order)
    assert any("PCI_BUS_ID" in note for note in read_gpus().notes) == warned


def test_an_old_driver_still_tells_what_is_free(install):
    install(DESKTOP, old_driver=True)
    assert select_gpu(None).free == (24564 - 480 - 3000) * MIB


def test_a_process_may_hide_its_name_and_its_memory(install):
    install(Device("X", "GPU-x", 8192, drawing={1: None, 2: None}), programs={2: r"C:\Windows\dwm.exe"})
    assert "unknown (pid 1), dwm.exe (pid 2)" in str(choose_gpu(0).assumptions[0])


def test_a_card_that_cannot_be_read_is_named_and_keeps_its_number(install):
    install(Device("NVIDIA GB10", "GPU-g", 0, shares_host_memory=True), IDLE)
    live, notes = read_gpus()
    assert [gpu.index for gpu in live] == [1]
    assert notes == ("Card 0 can't be read: Not Supported.",)


def test_without_nvml_the_default_is_stated_with_the_reason(install):
    install(failure="Driver/library version mismatch")
    gpu, (assumption,) = choose_gpu(None)
    assert (gpu.name, gpu.total) == ("H100 80GB", 81079 * MIB)
    assert "version mismatch" in str(assumption) and "H100" in str(assumption)


def test_a_wrong_index_lists_the_visible_cards(install):
    install(DESKTOP, IDLE, visible="1")
    with pytest.raises(OptionError, match=r"Visible: 0 \(NVIDIA GeForce RTX 4090\).*CUDA_VISIBLE_DEVICES"):
        select_gpu(1)


def test_the_gpus_command(install, capsys):
    install(DESKTOP, IDLE, programs={10: "X\x1b[2Jorg"})
    assert main(["gpus"]) == 0
    table = capsys.readouterr().out
    assert "default is GPU 1" in table and r"X\x1b[2Jorg (pid 10" in table and "GT 750M" in table

    assert main(["gpus", "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["default"] == 1
    assert [gpu["used"] for gpu in report["gpus"]] == [3000 * MIB, 0]
    assert report["gpus"][0]["users"][0] == {"pid": 11, "name": "unknown", "used": 2100 * MIB}
    assert len(report["catalogue"]) >= 40


def test_the_gpus_command_without_a_card(install, capsys):
    install(failure="NVML Shared Library Not Found")
    assert main(["gpus"]) == 0
    assert "No GPU is visible" in capsys.readouterr().out


def test_a_card_outside_the_catalogue_is_sized_by_its_cores(install):
    install(
        Device("NVIDIA RTX 2000 Ada Generation", "GPU-1", 16380, cores=2816),
        Device("NVIDIA T1000", "GPU-2", 4096, capability=(7, 5), cores=896),
    )
    assert [gpu.multiprocessors for gpu in read_gpus().gpus] == [22, 14]  # from NVIDIA's data sheets


def test_a_mig_slice_has_its_own_multiprocessors(install):
    part = Device("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG-1", 4864, slice_multiprocessors=14)
    install(Device("NVIDIA A100-SXM4-40GB", "GPU-1", 40960, capability=(8, 0), instances=[part], cores=6912))
    assert select_gpu(None).multiprocessors == 14


def test_a_name_that_cannot_be_decoded_loses_only_the_name(install):
    install(Device(b"\xf8\x95", "GPU-1", 8192, cores=3072))
    assert (select_gpu(None).total, select_gpu(None).multiprocessors) == (8192 * MIB, 24)


def test_a_failure_that_is_no_nvml_error_is_a_note(install):
    install(IDLE, failure=Exception("Unversioned function called"))
    assert "Unversioned function called" in str(choose_gpu(None).assumptions[0])
