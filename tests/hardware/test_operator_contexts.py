"""What single operators add to the context, against what calibration.operator_contexts measured on an H200."""

import pytest
import torch

from calibration.margin import read_cases
from calibration.operator_contexts import CASES
from calibration.records import RECORDED_ON_H200
from memest.from_torch.session import tracing
from memest.hardware.select import select_gpu
from memest.options import Options

MEASURED = {case["case"]: case["forward"] for case in read_cases(RECORDED_ON_H200 / "operator_contexts.jsonl")}
H100 = select_gpu("h100")


def context_after(run):
    with tracing(H100, Options()) as recorder:
        x = torch.randn(512, 512, device="cuda")
        run(x @ x)
        return recorder.finish().simulation(H100).context


@pytest.mark.parametrize("name", [name for name, size in MEASURED.items() if size] + ["small inverses", "triangular"])
def test_an_operator_that_loads_a_library_adds_its_handle(name):
    assert context_after(CASES[name]) - context_after(CASES["nothing"]) == MEASURED[name]
