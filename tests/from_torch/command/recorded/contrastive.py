"""Contrastive learning on a list of batches, then nearest neighbours over features that are kept on the GPU."""

import torch
from torch import nn
from torch.nn import functional as F


def stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True))


def nt_xent(first, second):
    both = F.normalize(torch.cat([first, second]), dim=1)
    scores = (both @ both.T / 0.1).masked_fill(torch.eye(len(both), dtype=torch.bool, device=both.device), -1e4)
    return F.cross_entropy(scores, torch.arange(len(both), device=both.device).roll(len(first)))


def main():
    device = torch.device("cuda")
    encoder = nn.Sequential(stage(3, 64), stage(64, 128), stage(128, 256), nn.Flatten()).to(device)
    projector = nn.Sequential(nn.Linear(4096, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 128)).to(device)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *projector.parameters()])
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    batches = [torch.randn(256, 3, 32, 32)] * 300
    batches[170] = torch.randn(384, 3, 32, 32)
    for images in batches:
        images = images.to(device)
        with torch.autocast("cuda"):
            loss = nt_xent(
                projector(encoder(images)), projector(encoder(images.flip(3) + 0.1 * torch.randn_like(images)))
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    encoder.eval()
    bank = []
    with torch.no_grad():
        for index in range(160):
            bank.append(F.normalize(encoder(batches[index].to(device))))
        scores = bank[0] @ bank[-1].T
    print(scores.topk(5).indices[0].tolist())


if __name__ == "__main__":
    main()
