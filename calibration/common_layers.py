"""Measure cuDNN's workspace for common convolutions, and keep those that the trees predict wrongly.

python -m calibration.common_layers measure OUT_FOLDER --seconds 60     on the GPU
python -m calibration.common_layers keep OUT_FOLDER                     anywhere
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
import multiprocessing
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from calibration.cudnn_plans import OPERATIONS, CudnnError, default_plan
from calibration.records import read_records, shape_of
from calibration.shapes import Shape, add_kind, real_models
from memest.kernels import convolution_table
from memest.kernels.convolution import as_problem
from memest.kernels.convolution_plans import data_file
from memest.kernels.convolution_table import BLOCK, LARGEST, TABLE, entry
from memest.kernels.convolution_trees import measured_model, predict
from memest.units import MIB, round_up

PROCESSES = 16
MOST_ELEMENTS = 2**30
# The commonest first, since the time may run out.
BATCHES = (32, 64, 128, 16, 8, 4, 256, 2, 1, 512, 24, 48)
FORMATS = (("float32", False), ("bfloat16", False), ("float16", False), ("bfloat16", True), ("float16", True))
WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
SIDES = (4, 7, 8, 12, 14, 16, 24, 28, 32, 48, 56, 64, 96, 112, 128, 192, 224, 256, 384, 512)
WINDOWS = ((3, 1, 1), (3, 2, 1), (4, 2, 1), (1, 1, 0), (2, 2, 0))  # kernel, stride and padding
# Channels in and out, side, kernel, stride and padding: the usual networks for Atari, MNIST and CIFAR, and some stems.
SMALL_NETWORKS = (
    *((4, 32, 84, 8, 4, 0), (32, 64, 20, 4, 2, 0), (64, 64, 9, 3, 1, 0)),
    *((1, 32, 28, 3, 1, 0), (32, 64, 26, 3, 1, 0), (1, 32, 28, 5, 1, 2), (32, 64, 14, 5, 1, 2)),
    *(
        (3, 6, 32, 5, 1, 0),
        (6, 16, 14, 5, 1, 0),
    ),
    *((c, k, 4, 4, 1, 0) for c in (256, 512, 1024) for k in (1, 100, 128)),
    *((3, 64, side, 7, 2, 3) for side in (32, 64, 96, 128, 256, 384, 512)),
    *((c, k, side, 9, 1, 4) for c, k in ((3, 32), (32, 3)) for side in (256, 512)),
)


def _square(c: int, k: int, side: int, kernel: int, stride: int, padding: int) -> tuple:
    return c, k, (side, side), (kernel, kernel), (stride, stride), (padding, padding), (1, 1), 1


def handwritten_layers() -> list[tuple]:
    """What people build themselves: widths that double or halve, on square images."""
    layers = [_square(*layer) for layer in SMALL_NETWORKS]
    for c, k, side, window in product((1, 3, *WIDTHS), (3, *WIDTHS), SIDES, WINDOWS):
        is_stem, is_head = c <= 3 < k <= 128 and window[0] > 2, k == 3 < c <= 128 and window[1] == 1
        is_body = min(c, k) > 3 and (k in (c, 2 * c) or (c == 2 * k and window[1] == 1))
        if (side >= 28 and (is_stem or is_head)) or (is_body and 512 <= max(c, k) * side <= 32768):
            layers.append(_square(c, k, side, *window))
            if window[0] == 3 and side in (64, 128, 256, 512):  # after a reflection padding
                layers.append(_square(c, k, side + 2, 3, window[1], 0))
    return layers


def published_layers() -> list[tuple]:
    layers = []
    for c, k, *geometry, groups in (layer for model in real_models() for layer in model["layers"]):
        if len(geometry[0]) == 1:
            geometry = [[fill, *values] for fill, values in zip((1, 1, 1, 0, 1), geometry)]
        layers.append((c, k, *map(tuple, geometry), groups))
    return layers


def second_derivative(shape: Shape) -> Shape:
    """Double backward, as in a gradient penalty, gets the weight's gradient by convolving with the output's."""
    geometry = shape.input, shape.output, shape.dilation, shape.padding, shape.stride
    return Shape(shape.in_channels, shape.batch, shape.out_channels, *geometry, 1, shape.dtype, False)


def questions() -> Iterator[tuple[Shape, tuple[str, ...]]]:
    """Each shape, with the directions to ask for."""
    handwritten = dict.fromkeys(handwritten_layers())
    for batch, (dtype, last), layer in product(BATCHES, FORMATS, handwritten | dict.fromkeys(published_layers())):
        shape = Shape(batch, *layer, dtype, last)
        is_own_kernel = shape.groups == shape.in_channels > 1 and not last and dtype != "float16"
        elements = sum(map(math.prod, shape.tensors))
        if is_own_kernel or min(shape.output) < 1 or not 2**18 <= elements <= MOST_ELEMENTS:
            continue
        yield shape, tuple(OPERATIONS)
        if layer in handwritten and dtype == "float32":
            yield second_derivative(shape), ("forward",)


def measure_share(asked: list[tuple[Shape, tuple[str, ...]]], deadline: float) -> list[str]:
    lines = []
    for shape, directions in asked:
        if time.time() > deadline:
            break
        try:
            plans = {direction: default_plan(shape, direction)[:2] for direction in directions}
        except CudnnError:
            continue
        lines.append(json.dumps({"probe": "common", "shape": shape, **plans}, separators=(",", ":")) + "\n")
    return lines


def measure(folder: Path, seconds: float, only_1d_3d: bool) -> None:
    asked = [question for question in questions() if question[0].is_1d_or_3d == only_1d_3d]
    deadline = time.time() + seconds
    import torch  # noqa: F401 (imported once, before the forks)

    with multiprocessing.get_context("fork").Pool(PROCESSES) as pool:
        shares = pool.starmap(measure_share, [(asked[start::PROCESSES], deadline) for start in range(PROCESSES)])
    with gzip.open(folder / "common.jsonl.gz", "wt", compresslevel=1) as out:
        out.writelines(line for share in shares for line in share)
    print(sum(map(len, shares)), "of", len(asked), "shapes were measured.")


def keep(folder: Path, only_1d_3d: bool) -> None:
    """Run it again after each new fit of the trees."""
    entries, count = set(), 0
    for record in read_records([folder], "common"):
        problem = as_problem(shape_of(record).convolution())
        for direction in OPERATIONS.keys() & record.keys():
            size, predicted = record[direction][0], predict(measured_model(only_1d_3d), problem, direction)
            count += 1
            # One block more or less matters too where the workspace comes from the pool of large blocks.
            differs = round_up(size, BLOCK) != round_up(predicted, BLOCK) and (
                size > MIB or abs(size - predicted) > BLOCK
            )
            if differs and size <= LARGEST and problem.batch in convolution_table.BATCHES:
                entries.add(entry(problem, direction, size))
    data_file(TABLE, only_1d_3d).write_bytes(b"".join(each.to_bytes(8, "little") for each in sorted(entries)))
    print(f"The trees miss {len(entries)} of {count} workspaces.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("measure", "keep"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    add_kind(parser)
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.folder, arguments.seconds, arguments.only_1d_3d)
    else:
        keep(arguments.folder, arguments.only_1d_3d)


if __name__ == "__main__":
    main()
