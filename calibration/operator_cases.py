"""Small programs, each around one operator, whose allocations are recorded on a GPU and compared with the trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

IMAGE, VOLUME, TOKENS, ROWS, HEADS = (6, 40, 58, 62), (3, 24, 10, 22, 26), (12, 330, 192), (1400, 520), (5, 6, 210, 64)


def weight(*shape: int) -> Tensor:
    return torch.ones(shape, device="cuda", requires_grad=True)


def other(x: Tensor) -> Tensor:
    return torch.full_like(x, 0.5, requires_grad=False)


def ids(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device="cuda")


def flags(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cuda")


def layer(kind: type[nn.Module], *args: Any, training: bool = True, **kwargs: Any) -> Callable[..., Any]:
    return lambda *inputs, **named: kind(*args, **kwargs).cuda().train(training)(*inputs, **named)


def written(x: Tensor, index: Any, value: Any) -> Tensor:
    x = x.clone()
    x[index] = value
    return x


def packed(x: Tensor) -> Tensor:
    lengths = torch.arange(x.shape[0]) * 20 + 30
    sequences = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(nn.LSTM, 192, 260, 2, bidirectional=True)(sequences)[0], batch_first=True)[0]


def ctc(x: Tensor, dtype: torch.dtype, device: str) -> Tensor:
    lengths = [torch.full((330,), length, dtype=dtype) for length in (12, 4)]
    return F.ctc_loss(x.float().log_softmax(2), torch.arange(1320, dtype=dtype, device=device) % 9 + 1, *lengths)


def encoder(x: Tensor, mask: Tensor | None = None, padding: Tensor | None = None, **options: Any) -> Tensor:
    block = nn.TransformerEncoderLayer(192, 6, 700, batch_first=True, **options)
    return layer(nn.TransformerEncoder, block, 2, training=x.requires_grad)(x, mask, padding)


def self_attention(x: Tensor, heads: int = 6, **options: Any) -> Any:
    return layer(nn.MultiheadAttention, 192, heads, batch_first=True, training=x.requires_grad)(x, x, x, **options)


def optimized(x: Tensor, kind: type[torch.optim.Optimizer], clip: bool = False, **options: Any) -> None:
    parameters = [nn.Parameter(other(x).float()), weight(700), weight(300, 900)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    if clip:
        nn.utils.clip_grad_norm_(parameters, 1.0)
    kind(parameters, lr=0.1, **options).step()


def penalty(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.autograd.grad(function(x).square().sum(), x, create_graph=True)[0]


def only_with(backend: str, x: Tensor, **options: Any) -> Tensor:
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        return F.scaled_dot_product_attention(x, x, x, **options)


def resize(mode: str, scale: float = 2, **options: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: F.interpolate(x, scale_factor=scale, mode=mode, **options)


sdpa = F.scaled_dot_product_attention

PROGRAMS: dict[tuple[int, ...], dict[str, Callable[[Tensor], Any]]] = {
    IMAGE: {
        "conv": layer(nn.Conv2d, 40, 64, 3, padding=1),
        "conv_same": layer(nn.Conv2d, 40, 64, 4, padding="same"),
        "conv_depthwise": layer(nn.Conv2d, 40, 40, 3, groups=40),
        "conv_transposed": layer(nn.ConvTranspose2d, 40, 16, 4, 2),
        "conv_frozen": lambda x: F.conv2d(x, weight(64, 40, 1, 1).detach()),
        "conv_last_weight": lambda x: F.conv2d(x, weight(64, 3, 3, 40).permute(0, 3, 1, 2)),
        "conv_twice": lambda x: penalty(x, layer(nn.Conv2d, 40, 64, 3)),
        "batch_norm": layer(nn.BatchNorm2d, 40),
        "batch_norm_eval": layer(nn.BatchNorm2d, 40, training=False),
        "batch_norm_plain": layer(nn.BatchNorm2d, 40, affine=False),
        "batch_norm_frozen": lambda x: nn.BatchNorm2d(40).cuda().eval().requires_grad_(False)(x),
        "standardized": lambda x: F.batch_norm(x.reshape(1, 6, -1), None, None, weight(6), training=True),
        "instance_norm": layer(nn.InstanceNorm2d, 40),
        "instance_norm_affine": layer(nn.InstanceNorm2d, 40, affine=True),
        "group_norm": layer(nn.GroupNorm, 8, 40),
        "local_response_norm": layer(nn.LocalResponseNorm, 5),
        "max_pool": lambda x: F.max_pool2d(x, 3, 2),
        "avg_pool": lambda x: F.avg_pool2d(x, 2),
        "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 7),
        "global_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 1),
        "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 7),
        "max_unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        "nearest": resize("nearest"),
        "nearest_exact": resize("nearest-exact"),
        "bilinear": resize("bilinear"),
        "bilinear_same": resize("bilinear", 1),
        "bilinear_few": lambda x: resize("bilinear")(x[:, :3] * 2),
        "bicubic": resize("bicubic"),
        "antialiased": resize("bilinear", 0.5, antialias=True),
        "pad_constant": lambda x: F.pad(x, (1, 2, 3, 4)),
        "pad_reflect": lambda x: F.pad(x, (1, 2, 3, 4), "reflect"),
        "pad_replicate": lambda x: F.pad(x, (1, 2, 3, 4), "replicate"),
        "pad_circular": lambda x: F.pad(x, (1, 2, 3, 4), "circular"),
        "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
        "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
        "channel_shuffle": lambda x: F.channel_shuffle(x, 4),
        "unfold": lambda x: F.unfold(x, 3),
        "fold": lambda x: F.fold(x.flatten(2), (59, 63), 2),
        "windows": lambda x: x.unfold(2, 4, 2) * 2,
        "grid_sample": lambda x: F.grid_sample(x, weight(6, 30, 34, 2), align_corners=False),
        "grid_sample_corners": lambda x: F.grid_sample(
            x, F.affine_grid(weight(6, 2, 3), x.shape, True), align_corners=True
        ),
        "roll": lambda x: x.roll((3, 3), (1, 2)),
        "roll_one": lambda x: x.roll(3, 2),
        "flip": lambda x: x.flip(3),
        "cat": lambda x: torch.cat([x, other(x)], 1),
        "cat_mixed": lambda x: torch.cat([x, weight(6, 3, 58, 62)], 1),
        "stack": lambda x: torch.stack([x, x], -1),
        "repeat": lambda x: x.repeat(2, 1, 1, 2),
        "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
        "chunk": lambda x: torch.mul(*x.chunk(2, 1)),
        "unbind": lambda x: sum(x.unbind(0)),
        "dropout": lambda x: F.dropout(x, 0.1),
        "dropout2d": lambda x: F.dropout2d(x, 0.1),
        "prelu": layer(nn.PReLU, 40),
        "glu": lambda x: F.glu(x, 1),
        "softmax_channels": lambda x: x.softmax(1),
        "cross_entropy_2d": lambda x: F.cross_entropy(x, ids(40, 6, 58, 62)),
        "cross_entropy_2d_each": lambda x: F.cross_entropy(x, ids(40, 6, 58, 62), reduction="none"),
        "mean_pixels": lambda x: x.mean((2, 3)),
        "mean_channels": lambda x: x.mean(1, keepdim=True),
        "var": lambda x: x.var((0, 2, 3)),
        "var_mean": lambda x: torch.var_mean(x, (1, 2, 3)),
        "norm_pixels": lambda x: x.norm(2, (2, 3)),
        "argmax": lambda x: x.argmax(1),
        "rfft2": lambda x: torch.fft.irfft2(torch.fft.rfft2(x.float()) * 2),
        "fft2": lambda x: torch.fft.fft2(x.float()).real,
    },
    VOLUME: {
        "conv3d": layer(nn.Conv3d, 24, 32, 3),
        "conv3d_depthwise": layer(nn.Conv3d, 24, 24, 3, groups=24),
        "conv3d_transposed": layer(nn.ConvTranspose3d, 24, 8, 2, 2),
        "batch_norm3d": layer(nn.BatchNorm3d, 24),
        "max_pool3d": lambda x: F.max_pool3d(x, 2),
        "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
        "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 3),
        "adaptive_max_pool3d": lambda x: F.adaptive_max_pool3d(x, 3),
        "nearest3d": resize("nearest"),
        "trilinear": resize("trilinear"),
        "pad_replicate3d": lambda x: F.pad(x, (1,) * 6, "replicate"),
    },
    TOKENS: {
        "linear": layer(nn.Linear, 192, 300),
        "linear_frozen": lambda x: F.linear(x, weight(300, 192).detach(), weight(300).detach()),
        "linear_to_one": layer(nn.Linear, 192, 1),
        "linear_twice": lambda x: penalty(x, lambda x: layer(nn.Linear, 192, 300)(x).tanh()),
        "bilinear_form": lambda x: F.bilinear(x[0], x[1], weight(7, 192, 192)),
        "weight_norm": lambda x: nn.utils.parametrizations.weight_norm(nn.Conv1d(330, 64, 3)).cuda()(x),
        "spectral_norm": lambda x: nn.utils.spectral_norm(nn.Linear(192, 300)).cuda()(x),
        "bmm": lambda x: x @ x.mT,
        "baddbmm": lambda x: torch.baddbmm(weight(12, 1, 330), x, x.mT),
        "matrix_vector": lambda x: x @ weight(192),
        "left_matrix": lambda x: weight(70, 330) @ x,
        "einsum": lambda x: torch.einsum("bld,hd->bhl", x, weight(9, 192)),
        "cdist": lambda x: torch.cdist(x, other(x)),
        "conv1d": layer(nn.Conv1d, 330, 64, 3),
        "conv1d_depthwise": layer(nn.Conv1d, 330, 330, 5, groups=330),
        "conv1d_transposed": layer(nn.ConvTranspose1d, 330, 64, 4, 2),
        "batch_norm1d": layer(nn.BatchNorm1d, 330),
        "max_pool1d": lambda x: F.max_pool1d(x, 2),
        "avg_pool1d": lambda x: F.avg_pool1d(x, 2),
        "linear_resize": resize("linear"),
        "nearest1d": resize("nearest"),
        "pad_reflect1d": lambda x: F.pad(x, (3, 3), "reflect"),
        "layer_norm": layer(nn.LayerNorm, 192),
        "layer_norm_many": lambda x: layer(nn.LayerNorm, 8)(x.unflatten(2, (24, 8))),
        "rms_norm": layer(nn.RMSNorm, 192),
        "rms_norm_many": lambda x: F.rms_norm(x.unflatten(2, (24, 8)), (8,), weight(8).to(x.dtype)),
        "normalize": lambda x: F.normalize(x, dim=-1),
        "cosine_similarity": lambda x: F.cosine_similarity(x, other(x), -1),
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "logcumsumexp": lambda x: x.logcumsumexp(-1),
        "gumbel_softmax": lambda x: F.gumbel_softmax(x, hard=True),
        "activations": lambda x: F.mish(F.hardswish(F.silu(F.gelu(F.leaky_relu(F.elu(x)))))),
        "more_activations": lambda x: F.relu6(F.softplus(F.hardsigmoid(x))).erf().abs().sqrt().clamp(0, 1),
        "log_sigmoid": F.logsigmoid,
        "where": lambda x: torch.where(x > 0, x, 0.0).masked_fill(flags(192), 0),
        "maximum": lambda x: torch.maximum(x, other(x)).lerp(x, 0.5),
        "division": lambda x: x / weight(192) + x.pow(weight(1)),
        "nan_to_num": lambda x: x.nan_to_num().tril(),
        "cumsum": lambda x: x.cumsum(1),
        "cumprod": lambda x: x.detach().cumprod(-1),
        "sum_all": lambda x: x.sum(),
        "sum_rows": lambda x: x.sum((0, 1)),
        "count": lambda x: (x > 0).sum() + (x > 0).any() + (x > 0).all(-1).count_nonzero(),
        "max_all": lambda x: x.max(),
        "max_axis": lambda x: x.max(1),
        "amax": lambda x: x.amax((0, 1)),
        "std": lambda x: x.std(-1),
        "norm_all": lambda x: x.norm(),
        "median": lambda x: x.median(-1),
        "sort": lambda x: x.sort(-1),
        "sort_middle": lambda x: x.sort(1),
        "topk": lambda x: x.topk(8),
        "gather": lambda x: x.gather(2, ids(192, 12, 330, 1)),
        "scatter": lambda x: x.scatter(2, ids(192, 12, 330, 9), 1.0).scatter_add(1, ids(330, *TOKENS), x),
        "scatter_max": lambda x: other(x).scatter_reduce(1, ids(330, *TOKENS), x, "amax"),
        "index_select": lambda x: x.index_select(1, ids(330, 500)),
        "index_add": lambda x: other(x).index_add(1, ids(330, 330), x),
        "index_middle": lambda x: x[:, ids(330, 500)],
        "index_pairs": lambda x: x[ids(12, 12, 1), ids(330, 12, 400)],
        "index_write": lambda x: written(x, (slice(None), ids(330, 50)), 0.0),
        "slice_write": lambda x: written(x, (slice(None), slice(9)), x[:, 9:18]),
        "masked_scatter": lambda x: x.masked_scatter(flags(12, 330, 1), other(x)),
        "one_hot": lambda x: F.one_hot(ids(192, 12, 330), 192) * x,
        "lstm": lambda x: layer(nn.LSTM, 192, 260, 2, batch_first=True)(x)[0],
        "lstm_last": lambda x: layer(nn.LSTM, 192, 100)(x)[1][0],
        "lstm_projected": lambda x: layer(nn.LSTM, 192, 400, 2, proj_size=96)(x)[0],
        "lstm_packed": packed,
        "gru": lambda x: layer(nn.GRU, 192, 260, bidirectional=True)(x)[0],
        "rnn": lambda x: layer(nn.RNN, 192, 260, bias=False)(x)[0],
        "ctc": lambda x: ctc(x, torch.int64, "cuda"),
        "ctc_cudnn": lambda x: ctc(x, torch.int32, "cpu"),
        "self_attention": self_attention,
        "self_attention_lean": lambda x: self_attention(x, need_weights=False),
        "self_attention_masked": lambda x: self_attention(x, need_weights=False, key_padding_mask=~flags(12, 330)),
        "encoder": encoder,
        "encoder_norm_first": lambda x: encoder(x, norm_first=True, activation="gelu"),
        "encoder_masked": lambda x: encoder(x, mask=~flags(330, 330).tril()),
        "encoder_padded": lambda x: encoder(x, padding=~flags(12, 330)),
        "attention_rank3": lambda x: sdpa(x, x, x),
        "rfft": lambda x: torch.fft.irfft(torch.fft.rfft(x.float(), 512, 1), dim=1),
        "stft": lambda x: torch.stft(
            x.float().flatten(1), 400, 160, window=weight(400).detach(), return_complex=True
        ).abs(),
        "rotary": lambda x: torch.view_as_real(
            torch.view_as_complex(x.float().reshape(12, 330, 96, 2).contiguous()) * 1j
        ),
    },
    ROWS: {
        "mm": lambda x: x.t() @ x,
        "lstm_cell": layer(nn.LSTMCell, 520, 90),
        "gru_cell": layer(nn.GRUCell, 520, 90),
        "rnn_cell": layer(nn.RNNCell, 520, 90),
        "batch_norm_rows": layer(nn.BatchNorm1d, 520),
        "embedding_few": lambda x: F.embedding(ids(1400, 30, 50), x),
        "embedding": lambda x: F.embedding(ids(1400, 30, 150), x),
        "embedding_many": lambda x: F.embedding(ids(1400, 300, 210), x),
        "embedding_bag": lambda x: F.embedding_bag(ids(1400, 300, 21), x),
        "index_rows": lambda x: x[ids(1400, 9000)],
        "index_few": lambda x: x[ids(1400, 70, 10)],
        "index_accumulate": lambda x: x.index_put((ids(1400, 1400),), x, accumulate=True),
        "cross_entropy": lambda x: F.cross_entropy(x, ids(520, 1400)),
        "cross_entropy_smoothed": lambda x: F.cross_entropy(x, ids(520, 1400), label_smoothing=0.1),
        "cross_entropy_soft": lambda x: F.cross_entropy(x, other(x)),
        "mse": lambda x: F.mse_loss(x, other(x)),
        "l1": lambda x: F.l1_loss(x, other(x)),
        "smooth_l1": lambda x: F.smooth_l1_loss(x, other(x)),
        "huber": lambda x: F.huber_loss(x, other(x)),
        "bce": lambda x: F.binary_cross_entropy(x.sigmoid(), other(x)),
        "bce_logits": lambda x: F.binary_cross_entropy_with_logits(x, other(x)),
        "bce_logits_each": lambda x: F.binary_cross_entropy_with_logits(
            x, other(x), pos_weight=x[0].detach(), reduction="none"
        ),
        "kl_div": lambda x: F.kl_div(x, other(x), reduction="batchmean"),
        "triplet": lambda x: F.triplet_margin_loss(x, other(x), other(x)),
        "sort_long": lambda x: x.reshape(14, -1).sort(descending=True),
        "sort_medium": lambda x: x.reshape(140, -1).sort(),
        "sort_all": lambda x: x.flatten().sort(),
        "topk_long": lambda x: x.reshape(14, -1).topk(50),
        "topk_many": lambda x: x.flatten().topk(6000),
        "cumsum_all": lambda x: x.flatten().cumsum(0),
        "multinomial": lambda x: torch.multinomial(other(x), 1),
        "multinomial_replacing": lambda x: torch.multinomial(other(x), 5, True),
        "randperm": lambda x: torch.randperm(90000, device="cuda"),
        "isin": lambda x: torch.isin(ids(99, 90000), ids(99, 3)),
        "unique": lambda x: torch.arange(90000, device="cuda").unique(return_inverse=True),
        "nonzero": lambda x: flags(1400, 520).nonzero(),
        "masked_rows": lambda x: x[flags(1400)],
        "masked_select": lambda x: x.masked_select(flags(1400, 520)),
        "upload": lambda x: (
            x.detach().clone().copy_(torch.ones(520, 1400).t()) + torch.ones(520).to(x.device, torch.float16)
        ),
        "download": lambda x: x.detach().cpu(),
        "inverse": lambda x: torch.linalg.inv_ex(x[:520].float())[0],
        "svd": lambda x: torch.linalg.svdvals(x[:90].float()),
        "adam_clipped": lambda x: optimized(x, torch.optim.Adam, clip=True, weight_decay=0.1),
        "adamw_fused": lambda x: optimized(x, torch.optim.AdamW, fused=True),
        "sgd": lambda x: optimized(x, torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        "adafactor": lambda x: optimized(x, torch.optim.Adafactor),
    },
    HEADS: {
        "attention": lambda x: sdpa(x, x, x, is_causal=True),
        "attention_masked": lambda x: sdpa(x, x, x, flags(5, 1, 210, 210), 0.1),
        "attention_biased": lambda x: sdpa(x, x, x, weight(1, 6, 210, 210)),
        "attention_grouped": lambda x: sdpa(x, x[:, :2], x[:, 2:4], enable_gqa=True),
        "attention_broadcast": lambda x: sdpa(x, x[:, :1], x[:, :1], dropout_p=0.1),
        "attention_narrow_values": lambda x: sdpa(x, x, x[..., :32]),
        "attention_wide_values": lambda x: sdpa(x[..., :16], x[..., :16], x),
        "attention_odd_heads": lambda x: sdpa(*[x[..., :26] * 2] * 3),
        "attention_one_query": lambda x: sdpa(x[:, :, :1], x, x),
        "attention_one_query_grouped": lambda x: sdpa(x[:, :, :1], x[:, :2], x[:, 2:4], enable_gqa=True),
        "attention_flash": lambda x: only_with("FLASH_ATTENTION", x.half(), dropout_p=0.1),
        "attention_efficient": lambda x: only_with("EFFICIENT_ATTENTION", x),
        "attention_written_out": lambda x: (x @ x.mT).softmax(-1) @ x,
    },
}
