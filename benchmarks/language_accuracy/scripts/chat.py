"""Samples long answers to a batch of padded prompts."""

import os

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype=torch.float16).to("cuda")
prompts, mask = torch.randint(5, 20000, (32, 40)), torch.ones(32, 40, dtype=torch.int64)
mask[::2, :10] = 0
length = {"min_new_tokens": 300, "max_new_tokens": 300}
answers = model.generate(prompts.cuda(), attention_mask=mask.cuda(), do_sample=True, top_p=0.9, **length)
assert answers.shape == (32, 340)
