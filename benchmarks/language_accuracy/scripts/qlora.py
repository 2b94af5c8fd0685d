"""Fine-tunes a pretrained model with LoRA, on weights of 4, 8 or 16 bits."""

import argparse
import os

import bitsandbytes
import peft
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

parser = argparse.ArgumentParser()
parser.add_argument("--bits", type=int, default=4)
bits = parser.parse_args().bits
schemes = {4: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)}
schemes[8] = BitsAndBytesConfig(load_in_8bit=True)
scheme = schemes.get(bits)
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], quantization_config=scheme, device_map="auto")
if scheme:
    model = peft.prepare_model_for_kbit_training(model)
targets = ["q_proj", "v_proj", "down_proj"]
model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=targets, lora_dropout=0.05)).train()
optimizer = bitsandbytes.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad], lr=1e-4)
for _ in range(4):
    tokens = torch.randint(5, 20000, (4, 512)).to(model.device)
    with torch.autocast("cuda", torch.bfloat16):
        output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
