"""A Fourier neural operator, with complex weights, that is rolled out for three time steps."""

import torch
from options import args, device
from torch import nn


class Spectral(nn.Module):
    def __init__(self, width=32, modes=12):
        super().__init__()
        self.modes, self.local = modes, nn.Conv2d(width, width, 1)
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.cfloat) / width**2)

    def forward(self, x):
        spectrum, low = torch.fft.rfft2(x), slice(self.modes)
        kept = torch.zeros_like(spectrum)
        kept[..., low, low] = torch.einsum("bixy,ioxy->boxy", spectrum[..., low, low], self.weight)
        return nn.functional.gelu(torch.fft.irfft2(kept, x.shape[-2:]) + self.local(x))


model = nn.Sequential(nn.Conv2d(10, 32, 1), *(Spectral() for _ in range(4)), nn.Conv2d(32, 1, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
for _ in range(args.steps):
    past, future = torch.randn(args.batch_size, 13, 96, 96, device=device).split(10, 1)
    loss = 0
    for time in range(3):
        frame = model(past)
        loss += (frame - future[:, time : time + 1]).flatten(1).norm(dim=1).mean()
        past = torch.cat([past[:, 1:], frame], 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
