"""A LoRA policy generates answers, and learns from their rewards while it stays near the frozen model."""

import torch
from options import args, device
from peft import LoraConfig, get_peft_model
from transformers import SmolLM3Config, SmolLM3ForCausalLM

sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
config = SmolLM3Config(vocab_size=32000, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
model = SmolLM3ForCausalLM(config).to(device, torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], lora_dropout=0.05))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])


def log_chances(tokens):
    logits = model(tokens).logits[:, 95:-1].float()
    return logits.log_softmax(-1).gather(-1, tokens[:, 96:, None]).squeeze(-1)


for _ in range(args.steps // 6):
    prompts = torch.randint(3, 32000, (args.batch_size, 96), device=device)
    tokens = model.eval().generate(prompts, do_sample=True, top_p=0.9, min_new_tokens=32, max_new_tokens=32)
    rewards = torch.randn(len(tokens), 1, device=device)
    with torch.no_grad(), model.disable_adapter():
        frozen = log_chances(tokens)
    model.train()
    chances = log_chances(tokens)
    (0.04 * ((frozen - chances).exp() - (frozen - chances)) - rewards * chances).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
