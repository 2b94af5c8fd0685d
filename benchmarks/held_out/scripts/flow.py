"""A normalizing flow with invertible 1x1 convolutions and affine couplings, which then draws samples."""

import torch
from options import args, device
from torch import nn
from torch.nn import functional as F


class Step(nn.Module):
    def __init__(self, channels=12, width=384):
        super().__init__()
        self.mix = nn.Parameter(torch.linalg.qr(torch.randn(channels, channels))[0].contiguous())
        hidden = nn.Conv2d(channels // 2, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 1), nn.ReLU()
        self.coupling = nn.Sequential(*hidden, nn.Conv2d(width, channels, 3, padding=1))

    def forward(self, x):
        kept, changed = F.conv2d(x, self.mix[..., None, None]).chunk(2, 1)
        scale, shift = self.coupling(kept).chunk(2, 1)
        volume = torch.slogdet(self.mix)[1] * x[0, 0].numel() + scale.tanh().sum((1, 2, 3))
        return torch.cat([kept, changed * scale.tanh().exp() + shift], 1), volume

    def inverse(self, y):
        kept, changed = y.chunk(2, 1)
        scale, shift = self.coupling(kept).chunk(2, 1)
        x = torch.cat([kept, (changed - shift) / scale.tanh().exp()], 1)
        return F.conv2d(x, self.mix.inverse()[..., None, None])


steps = nn.ModuleList(Step() for _ in range(8)).to(device)
optimizer = torch.optim.Adamax(steps.parameters(), 1e-4)
for iteration in range(1, args.steps + 1):
    z, volume = F.pixel_unshuffle(torch.rand(args.batch_size, 3, 64, 64, device=device), 2), 0
    for step in steps:
        z, change = step(z)
        volume = volume + change
    optimizer.zero_grad()
    (z.square().sum((1, 2, 3)) / 2 - volume).mean().backward()
    optimizer.step()
    if iteration % 12 == 0:
        with torch.no_grad():
            sample = torch.randn(64, 12, 32, 32, device=device)
            for step in reversed(steps):
                sample = step.inverse(sample)
