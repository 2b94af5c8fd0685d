"""Tiny networks, with every kind of layer that an export disguises."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.relu(y)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.block = Block()
        self.grow = nn.Sequential(nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4), nn.Hardswish())
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Conv2d(20, 5, 1))

    def forward(self, x):
        skip = self.stem(x)
        low = self.block(F.max_pool2d(skip, 2))
        return self.head(torch.cat([skip, self.grow(low), F.interpolate(low, scale_factor=2, mode="bilinear")], 1))


class Sequences(nn.Module):
    """Causal, grouped and masked attention, then two kinds of RNN."""

    def __init__(self, fused_gqa=True):
        super().__init__()
        self.fused_gqa = fused_gqa  # which the TorchScript exporter doesn't know
        self.embed, self.norm = nn.Embedding(30, 16), nn.LayerNorm(16)
        self.gain, self.first = nn.Parameter(torch.ones(16)), nn.Parameter(torch.zeros(1, 1, 16))
        self.qkv, self.mix = nn.Linear(16, 32), nn.Linear(16, 16)
        self.lstm = nn.LSTM(16, 6, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 10, batch_first=True)

    def forward(self, ids, mask):
        x = self.embed(ids)
        x = torch.cat([self.first.expand(x.shape[0], -1, -1), x[:, 1:]], 1)
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        q, k, v = (part.reshape(x.shape[0], 5, -1, 4).transpose(1, 2) for part in self.qkv(x).split([16, 8, 8], -1))
        if self.fused_gqa:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            y = F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), is_causal=True)
        y = F.scaled_dot_product_attention(y, q, q, attn_mask=mask[:, None, None, :] > 0)
        x = self.norm(x + F.gelu(self.mix(y.transpose(1, 2).flatten(2))))
        return self.gru(self.lstm(x)[0])[0]


def images(batch):
    return (torch.randn(batch, 3, 8, 8),)


def tokens(batch):
    return torch.randint(30, (batch, 5)), (torch.arange(5) < torch.randint(2, 6, (batch, 1))).long()


def trained(module):
    """Distinct weights and statistics, so that no exporter merges them and no norm is the identity."""
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) * 0.3)
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 0.0  # or the trace of a training export would move the statistics
    return module


class Answers(UNet):
    """Returns its output as Hugging Face models do."""

    def forward(self, x0):
        return {"loss": None, "logits": super().forward(x0)}


class Greedy(UNet):
    """Runs out of memory in the backward of its block, in the words of the CUDA allocator."""

    def forward(self, x):
        def refuse(_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has a total capacity")

        y = self.block.conv(self.stem(x))
        y.grad_fn.register_prehook(refuse)
        return y
