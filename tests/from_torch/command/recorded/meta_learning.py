"""MAML: each step differentiates through five inner updates on each of four tasks."""

import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

layers = [m for a in (3, 64, 64) for m in (nn.Conv2d(a, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(6400, 5)).cuda()
optimizer = torch.optim.Adam(model.parameters())
step = 0
while step < 30:
    total = 0
    for _ in range(4):
        support, query = torch.randn(2, 25, 3, 84, 84).cuda()
        labels, weights = torch.arange(25, device="cuda") % 5, dict(model.named_parameters())
        for _ in range(5):
            loss = F.cross_entropy(functional_call(model, weights, support), labels)
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: weight - 0.01 * slope for (name, weight), slope in zip(weights.items(), slopes)}
        total = total + F.cross_entropy(functional_call(model, weights, query), labels)
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
    step += 1
