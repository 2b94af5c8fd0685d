"""A physics-informed network with second derivatives, trained by Adam and then by L-BFGS."""

import torch
from options import args, device
from torch import nn

hidden = (part for _ in range(5) for part in (nn.Linear(128, 128), nn.Tanh()))
model = nn.Sequential(nn.Linear(2, 128), nn.Tanh(), *hidden, nn.Linear(128, 1)).to(device)
points = torch.rand(args.batch_size * 1000, 2, device=device, requires_grad=True)


def derivative(values):
    return torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)[0]


def closure():
    model.zero_grad()
    u = model(points)[:, 0]
    by_time, by_place = derivative(u).unbind(1)
    loss = (by_time + u * by_place - 0.01 * derivative(by_place)[:, 1] - 1).square().mean()
    loss.backward()
    return loss


adam = torch.optim.Adam(model.parameters(), 1e-4)
for _ in range(args.steps):
    adam.step(closure)
torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=15, history_size=10).step(closure)
