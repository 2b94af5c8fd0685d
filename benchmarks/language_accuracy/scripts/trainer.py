"""Trains with transformers' Trainer under torchrun: with DDP, or with FSDP given --fsdp."""

import os
import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

sharding = {"fsdp": "full_shard auto_wrap"} if "--fsdp" in sys.argv else {"ddp_find_unused_parameters": False}
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, max_steps=4, bf16=True, save_strategy="no", report_to=[], **sharding
)
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype=torch.float32)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(5, 20000, (64, 512))]
Trainer(model, arguments, train_dataset=texts).train()
