"""Makes `from_pretrained` work without downloading or reading any weights. Only configs are fetched."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch

from memest.from_torch.gpu.record.recorder import Recorder
from memest.from_torch.libraries.distributed.refusals import not_modelled
from memest.from_torch.libraries.transformers.absent_checkpoint import load_absent_checkpoint, load_in_order
from memest.from_torch.libraries.transformers.names import LOADER, TRANSFORMERS
from memest.from_torch.libraries.transformers.plain_loading import load_from_config
from memest.from_torch.libraries.transformers.quantizers import adapt_quantizers
from memest.notes import TENSORS, deciding
from memest.patching.patches import TracePatches
from memest.units import LARGEST

NOT_READ = "from_pretrained read only the config. No weights were downloaded or read."
_NO_DTYPE = deciding("The config states no dtype, so the weights are taken to be saved in fp32.", *TENSORS)
_ALL_ON_THE_GPU = (
    'device_map="{}" is taken to put the whole model on the GPU. '
    "Where that doesn't fit, transformers would keep some layers on the CPU, which is slow and can't train."
)
_NO_HUB_KERNELS = deciding(
    "transformers' PyTorch code stands in for its kernels from the Hub, which may take less memory.", "activations"
)
_UNLOADED = "not-read.safetensors"


def load_models_without_weights(patches: TracePatches, recorder: Recorder) -> None:
    patch = partial(_patch_transformers, patches, recorder)
    TRANSFORMERS.when_imported(patches, "transformers.modeling_utils", patch, "PreTrainedModel.from_pretrained")


def _patch_transformers(patches: TracePatches, recorder: Recorder, library: Any) -> None:
    def no_files(original: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
        if pretrained_model_name_or_path is None:  # the script gives a state dict of its own
            return original(pretrained_model_name_or_path=None, **options)
        recorder.assume(NOT_READ)
        return [_UNLOADED], {"dtype": torch.float32, "weight_map": {}, "all_checkpoint_keys": []}

    def dtype_without_files(original: Any, dtype: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if dtype == "auto" and files == [_UNLOADED] and getattr(config, "dtype", None) is None:
            recorder.assume(_NO_DTYPE)
        return original(dtype, files, config, *args, **kwargs)

    def refuse_splitting(*_: Any, **__: Any) -> None:
        raise not_modelled("tensor or expert parallelism (tp_plan or distributed_config)")

    def without_hub_kernels(model: Any, use_kernels: Any, *_: Any, **__: Any) -> None:
        if use_kernels:
            recorder.assume(_NO_HUB_KERNELS)

    base = library.PreTrainedModel
    if hasattr(base, "set_use_kernels"):
        patches.answer(base, "set_use_kernels", without_hub_kernels)
    if not all(hasattr(library, name) for name in LOADER):
        patches.set(base, "from_pretrained", classmethod(partial(load_from_config, recorder)))
        return
    patches.wrap(library, "_get_resolved_checkpoint_files", no_files)
    patches.wrap(library, "_get_dtype", dtype_without_files)
    adapt_quantizers(patches, recorder)
    patches.wrap(library, "_get_device_map", partial(_one_gpu, recorder))
    if hasattr(base, "prepare_distribute_model"):
        patches.answer(base, "prepare_distribute_model", refuse_splitting)
    patches.set(base, "_load_pretrained_model", staticmethod(partial(_load_nothing, base._load_pretrained_model)))


def _one_gpu(recorder: Recorder, original: Any, model: Any, device_map: Any, max_memory: Any, *args: Any) -> Any:
    if isinstance(device_map, str) and recorder.options.devices == 1 and max_memory is None:
        recorder.assume(deciding(_ALL_ON_THE_GPU.format(device_map), "weights"))
        return {"": 0}
    places = original(model, device_map, max_memory, *args)
    if len({str(place).removeprefix("cuda:") for place in places.values()} - {"cpu", "disk"}) > 1:
        raise not_modelled("a device_map that spreads one model's layers over several GPUs")
    return places


def _load_nothing(original: Any, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
    """`load_adapter` passes all of these by name."""
    if checkpoint_files == [_UNLOADED]:
        return load_absent_checkpoint(original, model, checkpoint_files, *args, **kwargs)
    return load_in_order(original, model, state_dict, checkpoint_files, *args, **kwargs)


def load_by_config(model_class: Any, config: Any, dtype: torch.dtype, quantization: Any) -> Any:
    """`from_pretrained` with `device_map="cuda"`, in a trace or on a real GPU. The caller adapts the quantizers."""
    base = import_module("transformers").PreTrainedModel
    with TRANSFORMERS.adapting():
        original = base._load_pretrained_model

    def load(model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return load_absent_checkpoint(original, model, *args, **kwargs)

    with TracePatches() as patches:
        patches.set(base, "_load_pretrained_model", staticmethod(load))
        patches.answer(base, "set_use_kernels", lambda *_, **__: None)  # later releases would download some
        # It reserves the weights' memory at once, unless the card has less. Asking would tie the trace to one card.
        patches.answer(torch.cuda, "mem_get_info", lambda *_: (LARGEST, LARGEST))
        settings = {"dtype": dtype, "device_map": {"": "cuda:0"}, "quantization_config": quantization}
        return model_class.from_pretrained(None, config=config, state_dict={}, **settings)
