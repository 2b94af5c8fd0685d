"""Differentially private training, with a gradient for each sample from torch.func."""

import torch
from options import args, device
from torch import nn
from torch.func import functional_call, grad, vmap

model = nn.Sequential()
for before, after in ((3, 64), (64, 128), (128, 256), (256, 256)):
    model.extend([nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.Mish(), nn.AvgPool2d(2)])
model.extend([nn.Flatten(), nn.Linear(1024, 10)]).to(device)
optimizer = torch.optim.NAdam(model.parameters())


def loss_of(weights, image, label):
    return nn.functional.cross_entropy(functional_call(model, weights, image[None]), label[None])


for _ in range(args.steps):
    images = torch.randn(args.batch_size, 3, 32, 32, device=device)
    labels = torch.randint(10, (args.batch_size,), device=device)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients = vmap(grad(loss_of), (None, 0, 0))(weights, images, labels)
    norms = torch.stack([each.flatten(1).norm(dim=1) for each in gradients.values()]).norm(dim=0)
    for name, weight in model.named_parameters():
        weight.grad = torch.einsum("b,b...->...", (1 / norms).clamp(max=1), gradients[name]) + torch.randn_like(weight)
    optimizer.step()
