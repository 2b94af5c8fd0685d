"""Measures what single operators add outside PyTorch's allocator, for memest/hardware/context.py.

    python -m calibration.operator_contexts > OUT.jsonl

Each case is a fresh process that has already used cuBLAS and cuDNN, in both passes.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial

import pynvml
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.accuracy.forks import run_in_forks
from calibration.context import outside_the_allocator


def attention(x: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*[x.view(1, 16, 256, 64)] * 3, is_causal=True)


def positive(x: Tensor) -> Tensor:
    return x @ x.T + 512 * torch.eye(512, device="cuda")


CASES: dict[str, Callable[[Tensor], Tensor]] = {
    "nothing": lambda x: x * 2,
    "half product": lambda x: F.linear(x.bfloat16(), x.bfloat16(), x[0].bfloat16()),
    "attention": attention,
    "half attention": lambda x: attention(x.bfloat16()),
    "lstm": lambda x: torch.nn.LSTM(512, 512).cuda()(x.view(16, 32, 512))[0],
    "fft": lambda x: torch.fft.rfft2(x).abs(),
    "stft": lambda x: torch.stft(x.view(4, -1), 400, return_complex=True).abs(),
    "cholesky": lambda x: torch.linalg.cholesky(positive(x)),
    "inverse": lambda x: torch.linalg.inv(positive(x)),
    "small inverses": lambda x: torch.linalg.inv(x.view(-1, 4, 4)),
    "solve": lambda x: torch.linalg.solve(positive(x), x),
    "determinant": lambda x: torch.linalg.slogdet(x)[1],
    "qr": lambda x: torch.linalg.qr(x)[0],
    "svd": lambda x: torch.linalg.svdvals(x),
    "eigh": lambda x: torch.linalg.eigvalsh(positive(x)),
    "eig": lambda x: torch.linalg.eigvals(x[:64, :64]).abs(),
    "least squares": lambda x: torch.linalg.lstsq(x.detach(), x.detach())[0] * x,
    "triangular": lambda x: torch.linalg.solve_triangular(positive(x), x, upper=True),
    "sparse product": lambda x: torch.sparse.mm((x.detach() > 2).float().to_sparse(), x),
    "compressed product": lambda x: (x.detach() > 2).float().to_sparse_csr() @ x,
    "sorting": lambda x: x.flatten().sort()[0] + x.topk(5)[0].sum() + x.detach().unique().sum(),
    "ctc": lambda x: F.ctc_loss(x.view(512, 8, 64).log_softmax(2), x[:8, :20].long().abs() + 1, [512] * 8, [20] * 8),
    "sampling": lambda x: x.gather(1, torch.multinomial(x.softmax(1), 4)) * torch.poisson(x[:, :4].abs()),
    "special": lambda x: x.abs().lgamma() + x.abs().digamma() + torch.special.i0e(x) + x.sigmoid().erfinv(),
    "resampling": lambda x: F.grid_sample(F.interpolate(x[None, None], 99, mode="bicubic"), x.view(1, 256, -1, 2)),
    "volume": lambda x: F.conv3d(x.view(1, 8, 32, 32, 32), x[:8, :216].reshape(8, 8, 3, 3, 3)),
    "matrix exponential": lambda x: torch.matrix_exp(x[:64, :64]),
    "double": lambda x: x.double() @ x.double(),
}


def measure(name: str) -> None:
    pynvml.nvmlInit()
    x = torch.randn(512, 512, device="cuda", requires_grad=True)
    images = x.view(64, 64, 8, 8)
    ((x @ x).sum() + F.conv2d(images, images, padding=4).sum()).backward()
    held = [outside_the_allocator()]
    result = CASES[name](x)
    held.append(outside_the_allocator())
    result.sum().backward()
    held.append(outside_the_allocator())
    print(json.dumps({"case": name, "forward": held[1] - held[0], "backward": held[2] - held[1]}), flush=True)


if __name__ == "__main__":
    raise SystemExit(bool(run_in_forks({name: partial(measure, name) for name in CASES}, 14, seconds_each=25)))
