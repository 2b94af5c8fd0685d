"""Real libraries write over a project's files and read back. `run_protected` checks that the project is unchanged."""

import ctypes
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running.running import run_protected

HAS_LANDLOCK = sys.platform == "linux" and ctypes.CDLL(None).syscall(444, None, 0, 1) >= 2


def test_torch_numpy_and_sqlite_read_back_what_they_wrote(tmp_path):
    """Without the kernel's help, so it fails if a torch release stops saving through PyTorchFileWriter."""
    code = """
        import logging, sqlite3, numpy, torch
        torch.save({"step": torch.tensor(7)}, "best.pt")
        print(int(torch.load("best.pt")["step"]), int(torch.load("best.pt", mmap=True)["step"]))
        torch.jit.script(torch.nn.ReLU()).save("latest/model.pt")
        print(torch.jit.load("runs/checkpoint-1/model.pt").original_name)
        numpy.save("losses", numpy.arange(3))
        numpy.arange(2).tofile("raw.bin")
        numpy.memmap("raw.bin", dtype=int)[0] = 5
        print(numpy.load("losses.npy"), numpy.fromfile("raw.bin", int))
        with sqlite3.connect("study.db") as database:
            database.execute("create table trials as select 3")
        print(sqlite3.connect("file:study.db?mode=ro", uri=True).execute("select * from trials").fetchall())
        logging.basicConfig(filename="train.log", format="%(message)s")
        logging.warning("epoch 2")
        print(open("train.log").read().split())
    """
    finished = run_protected(tmp_path, code, for_good=False)
    assert finished.stdout.splitlines() == ["7 7", "ReLU", "[0 1 2] [5 1]", "[(3,)]", "['epoch', '1', 'epoch', '2']"]
    assert "Your files are unchanged. The script's changes to best.pt" in finished.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_and_exit_handlers_share_the_protection(tmp_path, method):
    code = f"""
        import atexit, multiprocessing, pathlib
        if __name__ == "__main__":
            atexit.register(pathlib.Path("train.log").unlink)
            write = pathlib.Path("best.pt").write_text
            worker = multiprocessing.get_context({method!r}).Process(target=write, args=("from the worker",))
            worker.start()
            worker.join()
            print(open("best.pt").read())
    """
    assert run_protected(tmp_path, code).stdout == "from the worker\n"


def test_other_programs_run_only_if_they_read(tmp_path):
    code = """
        import os, subprocess, sys
        os.system("rm -rf runs; mkdir -p out/logs")
        os.system("echo lost > train.log")
        os.system("echo $(rm best.pt)")
        open("out/logs/log", "w").close()
        subprocess.run(["cp", "train.log", "best.pt"], check=True)
        subprocess.run([sys.executable, "-c", "open('best.pt', 'w')"], check=True)
        print(subprocess.check_output("cat train.log 2>/dev/null | wc -l", shell=True, text=True).strip())
    """
    finished = run_protected(tmp_path, code, for_good=False)
    assert finished.stdout == "1\n"
    assert "The script starts rm, mkdir, echo and 2 more, which memest didn't run" in finished.stderr


@pytest.mark.skipif(not HAS_LANDLOCK, reason="needs Linux with Landlock")
def test_the_kernel_stops_native_code_that_memest_does_not_know(tmp_path):
    code = "import ctypes; libc = ctypes.CDLL(None); print(libc.unlink(b'best.pt'), libc.fopen(b'train.log', b'w'))"
    assert run_protected(tmp_path, code).stdout == "-1 0\n"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.send_error(404)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


def test_trainer_rotates_and_pushes_checkpoints_to_no_effect(tmp_path, server):
    pytest.importorskip("transformers")
    url, requests = server
    code = """
        import os, tokenizers, transformers as t
        config = t.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0)
        words = t.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
        arguments = t.TrainingArguments(
            "runs", max_steps=3, save_steps=1, save_total_limit=1, push_to_hub=True, hub_model_id="me/model",
            use_cpu=True, disable_tqdm=True,
        )
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
        trainer = t.Trainer(t.GPT2LMHeadModel(config), arguments, t.default_data_collator, data, processing_class=words)
        trainer.train()
        trainer.push_to_hub()
        trainer.model.push_to_hub("me/other")
        t.AutoTokenizer.from_pretrained("runs")
        layers = t.AutoModel.from_pretrained("runs/checkpoint-3").config.n_layer
        print(layers, [name for name in os.listdir("runs") if name.startswith("checkpoint")])
    """
    finished = run_protected(tmp_path, code, for_good=False, HF_ENDPOINT=url, HF_TOKEN="hf_mock")
    assert finished.stdout.splitlines()[-1] == "1 ['checkpoint-3']"
    assert set(requests) <= {"GET", "HEAD"}
    assert "Nothing was sent to the Hugging Face Hub" in finished.stderr


def test_trackers_are_switched_off(tmp_path, server):
    url, requests = server
    (tmp_path / "mocks").mkdir()
    (tmp_path / "mocks/wandb.py").write_text("def init(mode=None): return mode\ndef login(): raise SystemExit(1)")
    (tmp_path / "mocks/mlflow.py").write_text("def set_tracking_uri(uri): raise SystemExit(1)")
    code = f"""
        import os, sys, urllib.request
        sys.path.insert(0, "../mocks")
        import mlflow, wandb
        wandb.login()
        mlflow.set_tracking_uri({url!r})
        print(wandb.init(mode="online"), os.environ["WANDB_MODE"], os.environ["MLFLOW_TRACKING_URI"][:6])
        print(urllib.request.urlopen({url!r}, data=b"loss=0.1").status)
    """
    finished = run_protected(tmp_path, code, MLFLOW_TRACKING_URI=url)
    assert finished.stdout == "disabled disabled sqlite\n200\n"
    assert requests == []
