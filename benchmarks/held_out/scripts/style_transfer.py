"""Images, not weights, are optimized: Gram matrices of a frozen VGG at two scales."""

import torch
import torchvision
from options import args, device
from torch.nn import functional as F

features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])[:30].to(device).requires_grad_(False)


def grams(x):
    found = []
    for index, layer in enumerate(features):
        x = layer(x)
        if index in (1, 6, 11, 20, 29):
            found.append(x.flatten(2) @ x.flatten(2).mT / x[0].numel())
    return found


images = torch.rand(args.batch_size, 3, 100, 150, device=device)
for size in ((200, 300), (360, 540)):
    wanted = grams(torch.rand(1, 3, *size, device=device))
    images = F.interpolate(images.detach(), size, mode="bicubic").requires_grad_()
    optimizer = torch.optim.Adam([images], 0.02)
    for _ in range(args.steps // 3):
        loss = sum((mine - theirs).square().sum() for mine, theirs in zip(grams(images), wanted))
        optimizer.zero_grad()
        (loss + images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean()).backward()
        optimizer.step()
        images.data.clamp_(0, 1)
