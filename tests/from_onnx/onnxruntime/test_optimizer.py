"""The optimisations that the CPU and CUDA providers share, against the CPU provider."""

import math

import pytest

from tests.from_onnx.onnxruntime.oracle import model, optimized_operators, simulated

IMAGE = "(float[N,4,8,8] x) => (float[?,?,?,?] y)"
TOKENS = "(float[N,6,8] x) => (float[?,?,?] y)"
FIXED_TOKENS = "(float[2,6,8] x) => (float[?,?,?] y)"
WEIGHTS = {
    "w": (4, 4, 3, 3),
    "matrix": (8, 8),
    "per_channel": (4, 1, 1),
    **dict.fromkeys("abcd", (4,)),
    **dict.fromkeys(("gain", "bias", "shift"), (8,)),
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "epsilon": 1e-5,
    "cubic": 0.044715,
    "root2": math.sqrt(2),
    "tanh_scale": math.sqrt(2 / math.pi),
    "pads": [0, 0, 1, 1, 0, 0, 1, 1],
    "i0": 0,
    "i1": 1,
    "at0": [0],
    "at2": [2],
    "at4": [4],
    "at8": [8],
    "halves": [0, 6, 2, 4],
}
RMS = "p = Pow({0}, two) m = ReduceMean<axes=[-1]>(p) e = Add(m, epsilon) r = Sqrt(e) n = Div({0}, r)"
CASES = {
    "no-ops": (TOKENS, "e = Sin(x) i = Identity(e) o = Dropout(i) k = Cast<to=1>(o) m = Mul(k, one) y = Exp(m)"),
    "identity at the output": (TOKENS, "e = Exp(x) y = Identity(e)"),
    "duplicates": (TOKENS, "e = Exp(x) f = Exp(x) g = Sin(e) h = Sin(f) y = Sub(g, h)"),
    "constants": (TOKENS, "t = Transpose(matrix) e = Exp(t) y = MatMul(x, e)"),
    "shape of a fixed input": (FIXED_TOKENS, "s = Shape(x) k = ConstantOfShape(s) y = Max(x, k)"),
    "shape of a free input": (TOKENS, "s = Shape(x) k = ConstantOfShape(s) y = Max(x, k)"),
    "batch norm": (IMAGE, "v = Conv(x, w) n = BatchNormalization(v, a, b, c, d) y = Relu(n)"),
    "batch norm of a shared output": (IMAGE, "v = Conv(x, w) n = BatchNormalization(v, a, b, c, d) y = Add(n, v)"),
    "scale and shift": (IMAGE, "v = Conv(x, w) m = Mul(v, per_channel) n = Add(m, per_channel) y = Exp(n)"),
    "padding": (IMAGE, "e = Exp(x) p = Pad(e, pads) y = Conv(p, w)"),
    "reflected padding": (IMAGE, 'p = Pad<mode="reflect">(x, pads) y = Conv(p, w)'),
    "relu and clip": (IMAGE, "r = Relu(x) y = Clip(r, zero, three)"),
    "reciprocal": (TOKENS, "e = Exp(x) r = Div(one, e) m = Mul(r, x) y = Sin(m)"),
    "negated condition": (TOKENS, "l = Less(x, one) n = Not(l) y = Where(n, x, two)"),
    "transposes": (
        IMAGE,
        "t = Transpose<perm=[0,2,3,1]>(x) r = Relu(t) u = Transpose<perm=[0,3,1,2]>(r) y = Conv(u, w)",
    ),
    "linear, free batch": (TOKENS, "m = MatMul(x, matrix) y = Add(m, bias)"),
    "linear, fixed batch": (FIXED_TOKENS, "m = MatMul(x, matrix) y = Add(m, bias)"),
    "linear on a matrix": ("(float[N,8] x) => (float[?,?] y)", "m = MatMul(x, matrix) y = Add(bias, m)"),
    "gelu": (
        TOKENS,
        "v = Add(x, bias) q = Div(v, root2) e = Erf(q) g = Add(e, one) m = Mul(v, g) h = Mul(m, half) y = Sin(h)",
    ),
    "tanh gelu": (
        TOKENS,
        "v = Exp(x) h = Mul(v, half) p = Pow(v, three) k = Mul(p, cubic) s = Add(v, k) u = Mul(s, tanh_scale) "
        "t = Tanh(u) g = Add(t, one) z = Mul(h, g) y = Sin(z)",
    ),
    "mish": (TOKENS, "e = Exp(x) m = Mish(e) y = Sin(m)", 18),
    "silu": (TOKENS, "s = Sigmoid(x) y = Mul(x, s)"),
    "layer norm": (
        TOKENS,
        f"u = ReduceMean<axes=[-1]>(x) v = Sub(x, u) {RMS.format('v')} g = Mul(n, gain) y = Add(g, bias)",
    ),
    "rms norm": (TOKENS, f"{RMS.format('x')} y = Mul(n, gain)"),
    "skip layer norm": (TOKENS, "e = Exp(x) v = Add(e, shift) s = Add(v, x) y = LayerNormalization(s, gain, bias)"),
    "scores": (TOKENS, "t = Transpose<perm=[0,2,1]>(x) m = MatMul(x, t) y = Div(m, two)"),
    "slices": (TOKENS, "l = Slice(x, at0, at4, at2) r = Slice(x, at4, at8, at2) y = Mul(l, r)"),
    "gathers": (TOKENS, "h = Reshape(x, halves) l = Gather<axis=2>(h, i0) r = Gather<axis=2>(h, i1) y = Mul(l, r)"),
    "transposed, then taken apart": (
        TOKENS,
        "h = Reshape(x, halves) t = Transpose<perm=[2,0,3,1]>(h) l = Gather(t, i0) r = Gather(t, i1) "
        "e = Softmax(l) y = Mul(e, r)",
    ),
    "order of branches": (
        TOKENS,
        "i = Identity(x) e = Exp(i) s = Sin(x) k = Cos(x) t = Tanh(e) u = Sub(t, s) y = Max(k, u)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_operators_run_in_the_same_order(name, tmp_path):
    proto = model(*CASES[name], **WEIGHTS)
    ours = [row.type for row in simulated(proto, batch=2).layers if not row.type.startswith("Memcpy")]
    assert ours == optimized_operators(proto, tmp_path)


def test_a_fused_row_keeps_the_name_of_the_files_output():
    [row] = simulated(model(*CASES["silu"]), batch=2).layers
    assert [(output.name, output.shape) for output in row.outputs] == [("y", (2, 6, 8))]
