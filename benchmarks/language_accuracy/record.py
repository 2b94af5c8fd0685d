"""Records the cases on a CUDA GPU, without memest, each in a fresh process.

python -m benchmarks.language_accuracy.record OUT.jsonl [--traces FOLDER]

Several devices are rank 0 of PyTorch's fake process group, so NCCL's own memory is absent.
"""

import argparse
import contextlib
import gzip
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

import pynvml
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.language_accuracy.cases import COMMANDS, MODELS, PRETRAINED, config_of

HERE = Path(__file__).resolve().parent
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def parse(command):
    ours, _, theirs = f"{command} ".partition(" -- ")
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    for flag in ("input", "precision", "optimizer", "checkpoint", "quantize", "parallel", "attention", "mode"):
        parser.add_argument(f"--{flag}")
    for flag in ("lora", "devices", "generate"):
        parser.add_argument(f"--{flag}", type=int)
    return parser.parse_args(ours.split()), theirs.split()


def join_a_fake_group(ranks):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="localhost", MASTER_PORT="29500")
    real_init, real_wrap = dist.init_process_group, DistributedDataParallel.__init__
    dist.init_process_group = lambda *_, **__: real_init("fake", rank=0, world_size=ranks, store=FakeStore())

    def wrap(self, *args, **kwargs):
        real_wrap(self, *args, **kwargs)
        self.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = wrap


def load(case, config):
    dtype = DTYPES.get(case.precision, torch.float32)
    config.use_cache, config._attn_implementation = bool(case.generate), case.attention
    kind = getattr(transformers, config.architectures[0])
    with torch.device("meta" if case.parallel == "fsdp" else "cuda"):
        model = kind._from_config(config, dtype=dtype)
    if case.quantize:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
        scheme = transformers.BitsAndBytesConfig(case.quantize == "int8", case.quantize == "nf4", **nf4)
        weights = model.cpu().state_dict()
        torch.cuda.empty_cache()
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, quantization_config=scheme)
    model.train(not case.generate and case.mode != "infer")
    if case.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.lora:
        import peft

        task = "SEQ_CLS" if "SequenceClassification" in kind.__name__ else None
        model = peft.get_peft_model(model, peft.LoraConfig(r=case.lora, target_modules="all-linear", task_type=task))
    if case.parallel:
        dist.init_process_group()
    if case.parallel == "fsdp":
        policy = MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if case.precision == "amp-bf16" else ()))
        for part in (*model.base_model.layers, model):
            fully_shard(part, mp_policy=policy)
        model.to_empty(device="cuda")
    return DistributedDataParallel(model) if case.parallel == "ddp" else model


def batch_for(case, kind):
    shape = [int(size) for size in case.input.split("x")]
    if len(shape) == 2:
        batch = {"input_ids": torch.randint(3, 25000, shape).cuda()}
    else:
        name = "pixel_values" if len(shape) == 4 else "input_features"
        batch = {name: torch.randn(shape, dtype=DTYPES.get(case.precision, torch.float32)).cuda()}
    if case.generate or case.mode == "infer":
        return batch
    if kind.endswith("LM"):
        return {**batch, "labels": batch["input_ids"]}
    if "Generation" in kind:
        return {**batch, "labels": torch.randint(3, 25000, shape if len(shape) == 2 else (shape[0], 128)).cuda()}
    labels = torch.zeros(shape if "Token" in kind else shape[:1], dtype=torch.int64).cuda()
    return batch | ({"start_positions": labels, "end_positions": labels} if "Answer" in kind else {"labels": labels})


def optimizer_for(name, parameters):
    if name == "adamw-8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(parameters, 1e-5)
    if name == "adafactor":
        return torch.optim.Adafactor(parameters, 1e-5)
    return torch.optim.AdamW(parameters, 1e-5, fused=name == "adamw-fused" or None)


def run_config(case, config):
    model = load(case, config)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    batch = batch_for(case, config.architectures[0])
    if case.generate:
        mask = {"attention_mask": torch.ones_like(batch["input_ids"])} if "input_ids" in batch else {}
        model.generate(**batch, **mask, min_new_tokens=case.generate, max_new_tokens=case.generate)
    elif case.mode == "infer":
        with torch.inference_mode():
            for _ in range(3):
                model(**batch)
    else:
        optimizer = optimizer_for(case.optimizer, [each for each in model.parameters() if each.requires_grad])
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16, case.precision == "amp-bf16" and case.parallel != "fsdp"):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def measure(job):
    index, command, traces = job
    case, arguments = parse(command)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if traces:
        torch.cuda.memory._record_memory_history(context=None, max_entries=400_000)
    if case.devices:
        join_a_fake_group(case.devices)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(None):
            if case.model.endswith(".py"):
                sys.argv = [case.model, *arguments]
                runpy.run_path(str(HERE / case.model), run_name="__main__")
            else:
                run_config(case, config_of(case.model))
    except Exception as error:
        return {"command": command, "error": repr(error)[:400]}
    if traces:
        with gzip.open(traces / f"{index}.csv.gz", "wt", compresslevel=3) as out:
            events = torch.cuda.memory._snapshot()["device_traces"][0]
            out.writelines(f"{e['action']},{e.get('addr')},{e['size']},{e['stream']}\n" for e in events)
    pynvml.nvmlInit()
    users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    context = next(user.usedGpuMemory for user in users if user.pid == os.getpid()) - torch.cuda.memory_reserved()
    reserved, retries = torch.cuda.max_memory_reserved(), torch.cuda.memory_stats()["num_alloc_retries"]
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": reserved, "process": reserved + context}
    return {"command": command, **peaks, "retries": retries}


def save_the_pretrained_model(folder):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(PRETRAINED), dtype=torch.bfloat16)
    model.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--traces", type=Path, help="a folder for every allocation and free")
    parser.add_argument("--workers", type=int, default=8)
    options = parser.parse_args()
    for architecture, _ in MODELS.values():
        getattr(transformers, architecture)  # imported once, before the forks
    pool = multiprocessing.get_context("fork").Pool
    with tempfile.TemporaryDirectory() as folder, options.out.open("w") as out:
        os.environ["MODEL"] = folder
        with pool(options.workers, maxtasksperchild=1) as workers:
            workers.apply_async(save_the_pretrained_model, (folder,))  # the scripts, which read it, come last
            jobs = [(index, command, options.traces) for index, command in enumerate(COMMANDS)]
            for result in workers.imap_unordered(measure, jobs):
                print(json.dumps(result), file=out, flush=True)


if __name__ == "__main__":
    main()
