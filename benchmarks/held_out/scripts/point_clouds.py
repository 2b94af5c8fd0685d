"""Edge convolutions on point clouds, with the nearest neighbours found anew in each layer."""

import torch
from options import args, device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class EdgeConvolution(nn.Sequential):
    def __init__(self, before, after):
        super().__init__(nn.Conv2d(2 * before, after, 1, bias=False), nn.BatchNorm2d(after), nn.LeakyReLU(0.2))

    def forward(self, x):
        nearest = torch.cdist(x, x).topk(20, largest=False).indices
        neighbours = x[torch.arange(len(x), device=x.device)[:, None, None], nearest]
        centres = x.unsqueeze(2).expand_as(neighbours)
        edges = torch.cat([neighbours - centres, centres], -1).permute(0, 3, 1, 2).contiguous()
        return super().forward(edges).max(-1).values.transpose(1, 2)


model = nn.Sequential(EdgeConvolution(3, 64), EdgeConvolution(64, 64), EdgeConvolution(64, 128), nn.Linear(128, 40))
optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9)
data = TensorDataset(torch.randn(5 * args.batch_size, 1024, 3), torch.randint(40, (5 * args.batch_size,)))
for _ in range(args.steps // 8):
    for clouds, labels in DataLoader(data, args.batch_size, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.train()(clouds.to(device)).mean(1), labels.to(device)).backward()
        optimizer.step()
    with torch.no_grad():
        guesses = [model.eval()(clouds.to(device)).mean(1) for clouds, _ in DataLoader(data, 2 * args.batch_size)]
