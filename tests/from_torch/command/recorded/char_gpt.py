"""A small GPT, trained by `while True` with gradient accumulation, evaluation every 40 steps, and a sample."""

import math
import sys

import torch
from torch import nn
from torch.nn import functional as F

batch_size = int(sys.argv[1]) if len(sys.argv) > 1 else 24
block, width, heads, layers, vocabulary = 256, 384, 6, 3, 8192
max_iters, eval_interval, accumulation = 100, 40, 4
data = torch.randint(vocabulary, (200_000,))
autocast = torch.amp.autocast("cuda", dtype=torch.bfloat16)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x):
        b, t, c = x.shape
        q, k, v = (each.view(b, t, heads, -1).transpose(1, 2) for each in self.qkv(self.norm1(x)).split(c, 2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * self.training, is_causal=True)
        x = x + self.out(y.transpose(1, 2).contiguous().view(b, t, c))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(block, width)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        for each in self.blocks:
            x = each(x)
        logits = self.head(self.norm(x))
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_batch(size):
    starts = torch.randint(len(data) - block - 1, (size,))
    x, y = (torch.stack([data[at + shift : at + shift + block] for at in starts]) for shift in (0, 1))
    return x.pin_memory().to("cuda", non_blocking=True), y.pin_memory().to("cuda", non_blocking=True)


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.zeros(20)
    for k in range(20):
        with autocast:
            _, loss = model(*get_batch(3 * batch_size))
        losses[k] = loss.item()
    model.train()
    return losses.mean()


model = GPT().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
x, y = get_batch(batch_size)
iter_num, best = 0, math.inf
while True:
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1, (iter_num + 1) / 10)
    if iter_num > 0 and iter_num % eval_interval == 0 and (loss_now := estimate_loss()) < best:
        best = loss_now
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "ckpt.pt")
    for _ in range(accumulation):
        with autocast:
            logits, loss = model(x, y)
        x, y = get_batch(batch_size)
        (loss / accumulation).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    iter_num += 1
    if iter_num > max_iters:
        break

model.eval()
ids = torch.zeros((1, 1), dtype=torch.long, device="cuda")
with torch.no_grad():
    for _ in range(20):
        ids = torch.cat((ids, torch.multinomial(model(ids[:, -block:])[0][:, -1].softmax(-1), 1)), 1)
print(ids[0].tolist())
