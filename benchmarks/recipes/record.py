"""Runs the cases on one CUDA GPU without memest, each in a fresh process, and prints JSON lines.

    python -m benchmarks.recipes.record ESTIMATES.jsonl > benchmarks/recipes/peaks.jsonl

Each runs twice: with memory to spare, and with the allocator capped at the need in the given estimates, which
`benchmarks.recipes.score --write` makes. Several GPUs are rank 0 of PyTorch's fake process group.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pynvml
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.recipes.cases import CASES, config_of

PATIENCE = 100  # seconds


def zero_config(job, batch, dtype):
    zero = {"stage": int(job["parallel"][-1])}
    zero |= {"offload_optimizer": {"device": "cpu"}} if job.get("offload") else {}
    zero |= {"offload_param": {"device": "cpu"}} if job.get("offload") == "all" else {}
    return {
        "train_micro_batch_size_per_gpu": batch,
        "gradient_accumulation_steps": 2 if job.get("accumulate") else 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }


def load(config, job, dtype):
    """A sharded model starts on the CPU, and its library moves it."""
    kind = getattr(transformers, config.architectures[0])
    config.use_cache = False
    if job.get("liger"):
        import liger_kernel.transformers as liger

        others = {} if job["liger"] == "all" else dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
        getattr(liger, f"apply_liger_kernel_to_{config.model_type}")(**others)
    with torch.device("cuda"):
        model = kind._from_config(config, dtype=dtype)
    model = model.cpu() if job.get("parallel") else model
    torch.cuda.empty_cache()
    if job.get("quantize"):
        nf4 = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype, "quant_storage": dtype}
        scheme = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in nf4.items()})
        weights = model.state_dict()
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, quantization_config=scheme)
    model.train()
    if job.get("checkpoint"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.get("lora"):
        import peft

        peft.get_peft_model(model, peft.LoraConfig(r=job["lora"], target_modules="all-linear"))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return model


def train(config, shape, job):
    dtype = torch.float32 if job.get("precision") in ("fp32", "amp-bf16") else torch.bfloat16
    if parallel := job.get("parallel"):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job["devices"]))
        dist.init_process_group("fake", rank=0, world_size=job["devices"], store=FakeStore())
    model = load(config, job, dtype)
    torch._C._cuda_resetPeakMemoryStats = lambda *_: None  # DeepSpeed calls it
    if parallel == "fsdp":
        for part in (*model.model.layers, model):
            fully_shard(part, offload_policy=CPUOffloadPolicy() if job.get("offload") else OffloadPolicy())
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
    if uses_zero := str(parallel).startswith("zero"):
        import deepspeed

        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(job, shape[0], dtype))
    tokens = torch.randint(3, 25000, shape).cuda()
    for _ in range(6 if job.get("accumulate") else 3):
        with torch.autocast("cuda", torch.bfloat16, job.get("precision") == "amp-bf16"):
            loss = model(input_ids=tokens, labels=tokens).loss
        if uses_zero:
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def record(run):
    name, shape, job = CASES[run["case"]]
    if run["cap"]:
        torch.cuda.set_per_process_memory_fraction(run["cap"] / torch.cuda.mem_get_info()[1])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            train(config_of(name), [*map(int, shape.split("x"))], job)
    except Exception as error:
        return {**run, "error": repr(error)[:300]}
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    used = next((user.usedGpuMemory for user in users if user.pid == os.getpid()), None)
    reserved = torch.cuda.max_memory_reserved()
    return {
        **run,
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": reserved,
        "process": used and reserved + used - torch.cuda.memory_reserved(),
        "pinned": torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
    }


def record_apart(run):
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run([sys.executable, "-m", __spec__.name, "--run", json.dumps(run)], timeout=PATIENCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("estimates", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=10)
    parser.add_argument("--run", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        print(json.dumps(record(arguments.run)), flush=True)
        return
    estimates = [*map(json.loads, arguments.estimates.read_text().splitlines())]
    runs = [{"case": x["case"], "cap": x["cap"] if capped else None} for capped in (False, True) for x in estimates]
    with ThreadPoolExecutor(arguments.workers) as pool:
        list(pool.map(record_apart, runs))


if __name__ == "__main__":
    main()
