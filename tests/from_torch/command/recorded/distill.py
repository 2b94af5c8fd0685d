"""Distils a ResNet into a MobileNet. The backbone is unfrozen at epoch 5, and the images grow at epoch 8."""

import torch
from torch.nn import functional as F
from torchvision import models

teacher = models.resnet18(num_classes=100).cuda().eval()
student = models.mobilenet_v3_small(num_classes=100).cuda()
student.features.requires_grad_(False)
optimizer = torch.optim.SGD(student.classifier.parameters(), 0.01, momentum=0.9, nesterov=True)
sides, side, history = {8: 224}, 128, []


def batches(count):
    for _ in range(count):
        yield torch.randn(48, 3, 64, 64), torch.randint(100, (48,))


for epoch in range(12):
    if epoch == 5:
        student.features.requires_grad_(True)
        optimizer.add_param_group({"params": student.features.parameters()})
    if epoch in sides:
        side = sides[epoch]
    total = 0.0
    for images, labels in batches(6):
        images, labels = F.interpolate(images.cuda(), size=side, mode="bilinear"), labels.cuda()
        with torch.no_grad():
            soft = teacher(images).div(4).softmax(1)
        logits = student(images)
        loss = F.cross_entropy(logits, labels) + 16 * F.kl_div((logits / 4).log_softmax(1), soft, reduction="batchmean")
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        total += loss.item()
    history.append(total)
print(history)
