"""Record the scratch memory of ONNX Runtime's CUDA kernels, one random node after another.

python -m calibration.ort_sweep OUT.jsonl --kind convolution --seconds 120
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from calibration.ort_plans import random_convolution
from calibration.ort_trace import trace
from calibration.shapes import log_uniform

MICROSOFT = "com.microsoft"
Choice = Callable[[Random], dict]
KINDS: dict[str, list[Choice]] = {"convolution": [], "other": []}
NODES_IN_A_SESSION = {"convolution": 24, "other": 1}  # an unusual node may fail, and with it its session


def choice(kind: str, weight: int = 1) -> Callable[[Choice], Choice]:
    def register(choose: Choice) -> Choice:
        KINDS[kind] += [choose] * weight
        return choose

    return register


def case(op: str, *inputs: dict | None, outputs: int = 1, domain: str = "", opset: int = 20, **attributes) -> dict:
    return {"op": op, "inputs": inputs, "outputs": outputs, "domain": domain, "opset": opset, "attributes": attributes}


def full(dtype: str, *shape: int, value: float = 0) -> dict:
    return {"dtype": dtype, "shape": shape, "fill": value}


def stored(value: object, dtype: str = "int64") -> dict:
    return {"dtype": dtype, "shape": np.shape(value), "value": value}


def floats(rng: Random) -> str:
    return rng.choice(["float32", "float32", "float16"])


def activation(rng: Random) -> tuple[int, ...]:
    batch, width, side = log_uniform(rng, 1, 32), 8 * log_uniform(rng, 1, 64), log_uniform(rng, 4, 64)
    return rng.choice([(batch, width, side, side), (batch, side * 8, width), (batch * side, width)])


@choice("convolution")
def convolution(rng: Random) -> dict:
    """Real calls, which show whether calibration.ort_plans tells the truth."""
    _, shape, direction = random_convolution(rng, 150_000_000)
    image, weight, result = shape.tensors
    x, y = (image, result) if direction == "forward" else (result, image)
    rank = 1 if shape.input[1:] == shape.kernel[1:] == (1,) else len(shape.input)
    window = {"strides": shape.stride[:rank], "dilations": shape.dilation[:rank], "pads": shape.padding[:rank] * 2}
    if direction == "data":
        axes = zip(shape.input, shape.kernel, shape.stride, shape.padding, shape.dilation)
        window["output_padding"] = [(i + 2 * p - d * (k - 1) - 1) % s for i, k, s, p, d in axes][:rank]
    inputs = [full(shape.dtype, *each[: 2 + rank]) for each in (x, weight)] + [full(shape.dtype, y[1])] * rng.randint(
        0, 1
    )
    node = case("Conv" if direction == "forward" else "ConvTranspose", *inputs, group=shape.groups, **window)
    return node | {"shape": shape, "direction": direction}


@choice("other", 4)
def recurrence(rng: Random) -> dict:
    op, gates = rng.choice([("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("GRU", 3), ("RNN", 1)])
    steps, batch, sides, dtype = log_uniform(rng, 1, 512), log_uniform(rng, 1, 256), rng.choice([1, 2]), floats(rng)
    width, hidden = (rng.choice([2 ** rng.randint(5, 10), log_uniform(rng, 20, 800)]) for _ in "wh")
    weights = [full(dtype, sides, gates * hidden, size) for size in (width, hidden)]
    attributes = {"direction": ["forward", "bidirectional"][sides - 1]} | (
        {"linear_before_reset": 1} if gates == 3 else {}
    )
    inputs = full(dtype, steps, batch, width), *weights, full(dtype, sides, 2 * gates * hidden)
    return case(op, *inputs, hidden_size=hidden, **attributes)


@choice("other", 3)
def reduction(rng: Random) -> dict:
    x = full(floats(rng), *activation(rng))
    axes = rng.choice([[-1], [1], [0], list(range(len(x["shape"])))[-2:]])
    op = rng.choice(["Mean", "Mean", "Mean", "Sum", "Max", "L2", "SumSquare", "LogSumExp"])
    return case(f"Reduce{op}", x, stored(axes), opset=18)


@choice("other", 6)
def along_an_axis(rng: Random) -> dict:
    dtype, shape = floats(rng), activation(rng)
    x, channels, axis = full(dtype, *shape), full(dtype, shape[1]), rng.choice([1, -1])
    image = full(dtype, shape[0], shape[1], 16, 16)
    return rng.choice(
        [
            case(rng.choice(["Softmax", "LogSoftmax"]), x, axis=axis),
            case("ArgMax", x, axis=axis),
            case("TopK", x, stored([rng.choice([1, 4, shape[axis]])]), axis=axis, outputs=2),
            case("CumSum", x, stored(axis)),
            case("InstanceNormalization", image, channels, channels),
            case("BatchNormalization", x, *[channels] * 4),
            case("Resize", image, None, stored([1, 1, 4, 4], "float32"), mode=rng.choice(["nearest", "linear"])),
            case(rng.choice(["Max", "Sum"]), x, x, x),
            case("DepthToSpace", image, blocksize=2),
            case("GlobalAveragePool", image),
            case("Einsum", image, image, equation=rng.choice(["bhid,bhjd->bhij", "bihd,bjhd->bhij", "bchw,bkhw->bck"])),
            case("MatMul", image, full(dtype, 1, shape[1], 16, 32)),
            case("MatMulInteger", full("int8", 64, shape[-1]), full("int8", shape[-1], 512)),
            case("NonZero", full("float32", *shape, value=1)),
        ]
    )


@choice("other", 8)
def attention(rng: Random) -> dict:
    dtype, batch, heads, depth = (
        rng.choice(["float32", "float16"]),
        log_uniform(rng, 1, 8),
        8,
        rng.choice([32, 64, 128]),
    )
    new, past = rng.choice([(1, log_uniform(rng, 16, 2048)), (log_uniform(rng, 16, 1024), 0), (256, 128)])
    width, groups, total = heads * depth, rng.choice([2, 8]), new + past
    x, pair = full(dtype, batch, new, width), [full(dtype, batch, new, groups * depth)] * 2
    cache = [full(dtype, batch, groups, past, depth)] * 2
    mask = rng.choice([None, full("int32", batch, total, value=1)])
    lengths = full("int32", batch, value=total - 1), stored(total, "int32")
    projection = full(dtype, width, 3 * width), full(dtype, 3 * width)
    own_cache = [full(dtype, batch, heads, past, depth)] * 2 if past else []
    packed_cache = [full(dtype, 2, batch, heads, past, depth)] if past else []
    microsoft = {"domain": MICROSOFT, "num_heads": heads}
    split = [full(dtype, batch, count, new, depth) for count in (heads, groups, groups)]
    return rng.choice(
        [
            case("GroupQueryAttention", x, *pair, *cache, *lengths, outputs=3, kv_num_heads=groups, **microsoft),
            case("MultiHeadAttention", x, x, x, None, mask, None, *own_cache, outputs=1 + len(own_cache), **microsoft),
            case("Attention", x, *projection, mask, *packed_cache, outputs=1 + len(packed_cache), **microsoft),
            case("Attention", *split, *[full(dtype, batch, 1, new, new)] * rng.randint(0, 1), opset=23),
        ]
    )


@choice("other", 2)
def quantized_product(rng: Random) -> dict:
    dtype, rows, bits = floats(rng), rng.choice([1, 1, 4, 16, 64, 512]), rng.choice([4, 4, 8])
    inner, columns = (256 * log_uniform(rng, 1, 32) for _ in "kn")
    weights = full("uint8", columns, inner // 32, 4 * bits), full(dtype, columns * inner // 32)
    sizes = {"K": inner, "N": columns, "bits": bits, "block_size": 32}
    return case("MatMulNBits", full(dtype, 1, rows, inner), *weights, domain=MICROSOFT, **sizes)


def build(cases: list[dict]) -> ModelProto:
    """Inputs are filled in on the GPU and only the shapes of outputs come back, so nothing large is copied."""
    nodes, constants, outputs = [], [], []
    for number, each in enumerate(cases):
        names = [f"{number}.in{position}" if tensor else "" for position, tensor in enumerate(each["inputs"])]
        for name, tensor in ((name, tensor) for name, tensor in zip(names, each["inputs"]) if tensor):
            if "value" in tensor:
                constants.append(numpy_helper.from_array(np.array(tensor["value"], tensor["dtype"]), name))
            else:
                constants.append(numpy_helper.from_array(np.array(tensor["shape"], np.int64), f"{name}.shape"))
                fill = numpy_helper.from_array(np.array([tensor["fill"]], tensor["dtype"]))
                nodes.append(helper.make_node("ConstantOfShape", [f"{name}.shape"], [name], value=fill))
        results = [f"{number}.out{position}" for position in range(each["outputs"])]
        nodes.append(
            helper.make_node(each["op"], names, results, str(number), None, each["domain"], **each["attributes"])
        )
        nodes.append(helper.make_node("Shape", results[:1], [f"{number}.shape"]))
        outputs.append(helper.make_empty_tensor_value_info(f"{number}.shape"))
    opsets = [helper.make_opsetid("", cases[0]["opset"]), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(
        helper.make_graph(nodes, "sweep", [], outputs, constants), opset_imports=opsets, ir_version=10
    )


def probe(cases: list[dict]) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "sweep.onnx")).write_bytes(build(cases).SerializeToString())
        try:
            steps = {step["name"]: step for step in trace(path, {}, {}, runs=1, optimize=False)["steps"]}
        except Exception as error:
            return [cases[0] | {"error": repr(error)[:300]}]
    return [each | {"ran": steps.get(str(number)), "setup": steps["setup"]} for number, each in enumerate(cases)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kind", choices=KINDS, default="convolution")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    rng, deadline = Random(arguments.seed), time.monotonic() + arguments.seconds
    with arguments.out.open("a", buffering=1) as out:
        while time.monotonic() < deadline:
            cases = [rng.choice(KINDS[arguments.kind])(rng) for _ in range(NODES_IN_A_SESSION[arguments.kind])]
            out.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in probe(cases))


if __name__ == "__main__":
    main()
