"""Record what each case asks of the allocator on this machine's GPU, and which ATen operator asked.

python -m calibration.op_db.record OUT_FOLDER [--seconds 200] [--only NAME ...] [--sets held-out]
"""

from __future__ import annotations

import argparse
import gc
import json
import lzma
import multiprocessing
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from calibration.op_db.arguments import encode, outline
from calibration.op_db.enlarging import SIZES, cases_of
from calibration.op_db.extra_cases import extra_cases
from calibration.op_db.running import inputs_of, leaves, op_infos, run_case
from calibration.records import RECORDED

_WORKERS, _SECONDS_PER_CASE = 15, 25
_LONGEST_LINE = 200_000  # a case that makes thousands of tensors would only slow the comparison


class History:
    """The allocator's requests, in bytes: positive to allocate and negative to free. Marks cut them into parts."""

    def __init__(self) -> None:
        self._marks = torch.cuda.Stream()

    def start(self) -> None:
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)

    def mark(self) -> None:
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(1, stream=self._marks))

    def parts(self) -> list[list[int]]:
        """What lies between one mark and the next. Autograd's thread may still be freeing an earlier run's tensors."""
        parts: list[list[int]] = [[]]
        ours = set()
        for event in torch.cuda.memory._snapshot()["device_traces"][0]:
            if event["stream"] == self._marks.cuda_stream and event["size"] == 1:
                parts += [[]] * (event["action"] == "alloc")
            elif event["action"] == "alloc":
                ours.add(event["addr"])
                parts[-1].append(event["size"])
            elif event["action"] == "free_requested" and event["addr"] in ours:
                parts[-1].append(-event["size"])
        return parts[1:-1]


class AtenCalls(TorchDispatchMode):
    """Notes each call that reaches a kernel, between two marks."""

    def __init__(self, history: History) -> None:
        super().__init__()
        self._history, self._calls = history, []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if func.is_view:
            return func(*args, **kwargs or {})
        try:
            call = {"operator": func.name(), "arguments": encode([list(args), kwargs or {}], outline)}
        except TypeError:
            call = {"operator": func.name()}
        self._history.mark()
        try:
            result = func(*args, **kwargs or {})
            call["results"] = [outline(each) for each in leaves(result)]
            return result
        finally:
            self._history.mark()
            self._calls.append(call)

    def recorded(self) -> list[dict]:
        return [call | {"events": events} for call, events in zip(self._calls, self._history.parts()[::2])]


def recorded(case: dict, history: History) -> dict:
    """A dispatch mode changes some derivatives, so the case runs once without one, for the totals."""
    try:
        gc.collect()
        run_case(case, *inputs_of(case))  # the libraries take their lasting workspaces
        inputs = inputs_of(case)
        history.start()
        run_case(case, *inputs, history.mark)
        case = case | dict(zip(("forward", "backward"), history.parts()))
        inputs = inputs_of(case)
        history.start()
        with AtenCalls(history) as calls:
            run_case(case, *inputs)
        return case | {"calls": calls.recorded()}
    except Exception as error:
        torch.cuda.synchronize()
        return case | {"error": repr(error)[:200]}


def _jobs(sets: list[str], only: list[str] | None) -> Iterator[tuple[str, str, Iterator[dict]]]:
    for sizes in sets:
        jobs = [(f"extra {at:04}", case["name"], iter([case])) for at, case in enumerate(extra_cases(sizes))]
        jobs += [(name, name, cases_of(name, sizes)) for name in op_infos()]
        yield from ((sizes, job, cases) for job, name, cases in jobs if not only or name in only)


def _work(folder: Path, sets: list[str], only: list[str] | None) -> None:
    """Takes each job that no other worker has. A call that hangs, or breaks the device, ends the process."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.cuda.set_per_process_memory_fraction(1 / (_WORKERS + 2))
    history, jobs = History(), list(_jobs(sets, only))
    square = torch.ones(64, 64, device="cuda", requires_grad=True)
    torch.nn.functional.linear(square, square, square[0]).sum().backward()
    gc.freeze()
    gc.disable()
    for sizes, job, cases in jobs:
        try:
            file = open(folder / f"{sizes} {job}", "x")  # noqa: SIM115
        except FileExistsError:
            continue
        signal.alarm(_SECONDS_PER_CASE)
        with file:
            try:
                for case in cases:
                    print(json.dumps(recorded(case, history), separators=(",", ":")), file=file, flush=True)
                    signal.alarm(_SECONDS_PER_CASE)
            except Exception as error:
                print(f"{job}: {error!r:.150}", flush=True)
                torch.cuda.synchronize()


def _name_in(line: str) -> str:
    return line.partition(",")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=200)
    parser.add_argument("--only", nargs="*", help="record these operators again, and keep the others' records")
    parser.add_argument("--sets", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    deadline, context = time.time() + options.seconds, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        workers: list[Any] = [None] * _WORKERS
        while time.time() < deadline and any(each is None or each.exitcode != 0 for each in workers):
            for at, worker in enumerate(workers):
                if worker is None or worker.exitcode:
                    workers[at] = context.Process(target=_work, args=(Path(folder), options.sets, options.only))
                    workers[at].start()
            time.sleep(0.5)
        for worker in workers:
            worker.kill()
        machine = {
            "gpu": torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "cudnn": torch.backends.cudnn.version(),
        }
        for sizes in options.sets:
            files = sorted(Path(folder).glob(f"{sizes} *"))
            lines = [line for file in files for line in file.read_text().splitlines() if line.endswith("}")]
            print(f"{sizes}: {len(lines)} cases of {len(files)} jobs")
            if options.only:
                with lzma.open(RECORDED / f"op_db_{sizes}.jsonl.xz", "rt") as file:
                    earlier = file.read().splitlines()[1:]
                renewed = {_name_in(line) for line in lines}
                lines += [line for line in earlier if _name_in(line) not in renewed]
            lines = sorted((line for line in lines if len(line) < _LONGEST_LINE), key=_name_in)
            with lzma.open(options.out / f"op_db_{sizes}.jsonl.xz", "wt", preset=3) as out:
                out.writelines(line + "\n" for line in (json.dumps(machine), *lines))


if __name__ == "__main__":
    main()
