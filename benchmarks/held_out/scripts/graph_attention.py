"""Attention over the edges of batched graphs, whose sizes differ from step to step."""

import torch
from options import args, device
from torch import nn
from torch.utils.data import DataLoader


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(256, 768), nn.LayerNorm(256)

    def forward(self, x, edges):
        query, key, value = self.project(x).view(-1, 3, 8, 32).unbind(1)
        weights = ((query[edges[1]] * key[edges[0]]).sum(-1) / 32).exp()
        totals = weights.new_zeros(len(x), 8).index_add(0, edges[1], weights)
        messages = (weights / totals[edges[1]]).unsqueeze(-1) * value[edges[0]]
        return self.norm(x + torch.zeros_like(x).index_add_(0, edges[1], messages.flatten(1)))


def joined(sizes):
    starts = torch.tensor([0, *sizes]).cumsum(0)
    edges = torch.cat([torch.randint(size, (2, 6 * size)) + start for size, start in zip(sizes, starts)], 1)
    return torch.randint(50, (sum(sizes),)), edges, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


atoms, layers, head = nn.Embedding(50, 256), nn.ModuleList(Attention() for _ in range(4)), nn.Linear(256, 1)
optimizer = torch.optim.AdamW(nn.ModuleList([atoms, layers, head]).to(device).parameters())
sizes = torch.randint(20, 300, (args.steps * args.batch_size,)).tolist()
for _ in range(3):
    for batch in DataLoader(sizes, args.batch_size, shuffle=True, collate_fn=joined):
        kinds, edges, graphs = (each.to(device) for each in batch)
        x = atoms(kinds)
        for layer in layers:
            x = layer(x, edges)
        head(x.new_zeros(args.batch_size, 256).index_add(0, graphs, x)).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
