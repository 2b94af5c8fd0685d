"""Fine-tunes a small GPT-2 with Accelerate, which accumulates 16 batches for each step."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=16)
model = GPT2LMHeadModel(GPT2Config(n_layer=3, n_embd=512, n_head=8, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
train, test = (DataLoader([{"input_ids": row} for row in torch.randint(50_000, (n, 256))], 8) for n in (8 * 80, 8 * 12))
model, optimizer, train, test = accelerator.prepare(model, optimizer, train, test)
for epoch in range(3):
    model.train()
    for batch in train:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch, labels=batch["input_ids"]).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    losses = []
    for batch in test:
        with torch.no_grad():
            outputs = model(**batch, labels=batch["input_ids"])
        losses.append(accelerator.gather_for_metrics(outputs.loss.repeat(8)))
    accelerator.print(epoch, torch.cat(losses).mean().exp().item())
    accelerator.save_state(f"epoch-{epoch}")
accelerator.unwrap_model(model).save_pretrained("final")
