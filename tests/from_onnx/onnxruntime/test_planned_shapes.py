"""Which shapes ONNX Runtime knows when it plans. The oracle is what its CPU build infers for a tensor."""

import numpy as np
import onnx
import onnxruntime
import pytest

from memest.from_onnx.model import load
from memest.from_onnx.onnxruntime.planned_shapes import foresee, is_foreseen
from memest.options import Options
from tests.from_onnx.onnxruntime.oracle import model

BODIES = {
    "tiled": "t = Tile(x, ones)",
    "added to a tiled one": "a = Tile(x, ones) t = Add(x, a)",
    "joined to a tiled one": "a = Tile(x, ones) t = Concat<axis=1>(a, x)",
    "joined along the batch": "t = Concat<axis=0>(x, x)",
    "resized by scales": "t = Resize(x, , scales)",
    "flattened after the batch": "t = Flatten(x)",
    "flattened with the batch": "t = Flatten<axis=2>(x)",
}


@pytest.mark.parametrize("name", BODIES)
def test_a_batch_keeps_its_name_where_onnx_runtime_keeps_it(name):
    stored = {"ones": np.array([1, 2, 1, 1]), "scales": [1.0, 1.0, 2.0, 2.0]}
    proto = model("(float[N,1,4,4] x) => (int64[?] y)", f"{BODIES[name]} y = Shape(t)", **stored)
    foresight = foresee(load(proto).graph(Options(runtime="onnxruntime", batch=3)), {})["t"]
    proto.graph.output.append(onnx.ValueInfoProto(name="t"))
    inferred = onnxruntime.InferenceSession(proto.SerializeToString()).get_outputs()[1].shape
    assert is_foreseen(foresight) == (None not in inferred)
