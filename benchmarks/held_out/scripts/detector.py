"""torchvision's FCOS on images of many sizes, with an evaluation at the end."""

import random

import torch
import torchvision
from options import args, device

random.seed(0)
model = torchvision.models.detection.fcos_resnet50_fpn(weights_backbone=None, num_classes=20, min_size=320).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)


def sample():
    corners = torch.rand(random.randint(1, 12), 2) * 150
    target = {"boxes": torch.cat([corners, corners + 60], 1), "labels": torch.randint(1, 20, (len(corners),))}
    return torch.rand(3, 240, random.choice((240, 320, 360))).to(device), {k: v.to(device) for k, v in target.items()}


for _ in range(args.steps):
    images, targets = zip(*(sample() for _ in range(args.batch_size)))
    loss = sum(model(list(images), list(targets)).values())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
model.eval()
with torch.no_grad():
    print([len(model([sample()[0]])[0]["boxes"]) for _ in range(3)])
