"""Record what ONNX Runtime's CUDA provider takes for each case, each in a fresh process.

    python -m calibration.ort_record CASES.jsonl OUT.jsonl --graphs FOLDER --workers 8

A case has `graph`, `shapes` and `arena`, and may have `values`, `gpu_mem_limit`, and `trace` for every request.
With a limit and `search`, the batch is varied from that of `shapes` until the largest that runs is known to 3%. `ran`
and `failed` then list the batches.
"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

from calibration.ort_trace import trace
from memest.measure.onnxruntime_pass import STRATEGIES, measure

ARENAS = {strategy: arena for arena, strategy in STRATEGIES.items()}


def largest_batch(run: Callable[[dict], dict], shapes: dict) -> dict:
    batch, ran, failed = next(iter(shapes.values()))[0], [], []
    while batch:
        refusal = run({name: [batch, *shape[1:]] for name, shape in shapes.items()})["out_of_memory"]
        (failed if refusal else ran).append(batch)
        low, high = max(ran, default=0), min(failed, default=0)
        if low and high:
            batch = (low + high) // 2 if high - low > max(low // 32, 1) else 0
        else:
            batch = low + low // 4 + 1 if low else high * 4 // 5
    return {"ran": ran, "failed": failed}


def record(case: dict, graphs: Path, answer: Connection) -> None:
    model, values, start = graphs / case["graph"], case.get("values", {}), time.monotonic()
    try:
        limit = case.get("gpu_mem_limit")
        run = partial(measure, model, values=values, arena=ARENAS[case["arena"]], gpu_mem_limit=limit)
        case |= largest_batch(run, case["shapes"]) if case.get("search") else run(case["shapes"])
        if case.get("trace"):
            case["trace"] = trace(model, case["shapes"], values)
    except Exception as error:
        case["error"] = repr(error)[:500]
    answer.send(case | {"seconds": round(time.monotonic() - start, 1)})


def in_fresh_process(graphs: Path, out: Path, case: dict) -> None:
    context = get_context("spawn")  # forked processes would all load their weights in one order
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=record, args=(case, graphs, sender))
    process.start()
    sender.close()
    try:
        result = receiver.recv()
    except EOFError:
        result = case | {"error": "the process died"}
    with out.open("ab", buffering=0) as lines:
        lines.write(json.dumps(result, separators=(",", ":")).encode() + b"\n")
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--graphs", type=Path, default=Path())
    parser.add_argument("--workers", type=int, default=8)
    arguments = parser.parse_args()
    cases = map(json.loads, arguments.cases.read_text().splitlines())
    with ThreadPoolExecutor(arguments.workers) as pool:
        list(pool.map(partial(in_fresh_process, arguments.graphs, arguments.out), cases))


if __name__ == "__main__":
    main()
