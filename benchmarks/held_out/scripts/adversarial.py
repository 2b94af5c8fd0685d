"""Adversarial training: a few steps of projected gradient descent before each update."""

import torch
import torchvision
from options import args, device
from torch.nn.functional import cross_entropy

model = torchvision.models.resnet34(num_classes=100).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)


def attack(images, labels, rounds):
    noise = torch.empty_like(images).uniform_(-0.03, 0.03).requires_grad_()
    for _ in range(rounds):
        (gradient,) = torch.autograd.grad(cross_entropy(model(images + noise), labels), noise)
        noise.data = (noise + 0.01 * gradient.sign()).clamp(-0.03, 0.03)
    return (images + noise).detach()


for _ in range(args.steps // 3):
    images = torch.rand(args.batch_size, 3, 160, 160).to(device)
    labels = torch.randint(100, (args.batch_size,)).to(device)
    model.eval()
    attacked = attack(images, labels, 3)
    model.train()
    optimizer.zero_grad()
    (cross_entropy(model(attacked), labels) + cross_entropy(model(images), labels)).backward()
    optimizer.step()
model.eval()
print((model(attack(images, labels, 10)).argmax(1) == labels).float().mean().item())
