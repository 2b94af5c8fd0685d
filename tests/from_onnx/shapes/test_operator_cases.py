"""ONNX's own operator cases: the expected outputs are the arrays that each case carries."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from memest.errors import MemestError
from memest.from_onnx.model import load
from memest.options import Options


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def check(case):
    """Inputs become stored tensors, since many of them are shapes or axes."""
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    if any(value is None for value in (*inputs, *outputs)):
        return "not tensors"
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, i.name) for i, v in zip(model.graph.input, inputs))
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.ClearField("type")
    try:
        graph = load(model).graph(Options())
    except MemestError as error:
        return f"refused: {error}"
    bounded = any("upper bound" in str(assumption) for assumption in graph.assumptions)
    for name, expected in zip(graph.outputs, outputs):
        tensor = graph.tensors[name]
        dtype = "string" if expected.dtype.kind in "OUS" else expected.dtype.name
        covers = len(tensor.shape) == expected.ndim and all(np.greater_equal(tensor.shape, expected.shape))
        if tensor.dtype != dtype or not (covers if bounded else tensor.shape == expected.shape):
            return f"wrong: {tensor.shape} {tensor.dtype} for {expected.shape} {dtype}"
        if tensor.value is not None and not np.allclose(
            tensor.value.astype(complex), expected.astype(complex), rtol=2e-2, atol=1e-3, equal_nan=True
        ):
            return f"wrong: {tensor.value} for {expected}"
    return "bounded" if bounded else "exact"


@pytest.fixture(scope="module")
def verdicts():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return {case.name: check(case) for case in load_model_tests(kind="node")}


def test_no_shape_dtype_or_value_is_wrong(verdicts):
    assert {name: verdict for name, verdict in verdicts.items() if verdict.startswith("wrong")} == {}


def test_nearly_every_case_is_covered(verdicts):
    counts = Counter(verdict.partition(":")[0] for verdict in verdicts.values())
    print(onnx.__version__, dict(counts))
    assert counts["exact"] >= 0.96 * len(verdicts)


def test_a_refusal_says_what_to_pass(verdicts):
    refusals = {name: verdict for name, verdict in verdicts.items() if verdict.startswith("refused")}
    assert {name: message for name, message in refusals.items() if " --" not in message} == {}
