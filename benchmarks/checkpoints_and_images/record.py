"""Records the jobs on a CUDA GPU, without memest, each in a fresh process: once freely, and once under a cap.

python benchmarks/checkpoints_and_images/score.py --caps CAPS.json
python benchmarks/checkpoints_and_images/record.py CAPS.json OUT.jsonl

The checkpoints have random weights, in the layouts of the published ones.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import peft
import pynvml
import torch
import transformers
from cases import JOBS, MODELS, PROCESSORS, config_of
from job import run
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

WORKERS = 7


def packed(name, weight, stored):
    """The tensors that stand for one weight in the file."""
    layout, is_linear = (
        stored.get("format") or stored.get("quant_method"),
        bool(re.search(r"(_proj|\.w\d)\.weight$", name)),
    )
    if layout == "mxfp4" and name.endswith("_proj"):
        groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, device=weight.device)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(groups, 119, dtype=torch.uint8)}
    if layout in (None, "mxfp4") or not is_linear:
        return {name: weight}
    rows, columns = weight.shape
    if layout == "pack-quantized":
        values = torch.randint(1 << 31, (rows, columns // 8), dtype=torch.int32, device=weight.device)
        scales, shape = weight.new_full((rows, columns // 128), 0.003), torch.tensor(weight.shape)
        return {f"{name}_packed": values, f"{name}_scale": scales, f"{name}_shape": shape}
    scales = {f"{name}_scale_inv": torch.ones(rows // 128, columns // 128)}
    scales = scales if layout == "fp8" else {f"{name}_scale": weight.new_ones(rows, 1)}
    return {name: weight.to(torch.float8_e4m3fn), **scales}


def save_checkpoint(model_name, root, device="cuda"):
    folder, config = Path(root, model_name), config_of({"model": model_name})
    config.save_pretrained(folder)
    stored = vars(config).pop("quantization_config", {})
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {}
    for name, weight in revert_weight_conversion(model, model.state_dict()).items():
        tensors |= {key: each.to("cpu", copy=True).contiguous() for key, each in packed(name, weight, stored).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for rank in {job["adapter"] for job in JOBS if job["model"] == model_name and "adapter" in job}:
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)


def measure(task):
    number, cap, root = task
    job, result = JOBS[number], {"job": JOBS[number], "cap": cap}
    if not job.get("kernels"):
        transformers.quantizers.quantizer_mxfp4.is_kernels_available = lambda: False
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        run(job, f"{root}/{job['model']}")
        torch.cuda.synchronize()
    except Exception as error:
        return result | {"error": repr(error)[:400]}
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    context = next(user.usedGpuMemory for user in users if user.pid == os.getpid()) - torch.cuda.memory_reserved()
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return result | {"allocated": allocated, "reserved": reserved, "process": reserved + context}


def main():
    caps = {int(number): cap for number, cap in json.loads(Path(sys.argv[1]).read_text()).items()}
    for architecture, _ in MODELS.values():
        getattr(transformers, architecture)  # imported once, before the forks
    pool = multiprocessing.get_context("fork").Pool(WORKERS, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as root, open(sys.argv[2], "w") as out, pool:
        saved = {JOBS[number]["model"] for number in caps} - PROCESSORS.keys()
        pool.starmap(save_checkpoint, [(name, root) for name in saved], chunksize=1)
        tasks = [(number, cap, root) for number in caps for cap in (None, caps[number])]
        for result in pool.imap_unordered(measure, sorted(tasks, key=lambda task: bool(task[1]))):
            print(json.dumps(result), file=out, flush=True)


if __name__ == "__main__":
    main()
