"""GPTQ's and AWQ's layers, which transformers takes from gptqmodel. They follow the source of gptqmodel 7.3.

That picks one of several kernels. Marlin's allocate little but their result. The Triton kernels, which can also train,
unpack the whole weight for each product, and so they are what is counted. ExLlamaV2's keep a buffer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.linear_layers import is_conv1d, linear_layers
from memest.notes import deciding
from memest.units import format_size

_WORD = 32  # bits
_EXLLAMA_ROWS = {"gptq": 8 * 2048, "awq": 2048}  # of the fp32 result that its buffer has room for
_OLDEST_FOR_MARLIN = {"gptq": (7, 5), "awq": (8, 0)}
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_VISION = re.compile(r"vis(ion|ual)|audio")


class PackedLinear(nn.Linear):
    """It is a Linear so that peft adapts it, which takes the same memory as with peft's layer for gptqmodel."""

    def __init__(self, inputs: int, outputs: int, bias: Tensor | None, method: str, bits: int, group: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.method = inputs, outputs, method
        groups = -(-inputs // group) if group > 0 else 1
        packed_inputs, packed_outputs = (-(-size * bits // _WORD) for size in (inputs, outputs))
        shapes = {
            "qweight": (packed_inputs, outputs) if method == "gptq" else (inputs, packed_outputs),
            "qzeros": (groups, packed_outputs),
            **({"g_idx": (inputs,)} if method == "gptq" else {}),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.int32, device="meta"))
        self.register_buffer("scales", torch.empty(groups, outputs, dtype=torch.float16, device="meta"))
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self.qweight

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = _PackedProduct.apply(input, self)  # type: ignore[no-untyped-call, unused-ignore]
        return result if self.bias is None else result.add_(self.bias)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        context.layer = layer
        if layer.method == "awq":
            context.save_for_backward(x)
        return (x @ x.new_empty(layer.in_features, layer.out_features)).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), layer = gradients, context.layer
        weight = gradient.new_empty(layer.out_features, layer.in_features)
        if layer.method == "awq" and gradient.dim() == 3:  # it repeats the weight for each sample
            return gradient.bmm(weight.repeat(len(gradient), 1, 1)), None
        return gradient @ weight, None


class PackedQuantizer(HfQuantizer):
    """Takes the place of transformers' quantizers for GPTQ and AWQ, which need gptqmodel and its compiled kernels."""

    is_trainable = True

    def __init__(self, fields: Mapping[str, Any], method: str, recorder: Recorder) -> None:
        settings = _Settings(**{**fields, "quant_method": method})
        super().__init__(settings, pre_quantized=True)  # type: ignore[arg-type]
        self._fields, self._method, self._recorder = fields, method, recorder
        self._bits = int(fields.get("bits") or fields.get("w_bit") or 4)

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self._method == "awq" and dtype == torch.bfloat16 else dtype

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        group = int(self._fields.get("group_size") or self._fields.get("q_group_size") or 128)
        for name, layer in list(self._packed_layers(model)):
            outputs, inputs = layer.weight.shape[:: -1 if is_conv1d(type(layer)) else 1]
            model.set_submodule(name, PackedLinear(inputs, outputs, layer.bias, self._method, self._bits, group))
        self._recorder.assume(
            deciding(
                f"The {self._method.upper()} layers are sized from gptqmodel's source, and were not measured. Each "
                "product is taken to unpack its weight, as the Triton kernel does; Marlin's takes less.",
                "weights",
            )
        )
        if stacked := sum(x.nbytes for name, x in model.named_parameters() if x.dim() == 3 and "expert" in name):
            self._recorder.doubt(
                f"transformers packs only Linear layers for {self._method.upper()}, so {format_size(stacked)} of "
                "experts' weights count as unpacked. Another loader may keep them packed; `memest verify` on your own "
                "script measures it."
            )

    def _packed_layers(self, model: Any) -> Iterator[tuple[str, Any]]:
        """AWQ packs every Linear that isn't listed. GPTQ packs those in the repeated blocks of the text model."""
        listed = self._fields.get("modules_to_not_convert")
        skipped = self.get_modules_to_not_convert(model, listed, add_default_skips=True)
        block = self._fields.get("block_name_to_quantize") or ""
        ends = tuple(end for ends in self._fields.get("modules_in_block_to_quantize") or [[""]] for end in ends)
        for name, layer in linear_layers(model).items():
            in_blocks = name.startswith(block) if block else _IN_A_BLOCK.search(name) and not _VISION.search(name)
            if should_convert_module(name, skipped) and (self._method == "awq" or (in_blocks and name.endswith(ends))):
                yield name, layer

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        layers = [each for each in model.modules() if isinstance(each, PackedLinear) and each.qweight.is_cuda]
        if layers and self._uses_exllama():
            rows = _EXLLAMA_ROWS[self._method]
            size = max(each.out_features * (2 * each.in_features + 4 * rows) for each in layers)
            model.device_tensors = {"scratch": torch.empty(size, dtype=torch.uint8, device="cuda")}
            if self._method == "awq":  # it reorders each weight, with an int64 and then a byte for each value
                torch.empty(9 * max(x.in_features * x.out_features for x in layers), dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()

    def _uses_exllama(self) -> bool:
        backend = str(getattr(backend := self._fields.get("backend") or "auto", "value", backend))
        is_symmetric = self._method == "awq" or self._fields.get("sym", True)  # AWQ's Marlin takes both
        has_marlin = is_symmetric and self._recorder.gpu.capability >= _OLDEST_FOR_MARLIN[self._method]
        return self._bits == 4 and ("exllama" in backend or (backend in ("auto", "autoawq") and not has_marlin))


class _Settings(SimpleNamespace):
    """transformers' own class for these asks for gptqmodel's version."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))
