"""Rounds of training and magnitude pruning, each of which goes back to the first weights."""

import copy

import torch
import torchvision
from options import args, device
from torch.nn.utils import prune

model = torchvision.models.vgg13_bn(num_classes=10)
model.avgpool, model.classifier = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Linear(512, 10)
first = copy.deepcopy(model.to(device))
layers = [(each, "weight") for each in model.modules() if isinstance(each, torch.nn.Conv2d)]
for _ in range(3):
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    for _ in range(args.steps // 3):
        images, labels = torch.randn(args.batch_size, 3, 72, 72), torch.randint(10, (args.batch_size,))
        loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.2)
    for layer, start in zip(model.features, first.features):
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight_orig.data.copy_(start.weight)
