"""Write the list of ATen operators whose scratch memory was checked against a GPU. A large call of another is a doubt.

python -m calibration.op_db.write_checked

An operator is listed if it was recorded on large tensors, and memest is too low for none of its calls. Only the fitted
sizes count. One that reads values is judged by the cases that call it, and so is one from calibration.operator_cases.
"""

from __future__ import annotations

import json
import lzma
from math import prod

from calibration.compare_traces import read_traces, trace
from calibration.differences import Request, most_requested, requests_of
from calibration.op_db.arguments import descriptions
from calibration.op_db.compare import TOLERANCE, calls_in, compared, read_cases, trace_call, trace_case
from calibration.records import RECORDED
from memest.from_torch.gpu.operators.checked import LIST, family_of

_LARGE_ELEMENTS = 100_000
_NEGLIGIBLE_BYTES = 2 << 20  # the allocator's smallest segment
_OPTIONAL_WORKSPACE = ("convolution", "convolution_backward")  # cuDNN does without it, and it has its own calibration


def is_low(ours: int, gpus: int) -> bool:
    return gpus - ours > max(TOLERANCE * gpus, _NEGLIGIBLE_BYTES)


def is_large(call: dict) -> bool:
    tensors = descriptions([call.get("arguments"), call.get("results")])
    return sum(prod(each["shape"]) for each in tensors if "special" not in each) >= _LARGE_ELEMENTS


def judged() -> dict[str, bool]:
    """Whether each operator passes."""
    cases, passes = read_cases(), {}

    def note(name: str, is_right: bool) -> None:
        passes[family_of(name)] = passes.get(family_of(name), True) and is_right

    for each in compared([call for call in calls_in(cases) if is_large(call)], trace_call):
        if not each.failure:
            name = each.record["name"]
            note(name, name in _OPTIONAL_WORKSPACE or not any(is_low(*pair) for pair in each.peaks))
    replayed = set(passes)

    def others(case: dict) -> set[str]:
        return {family_of(call["name"]) for call in calls_in([case]) if is_large(call)} - replayed

    for each in compared([case for case in cases if others(case)], trace_case):
        for name in others(each.record) if not each.failure else ():
            note(name, not any(is_low(*pair) for pair in each.peaks))
    replayed = set(passes)
    for record in (each for each in read_traces("operator") if each["variant"].startswith("plain fp32")):
        traced = requests_of(trace(record)[0])
        is_right = not is_low(most_requested(traced), most_requested(map(Request, record["events"])))
        for name in {family_of(each.cause) for each in traced if " " not in each.cause} - replayed:
            passes[name] = passes.get(name, False) or is_right  # a low program may be another operator's fault
    return passes


def main() -> None:
    passes = judged()
    with lzma.open(RECORDED / "op_db_fitted.jsonl.xz", "rt") as lines:
        machine = json.loads(next(lines))
    names = sorted(name for name, is_right in passes.items() if is_right)
    LIST.write_text(json.dumps(machine | {"operators": names}, indent=0) + "\n")
    print(f"{len(names)} operators are listed. Too low:", *sorted(set(passes) - set(names)))


if __name__ == "__main__":
    main()
