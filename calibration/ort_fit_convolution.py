"""Grow ONNX Runtime's convolution trees from calibration.ort_plans, and score them on models left out.

python -m calibration.ort_fit_convolution PLANS.jsonl... --machine "GPU, cuDNN and onnxruntime versions"
"""

from __future__ import annotations

import argparse
import gzip
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

from calibration.fit_convolution import DIRECTIONS, Sweep, fit, packed, report
from memest.hardware.convolution_plans import PLANS
from memest.runtimes.onnxruntime.convolution import TREES


def sweep_of(records: list[dict], direction: str) -> Sweep:
    """A Sweep wants a plan for each of the three directions, so this one's stands for all."""
    with tempfile.TemporaryDirectory() as folder:
        with gzip.open(Path(folder, "plans.jsonl.gz"), "wt", compresslevel=1) as out:
            for record in (record for record in records if record["direction"] == direction):
                print(json.dumps({"probe": "plan", **record, **dict.fromkeys(DIRECTIONS, record["plan"])}), file=out)
        return Sweep([Path(folder)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path, nargs="+")
    parser.add_argument("--machine", required=True)
    arguments = parser.parse_args()
    records = [json.loads(line) for path in arguments.plans for line in path.read_text().splitlines()]
    model = {"measured_on": arguments.machine, "draws": len(records), "plans": list(PLANS)}
    for number, direction in enumerate(DIRECTIONS[:2]):
        sweep = sweep_of(records, direction)
        left_out = np.array([name != "random" and zlib.crc32(name.encode()) % 5 == 0 for name in sweep.models])
        report(sweep, number, fit(sweep, number, np.flatnonzero(~left_out)), np.flatnonzero(left_out))
        model[direction] = {name: packed(tree) for name, tree in fit(sweep, number, np.arange(len(left_out))).items()}
    TREES.write_text(json.dumps(model, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
