"""A classifier with mixup, channels-last and fp16, whose averaged copy gets new batch-norm statistics at the end."""

import timm
import torch
from options import args, device
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

model = timm.create_model("semnasnet_075", num_classes=50).to(device, memory_format=torch.channels_last)
averaged, scaler = AveragedModel(model), torch.amp.GradScaler(init_scale=16)
optimizer = torch.optim.RMSprop(model.parameters(), 1e-4, momentum=0.9)
data = datasets.FakeData(3 * args.batch_size + 1, (3, 224, 224), 50, transforms.ToTensor())
loader = DataLoader(data, args.batch_size, drop_last=True)
criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
for epoch in range(3):
    for images, labels in loader:
        images, labels = images.to(device, memory_format=torch.channels_last), labels.to(device)
        share, order = torch.rand(()).item(), torch.randperm(len(images), device=device)
        with torch.autocast("cuda", torch.float16):
            scores = model(share * images + (1 - share) * images[order])
            loss = share * criterion(scores, labels) + (1 - share) * criterion(scores, labels[order])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if epoch:
        averaged.update_parameters(model)
update_bn(loader, averaged, device)
