"""A denoising U-Net with an average of its weights. Every 50 steps it samples more images than it trains on."""

import copy
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from tqdm import trange


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1))
        self.time, self.skip = nn.Linear(64, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.skip(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
        self.down = nn.ModuleList([Residual(64, 64), Residual(64, 128)])
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)
        self.up = nn.ModuleList([Residual(256, 64), Residual(128, 64)])

    def forward(self, x, step):
        angles = step[:, None] * torch.exp(-torch.arange(32, device=x.device) / 4)
        time, x, skips = torch.cat([angles.sin(), angles.cos()], 1), self.enter(x), []
        for block in self.down:
            skips.append(x := block(x, time))
            x = F.avg_pool2d(x, 2)
        tokens = x.flatten(2).transpose(1, 2)
        x = x + self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1), time)
        return self.leave(x)


class Trainer:
    def __init__(self):
        self.model = UNet().cuda()
        self.average = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 2e-4)
        self.batches = itertools.cycle(DataLoader(TensorDataset(torch.rand(256, 3, 64, 64)), 16, shuffle=True))
        self.kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 100), 0).cuda()
        self.step = 0

    def train(self, steps):
        for _ in trange(steps):
            images = next(self.batches)[0].cuda()
            step, noise = torch.randint(100, (len(images),), device="cuda"), torch.randn_like(images)
            kept = self.kept[step].view(-1, 1, 1, 1)
            loss = F.mse_loss(self.model(kept.sqrt() * images + (1 - kept).sqrt() * noise, step), noise)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                for mean, weight in zip(self.average.parameters(), self.model.parameters()):
                    mean.lerp_(weight, 0.001)
            self.step += 1
            if not self.step % 50:
                torch.save(self.sample(128).cpu(), f"samples-{self.step}.pt")

    @torch.inference_mode()
    def sample(self, count):
        x = torch.randn(count, 3, 64, 64, device="cuda")
        for step in reversed(range(100)):
            x = x - 0.01 * self.average(x, torch.full((count,), step, device="cuda"))
            if step > 0:
                x = x + 0.01 * torch.randn_like(x)
        return x.clamp(0, 1)


Trainer().train(120)
