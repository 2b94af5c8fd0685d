"""Trains a small segmentation network on random images, and validates after each epoch."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--side", type=int, default=256)
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--amp", action="store_true", help="train in mixed precision")
parser.add_argument("--keep-predictions", action="store_true", help="a bug: keep each step's output on the GPU")
args = parser.parse_args()


class Scenes(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.rand(3, args.side, args.side), torch.zeros(args.side, args.side, dtype=torch.long)


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())


model = nn.Sequential(block(3, 64), block(64, 64), block(64, 64), block(64, 64), nn.Conv2d(64, 10, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(enabled=args.amp)
predictions = []

for epoch in range(args.epochs):
    model.train()
    for images, labels in DataLoader(Scenes(50_000), args.batch_size, shuffle=True):
        with torch.autocast("cuda", enabled=args.amp):
            scores = model(images.cuda())
            loss = nn.functional.cross_entropy(scores, labels.cuda())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if args.keep_predictions:
            predictions.append(scores)

    model.eval()
    right = 0
    with torch.no_grad():
        for images, labels in DataLoader(Scenes(5_000), args.batch_size):
            right += (model(images.cuda()).argmax(1) == labels.cuda()).float().mean().item()
    print(f"epoch {epoch}: {right:.1f}")
    torch.save(model.state_dict(), "model.pt")
