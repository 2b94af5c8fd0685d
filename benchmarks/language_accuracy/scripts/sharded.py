"""Trains a decoder under torchrun, with the first FSDP or with DDP's two ways to save memory."""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.distributed.optim import ZeroRedundancyOptimizer
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--kind", choices=("fsdp1", "zero", "bucket-view"))
kind = parser.parse_args().kind
dist.init_process_group("nccl")
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype=torch.float32, use_cache=False).train()
if kind == "fsdp1":
    blocks = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])})
    precision = fsdp.MixedPrecision(torch.bfloat16, torch.bfloat16)
    model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=blocks, mixed_precision=precision, device_id=rank)
else:
    as_views = kind == "bucket-view"
    model = torch.nn.parallel.DistributedDataParallel(model.to(rank), [rank], gradient_as_bucket_view=as_views)
if kind == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5)
else:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for _ in range(4):
    tokens = torch.randint(5, 20000, (2, 512), device=rank)
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
