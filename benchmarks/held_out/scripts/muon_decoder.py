"""A decoder with checkpointed blocks, trained by Muon and AdamW on sequences that grow longer."""

import torch
from options import args, device
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = (512, 1536), (512, 512), (512, 2048), (2048, 512)
        self.qkv, self.out, self.up, self.down = (nn.Linear(*each, bias=False) for each in sizes)

    def forward(self, x):
        q, k, v = self.qkv(F.rms_norm(x, (512,))).unflatten(-1, (3, 4, 128)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.up(F.rms_norm(x, (512,))).relu().square())


words, blocks = nn.Embedding(16384, 512).to(device), nn.ModuleList(Block() for _ in range(6)).to(device)
optimizers = torch.optim.Muon(blocks.parameters()), torch.optim.AdamW(words.parameters(), fused=True)
for step in range(args.steps):
    tokens = torch.randint(16384, (args.batch_size, 256 * (1 + 3 * step // args.steps) + 1)).to(device)
    with torch.autocast("cuda", torch.bfloat16):
        x = words(tokens[:, :-1])
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        logits = 30 * torch.tanh(F.linear(x, words.weight).float() / 30)
    F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
