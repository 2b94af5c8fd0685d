"""The public surface: what a program may rely on, and what an estimate may not need."""

import json
import subprocess
import sys

import memest
from tests.models import example


def test_every_public_name_resolves():
    assert all(getattr(memest, name).__doc__ for name in memest.__all__)


def test_an_estimate_imports_nothing_heavy():
    program = (
        "import json, sys, memest; print(memest.fit(sys.argv[1], memory='6GiB'), file=sys.stderr);"
        "print(json.dumps(list(sys.modules)))"
    )
    run = subprocess.run([sys.executable, "-c", program, example("unet")], capture_output=True, check=True)
    assert not {"torch", "onnxruntime", "sympy", "onnx_ir", "onnx.reference"} & set(json.loads(run.stdout))
