"""Trains Mask R-CNN for three steps, and prints its peaks. Arguments: the batch, and the objects in an image."""

import json
import sys

import torch
import torchvision

batch, objects = map(int, sys.argv[1:3])
torch.manual_seed(0)
model = torchvision.models.get_model("maskrcnn_resnet50_fpn", weights_backbone=None, num_classes=91).cuda().train()
optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
for _ in range(3):
    images = [torch.rand(3, 480, 640).cuda() for _ in range(batch)]
    targets = [
        {
            "boxes": torch.cat([c, c + 30 + torch.rand(objects, 2) * 140], 1).cuda(),
            "labels": torch.randint(1, 91, (objects,)).cuda(),
            "masks": torch.ones(objects, 480, 640, dtype=torch.uint8).cuda(),
        }
        for c in torch.rand(batch, objects, 2) * 300
    ]
    loss = sum(model(images, targets).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
print(json.dumps({"batch": batch, "objects": objects, **peaks, "torch": torch.__version__}))
