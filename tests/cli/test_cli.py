"""The command line over a stand-in for the API: what it passes on, what it prints, and how it exits."""

import errno
import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import memest
from memest.cli import main
from memest.errors import ModelError
from memest.notes import flag_of
from memest.options import Options, Settings
from memest.result import Coverage
from tests.report.samples import DOUBT, ESTIMATE, FIT, FITS, NO_FIT, POOL, SHORT, VERIFICATION, doubted


class Api:
    def __init__(self):
        self.answer = ESTIMATE

    def __call__(self, model, inputs, **keywords):
        self.model, self.keywords = model, keywords
        self.options = Options.of(inputs, **{k: v for k, v in keywords.items() if k in Settings.__annotations__})
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer


@pytest.fixture
def api(monkeypatch, tmp_path):
    api = Api()
    for name in ("estimate", "fit", "verify"):
        monkeypatch.setitem(vars(memest), name, api)
    monkeypatch.chdir(tmp_path)
    return api


@pytest.fixture
def run(api, capsys):
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", {}),
        ("--input a:1x2 --input=b:3", {"inputs": {"a": (1, 2), "b": (3,)}}),
        ("--input [4, 3, 8, 8] -b 2", {"inputs": {0: (4, 3, 8, 8)}, "batch": 2}),
        ("--input 4 x 3 x 8", {"inputs": {0: (4, 3, 8)}}),
        ("--memory 6 GB --context=0 --margin 5 %", {"memory": 6 * 2**30, "context": 0, "margin": 0.05}),
        ("--memory=1.5 GiB", {"memory": 3 * 2**29}),
        ("--dim n=4 --value v=-1 --shape t=2x2", {"dims": {"n": 4}, "values": {"v": -1}, "shapes": {"t": (2, 2)}}),
        ("--no-dropout --inplace --accumulate", {"dropout": False, "inplace": True, "accumulate": True}),
        ("--freeze a_b --freeze c --torch_version=2.11", {"freeze": ("a_b", "c"), "torch_version": (2, 11)}),
        ("--runtime keep-all --im2col --gpu 1", {"runtime": "keep-all", "im2col": True, "gpu": 1}),
    ],
)
def test_options_reach_the_api_on_either_side_of_the_model(api, run, line, options):
    for words in (f"net.onnx {line}", f"{line} net.onnx", f"estimate net.onnx {line}"):
        assert run(words)[0] == 0
        assert (api.model, api.options) == ("net.onnx", Options(**options))


def test_the_keywords_of_each_command(api, run):
    run("net.onnx --target-batch 64 --format html")
    assert api.keywords == {"target_batch": 64, "curve": True, "snapshot": False, "strict": False}

    api.answer = FIT
    run("fit net.onnx --max-batch 32 --solve Size --preallocate 80% --verify")
    search = {"max_batch": 32, "solve": "size", "preallocate": 0.8, "verify": True}
    assert api.keywords == search | {"curve": False, "snapshot": False}

    api.answer = VERIFICATION
    run("verify net.onnx --module a.b:c --tolerance 2%")
    assert (api.keywords["module"], api.keywords["tolerance"]) == ("a.b:c", 0.02)


@pytest.mark.parametrize(
    ("command", "answer", "status"),
    [
        ("estimate", replace(ESTIMATE, verdict=FITS), 0),
        ("estimate", replace(ESTIMATE, verdict=SHORT), 1),
        ("fit", FIT, 0),
        ("fit", NO_FIT, 1),
        ("fit", replace(FIT, preallocation=POOL), 1),
        ("fit", replace(FIT, preallocation=replace(POOL, asked=None, works=None)), 0),
        ("fit", replace(FIT, confirmed=False), 1),
        ("verify", VERIFICATION, 0),
        ("verify", replace(VERIFICATION, passed=False), 1),
    ],
)
def test_exit_status(api, run, command, answer, status):
    api.answer = answer
    code, out, err = run(f"{command} net.onnx --format json")
    assert (code, json.loads(out)["batch"], err) == (status, answer.batch, "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no model"),
        ("fit", "MODEL"),
        ("fti net.onnx", "Did you mean fit"),
        ("gpu", "Did you mean gpus"),
        ("net.onnx fit", "comes first"),
        ("--gpu t4 verify net.onnx", "comes first"),
        ("net.onnx 4x3x8x8", "one word too many"),
        ("net.onnx --batch-size 4", "Did you mean --batch"),
        ("net.onnx —input 4x3", "Did you mean --input"),
        ("train.py --epochs 4", "memest train.py -- --epochs 4"),
        ("train.py --learning_rate 4", "memest train.py -- --learning_rate 4"),
        ("gpus -- --help", "nothing after"),
        ("train.py --batch-size 4", "go after `--`"),
        ("net.onnx -- --epochs 4", "not a .py file"),
        ("net.onnx --max-batch 4", "option of `memest fit`"),
        ("net.onnx --batch", "expected one argument"),
        ("net.onnx --input -1x3x8x8", "negative"),
        ("net.onnx --memory -6GB", "not a size"),
        ("net.onnx --format jsno", "Did you mean json"),
        ("net.onnx --depth 0", "--depth"),
        ("net.onnx --output .", "is a folder"),
        ("net.onnx --output no/such.csv", "does not exist"),
        ("net.onnx --output net.onnx", "overwrite"),
        ("fit net.onnx --preallocate 80", "80% or 0.8"),
        ("verify net.onnx --tolerance 5", "5% or 0.05"),
        ("gpus --format csv", "table, json"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(api, run, line, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err and not hasattr(api, "model")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.py --api-key sk-hunter2 --epochs 3", "memest train.py -- --api-key '***' --epochs 3"),
        ("fit train.py --hub_token=hunter2", "--hub_token=***"),
        ("train.py logger.password=hunter2", "logger.password=***"),
        ("train.py postgres://me:hunter2@db/x", "postgres://me:***@db/x"),
        ("train.py --password -Vhunter2", "takes no value"),
        ("--api-key hunter2 train.py", "no option '--api-key'"),
        ("DB.PASSWORD hunter2 train.py", "one word too many"),
        ("net.onnx password=hunter2", "one word too many"),
        ("logger.password=hunter2", "is not a model"),
        ("net.onnx --allow-host me:hunter2@db:port", "takes a host"),
    ],
)
def test_a_misplaced_secret_is_not_repeated(run, line, message):
    status, _, err = run(line)
    assert status == 2 and message in err and "hunter2" not in err


def test_errors_and_warnings_go_to_stderr_as_plain_text(api, run):
    api.answer = ModelError("node \x1b[2J\u202e\n is bad")
    assert run("net.onnx") == (2, "", "memest: error: node \\x1b[2J\\u202e\\n is bad\n")
    api.answer = replace(ESTIMATE, warnings=("odd \x9b",))
    _, out, err = run("net.onnx")
    assert err == "memest: warning: odd \\x9b\n" and "odd" not in out


def test_the_output_that_a_scripts_error_quotes_keeps_its_lines(api, run):
    api.answer = ModelError("Its last output was:\n  done \x1b[2J")
    assert run("train.py")[2] == "memest: error: Its last output was:\n  done \\x1b[2J\n"


@pytest.mark.parametrize(
    ("command", "result", "status"),
    [("", replace(ESTIMATE, verdict=FITS), 1), ("fit", FIT, 1), ("verify", VERIFICATION, 1), ("", ESTIMATE, 0)],
)
def test_an_incomplete_estimate_fails_wherever_a_card_is_judged(api, run, command, result, status):
    api.answer = doubted(result)
    assert run(f"{command} net.onnx")[0] == status


def test_a_doubt_reaches_the_terminal_once_whatever_the_format(api, run):
    api.answer = doubted(ESTIMATE)
    assert DOUBT in run("net.onnx --format csv")[2] and DOUBT not in run("net.onnx")[2]


def test_a_failure_of_memest_is_no_bad_input(api, run):
    api.answer = replace(doubted(replace(ESTIMATE, verdict=FITS)), coverage=Coverage(1, "", "KeyError: 1", True))
    status, out, _ = run("train.py --gpu t4 --format markdown")
    assert status == 1 and "Where memest failed" in out and "script's error" not in out


def test_a_script_that_failed_gets_its_report_and_status_2(api, run):
    api.answer = replace(ESTIMATE, incomplete=True, coverage=Coverage(1, "It ran 1 step.", "KeyError: 'label'"))
    status, out, _ = run("train.py -- --epochs 3 -- x")
    assert (status, api.model.args) == (2, ("--epochs", "3", "--", "x")) and "KeyError: 'label'" in out


@pytest.mark.parametrize("flag", ["--debug", "--help", "-h", "--version", "-V", "--format=json", "--gpu_id", "-o"])
@pytest.mark.parametrize("start", ["train.py --", "fit train.py --", "-- train.py", "fit --gpu t4 -- train.py"])
def test_nothing_after_the_dashes_is_an_option_of_memest(api, run, start, flag):
    api.answer = ModelError("bad")
    assert run(f"{start} {flag}") == (2, "", "memest: error: bad\n")
    assert api.model == memest.Script("train.py", [flag])


@pytest.mark.parametrize("name", ["-net.onnx", "--version", "--help", "--debug", "--my_net.onnx"])
def test_the_dashes_can_mark_the_model(api, run, name):
    api.answer = ModelError("bad")
    assert (run(f"-- {name}")[0], api.model) == (2, name)


@pytest.mark.parametrize("line", ["train.py", "models:make", "hf:org/name", "verify net.onnx --module models:make"])
def test_a_traceback_in_an_error_keeps_its_lines(api, run, line):
    api.answer = ModelError('It raised:\r\nTraceback (most recent call last):\n  File "a.py"\n\tf()\nKeyError: 1\n')
    lines = ["memest: error: It raised:", "Traceback (most recent call last):", '  File "a.py"', "        f()"]
    assert run(line)[2].split("\n") == [*lines, "KeyError: 1", ""]


def test_a_second_gpu_gets_a_warning(api, run):
    assert "Only the last --gpu counts" in run("net.onnx --gpu t4 --gpu l4")[2] and api.options.gpu == "l4"


def test_a_bug_is_not_taken_for_a_verdict(api, run):
    api.answer = KeyError("x")
    status, _, err = run("net.onnx")
    assert status == 2 and "bug in memest" in err
    with pytest.raises(KeyError):
        run("net.onnx --debug")


def test_ctrl_c_is_quiet(api, run):
    api.answer = KeyboardInterrupt()
    assert run("net.onnx") == (130, "", "")


@pytest.mark.parametrize(
    ("words", "start"),
    [
        ("r.JSON", "{"),
        ("r.md", "# "),
        ("r.tex", "\\"),
        ("r.html", "<!"),
        ("r.log", "net.onnx"),
        ("r.json -f csv", "name,"),
    ],
)
def test_the_format_follows_the_suffix(run, words, start):
    status, out, err = run(f"net.onnx --output {words}")
    assert (status, out) == (0, "") and "peak" in err and f"The report is in {words.split()[0]}" in err
    assert Path(words.split()[0]).read_text(encoding="utf-8").startswith(start)


def test_a_failed_run_or_write_leaves_the_old_file_whole(api, run, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("old.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", full_disk)
    assert "No space left" in run("net.onnx -o old.csv")[2]
    api.answer = ModelError("bad")
    assert run("net.onnx -o old.csv")[0] == 2
    assert (os.listdir(), Path("old.csv").read_text()) == (["old.csv"], "old")


def test_output_goes_through_a_link_and_keeps_the_mode(run):
    Path("real.csv").touch(0o600)
    Path("link.csv").symlink_to("real.csv")
    run("net.onnx -o link.csv")
    assert Path("link.csv").is_symlink() and Path("real.csv").read_text().startswith("name,")
    assert Path("real.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("command", ["estimate", "fit", "compare", "verify"])
def test_help_and_the_manual_name_every_setting(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    assert [name for name in Settings.__annotations__ if flag_of(name) not in text] == []
    flags = {word.rstrip(",") for word in text.split() if word.startswith("--") and not word.startswith("--no-")}
    assert [flag for flag in flags if flag not in manual] == []


def test_python_dash_m_runs_many_times_in_one_process(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["memest", "--version"])
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module("memest", run_name="__main__")
        assert capsys.readouterr().out.startswith("memest 0.")


@pytest.mark.parametrize("word", ["gpus", "--help"])
def test_a_closed_pipe_is_quiet(word):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-E", "-m", "memest", word], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_typo_is_refused_before_anything_slow_is_imported():
    code = "import sys, memest.cli as c; c.main(['n.onnx', '--batch=0']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "memest.cli" in loaded and not {"numpy", "onnx", "tabulate", "pynvml"} & set(loaded)
