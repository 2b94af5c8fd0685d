"""Results built by hand, so that the reports are tested apart from the estimator."""

from dataclasses import fields, replace

from memest import Comparison, Estimate, Fit, Verification
from memest.notes import Setting, Together, as_string
from memest.result import (
    KINDS,
    Advice,
    BatchCurve,
    BatchPoint,
    CardFit,
    Coverage,
    LayerCheck,
    LayerMemory,
    Leak,
    LiveTensor,
    Moment,
    Peak,
    Preallocation,
    Step,
    StepPeak,
    TensorInfo,
    Totals,
    Verdict,
    Window,
)

MIB, GIB = 2**20, 2**30


def flags(name, value):
    return as_string(Together([Setting(name, value)]))


def alike(count, size, *facts):
    return LiveTensor(size, *facts, count=count, total=count * size)


def _layer(name, kind, shape, mebibytes, window=None):
    outputs = (TensorInfo(f"{name}_out", shape, "float32"),)
    return LayerMemory(name, kind, outputs, *(int(size * MIB) for size in mebibytes), module=name, window=window)


def _window(support, stride, pad, field, depth=None, filters=None):
    size, offset, step = ((value,) * 2 for value in field)
    return Window((support,) * 2, (stride,) * 2, (1, 1), (pad,) * 4, depth, filters, size, offset, step)


LAYERS = (
    _layer("stem.conv", "Conv", (4, 64, 512, 512), (256, 12, 0.01, 256, 268), _window(3, 1, 1, (3, 1, 1), 3, 64)),
    _layer("stem.relu", "Relu", (4, 64, 512, 512), (0, 256, 0, 256, 0), _window(1, 1, 0, (3, 1, 1))),
    _layer("body.0.pool", "MaxPool", (4, 64, 256, 256), (64, 128, 0, 64, 0), _window(2, 2, 0, (4, 1.5, 2))),
    _layer("body.0.conv", "Conv", (4, 32, 256, 256), (32, 64, 2, 34, 96), _window(3, 1, 1, (8, 1.5, 2), 64, 32)),
    _layer("body.1.mean", "ReduceMean", (4, 32), (1, 0, 0, 1, 4)),
    _layer("head", "Linear", (4, 1000), (1, 1, 100, 101, 0)),
)
_ALIVE = [
    (-1, "setup", (102, 204, 12, 0, 0, 0)),
    (0, "forward", (102, 204, 12, 256, 0, 268)),
    (2, "forward", (102, 204, 12, 448, 0, 0)),
    (5, "forward", (102, 204, 12, 450, 0, 0)),
    (-1, "loss", (102, 204, 12, 451, 1, 0)),
    (3, "backward", (102, 204, 12, 448, 200, 96)),
    (0, "backward", (102, 204, 12, 1, 358, 268)),
    (-1, "optimizer", (102, 306, 12, 1, 102, 0)),
]
MOMENTS = tuple(Moment(layer, phase, tuple(size * MIB for size in sizes)) for layer, phase, sizes in _ALIVE)
PEAK = Peak(1062 * MIB, 1280 * MIB, 1980 * MIB, "body.0.conv", "backward", dict(zip(KINDS, MOMENTS[5].by_kind)), 3)
FITS = Verdict(True, 6 * GIB, 700 * MIB, 0.03, 4000 * MIB)
SHORT = Verdict(False, GIB, 700 * MIB, 0.03, -750 * MIB)
ADVICE = (
    Advice("Train in mixed precision", flags("precision", "amp-bf16"), 700 * MIB, 4, reaches_goal=True),
    Advice("Checkpoint the blocks that save most", flags("checkpoint", "body.?"), 900 * MIB, 1, "a third more time"),
)
POOL = Preallocation(8 * GIB, 0.16, 0.74, {"JAX": "XLA_PYTHON_CLIENT_MEM_FRACTION=0.74"}, 1.0, False, "it is too much.")
_POINTS = tuple(
    BatchPoint(batch, (422 + 160 * batch) * MIB, (1220 + 180 * batch) * MIB, batch <= 27)
    for batch in (1, 4, 27, 28, 34)
)

ESTIMATE = Estimate(
    model="net.onnx",
    step=Step("torch", "train", "fp32", "adamw", "cross-entropy", "H100 80GB"),
    batch=4,
    inputs=(TensorInfo("input", (4, 3, 512, 512), "float32"),),
    outputs=LAYERS[-1].outputs,
    layers=LAYERS,
    totals=Totals(*(size * MIB for size in (354, 461, 102, 712, 268, 204, 12))),
    peak=PEAK,
    per_sample=160 * MIB,
    assumptions=("Activations run in place; --no-inplace says otherwise.",),
    warnings=(),
    moments=MOMENTS,
    batch_curve=BatchCurve(_POINTS, 6 * GIB, 27),
)
_SHARED = {field.name: getattr(ESTIMATE, field.name) for field in fields(Estimate)}
FIT = Fit(**_SHARED | {"batch": 27, "verdict": FITS}, batch_multiple_of_8=24)
NO_FIT = replace(FIT, batch=0, batch_multiple_of_8=0, verdict=SHORT, advice=ADVICE)
VERIFICATION = Verification(
    **_SHARED,
    measured=replace(PEAK, allocated=1050 * MIB, process=2000 * MIB),
    measured_on="NVIDIA H100 80GB HBM3, torch 2.11.0",
    source="graph",
    errors={"allocated": 1062 / 1050 - 1, "reserved": 0.0, "process": -0.01},
    tolerance=0.05,
    passed=True,
    layer_checks=(
        LayerCheck("body.0.conv", "backward", 1062 * MIB, 1050 * MIB),
        LayerCheck("stem.conv", "forward", 842 * MIB, 843 * MIB),
    ),
)
COMPARISON = Comparison(
    **_SHARED | {"step": replace(ESTIMATE.step, gpu="Medium 4GB")},
    cards=(
        CardFit("Small 1GB", GIB, False, 1062 * MIB, 1400 * MIB, 1536 * MIB, 0),
        CardFit("Medium 4GB", 4 * GIB, True, 1062 * MIB, 1980 * MIB, 1940 * MIB, 15),
        CardFit("Large 8GB", 8 * GIB, True, 1062 * MIB, 2100 * MIB, 2048 * MIB, 38),
    ),
)
_RUN = (
    StepPeak("set-up", 102 * MIB, "train.py:12"),
    StepPeak("first step", 858 * MIB, "train.py:31"),
    *[StepPeak("training", 1062 * MIB, "train.py:31")] * 3,
    StepPeak("validation", 700 * MIB, "train.py:40"),
)
SCRIPT = replace(
    ESTIMATE,
    model="train.py",
    kind="script",
    is_traced=True,
    runs_own_loop=True,
    arguments=("--batch-size", "4"),
    peak=replace(PEAK, source="train.py:31"),
    verdict=FITS,
    run=_RUN,
    step_peaks=(*_RUN[:3], _RUN[-1]),
    largest_tensors=(
        alike(2, 128 * MIB, "activations", "net.py:8", "convolution", (4, 32, 512, 512), "float32"),
        alike(1, 96 * MIB, "workspace", "train.py:31", "convolution_backward"),
    ),
    source_lines={"train.py:31": "loss.backward()", "net.py:8": "return self.head(self.body(x))"},
    coverage=Coverage(5, "memest ran 4 training steps and cut the loop short, because its memory repeats."),
)
LEAK = Leak(37 * MIB, "train.py:33", 12, 600)
TRACEBACK = "Traceback (most recent call last):\n  File \"train.py\", line 44, in <module>\nKeyError: 'label'\n"
DOUBT = "The Triton kernel fill at train.py:9 was not run."


def doubted(result, doubt=DOUBT):
    """The result as planning gives it when the run has a doubt."""
    changes = {"incomplete": True, "doubts": (doubt,), "warnings": (doubt, *result.warnings)}
    if result.verdict and result.verdict.fits:
        changes["verdict"] = replace(result.verdict, fits=False, unsure=True)
    if isinstance(result, Comparison):
        changes["cards"] = tuple(replace(card, fits=False, unsure=card.fits) for card in result.cards)
    if isinstance(result, Verification):
        changes["passed"] = False
    advice = tuple(replace(tip, reaches_goal=False, incomplete=True) for tip in result.advice)
    return replace(result, **changes, advice=advice, fitting_batch_unsure=bool(result.fitting_batch))


CRASH = replace(doubted(SCRIPT, "The script stopped with an error."), coverage=Coverage(3, "", TRACEBACK))


def named(name, result=ESTIMATE):
    """The result with `name` in every place that text from a model file can reach."""
    tensor = TensorInfo(name, (4, 3, 8, 8), "float32")
    layers = tuple(replace(layer, name=name, type=name, module=name, outputs=(tensor,)) for layer in result.layers)
    changes = {"model": name, "inputs": (tensor,), "layers": layers, "peak": replace(result.peak, layer=name)}
    changes |= {"assumptions": (name,), "warnings": (name,), "advice": (Advice(name, name, MIB, 1, name),)}
    changes |= {"doubts": (name,), "bound": name} if result.kind == "script" else {}
    changes |= {"settings": {"freeze": (name,)}, "arguments": (name,)}
    if result.kind == "script":
        steps, tensors = (StepPeak(name, MIB, name),) * 2, (alike(1, MIB, name, name, name, (1,), name),)
        changes |= {"run": steps, "step_peaks": steps, "largest_tensors": tensors, "source_lines": {name: name}}
        changes |= {"leak": replace(LEAK, source=name), "coverage": Coverage(1, name, name)}
    if isinstance(result, Comparison):
        changes["cards"] = tuple(replace(card, gpu=name) for card in result.cards)
    if isinstance(result, Verification):
        changes["layer_checks"] = (LayerCheck(name, "forward", MIB, MIB),)
    return replace(result, **changes)
