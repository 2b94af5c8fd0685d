"""A frozen video network gets a new head, and is then unfrozen and fine-tuned with checkpointing."""

import torch
import torchvision
from options import args, device
from torch.utils.checkpoint import checkpoint_sequential

network = torchvision.models.video.r2plus1d_18().to(device)
trunk = torch.nn.Sequential(network.stem, *network.layer1, *network.layer2, *network.layer3, network.avgpool)
head = torch.nn.Linear(256, 51).to(device)
optimizer = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9)
trunk.requires_grad_(False)
for epoch in range(4):
    if epoch == 2:
        optimizer.add_param_group({"params": trunk.requires_grad_().parameters(), "lr": 1e-3})
    for _ in range(args.steps // 8):
        clips = torch.randint(255, (args.batch_size, 12, 96, 96, 3), dtype=torch.uint8).to(device)
        features = checkpoint_sequential(trunk, 3, clips.permute(0, 4, 1, 2, 3) / 255, use_reentrant=False)
        labels = torch.randint(51, (args.batch_size,), device=device)
        torch.nn.functional.cross_entropy(head(features.flatten(1)), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
