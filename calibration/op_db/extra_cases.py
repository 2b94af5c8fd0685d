"""Cases at chosen sizes: the programs, and the operators whose scratch follows from a library's own choices."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from calibration.op_db.arguments import tensor

HALF = "bfloat16"


def case(name: str, *args: Any, variant: str = "plain", **kwargs: Any) -> dict:
    return {"name": name, "variant": variant, "arguments": [list(args), {"dict": kwargs}]}


def weight(*shape: int, **details: Any) -> dict:
    return tensor(*shape, grad=True, **details)


def ids(limit: int, *shape: int, **details: Any) -> dict:
    return tensor(*shape, **{"dtype": "int64", "range": [0, limit - 1], **details})


def extra_cases(sizes: str) -> Iterator[dict]:
    """`n` scales every case."""
    for n in (4, 7) if sizes == "fitted" else (11,):
        for family in (training, layers, attention, sparse, nested, sorting, deterministic, convolutions, fourier):
            yield from family(n)
    for n in (1, 2, 5, 9) if sizes == "fitted" else (4, 8):
        yield from factorisations(n)


def training(n: int) -> Iterator[dict]:
    weights = [weight(256 * n, 1024), weight(512, 384 * n)]
    for kind in ("Adam", "AdamW", "SGD", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop", "ASGD"):
        yield case("optimizer_steps", kind, *weights, **({"momentum": 0.9} if kind == "SGD" else {}))
    yield from (case("optimizer_steps", kind, *weights) for kind in ("Adafactor", "Muon"))
    yield from (case("optimizer_steps", kind, *weights, fused=True) for kind in ("Adam", "AdamW", "SGD"))
    yield case("optimizer_steps", "AdamW", *weights, capturable=True, amsgrad=True)
    yield from (case("scaled_step", *weights, fused=fused) for fused in (False, True))
    yield case("sharded_copies", tensor(256 * n, 1024), tensor(512, 384 * n))


def layers(n: int) -> Iterator[dict]:
    rows, matrix = weight(512 * n, 512), tensor(512 * n, 1024)
    for kind in ("LSTMCell", "GRUCell", "RNNCell"):
        yield case("layer", kind, rows, 512, 768)
    for kind in ("LSTM", "GRU"):
        yield case("layer", kind, weight(4, 128 * n, 256), 256, 512, variant="no cudnn")
    yield case("layer", "BatchNorm2d", weight(n, 64, 96, 96), 64, variant="no cudnn")
    yield case("synchronised_batch_norm", tensor(n, 64, 96, 96), tensor(64))
    yield case("float8_product", matrix, tensor(768, 1024))
    yield case("grouped_product", weight(512 * n, 512, dtype=HALF), weight(8, 512, 1024, dtype=HALF))
    yield case("product_into", matrix, tensor(512 * n, 256, dtype=HALF), tensor(256, 1024, dtype=HALF))
    yield case("fake_quantized", rows)
    yield case(
        "aten", "_int_mm", tensor(512 * n, 1024, dtype="int8"), tensor(1024, 512, dtype="int8", layout="permuted")
    )
    yield from (
        case("aten", "_weight_norm", rows, weight(*shape), dim) for dim, shape in enumerate([(512 * n, 1), (1, 512)])
    )
    yield from (case("aten", name, matrix) for name in ("poisson", "_standard_gamma", "random_"))
    yield from (case("aten", name, tensor(512 * n, 4096, dtype="bool")) for name in ("_is_all_true", "_is_any_true"))
    yield from (case("aten", name, matrix) for name in ("rand_like", "lift_fresh_copy", "detach_copy", "_conj_copy"))
    yield from (case("aten", name, rows, 0) for name in ("_logcumsumexp", "slice_copy"))
    yield case("aten", "_masked_softmax", rows, tensor(512 * n, 512, dtype="bool"), 1, 2)
    yield case("aten", "_addmm_activation", tensor(768), matrix, tensor(1024, 768))
    yield case("aten", "_native_batch_norm_legit_no_training", matrix, *[tensor(1024)] * 4, 0.1, 1e-5)
    yield case("aten", "_upsample_bicubic2d_aa", weight(n, 3, 500, 400), [224, 224], False)
    yield case("aten", "affine_grid_generator", weight(8 * n, 2, 3), [8 * n, 3, 120, 100], True)
    yield case("aten", "_fake_quantize_learnable_per_tensor_affine", rows, weight(1), weight(1), 0, 255)
    yield case("aten", "_fake_quantize_learnable_per_channel_affine", rows, weight(512), weight(512), 1, 0, 255)
    yield case("aten", "_convert_indices_from_coo_to_csr", ids(9000, 200_000 * n, sorted=True), 9000)
    positive = weight(512 * n, 512, range=[0.1, 0.9])
    yield from (case("distribution", kind, positive, positive) for kind in ("Beta", "Gamma", "Normal", "Binomial"))
    yield from (case("distribution", kind, positive) for kind in ("Dirichlet", "Categorical", "Bernoulli"))
    for a, b, out in ((64 * n, 96, 24), (200, 32 * n, 3)):
        yield case("nn.functional.bilinear", weight(300 * n, a), weight(300 * n, b), weight(out, a, b))
    for p in (1.0, 2.0, 3.0):
        yield case("cdist", weight(2, 100 * n, 48), weight(2, 150 * n, 48), p, "donot_use_mm_for_euclid_dist")
        yield case("nn.functional.pdist", weight(150 * n, 48), p)
    for mode, dtype in product(("sum", "mean", "max"), ("float32", "float16")):
        yield case("nn.functional.embedding_bag", weight(9000, 96, dtype=dtype), ids(9000, 2000 * n, 12), mode=mode)
    for labels, steps in ((20, 100), (70, 300)):
        scores, targets = weight(steps, 8 * n, 400, range=[-5, -1]), ids(399, 8 * n, labels, range=[1, 399])
        yield case("nn.functional.ctc_loss", scores, targets, [steps] * 8 * n, [labels] * 8 * n)


def attention(n: int) -> Iterator[dict]:
    backends = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION")
    for backend, variant, (batch, heads, size) in product(
        backends, ("plain", "deterministic", "strictly deterministic"), ((1, 8, 128), (n, 6, 64))
    ):
        yield case("attention", backend, *[weight(batch, heads, 300 * n, size, dtype=HALF)] * 3, variant=variant)
    for variant in ("deterministic", "strictly deterministic"):
        yield case(
            "nn.functional.scaled_dot_product_attention", *[weight(1, 8, 300 * n, 128, dtype=HALF)] * 3, variant=variant
        )
    for dtype in (HALF, "float32"):
        yield case("lower_right", weight(2, 8, 128 * n, 64, dtype=dtype), weight(2, 8, 512 * n, 64, dtype=dtype))


def sparse(n: int) -> Iterator[dict]:
    table = weight(20000 * n, 64)
    for looked_up in (ids(20000 * n, 1000 * n, 16), ids(2000, 1000 * n, 16)):
        for kind, options in (("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {})):
            yield case("sparse_steps", kind, looked_up, table, **options)
        yield case("sparse_steps", "SGD", looked_up, table, lookups=2)
        yield case("sparse_steps", "Adagrad", looked_up, table, bag=True)
    names = "mm matmul transposed_mm addmm mv to_dense arithmetic product sum softmax squared to_coo to_csc sampled"
    for name, layout, make in product(names.split(), ("coo", "coalesced", "csr"), (tensor, weight)):
        size, edges = 500 * n if name == "to_dense" else 6000 * n, (6000 if name == "squared" else 90000) * n
        yield case(f"sparse_{name}", ids(size * size, edges, sorted=True), make(edges), weight(size, 48), layout)
    yield from (case("dense_to_sparse", tensor(300 * n, 700), layout) for layout in ("sparse_coo", "sparse_csr"))


def nested(n: int) -> Iterator[dict]:
    for name, layout, dtype in product(
        ("linear", "norm", "padded", "attention"), ("jagged", "strided"), ("float32", HALF)
    ):
        parts = [weight(length * n, 512, dtype=dtype) for length in (300, 90, 170)]
        yield case(f"nested_{name}", weight(512, 512, dtype=dtype), *parts, layout=layout)


def sorting(n: int) -> Iterator[dict]:
    for shape in ((500_000 * n,), (n, 400_000), (40 * n, 20_000), (300 * n, 5000), (4000 * n, 300)):
        for x in (weight(*shape), weight(*shape, dtype=HALF)):
            yield from (case("topk", x, k) for k in (5, shape[-1] // 4))
            yield from (case(name, x, -1) for name in ("sort", "median", "mode", "cumprod", "cummax", "logcumsumexp"))
            yield from (case("sort", x, 0), case("kthvalue", x, 3), case("median", x), case("nanmedian", x))
    for limit, wanted in product((100, 500_000 * n), (False, True)):
        options = {"return_inverse": wanted, "return_counts": wanted}
        for name in ("unique", "unique_consecutive"):
            yield case(name, ids(limit, 500_000 * n, sorted=True), **options)
            yield case(name, ids(limit, 50_000 * n, 3), dim=0, **options)
    yield case("repeat_interleave", weight(50_000 * n, 8), ids(5, 50_000 * n), 0)
    yield from (case("isin", ids(10**6, 500_000 * n), ids(10**6, count)) for count in (20, 50_000))
    yield from (case("aten", "randperm", count * n, device={"device": "gpu"}) for count in (5000, 900_000))


def deterministic(n: int) -> Iterator[dict]:
    for variant, dtype in product(("plain", "deterministic"), ("float32", HALF)):
        x, source, rows = weight(3000, 64, dtype=dtype), weight(9000 * n, 64, dtype=dtype), ids(3000, 9000 * n)
        places, flat = ids(3000, 9000 * n, 64), weight(400_000 * n, dtype=dtype)
        image = weight(n, 24, 80, 72, dtype=dtype)
        cases = [
            *(case(name, x, 0, rows, source) for name in ("index_add", "index_copy")),
            *(case(name, x, 0, places, source) for name in ("scatter", "scatter_add")),
            *(case(name, flat, 0, ids(3000, 400_000 * n), flat) for name in ("scatter", "scatter_add")),
            *(case(f"scatter_reduce.{how}", x, 0, places, source, how) for how in ("sum", "mean", "amax")),
            *(case("index_put", x, {"tuple": [rows]}, source, accumulate=adds) for adds in (False, True)),
            case("index_select", x, 0, rows),
            case("gather", x, 0, places),
            case("cumsum", flat, 0),
            case("nn.functional.embedding", x, rows),
            case("nn.functional.nll_loss", image, ids(24, n, 80, 72)),
            *(
                case("nn.functional.interpolate.bilinear", image, scale_factor=2, mode=mode)
                for mode in ("bilinear", "bicubic", "nearest")
            ),
            *(case("nn.functional.pad.reflect", image, [2, 2, 2, 2], mode) for mode in ("reflect", "replicate")),
            case("nn.functional.conv2d", image, weight(48, 24, 3, 3, dtype=dtype)),
        ]
        yield from (each | {"variant": variant} for each in cases)


def convolutions(n: int) -> Iterator[dict]:
    spaces = {1: (3000,), 2: (60, 52), 3: (12, 16, 20)}
    options = [{}, {"stride": 2}, {"dilation": 2}, {"groups": 4}, {"groups": 32}]
    for (rank, space), option, transposed in product(spaces.items(), options, (False, True)):
        name, groups = f"nn.functional.conv{'_transpose' * transposed}{rank}d", option.get("groups", 1)
        for dtype, kernel, layout in (("float32", 3, None), (HALF, 3, "permuted"), (HALF, 1, None))[
            : 3 if n != 7 else 1
        ]:
            channels = (32, 64 // groups) if transposed else (64, 32 // groups)
            x, filters = (
                weight(n, 32, *space, dtype=dtype, layout=layout),
                weight(*channels, *[kernel] * rank, dtype=dtype),
            )
            yield case(name, x, filters, weight(64, dtype=dtype), variant="no cudnn", **option)


def fourier(n: int) -> Iterator[dict]:
    for length in (400, 509, 1024, 1000 + n, 4096, 8192, 12000, 16384, 32768, 44100, 65536, 65537, 1 << 20):
        x = weight(max(1, 300_000 * n // length), length)
        yield from (case(f"fft.{name}", x) for name in ("rfft", "fft"))
        yield case("fft.ifft", x | {"dtype": "complex64"})
    for space in ((64, 64), (85, 85), (211, 211), (256, 256), (30 * n, 94), (720, 1440), (32, 32, 32), (33, 40, 47)):
        x, axes = weight(max(1, 3000 * n // space[0] // space[1]), 16, *space), list(range(-len(space), 0))
        yield from (case(f"fft.{name}", x, dim=axes) for name in ("rfftn", "fftn"))


def factorisations(n: int) -> Iterator[dict]:
    """cuSOLVER takes large matrices one by one, so their batches are small."""
    side = 260 * n
    squares = [(side, side), (3, side // 2, side // 2), (6, 48 * n, 48 * n), (300 * n, 16, 16), (1000 * n, 3, 3)]
    for shape in squares:
        x = weight(*shape, dominant=True)
        yield from (case(f"linalg.{name}", x) for name in ("cholesky", "inv", "det", "slogdet", "lu_factor"))
        yield from (case(name, x) for name in ("matrix_exp", "cholesky_inverse"))
        for columns in (1, shape[-1] // 2 + 1):
            other = weight(*shape[:-1], columns)
            yield from (case("linalg.solve", x, other), case("cholesky_solve", other, x))
            yield case("linalg.solve_triangular", x, other, upper=True)
    for shape in [*squares, (40 * n, 8, 8), (40 * n, 32, 32), (2, 33, 33), (1, 8 * n, 8 * n)]:
        yield from (case(f"linalg.{name}", weight(*shape, dominant=True)) for name in ("eigh", "eigvalsh"))
    yield case("linalg.eig", tensor(side // 2, side // 2))
    for shape in [
        *squares[:3],
        (4 * side, side // 2),
        (side // 2, 4 * side),
        (40 * side, 32),
        (3, side, 100),
        (50 * n, 20, 9),
    ]:
        x = weight(*shape, dominant=True)
        yield from (case("linalg.svd", x, full_matrices=False), case("linalg.svdvals", tensor(*shape, dominant=True)))
        yield case("linalg.qr", x)
        if shape[-2] >= shape[-1] > 16:
            yield case("linalg.lstsq", tensor(*shape, dominant=True), tensor(*shape[:-1], 8))
    yield case("linalg.svd", weight(3000 * n, 3, 3, dominant=True))
    yield from (
        case(f"linalg.{name}", tensor(side, side, dtype="float64", dominant=True)) for name in ("svd", "eigh", "qr")
    )
