"""Measures what NCCL holds with one rank, which is all that one GPU can show, for libraries/distributed/nccl.py.

python -m calibration.nccl
"""

from __future__ import annotations

from collections.abc import Callable

import pynvml
import torch
import torch.distributed as dist

from calibration.context import outside_the_allocator


def main() -> None:
    pynvml.nvmlInit()
    x = torch.ones(1 << 24, device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {torch.cuda.nccl.version()}")
    held = outside_the_allocator()
    stages: dict[str, Callable[[], object]] = {
        "PyTorch's pool of streams": torch.cuda.Stream,
        "joining the group": lambda: dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore()),
        "the first communicator": lambda: dist.all_reduce(x),
        "averaging": lambda: dist.all_reduce(x, dist.ReduceOp.AVG),
        "gathering": lambda: dist.all_gather_into_tensor(x, x),
        "a second communicator": lambda: dist.all_reduce(x, group=dist.new_group([0])),
    }
    for name, stage in stages.items():
        stage()
        before, held = held, outside_the_allocator()
        print(f"{name}: {(held - before) >> 20} MiB more")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
