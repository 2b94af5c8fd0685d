"""The search that cudnn.benchmark runs for each new convolution, after ATen/native/cudnn/Conv_v8.cpp.

It takes one workspace for all candidate plans, times the first few, frees the workspace and empties the cache.
`benchmark_limit` bounds the plans that are timed, but not those that the workspace is made for. The fastest plan then
serves every call. Its workspace is taken to be that of the heuristic's plan, as it mostly is.
calibration/README.md says how often.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from memest.kernels.convolution import Convolution, as_problem, convolution_workspace, cudnn_direction
from memest.kernels.convolution_plans import Direction, Problem
from memest.kernels.convolution_search_plans import PRODUCTS, TRANSFORMS
from memest.kernels.convolution_trees import features, leaf_of, measured_model, predict

TREES = Path(__file__).with_name("convolution_search_h100.json")  # calibration/fit_search.py grows them


def candidate_workspaces(conv: Convolution, direction: Direction) -> list[int]:
    """The search takes the largest of these that fits in free memory."""
    largest = largest_of_each_family(measured_model(False, TREES), as_problem(conv), cudnn_direction(conv, direction))
    return [*largest, convolution_workspace(conv, direction)]


def largest_of_each_family(model: dict[str, Any], p: Problem, direction: Direction) -> list[int]:
    """One tree for each transform says whether cuDNN offers it. Two more give the largest of all other workspaces."""
    trees, values = model[direction], features(p)
    offered = (plan(p, direction) for name, plan in TRANSFORMS.items() if leaf_of(trees[name], values))
    return [*offered, predict(model, p, direction, PRODUCTS)]
