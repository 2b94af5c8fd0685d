"""Stands in for the FP8 and MXFP4 kernels that transformers fetches from the Hub.

Each allocates what the real one does. They follow kernels-community's finegrained-fp8, version 4, and
gpt-oss-triton-kernels, version 1.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.record.recorder import Recorder
from memest.patching.patches import TracePatches
from memest.units import MIB

_L2_FLUSH = 256 * MIB  # Triton's autotuner overwrites this much between its timings
_WIDEST_TILE = 128  # rows; the FP8 kernels are tuned for each power of two up to it
_MIN_COLUMNS_OF_TILE = 128
_COPIES_WHILE_INTERLEAVING = 9


def stand_in_for_fp8_kernels(patches: TracePatches, recorder: Recorder) -> None:
    library = import_module("transformers.integrations.finegrained_fp8")
    product = partial(_fp8_product, set())
    kernels = SimpleNamespace(matmul=product, batched_matmul=product, grouped_matmul=product)
    patches.answer(library, "load_finegrained_fp8_kernel", lambda: kernels)
    if hasattr(library, "is_deepgemm_loadable"):
        patches.answer(library, "is_deepgemm_loadable", lambda *_, **__: False)


def _fp8_product(
    tuned: set[Hashable], x: Tensor, weight: Tensor, scales: Tensor, block_size: Any = None, *_: Any, **__: Any
) -> Tensor:
    """With scales for blocks, the kernel rounds its input as it reads it. With one scale, a copy is made first."""
    rounded = None if block_size else torch.empty_like(x, dtype=torch.float8_e4m3fn)
    result = x.new_empty(*x.shape[:-1], weight.shape[-2])
    rows = x.numel() // x.shape[-1] // (len(weight) if weight.dim() == 3 else 1)
    if (key := (weight.shape, min(rows, _WIDEST_TILE).bit_length())) not in tuned:
        tuned.add(key)
        x.new_empty(_L2_FLUSH, dtype=torch.uint8)
    del rounded
    return result


def stand_in_for_mxfp4_kernels(patches: TracePatches, recorder: Recorder) -> None:
    library = import_module("transformers.integrations.mxfp4")
    kernels = SimpleNamespace(routing=SimpleNamespace(routing=_route))
    patches.add(library, "triton_kernels_hub", kernels)

    def get_kernel(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return kernels if name.endswith("gpt-oss-triton-kernels") else original(name, *args, **kwargs)

    patches.wrap(import_module("transformers.integrations.hub_kernels"), "get_kernel", get_kernel)
    patches.answer(library, "swizzle_mxfp4_convertops", partial(_packed_for_the_card, recorder))
    experts = library.Mxfp4GptOssExperts  # in later releases, forward only calls the other
    patches.answer(
        experts,
        "forward_routed" if hasattr(experts, "forward_routed") else "forward",
        partial(_mxfp4_experts, recorder),
    )


def _packed_for_the_card(recorder: Recorder, blocks: Tensor, scales: Tensor, experts: Any, name: str, *_: Any) -> None:
    """Other cards read the blocks as they are stored. For Hopper their bits are interleaved, in int32.

    Beside the stored blocks, that holds nine times their size at most: a permuted copy, the four parts of each
    word, and the temporaries with which the last is made.
    """
    blocks, scales = blocks.cuda(), scales.cuda()
    if recorder.gpu.capability[0] == 9:
        copies = [torch.empty_like(blocks) for _ in range(_COPIES_WHILE_INTERLEAVING)]
        blocks = copies[-1]
    setattr(experts, name, nn.Parameter(blocks, requires_grad=False))
    experts.register_buffer(f"{name}_scales", scales, persistent=False)


def _route(logits: Tensor, chosen: int) -> tuple[Tensor, Tensor, Tensor]:
    """A weight and two positions for each expert that each token goes to."""
    shape = len(logits), chosen
    return (
        logits.new_empty(shape),
        logits.new_empty(shape, dtype=torch.int32),
        logits.new_empty(shape, dtype=torch.int32),
    )


def _mxfp4_experts(recorder: Recorder, experts: Any, x: Tensor, weights: Tensor, *_: Any, **__: Any) -> Tensor:
    """The first product applies the gate as it writes. The second has a row for each route, and their sums behind."""
    routes = weights.numel()
    biases = [each.float() for each in (experts.gate_up_proj_bias, experts.down_proj_bias)]
    gated = x.new_empty(routes, experts.intermediate_size)
    _partial_sums(recorder, gated, 2 * experts.intermediate_size)
    result = x.new_empty(routes + len(x), experts.hidden_size)
    _partial_sums(recorder, gated, experts.hidden_size)
    del biases
    return result[routes:]


def _partial_sums(recorder: Recorder, rows: Tensor, columns: int) -> None:
    """A product too small to fill the card is split along its inner axis, and each part is kept in fp32."""
    tiles = -(-len(rows) // _WIDEST_TILE) * -(-columns // (2 * _MIN_COLUMNS_OF_TILE))
    if (parts := (recorder.gpu.multiprocessors or 132) // tiles) > 1:
        rows.new_empty(parts, len(rows), columns, dtype=torch.float32)
