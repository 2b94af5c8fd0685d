"""Bounds what padding could add to a batch of texts, without a trace."""

from __future__ import annotations

from torch import nn

from memest.from_torch.config.architecture import Architecture
from memest.from_torch.config.shapes import at_batch, longest_sequence
from memest.options import Options
from memest.timeline.front_end import Padding

_LAYERS_AT_ONCE = 3  # without saved activations: the model's own masks, and a layer's forward and backward
_BYTES = 4  # of a value at most


def padding_of(architecture: Architecture, options: Options) -> Padding | None:
    """A single text needs no padding."""
    shapes = at_batch(options)
    if "attention_mask" in shapes or not architecture.takes("attention_mask") or shapes.get("input_ids", (1,))[0] == 1:
        return None
    text = architecture.config.get_text_config(decoder=True)
    batch, length = shapes["input_ids"][0], longest_sequence(architecture, options)
    width = max(map(_width, architecture.skeleton.named_modules()))
    # With a mask, each attention holds it as floats, and keys and values are repeated for every head.
    per_layer = _BYTES * batch * length * (shapes["input_ids"][1] + 2 * width)
    layers = _LAYERS_AT_ONCE
    if options.mode == "train" and tuple(options.checkpoint) != ("auto",):
        layers += (getattr(text, "num_hidden_layers", None) or 1) * (3 if architecture.config.is_encoder_decoder else 1)
    return Padding({"attention_mask": shapes["input_ids"]}, layers * per_layer)


def _width(part: tuple[str, nn.Module]) -> int:
    """Of a projection in attention. The widest has every head, also where layers differ."""
    path, layer = part
    is_attention = "attn" in path.lower() or "attention" in path.lower()
    return max(getattr(getattr(layer, "weight", None), "shape", None) or (0,)) if is_attention else 0
