"""The workspace of the cuDNN plan that ONNX Runtime picks. Its heuristic is not PyTorch's, so it has its own trees."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

from memest.from_onnx.onnxruntime.capped_arena import UncertainSize
from memest.kernels.convolution import Convolution, as_problem
from memest.kernels.convolution_plans import Direction, Problem, channels_last
from memest.kernels.convolution_trees import features, leaf_of, measured_model, predict

TREES = Path(__file__).with_name("convolution_h100.json")  # grown by calibration/ort_fit_convolution.py


def as_run(conv: Convolution) -> Problem:
    """ONNX Runtime runs 1-D as 2-D of width 1, where PyTorch takes height 1."""
    problem = as_problem(conv)
    geometry = ("input", "output", "kernel", "stride", "padding", "dilation") if len(conv.input) == 1 else ()
    return problem._replace(**{name: getattr(problem, name)[::-1] for name in geometry})


@lru_cache(maxsize=4096)
def workspace(conv: Convolution) -> UncertainSize:
    problem = as_run(conv)
    model = measured_model(problem.is_1d_or_3d, TREES)
    direction: Direction = "data" if conv.transposed else "forward"
    likely = predict(model, problem, direction)
    percent = leaf_of(model[direction]["cautious"], features(problem))
    return UncertainSize.of(likely, max(likely, channels_last(problem, direction) * percent // 100))
