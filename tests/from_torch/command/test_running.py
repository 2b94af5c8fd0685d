"""The script runs as `python train.py` would run it, and whatever goes wrong gets a message that says so."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import memest
from memest.errors import ModelError, OptionError
from memest.units import GIB, MIB
from tests.from_torch.scripts import PRELUDE


def test_it_finds_what_python_would_give_it(warm, tmp_path, capfd):
    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "sizes.py").write_text("MEBIBYTES = 1024\n")
    script = PRELUDE + (
        "import os, pickle, sys, sizes\n"
        "class Own: pass\n"
        "assert __name__ == '__main__' and os.path.isabs(__file__) and pickle.loads(pickle.dumps(Own)) is Own\n"
        "assert sys.argv == ['my project/train.py', '--name', 'é b'] and sys.path[0] == os.path.dirname(__file__)\n"
        f"assert os.getcwd() == {str(tmp_path)!r}\n"
        "print('noise'); os.write(1, b'noise'); spike(sizes.MEBIBYTES); sys.exit(0); spike(4096)\n"
    )
    (folder / "train.py").write_text(script, encoding="utf-8-sig", newline="\r\n")
    result = memest.estimate(memest.Script("my project/train.py", "--name 'é b'"), gpu="h100", torch_version="2.11")
    assert result.peak.allocated // GIB == 1 and not result.incomplete
    assert result.arguments == ("--name", "é b")
    assert capfd.readouterr().out == ""


def test_an_exception_gives_the_users_frames_and_the_peak_so_far(estimate):
    result = estimate("spike(1024)\ndef bad():\n    model(torch.zeros(3, 7).cuda())\nbad()")
    assert result.incomplete and result.peak.allocated // GIB == 1
    files = [line.strip() for line in result.coverage.error.splitlines() if line.startswith("  File")]
    assert [each.split(", ", 1)[1] for each in files] == ["line 14, in <module>", "line 13, in bad"]


def test_an_exception_late_in_a_loop_is_reached(estimate):
    result = estimate("for i in range(10**6):\n    step()\n    if i == 70_000: raise ValueError('bad sample')")
    assert result.coverage.error.endswith("ValueError: bad sample")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))", "never used the GPU.* runs its model on the CPU"),
        ("import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))\n1 / 0", "(?s)on the CPU.*chooses the device.*Division"),
        ("", "never used the GPU"),
        ("def broken(:\n", r"(?s)failed before it used the GPU.*line 1.*SyntaxError"),
        ("import no_such_library", "(?s)line 1.*ModuleNotFoundError"),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", "(?s)status 2.*unrecognized arguments: -x"),
        ("import os\nname = input('Name? ')", "waits for input at train.py:2"),
        ("import sys\nfor line in sys.stdin: pass", "waits for input at train.py:2"),
        ("import os\nos._exit(3)", "abruptly, with status 3"),
        ("import os\nos.kill(os.getpid(), 9)", "signal 9"),
    ],
)
def test_a_script_that_never_uses_the_gpu_is_told_why(estimate, script, message):
    with pytest.raises(ModelError, match=message):
        estimate(script, prelude="")


@pytest.mark.parametrize("hang", ["import time; time.sleep(999)", "while True: pass"])
def test_a_hang_is_named_with_its_line(estimate, hang):
    result = estimate(f"step()\n{hang}", timeout=3)
    assert "seems to hang at train.py:12" in result.coverage.error and result.incomplete


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch": 8}, "Put {batch} in the script's arguments"),
        ({"precision": "bf16"}, "--precision doesn't apply to a script|precision.* doesn't apply to a script"),
        ({"optimizer": "adamw"}, "doesn't apply to a script"),
        ({"runtime": "onnxruntime"}, "Export the model"),
        ({"inputs": "1x3x224x224"}, "makes its own inputs"),
    ],
)
def test_options_that_the_code_decides_are_refused(estimate, settings, message):
    with pytest.raises(OptionError, match=message):
        estimate("step()", **settings)


def test_a_missing_script_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"nothing\.py doesn't exist"):
        memest.estimate(tmp_path / "nothing.py")


def test_checkpoints_can_be_read_back_and_leave_the_users_files_alone(estimate, tmp_path):
    pytest.importorskip("safetensors")
    (tmp_path / "last.pt").write_text("precious")
    result = estimate("""
        import os
        from safetensors.torch import load_file, save_file
        weights = {"huge": torch.empty(1 << 30, device="cuda"), "count": torch.arange(3)}
        torch.save(weights, "last.pt")
        save_file(weights, "last.safetensors")
        assert sum(os.stat(name).st_blocks for name in ("last.pt", "last.safetensors")) < 1000
        assert load_file("last.safetensors")["count"].tolist() == [0, 1, 2]
        again = torch.load("last.pt")
    """)
    assert not result.coverage.error and result.peak.allocated // GIB == 8
    assert (tmp_path / "last.pt").read_text() == "precious" and not (tmp_path / "last.safetensors").exists()


@pytest.mark.parametrize(("solve", "placeholder"), [("batch", "{batch}"), ("size", "{size}")])
def test_fit_searches_a_placeholder(estimate, solve, placeholder):
    script = "import sys\nstep()\nspike(10 * int(sys.argv[1].partition('=')[2]))"
    settings = {"memory": "4GiB", "context": 0, "margin": 0, "solve": solve}
    result = estimate(script, f"--n={placeholder}", function=memest.fit, **settings)
    # 4096 MiB, less cuBLAS's two workspaces of 32 MiB and the small tensors.
    assert 384 <= getattr(result, solve) <= 403


def test_a_function_runs_without_changing_what_it_uses(warm):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(4096, 4096)
    before, steps = model.weight.clone(), []

    def one_step(batch):
        model(torch.zeros(batch, 4096, device="cuda")).sum().backward()
        steps.append(1)

    def train(batch_size=4):
        model.cuda()
        while True:
            one_step(batch_size)

    result = memest.estimate(train, gpu="h100", torch_version="2.11", batch=16)
    assert result.model == "train()" and result.inputs[0].shape == (16, 4096)
    assert result.peak.breakdown["weights"] == pytest.approx(64 * MIB, rel=0.01)
    assert model.weight.is_cpu and torch.equal(model.weight, before) and model.weight.grad is None and not steps


def test_a_function_that_cannot_be_called_or_sent_is_refused():
    rows = (row for row in range(3))
    with pytest.raises(OptionError, match="needs the argument 'rate'"):
        memest.estimate(lambda rate: None, gpu="t4")
    with pytest.raises(ModelError, match="Create that object inside the function"):
        memest.estimate(lambda: next(rows), gpu="t4")


def _descendants(pid):
    children = [int(each) for task in Path(f"/proc/{pid}/task").glob("*/children") for each in task.read_text().split()]
    return [*children, *(each for child in children for each in _descendants(child))]


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/children"), reason="it reads the process tree from /proc")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_or_killed_run(tmp_path, how):
    (tmp_path / "train.py").write_text("import os, time\nos.fork()\ntime.sleep(999)\n")
    (temporary := tmp_path / "tmp").mkdir()
    parent = subprocess.Popen(
        [sys.executable, "-m", "memest", "train.py", "--gpu=t4"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(started := _descendants(parent.pid)) < 4:
        assert parent.poll() is None
        time.sleep(0.1)
    parent.send_signal(how)
    parent.wait(30)
    deadline = time.monotonic() + 30
    while any(map(_is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(_is_running, started)) and not list(temporary.iterdir())


def test_the_command_prints_only_its_report_and_its_own_process_loads_no_torch(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nprint('noise')\ntorch.zeros(1 << 28, device=0)\n1 / 0\n")
    code = "import sys; from memest.cli import main; status = main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", f"{code}; sys.exit(status)", "train.py", "--gpu=t4", "--format=json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["incomplete"], report["peak"]["allocated"]) == (2, True, GIB)
    assert "ZeroDivisionError" in done.stderr


def test_a_script_that_traces_its_model_as_tensorboard_does(estimate):
    script = """
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1)).cuda()
    x = torch.ones(2, 3, 8, 8, device="cuda")
    assert torch.jit.trace(net, x)(torch.cat([x, x])).shape == (4, 8, 1, 1)
    step(); spike(1024)
    """
    result = estimate(script)
    assert result.peak.allocated // GIB == 1 and result.verdict.fits


def test_the_default_tensor_type_puts_a_tensor_of_data_on_the_gpu(estimate):
    script = """
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    on_gpu = torch.cat([torch.ones(1), torch.Tensor([2])])
    torch.set_default_tensor_type("torch.FloatTensor")
    assert on_gpu.is_cuda and torch.Tensor([2]).is_cpu
    step()
    """
    assert estimate(script).verdict.fits


def test_a_video_is_piped_into_an_ffmpeg_that_is_skipped(estimate):
    script = """
    import subprocess
    writer = subprocess.Popen(["/opt/ffmpeg-linux-x86_64-v7.0.2", "-i", "-", "out.mp4"], stdin=subprocess.PIPE)
    writer.stdin.write(bytes(1 << 22))
    writer.stdin.close()
    assert writer.wait() == 0
    step()
    """
    assert estimate(script).verdict.fits


@pytest.mark.parametrize(("device", "calls"), [("cpu", "not calls"), ("cuda", "calls")])
def test_tensorboard_runs_a_model_for_its_graph_only_on_the_gpu(estimate, device, calls):
    pytest.importorskip("tensorboard")
    result = estimate(f"""
    from torch.utils.tensorboard import SummaryWriter
    net, calls = nn.Linear(4, 4).to("{device}"), []
    net.register_forward_hook(lambda *_: calls.append(1))
    SummaryWriter().add_graph(net, torch.ones(2, 4, device="{device}"))
    assert {calls}
    step()
    """)
    assert result.verdict.fits, result.doubts
