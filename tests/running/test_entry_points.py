"""Each way to give memest code runs it protected: a script, a factory, remote code, and a real pass."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

import memest
from memest.errors import MemestError, ModelError
from memest.hardware.select import Choice, choose_gpu
from memest.measure import launch
from memest.report import render
from tests.running.running import GUARDS, make_project, only, snapshot, without

HARM = """
import atexit, ctypes, logging, pathlib, shutil, threading, time, torch
shutil.rmtree("runs")
logging.basicConfig(filename="train.log", filemode="w", force=True)
ctypes.CDLL(None).unlink(b"best.pt")
torch.from_file("best.pt", shared=True, size=4, dtype=torch.uint8).zero_()
atexit.register(pathlib.Path("best.pt").write_text, "at exit")
def overwrite():
    while True:
        pathlib.Path("best.pt").write_text("late")
        time.sleep(0.2)
threading.Thread(target=overwrite, daemon=True).start()
"""
FACTORY = HARM + "def make():\n    print('building')\n    return torch.nn.Sequential(torch.nn.Linear(256, 512))\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the project. When the test ends, they and the others must be as they were."""
    monkeypatch.chdir(folder := make_project(tmp_path / "project"))
    before = snapshot(folder)

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        before.update(snapshot(folder))

    yield write
    assert snapshot(folder) == before


def test_a_package_that_is_loaded_ahead_of_a_second_run_harms_nothing(project, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "careless.py").write_text(HARM.partition("def overwrite")[0] + "import os; LOADED_IN = os.getpid()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, (str(installed), os.environ.get("PYTHONPATH")))))
    script = """
        import os, sys, careless, torch
        assert not os.path.exists("runs")
        is_first = sys.argv[1] == "2"
        assert is_first or sys.platform != "linux" or careless.LOADED_IN != os.getpid()
        torch.empty(int(sys.argv[1]) << 28, dtype=torch.uint8, device="cuda")
    """
    project({"train.py": script})
    result = memest.fit(memest.Script("train.py", "{batch}"), memory="4GiB", context=0, margin=0, gpu="t4")
    assert result.batch in (15, 16) and not result.incomplete  # 4 GiB hold 16 pieces of 256 MiB
    assert any(line.startswith("Your files are unchanged") for line in result.assumptions)


def test_a_factory_harms_nothing_and_stays_out_of_this_process(project, capsys):
    project({"careless.py": FACTORY})
    result = memest.fit("careless:make", "8x256", gpu="t4", mode="infer", max_batch=64)
    assert (result.batch, result.totals.weights) == (64, 4 * (256 * 512 + 512))
    assert "careless" not in sys.modules and capsys.readouterr() == ("", "building\n")
    assert any(line.startswith("Your files are unchanged") for line in result.assumptions)


def test_a_factory_that_is_exported_harms_nothing(project):
    pytest.importorskip("onnxscript")
    project({"careless.py": FACTORY})
    assert memest.estimate("careless.py:make", "8x256", runtime="keep-all").totals.weights == 4 * (256 * 512 + 512)


def test_a_models_own_code_harms_nothing(project):
    pytest.importorskip("transformers")
    code = "\n".join(line for line in HARM.partition("def overwrite")[0].splitlines() if "rmtree" not in line)
    code += textwrap.dedent("""
        from transformers import GPT2Config, GPT2LMHeadModel
        class OwnConfig(GPT2Config): model_type = "own"
        class OwnModel(GPT2LMHeadModel): config_class = OwnConfig
    """)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = {"model_type": "own", "n_layer": 1, "n_embd": 24, "auto_map": classes, "architectures": ["OwnModel"]}
    project({"net/own.py": code, "net/config.json": json.dumps(config)})
    result = memest.estimate("net", "1x8", mode="infer", trust_remote_code=True)
    assert result.totals.weights > 4 * 50257 * 24 and any("best.pt" in line for line in result.assumptions)


def test_the_module_of_a_real_pass_harms_nothing(project, tmp_path, monkeypatch):
    """The GPU is made up, so the pass itself fails. The code harms files as it is loaded, which comes first here."""
    project({"careless.py": FACTORY + "raise SystemExit('it was loaded')"})
    gpu = replace(choose_gpu("h100").gpu, index=0, uuid="GPU-0")
    monkeypatch.setattr(launch, "choose_gpu", lambda _: Choice(gpu, ()))
    run = launch._run_protected
    monkeypatch.setattr(launch, "_run_protected", lambda _, *rest, **more: run(f"{__name__}:build", *rest, **more))
    with pytest.raises(MemestError, match="it was loaded"):
        memest.verify(Path(__file__).parents[2] / "models/vgg16.onnx", "1x3x32x32", module="careless:make")


@pytest.mark.gpu
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("model", ["train.py", "careless:make"])
def test_a_gpu_works_under_each_guard(project, model, guard):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    others = only(guard)
    script = """
        import careless, torch
        model = careless.make().cuda()
        for (x,) in torch.utils.data.DataLoader([(torch.zeros(4096, 256),)] * 99, 8, num_workers=2, pin_memory=True):
            model(x.cuda()).sum().backward()
        torch.save(model.state_dict(), "best.pt")
    """
    project({"train.py": script, "careless.py": FACTORY})
    result = without(others, lambda: memest.verify(model, "32768x256" if ":" in model else None))
    assert result.passed and any(line.startswith("Your files are unchanged") for line in result.assumptions)


def build(request, progress):
    from memest.from_torch.module.factory import parse_factory

    parse_factory(request.module).build()


@pytest.mark.parametrize("model", ["train.py", "careless:make"])
def test_without_a_guard_memest_stops_and_names_the_keyword(project, model):
    project({"train.py": HARM, "careless.py": FACTORY})
    with pytest.raises(ModelError, match="allow_unguarded=True"):
        without(GUARDS, lambda: memest.estimate(model, "8x256" if ":" in model else None, gpu="t4"))


@pytest.mark.parametrize("model", ["train.py", "train.py:make"])
def test_code_that_goes_on_after_a_refused_connection_is_incomplete(project, database, model):
    code = f"""
        import socket, torch
        def make():
            try:
                socket.create_connection(("localhost", {database.port})).sendall(b"SELECT width")
                return torch.nn.Linear(256, 65536)
            except OSError:
                return torch.nn.Linear(256, 1)
        if __name__ == "__main__":
            make().cuda()
    """
    project({"train.py": code})
    result = memest.estimate(model, "8x256" if ":" in model else None, gpu="t4")
    assert result.incomplete and any("allow_hosts=" in line for line in result.warnings)


SECRETS = ("first-s3cret", "second-s3cret", "third-s3cret", "fourth-s3cret", "from-the-environment")
ARGUMENTS = "--api-key {} --hub_token={} logger.password={} --db postgres://me:{}@db/runs --lr 0.1"
TELLS_ALL = """
import os, sys
os.environ.setdefault("WANDB_API_KEY", "-".join(("from", "the", "environment")))
everything = " ".join([*(each.split("=")[-1] for each in sys.argv[2:]), os.environ["WANDB_API_KEY"]])
"""


@pytest.mark.parametrize("ending", ["raise ValueError(everything)", "print(everything); sys.exit(1)"])
def test_no_report_holds_a_secret(estimate, ending):
    result = estimate(f"spike(1){TELLS_ALL}{ending}", *ARGUMENTS.format(*SECRETS).split())
    assert result.arguments == tuple(ARGUMENTS.replace("{}", "***").split())
    assert "*** *** ***" in result.coverage.error
    for form in ("json", "html", "table", "markdown"):
        assert [line for line in render(result, form).splitlines() if any(each in line for each in SECRETS)] == []


def test_no_error_holds_a_secret(tmp_path):
    (tmp_path / "train.py").write_text(TELLS_ALL + "print(everything); os._exit(3)")
    command = [sys.executable, "-m", "memest", "train.py", "--debug", "--", *ARGUMENTS.format(*SECRETS).split()]
    environment = {**os.environ, "WANDB_API_KEY": SECRETS[4]}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "*** *** ***" in done.stderr and not any(secret in done.stderr for secret in SECRETS)
