"""A GAN with spectral norm, an averaged generator, and an R1 penalty in every eighth step."""

import copy
from itertools import pairwise

import torch
from options import args, device
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.parametrizations import spectral_norm

generator = nn.Sequential(nn.Linear(128, 256 * 64), nn.Unflatten(1, (256, 8, 8)))
critic = nn.Sequential(nn.Conv2d(3, 48, 1))
for wide, narrow in pairwise((256, 192, 96, 48)):
    generator.extend([nn.Upsample(scale_factor=2), nn.Conv2d(wide, narrow, 3, padding=1), nn.BatchNorm2d(narrow)])
    generator.append(nn.SiLU())
for narrow, wide in pairwise((48, 96, 192, 256)):
    critic.extend([spectral_norm(nn.Conv2d(narrow, wide, 3, padding=1)), nn.LeakyReLU(0.2), nn.AvgPool2d(2)])
generator.append(nn.Conv2d(48, 3, 1)).to(device)
critic.extend([nn.Flatten(), nn.Linear(256 * 64, 1)]).to(device)
averaged = copy.deepcopy(generator).requires_grad_(False)
for_generator, for_critic = (torch.optim.Adam(each.parameters(), 1e-4, (0.0, 0.99)) for each in (generator, critic))

for step in range(args.steps):
    real = torch.rand(args.batch_size, 3, 64, 64, device=device).requires_grad_(step % 8 == 7)
    fake = generator(torch.randn(args.batch_size, 128, device=device))
    scores = critic(real)
    loss = softplus(-scores).mean() + softplus(critic(fake.detach())).mean()
    if real.requires_grad:
        loss = loss + torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square().sum((1, 2, 3)).mean()
    for_critic.zero_grad()
    loss.backward()
    for_critic.step()
    for_generator.zero_grad()
    softplus(-critic(fake)).mean().backward()
    for_generator.step()
    for old, new in zip(averaged.parameters(), generator.parameters()):
        old.lerp_(new.detach(), 0.01)
