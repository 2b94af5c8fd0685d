"""Trace the recorded cases with no GPU, and list those whose peak is over 5% off.

python -m calibration.op_db.compare cases|calls [--held-out] [--only NAME ...] [--show N]

A case is a whole sample, forward and backward. A call is one of the ATen calls that it made on the GPU.
"""

from __future__ import annotations

import argparse
import json
import lzma
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

import torch

from calibration.compare_traces import OPTIONS
from calibration.differences import Request, described, requests_of
from calibration.op_db.arguments import blank, decode, descriptions, outline
from calibration.op_db.running import function_of, inputs_of, leaves, run_case, switches
from calibration.records import RECORDED
from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.gpu.spare_key import find_operator
from memest.from_torch.session import tracing
from memest.hardware.select import select_gpu

TOLERANCE, SMALL = 0.05, 128 << 10  # counters and semaphores are not all modelled


class Comparison(NamedTuple):
    record: dict
    traced: list[list[Request]]  # for each pass
    recorded: list[list[int]]
    failure: str = ""
    has_doubts: bool = False

    @property
    def peaks(self) -> list[tuple[int, int]]:
        """Ours and the GPU's, up to the end of each pass."""
        ours = [[each.size for each in part] for part in self.traced]
        return [(_peak(ours[:end]), _peak(self.recorded[:end])) for end in range(1, len(ours) + 1)]

    @property
    def errors(self) -> list[float]:
        return [(ours / max(1, gpus) - 1) * (abs(ours - gpus) > SMALL) for ours, gpus in self.peaks]

    @property
    def error(self) -> float:
        """Too low matters more than too high."""
        errors = self.errors or [0]
        return min(errors) if min(errors) < -TOLERANCE else max(errors, key=abs)


def _peak(parts: list[list[int]]) -> int:
    """A free with no allocation is of an input, or of an earlier case's tensor."""
    alive: Counter[int] = Counter()
    live = most = 0
    for size in chain(*parts):
        if size > 0 or alive[-size]:
            alive[abs(size)] += 1 if size > 0 else -1
            live += size
            most = max(most, live)
    return most


def read_cases(sizes: str = "fitted") -> list[dict]:
    """The first line names the GPU and the releases. A case that PyTorch refused has no events."""
    with lzma.open(RECORDED / f"op_db_{sizes}.jsonl.xz", "rt") as lines:
        return [json.loads(line) for line in lines if '"forward":' in line]


def operator_name(call: dict) -> str:
    return call["operator"].removeprefix("aten::").partition(".")[0]


def calls_in(cases: Iterable[dict]) -> list[dict]:
    """Each call once, with its switches. Sparse and nested tensors can't be rebuilt from their outlines."""
    calls = {}
    for case in cases:
        variant = case["variant"] if case["variant"].endswith(("deterministic", "no cudnn")) else "plain"
        for call in case.get("calls", ()):
            tensors = list(descriptions([call.get("arguments"), call.get("results")]))
            if "arguments" in call and "results" in call and not any("special" in each for each in tensors):
                key = json.dumps([call["operator"], call["arguments"], variant])
                calls[key] = call | {"name": operator_name(call), "variant": variant}
    return sorted(calls.values(), key=lambda call: call["name"])


def _between(recorder: Recorder, marks: list[int]) -> list[list[Request]]:
    parts = (requests_of(recorder.events[start:end]) for start, end in zip(marks, marks[1:]))
    return [[each for each in part if each.cause != "cuBLAS workspace"] for part in parts]


def trace_case(recorder: Recorder, case: dict) -> Comparison | None:
    marks: list[int] = []
    try:
        function_of(case)
    except KeyError:  # this release's op_db lacks it
        return None
    run_case(case, *inputs_of(case), lambda: marks.append(recorder.mark()))
    return Comparison(case, _between(recorder, marks), [case["forward"], case["backward"]])


def trace_call(recorder: Recorder, call: dict) -> Comparison | None:
    """None for a call that reads its inputs' values, which only its case holds."""
    operator = find_operator(call["operator"].removeprefix("aten::"))
    reads_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    has_mask = any(each["dtype"] in ("bool", "uint8") for each in descriptions(call["arguments"]))
    if (
        operator is None
        or call["name"] == "isin"
        or (has_mask if "index" in call["name"] else reads_values & set(operator.tags))
    ):
        return None
    args, kwargs = decode(call["arguments"], lambda each: blank(each).zero_())
    with switches(call["variant"]):
        start, results = recorder.mark(), leaves(operator(*args, **kwargs))
        traced = _between(recorder, [start, recorder.mark()])
    return Comparison(call | {"ours": [outline(each) for each in results]}, traced, [call["events"]])


def compared(records: list[dict], trace: Callable[[Recorder, dict], Comparison | None]) -> Iterator[Comparison]:
    for _, group in groupby(records, lambda record: record["name"]):
        found, doubts = [], []
        with warnings.catch_warnings(action="ignore"), tracing(select_gpu("h100"), OPTIONS) as recorder:
            recorder.doubt = doubts.append
            for record in group:
                doubts.clear()
                try:
                    if comparison := trace(recorder, record):
                        found.append(comparison._replace(has_doubts=bool(doubts)))
                except Exception as error:
                    found.append(Comparison(record, [], [], f"{error!r:.200}"))
        yield from found


def _brief(item: object) -> str:
    if isinstance(item, dict) and "shape" in item:
        details = (f" {key}={item[key]}" for key in ("strides", "layout", "cpu", "special", "conj") if key in item)
        return f"{item['dtype']}{item['shape']}{''.join(details)}".replace(", ", ",")
    if isinstance(item, dict):
        return " ".join(
            _brief(each) if key in ("dict", "tuple", "torch") else f"{key}={_brief(each)}" for key, each in item.items()
        )
    return f"({', '.join(map(_brief, item[:12]))})" if isinstance(item, list) else str(item)


def show(each: Comparison, longest: int = 24) -> None:
    record = each.record
    print(f"  {record.get('operator', record['name'])} [{record['variant']}] {_brief(record['arguments'])}")
    print(f"    {each.failure or format(each.error, '+.0%')}")
    for ours, gpus, error in zip(each.traced, each.recorded, each.errors):
        if abs(error) > TOLERANCE and (ours or gpus):
            print(f"    traced: {described([request for request in ours if abs(request.size) > 4096], longest)}")
            print(f"    GPU:    {described([Request(size) for size in gpus if abs(size) > 4096], longest)}")


def print_summary(found: list[Comparison]) -> None:
    ran = [each for each in found if not each.failure]
    sizes = sorted(abs(each.error) for each in ran)
    low = [each for each in ran if each.error < -TOLERANCE]
    print(f"{len(found)} records of {len({each.record['name'] for each in found})} operators")
    print(f"fail: {len(found) - len(ran)}, high: {sum(each.error > TOLERANCE for each in ran)}, low: {len(low)}")
    for label, chosen in (("with a doubt", ran), ("low with a doubt", low)):
        print(f"{label}: {sum(each.has_doubts for each in chosen)}")
    if sizes:
        print(f"median {statistics.median(sizes):.1%}, 90th percentile {sizes[len(sizes) * 9 // 10]:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("level", choices=("cases", "calls"))
    parser.add_argument("--held-out", action="store_true", help="the sizes that no rule was corrected on")
    parser.add_argument("--only", nargs="*", help="the names of the operators")
    parser.add_argument("--show", type=int, default=0, help="differences for each operator")
    options = parser.parse_args()
    cases = read_cases("held-out" if options.held_out else "fitted")
    cases.sort(key=lambda case: case["name"])
    records, trace = (cases, trace_case) if options.level == "cases" else (calls_in(cases), trace_call)
    found, chosen = [], [each for each in records if each["name"] in (options.only or [each["name"]])]
    for name, group in groupby(compared(chosen, trace), lambda each: each.record["name"]):
        found += (group := sorted(group, key=lambda each: each.error))
        if off := [each for each in group if each.failure or abs(each.error) > TOLERANCE]:
            failures = sum(bool(each.failure) for each in off)
            print(
                f"{name}: {len(off)} off, {off[0].error:+.0%} to {off[-1].error:+.0%}",
                f"({failures} fail)" * bool(failures),
            )
            for each in off[:: -(-len(off) // options.show)] if options.show else ():
                show(each)
    print_summary(found)


if __name__ == "__main__":
    main()
