"""Small models, and what the CPU build of ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser

from memest.from_onnx.model import load
from memest.from_onnx.onnxruntime import simulate
from memest.hardware.gpu import Gpu
from memest.options import Options

H100 = Gpu("H100 80GB", 80 << 30, 80 << 30, (9, 0), 132)
CPU_ONLY_FUSIONS = ["ConvActivationFusion", "GemmActivationFusion"]


def model(signature, body, opset=17, **weights):
    """A model from ONNX's text format. A tuple among the weights is the shape of a random float tensor."""
    proto = parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> main {signature} {{ {body} }}'
    )
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.random(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def simulated(source, **options):
    loaded, options = load(source), Options(runtime="onnxruntime", **options)
    return simulate(loaded.graph(options), options, H100)


def optimized_operators(proto, folder):
    """In order of execution, which is the order that ONNX Runtime saves them in."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    ort.InferenceSession(proto.SerializeToString(), options, disabled_optimizers=CPU_ONLY_FUSIONS)
    return [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]
