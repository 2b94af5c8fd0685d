"""Records PyTorch's allocator under each of its settings, on a CUDA GPU.

    python -m calibration.allocator_settings OUT.jsonl

Each case is a process of its own, which makes a seeded list of requests. An event is a request of so many bytes, or
the freeing of the nth request as -n, or `empty_cache()` as 0. With it go whether it was served, and the bytes that are
then allocated and reserved. Other cases read what one setting, made at some moment, does to a few allocations.
"""

from __future__ import annotations

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

MIB = 1 << 20
CAP = 1500 * MIB

# The settings, and whether set_per_process_memory_fraction caps the allocator.
REQUESTS = [
    *((settings, capped) for capped in (False, True) for settings in (
        "",
        "max_split_size_mb:32",
        "max_split_size_mb:128,max_non_split_rounding_mb:64",
        "roundup_power2_divisions:4",
        "garbage_collection_threshold:0.6",
        "backend:cudaMallocAsync",
    )),
    ("roundup_power2_divisions:1", False),
    ("roundup_power2_divisions:[4:2,16:8,64:1,>:4]", False),
    ("large_segment_size_mb:64", False),
    ("large_segment_size_mb:64,expandable_segments:True", False),
    ("garbage_collection_threshold:0.6,max_split_size_mb:64", True),
    ("garbage_collection_threshold:0.6,per_process_memory_fraction:0.01", False),
    ("per_process_memory_fraction:0.01", False),
    ("expandable_segments:True", True),
    ("expandable_segments:True,max_split_size_mb:64", False),
    ("expandable_segments:True,max_split_size_mb:64", True),
    ("expandable_segments:True,garbage_collection_threshold:0.6", True),
    ("expandable_segments:True,roundup_power2_divisions:2", False),
]  # fmt: skip

# The shell's variables, and a script. What is allocated for 33 MiB shows which rounding holds: 48, 40 or 36 MiB.
_SET = "os.environ['PYTORCH_ALLOC_CONF'] = 'roundup_power2_divisions:4'"
_SETTER = "torch._C._accelerator_setAllocatorSettings"
_TWO = "roundup_power2_divisions:2"
_TAKE = "x = torch.empty(33 << 20, dtype=torch.uint8, device='cuda')"
_PRODUCT = "x = torch.ones(64, 64, device='cuda'); torch.nn.functional.linear(x @ x, x, x[0])"
MOMENTS: list[tuple[dict[str, str], str]] = [
    ({}, f"{_SET}; import torch; {_TAKE}"),
    ({}, f"import torch; {_SET}; {_TAKE}"),
    ({}, f"import torch; torch.cuda.is_available(); torch.cuda.device_count(); {_SET}; {_TAKE}"),
    ({}, f"import torch; torch.cuda.set_device(0); {_SET}; {_TAKE}"),
    ({}, f"import torch; torch.cuda.get_device_properties(0); {_SET}; {_TAKE}"),
    ({}, f"import torch; torch.ones(1, device='cuda'); {_SET}; {_TAKE}"),
    ({"PYTORCH_ALLOC_CONF": _TWO}, f"import torch; {_SET}; {_TAKE}"),
    ({"PYTORCH_CUDA_ALLOC_CONF": _TWO}, f"{_SET}; import torch; {_TAKE}"),
    ({"PYTORCH_CUDA_ALLOC_CONF": ""}, f"{_SET}; import torch; {_TAKE}"),
    ({}, f"import torch; {_SETTER}('roundup_power2_divisions:8'); {_SET}; {_TAKE}"),
    ({"PYTORCH_ALLOC_CONF": _TWO}, f"import torch; torch.ones(1).cuda(); {_SETTER}('max_split_size_mb:64'); {_TAKE}"),
    ({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, f"import torch; {_SETTER}('{_TWO}'); {_TAKE}"),
    ({}, f"import torch; torch.ones(1).cuda(); {_SETTER}('expandable_segments:True'); {_TAKE}"),
    ({}, f"import torch; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'; {_TAKE}"),
    ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, f"import torch; {_TAKE}"),
    ({}, f"import torch; {_PRODUCT}"),
    ({"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, f"import torch; {_PRODUCT}"),
    ({"CUBLAS_WORKSPACE_CONFIG": ":0:0"}, f"import torch; {_PRODUCT}"),
    ({"CUBLAS_WORKSPACE_CONFIG": "large"}, f"import torch; {_PRODUCT}"),
    ({"CUBLASLT_WORKSPACE_SIZE": "16384"}, f"import torch; {_PRODUCT}"),
    ({}, f"import torch; torch.ones(1).cuda(); os.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:16:16:8'; {_PRODUCT}"),
]  # fmt: skip
_READ = "print(json.dumps({'allocated': torch.cuda.memory_allocated(), 'reserved': torch.cuda.memory_reserved()}))"


def make_requests(capped: bool, fills_the_card: bool = False) -> None:
    import torch

    total = torch.cuda.mem_get_info()[1]
    if capped:
        torch.cuda.set_per_process_memory_fraction(CAP / total)
    if fills_the_card:
        torch.empty(1, device="cuda")
        taken = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - CAP + torch.cuda.memory_reserved())
        assert not ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), taken)
    random, live, events, count = Random(1), {}, [], 0
    for _ in range(1200):
        served = True
        if random.random() < 0.003:
            event = 0
            torch.cuda.empty_cache()
        elif random.random() < len(live) / 70:
            del live[-(event := -random.choice(list(live)))]
        else:
            count, event = count + 1, int(2 ** random.uniform(random.choice((8, 20, 23)), 28))
            try:
                live[count] = torch.empty(event, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                served = False
        address = live[count].data_ptr() if event > 0 and served else 0
        events.append((event, served, torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), address))
    print(json.dumps({"total": total, "cap": CAP, "torch": torch.__version__, "events": events}))


def recorded(case: dict[str, Any]) -> str:
    command = [sys.executable, "-c", f"import json, os; {case['code']}"]
    done = subprocess.run(command, env=os.environ | case["variables"], capture_output=True, text=True, timeout=100)
    found = {"error": done.stderr.strip()[-300:]} if done.returncode else json.loads(done.stdout)
    return json.dumps(case | found, separators=(",", ":")) + "\n"


def main(out: str) -> None:
    requests = "from calibration.allocator_settings import make_requests; make_requests({})"
    cases = [{"variables": {"PYTORCH_ALLOC_CONF": text}, "code": requests.format(capped)} for text, capped in REQUESTS]
    cases += [{"variables": variables, "code": f"{code}; {_READ}"} for variables, code in MOMENTS]
    with ThreadPoolExecutor(12) as pool, Path(out).open("w", buffering=1) as lines:
        for line in pool.map(recorded, cases):
            lines.write(line)
        full_card = {"variables": {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, "code": requests.format("0, True")}
        lines.write(recorded(full_card))  # it needs the card to itself


if __name__ == "__main__":
    main(sys.argv[1])
