"""Runs transformers' own loader on a checkpoint that has the names, shapes and dtypes of the real one, and no data.

So whatever the loader does on the GPU is traced: it stacks the experts of a mixture, and it unpacks the weights that
the card can't use in their stored form.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from memest.from_torch.gpu.device.device import active_recorder
from memest.from_torch.libraries.linear_layers import is_conv1d
from memest.from_torch.libraries.transformers.stored_layouts import as_stored
from memest.notes import deciding
from memest.patching.patches import TracePatches
from memest.units import format_size

# The last layers decide the peak, as all others are then on the GPU. A large model has tens of thousands of experts'
# tensors, so those of the earlier layers are given as if they were stacked in the file.
_MAX_UNSTACKED_EXPERTS = 1024
_MIN_UNSTACKED_WEIGHTS = 8  # two layers' weights and scales
_IN_A_LAYER = re.compile(r"(?<=\d)\.\D*$")
# The gaps that stacking leaves depend on how far ahead the loader's threads happen to be. They took up to two stacks
# on an H200. Replays with steady readers gave up to three, and with random bursts mostly under four, and six at worst.
_STACKS_LOST_TO_GAPS = 4
_GAPS = "Converting the experts' weights while they load leaves gaps that differ from run to run. The need allows {}."


def is_stack_of_experts(name: str, tensor: Tensor) -> bool:
    return tensor.dim() >= 3 and "expert" in name


def converts_weights(model: Any) -> bool:
    """Whether the loader builds some of this model's weights from other tensors of its checkpoint."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return _has_conversions(get_model_conversion_mapping(model))


def load_absent_checkpoint(load: Any, model: Any, files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
    """`load` is `PreTrainedModel._load_pretrained_model`."""
    tied, places = model.all_tied_weights_keys, load_config.device_map or {"": "cpu"}
    wanted = kwargs.get("expected_keys")  # those of an adapter
    own = {
        name: _as_saved(model, name, tensor)
        for name, tensor in model.state_dict().items()
        if name not in tied and (wanted is None or name in wanted)
    }
    mapping = _conversions(model, load_config)
    # On the CPU a conversion would take the host's memory, and no GPU's.
    on_gpu = [name for name in own if _place_of(name, places) not in ("cpu", "disk")]
    if wanted is None and on_gpu and _has_conversions(mapping):
        converted = {name: own.pop(name) for name in _to_convert({name: own[name] for name in on_gpu})}
        own |= as_stored(model, converted, load_config.hf_quantizer)
        _allow_for_gaps(each for name, each in converted.items() if is_stack_of_experts(name, each) and name not in own)
    else:
        mapping = []  # the names are already the model's own
    checkpoint = {name: AbsentWeight(each.shape, each.dtype) for name, each in own.items()}
    return load_in_order(load, model, checkpoint, files, replace(load_config, weight_mapping=mapping), *args, **kwargs)


def load_in_order(load: Any, model: Any, checkpoint: Any, files: Any, load_config: Any, *args: Any, **kw: Any) -> Any:
    if places := load_config.device_map:  # the CPU build of torch refuses torch.device(0)
        named = {name: f"cuda:{place}" if isinstance(place, int) else place for name, place in places.items()}
        load_config = replace(load_config, device_map=named)
    with TracePatches() as patches:
        if recorder := active_recorder():
            patches.enter_context(recorder.labelled(kind="weights"))  # also the block that it reserves for them all
            patches.set(import_module("transformers.core_model_loading"), "ThreadPoolExecutor", _Readers)
        return load(model, checkpoint, files, load_config, *args, **kw)


class AbsentWeight:
    """Stands for one tensor of a checkpoint. transformers slices it, and then moves it to its device."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    def __getitem__(self, _: object) -> AbsentWeight:
        return self

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(self, device: Any, dtype: torch.dtype | None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        if not tensor.is_cpu:
            return tensor if active_recorder() else tensor.zero_()
        is_plain = tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.uniform_() if is_plain else tensor.zero_()  # the tracer skips a random fill


class _Readers(Executor):
    """The threads that read the checkpoint. Nothing holds them back, so at worst all is read before any conversion."""

    def __init__(self, max_workers: int) -> None:
        """The tracer needs one order of events, so all is read in the calling thread."""

    def submit(self, read: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        reading: Future[Any] = Future()
        reading.set_result(read(*args, **kwargs))
        return reading


def _allow_for_gaps(stacks: Iterable[Tensor]) -> None:
    if (recorder := active_recorder()) and (room := _STACKS_LOST_TO_GAPS * max((x.nbytes for x in stacks), default=0)):
        recorder.room_for_gaps = max(recorder.room_for_gaps, room)
        recorder.assume(deciding(_GAPS.format(format_size(room)), size=room))


def _as_saved(model: nn.Module, name: str, tensor: Tensor) -> Tensor:
    replaced = getattr(model.get_submodule(name.rpartition(".")[0]), "source_cls", None)
    shape = tuple(tensor.shape)[:: -1 if replaced and is_conv1d(replaced) else 1]
    return torch.empty(shape, dtype=tensor.dtype, device="meta")


def _conversions(model: Any, load_config: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    if getattr(model, "quantization_method", None) == "compressed-tensors":
        # It unpacks experts before it stacks them, so experts that were never packed take as much or more.
        return [*get_model_conversion_mapping(model), *load_config.hf_quantizer.get_weight_conversions()]
    return list(load_config.weight_mapping or ())


def _has_conversions(mapping: list[Any]) -> bool:
    return any(hasattr(each, "operations") for each in mapping)


def _place_of(name: str, places: dict[str, Any]) -> str:
    part = max((part for part in places if not part or f"{name}.".startswith(f"{part}.")), key=len, default=None)
    return "cpu" if part is None else str(places[part])


def _to_convert(weights: dict[str, Tensor]) -> list[str]:
    stacks = [name for name, each in weights.items() if is_stack_of_experts(name, each)]
    experts = max((len(weights[name]) for name in stacks), default=1)
    earlier = stacks[: -max(_MIN_UNSTACKED_WEIGHTS, _MAX_UNSTACKED_EXPERTS // experts)]
    # One conversion may make several of a layer's stacks, so a layer is never split.
    layers = {_IN_A_LAYER.sub("", name) for name in earlier}
    left_out = {name for name in stacks if _IN_A_LAYER.sub("", name) in layers}
    return [name for name in weights if name not in left_out]
