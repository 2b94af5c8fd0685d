"""Writes cases for calibration.long_runs whose cap is memest's need. No GPU is needed.

python -m calibration.long_run_needs NAME:BATCH ... [--steps N] [--seed N] > CASES.jsonl
"""

from __future__ import annotations

import argparse
import json

import memest
from calibration import jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for name, _, batch in (each.partition(":") for each in arguments.jobs):
        steps = arguments.steps if name in jobs.VARYING else 5
        script = memest.Script(jobs.__file__, [name, batch, str(steps), str(arguments.seed)])
        result = memest.estimate(script, gpu="h100", torch_version="2.11", context=0)
        assert result.verdict
        case = {"job": name, "batch": int(batch), "steps": steps, "seed": arguments.seed, "cap": result.verdict.needed}
        print(json.dumps(case | {"estimated": result.peak.allocated, "incomplete": result.incomplete}), flush=True)


if __name__ == "__main__":
    main()
