"""Chooses how quantized weights load. Where it can, transformers' own quantizer decides for the pretend card."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.compressed_tensors import give_packed_weights_their_shapes
from memest.from_torch.libraries.transformers.hub_kernels import stand_in_for_fp8_kernels, stand_in_for_mxfp4_kernels
from memest.from_torch.libraries.transformers.names import TRANSFORMERS
from memest.from_torch.libraries.transformers.stored_quantization import (
    as_bitsandbytes,
    fields_of,
    is_followed,
    method_of,
    stated_quantization,
    stored_quantization,
    take_quantization,
)
from memest.notes import deciding
from memest.patching.patches import TracePatches

# The compute capability from which the stored form is kept, or gets a leaner kernel.
_OLDEST_CARD = {"fp8": (8, 9), "compressed-tensors": (8, 9), "mxfp4": (7, 5), "gptq": (7, 5)}
_STAND_INS: dict[str, Callable[[TracePatches, Recorder], None]] = {
    "fp8": stand_in_for_fp8_kernels,
    "mxfp4": stand_in_for_mxfp4_kernels,
    "compressed-tensors": give_packed_weights_their_shapes,
}
_OLD_CARD = (
    "transformers unpacks {} weights to 16 bits on a card below compute capability {}.{}, and this one has {}.{}."
)
_NO_KERNELS = (
    "transformers unpacks MXFP4 weights to bf16, at nearly four times their size, unless Triton and the kernels "
    "package are installed, and here they are not. To keep them packed, here and on the GPU, run: pip install kernels"
)
_FP8_KERNELS = deciding(
    "The FP8 layers are counted with transformers' Triton kernels, which need the kernels package.", "weights"
)
_DECOMPRESSED = "transformers unpacks compressed-tensors weights to 16 bits in the first forward pass."
_NO_COMPRESSED_TENSORS = (
    "transformers unpacks compressed-tensors weights to 16 bits, and they are counted so. The memory for unpacking "
    "them and for rounding the inputs is not counted. To count it, run: pip install compressed-tensors"
)


def adapt_quantizers(patches: TracePatches, recorder: Recorder) -> None:
    """The stand-ins for a method's kernels last as long as `patches`."""
    adapted: set[str] = set()

    def choose(original: Any, config: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        stated, asked = stated_quantization(config), fields_of(given) if given else {}
        if not is_followed(stated) and (stated or method_of(asked) != "fp8"):
            return original(config, _through_bitsandbytes(recorder, config, given), *args, **kwargs)
        method = method_of(stated or asked)
        recorder.asked_about_card |= _splits_the_generation(recorder, method, stated | asked)
        if method in ("gptq", "awq"):
            from memest.from_torch.libraries.transformers.packed_linear import PackedQuantizer

            fields = take_quantization(config) | {key: asked[key] for key in ("backend",) if key in asked}
            return PackedQuantizer(fields, method, recorder), *original(config, None, *args, **kwargs)[1:]
        if method == "compressed-tensors" and not find_spec("compressed_tensors"):
            take_quantization(config)
            recorder.doubt(_NO_COMPRESSED_TENSORS)
            return original(config, None, *args, **kwargs)
        if method in _STAND_INS.keys() - adapted:
            with TRANSFORMERS.adapting():
                _STAND_INS[method](patches, recorder)
            adapted.add(method)
        chosen = original(config, given, *args, **kwargs)
        if not (stated | asked).get("dequantize"):
            _say_what_it_chose(recorder, method, chosen[0])
        return chosen

    patches.wrap(import_module("transformers.modeling_utils"), "get_hf_quantizer", choose)


def _splits_the_generation(recorder: Recorder, method: str, fields: dict[str, Any]) -> bool:
    """Cards of one generation share a trace, unless they are known to differ."""
    if fields.get("dequantize") or (method == "compressed-tensors" and not fields.get("use_optimized_inference")):
        return False
    return method in _OLDEST_CARD and _OLDEST_CARD[method][0] == recorder.gpu.capability[0]


def _through_bitsandbytes(recorder: Recorder, config: Any, given: Any) -> Any:
    """Weights that were saved quantized end up as those that bitsandbytes quantizes while they load."""
    bitsandbytes_config = import_module("transformers").BitsAndBytesConfig
    stored = stored_quantization(config)
    if stored is None and given is not None and not isinstance(given, bitsandbytes_config):
        stored = as_bitsandbytes(given)
    if stored and stored.warning:
        recorder.doubt(stored.warning)
    return bitsandbytes_config(**stored.fields) if stored else given


def _say_what_it_chose(recorder: Recorder, method: str, quantizer: Any) -> None:
    card, oldest = recorder.gpu.capability, _OLDEST_CARD[method]
    if method == "compressed-tensors":
        if not getattr(quantizer, "use_fp8_kernel", False):
            recorder.remarks[_DECOMPRESSED] = None
    elif quantizer.quantization_config.dequantize:
        recorder.remarks[_OLD_CARD.format(method.upper(), *oldest, *card) if card < oldest else _NO_KERNELS] = None
    elif method == "fp8":
        recorder.assume(_FP8_KERNELS)
