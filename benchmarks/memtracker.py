"""The peer for the speed benchmark: one AdamW step of ResNet-50 under PyTorch's MemTracker, on fake tensors."""

import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

with FakeTensorMode():
    model = torchvision.models.resnet50()
    optimizer = torch.optim.AdamW(model.parameters())
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        model(torch.empty(32, 3, 224, 224)).sum().backward()
        optimizer.step()
    tracker.display_snapshot("peak", units="MiB")
