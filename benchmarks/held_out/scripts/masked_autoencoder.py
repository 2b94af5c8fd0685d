"""A masked autoencoder under bf16 autocast, with gradient accumulation."""

import torch
from options import args, device
from timm.models.vision_transformer import Block
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.narrow, self.predict = nn.Linear(768, 512), nn.Linear(512, 256), nn.Linear(256, 768)
        self.encoder = nn.Sequential(*(Block(512, 8, drop_path=0.1) for _ in range(6)))
        self.decoder = nn.Sequential(*(Block(256, 8) for _ in range(3)))
        self.blank = nn.Parameter(torch.zeros(1, 1, 256))

    def forward(self, images):
        patches = nn.functional.unfold(images, 16, stride=16).transpose(1, 2)
        order = torch.rand(len(images), 196, device=images.device).argsort(1)
        shown = self.embed(patches).gather(1, order[:, :49, None].expand(-1, -1, 512))
        tokens = torch.cat([self.narrow(self.encoder(shown)), self.blank.repeat(len(images), 147, 1)], 1)
        tokens = tokens.gather(1, order.argsort(1)[..., None].repeat(1, 1, 256))
        target = (patches - patches.mean(-1, keepdim=True)) / (patches.var(-1, keepdim=True) + 1e-6) ** 0.5
        return ((self.predict(self.decoder(tokens)) - target).square().mean(-1) * (order.argsort(1) >= 49)).mean()


model = Autoencoder().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95))
for step in range(args.steps):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(torch.rand(args.batch_size, 3, 224, 224, device=device)) / 4
    loss.backward()
    if (step + 1) % 4 == 0:
        optimizer.step()
        optimizer.zero_grad()
