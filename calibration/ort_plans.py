"""Ask cuDNN which plan ONNX Runtime would run for random convolutions, without running them.

python -m calibration.ort_plans OUT.jsonl --seconds 120
"""

from __future__ import annotations

import argparse
import json
import math
import time
from pathlib import Path
from random import Random

from calibration.cudnn_plans import HEURISTIC_MODE, CudnnError, Descriptors
from calibration.shapes import Shape, add_kind, random_shape

INSTANT, MODE_B = (200, HEURISTIC_MODE, 0), (200, HEURISTIC_MODE, 1)
SMALL, SHARE_OF_SMALL = 2**23, 0.3  # this heuristic is slow, and only large workspaces decide whether a job fits


class ModeB(Descriptors):
    """What ONNX Runtime calls an exhaustive search times nothing: it asks the slower of cuDNN's two heuristics."""

    def make(self, kind: int, *attributes: tuple) -> int:
        return super().make(kind, *(MODE_B if attribute == INSTANT else attribute for attribute in attributes))


def random_convolution(rng: Random, most_elements: int, only_1d_3d: bool = False) -> tuple[str, Shape, str]:
    """The model that it came from, the shape, and the direction: ConvTranspose runs as a data gradient."""
    model, shape = random_shape(rng, most_elements, only_1d_3d)
    if shape.input[:1] == shape.kernel[:1] == (1,) and len(shape.input) == 2:  # ONNX Runtime runs 1-D as width 1
        geometry = ("input", "kernel", "stride", "padding", "dilation")
        shape = shape._replace(**{name: getattr(shape, name)[::-1] for name in geometry})
    transposed = rng.random() < (0.4 if max(shape.stride) > 1 else 0.03) / (1 if shape.groups == 1 else 4)
    dtype = rng.choice(["float32"] * 3 + ["float16"])
    return model, shape._replace(dtype=dtype, channels_last=False), "data" if transposed else "forward"


def chosen_plan(shape: Shape, direction: str) -> tuple[int, int]:
    """Workspace bytes and engine index."""
    descriptors = ModeB()
    try:
        return descriptors.first_plan(shape, direction)[:2]
    finally:
        descriptors.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", default="0")
    add_kind(parser)
    arguments = parser.parse_args()
    rng, deadline = Random(arguments.seed), time.monotonic() + arguments.seconds
    with arguments.out.open("a", buffering=1) as out:
        while time.monotonic() < deadline:
            model, shape, direction = random_convolution(rng, 2**31, arguments.only_1d_3d)
            if sum(map(math.prod, shape.tensors)) < SMALL and rng.random() > SHARE_OF_SMALL:
                continue
            try:
                record = {"model": model, "shape": shape, "direction": direction, "plan": chosen_plan(shape, direction)}
            except CudnnError:
                continue
            print(json.dumps(record, separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
