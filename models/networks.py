"""The example networks that torchvision doesn't have."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class DoubleConv(nn.Module):
    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels_in, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.norm1(self.conv1(x)))
        features: Tensor = self.relu(self.norm2(self.conv2(x)))
        return features


class Up(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
        self.merge = DoubleConv(2 * channels, channels)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat([skip, self.enlarge(x)], dim=1))
        return merged


class UNet(nn.Module):
    """Halves the image four times, so its sides must be multiples of 16."""

    def __init__(self, width: int = 64, classes: int = 2) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.stem = DoubleConv(3, width)
        self.pool = nn.MaxPool2d(2)
        self.encoder = nn.ModuleList(DoubleConv(narrow, wide) for narrow, wide in pairwise(widths))
        self.decoder = nn.ModuleList(Up(channels) for channels in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.encoder:
            skips.append(x)
            x = stage(self.pool(x))
        for stage in self.decoder:
            x = stage(x, skips.pop())
        logits: Tensor = self.head(x)
        return logits


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        query, key, value = (
            part.view(batch, length, self.heads, self.width // self.heads).transpose(1, 2)
            for part in self.qkv(x).split(self.width, dim=2)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        projected: Tensor = self.out(mixed.transpose(1, 2).reshape(batch, length, self.width))
        return projected


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x)))
        total: Tensor = x + self.dropout(self.mlp(self.norm2(x)))
        return total


class Transformer(nn.Module):
    """A GPT-like language model for sequences of up to `positions` tokens."""

    def __init__(
        self, vocabulary: int = 8192, positions: int = 8192, width: int = 512, heads: int = 8, depth: int = 8
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


class Shortcut(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        return total


class StyleGenerator(nn.Sequential):
    """Repaints an image: down to a quarter of its side, five residual blocks, and up again."""

    def __init__(self) -> None:
        super().__init__()
        for channels_in, channels, kernel, stride in ((3, 32, 9, 1), (32, 64, 4, 2), (64, 128, 4, 2)):
            self.add_stage(nn.Conv2d(channels_in, channels, kernel, stride, padding=(kernel - 1) // 2))
        self.extend([Shortcut(128) for _ in range(5)])
        for channels in (64, 32):
            self.add_stage(nn.ConvTranspose2d(2 * channels, channels, 4, stride=2, padding=1))
        self.extend([nn.ConvTranspose2d(32, 3, 9, padding=4), nn.Tanh()])

    def add_stage(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        self.extend([conv, nn.ELU(), nn.BatchNorm2d(conv.out_channels)])
