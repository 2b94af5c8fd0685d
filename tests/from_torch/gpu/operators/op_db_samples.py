"""Runs PyTorch's own samples of every operator on the pretend GPU, and prints what fails or raises a doubt, as JSON.

Importing op_db changes PyTorch's global settings, so this needs a process of its own.
"""

import itertools
import json
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

from calibration.op_db.running import leaves
from memest.from_torch.session import tracing
from tests.from_torch.cards import H100, OPTIONS

SAMPLES = 2
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.complex64, torch.bool)


def run_samples(info):
    """Returns how many ran."""
    dtype = next((each for each in DTYPES if each in info.supported_dtypes("cuda")), None)
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cuda")
    samples = info.sample_inputs("cuda", dtype, requires_grad=has_gradient) if dtype else ()
    count = 0
    for sample in itertools.islice(samples, SAMPLES):
        results = leaves(info(sample.input, *sample.args, **sample.kwargs))
        if outputs := [each for each in results if each.requires_grad and each.layout == torch.strided]:
            torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])
        count += 1
    return count


def main():
    problems, ran, doubts = {}, 0, []
    with warnings.catch_warnings(action="ignore"), tracing(H100, OPTIONS) as recorder:
        recorder.doubt = doubts.append
        for info in op_db:
            try:
                ran += bool(run_samples(info))
            except Exception as error:
                problems[info.full_name] = f"{error!r:.200}"
            if doubts:
                problems[info.full_name] = f"doubt: {doubts[0].facts[0]}"
                doubts.clear()
    print(json.dumps({"ran": ran, "problems": problems}, indent=0))


if __name__ == "__main__":
    main()
