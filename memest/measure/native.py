"""The user's own nn.Module, set up for the step."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial, wraps
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from memest.errors import MeasureError, OptionError
from memest.from_onnx.precision import model_dtypes
from memest.from_torch.module.factory import parse_factory
from memest.measure.ops.registry import torch_dtype
from memest.measure.probe import Probe
from memest.measure.request import Arguments
from memest.measure.values import fill
from memest.options import Options


def saved(module: object) -> bytes:
    """Saves a model by value, because the child can't import a class from a script or a notebook."""
    try:
        import cloudpickle

        torch.save(module, buffer := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:
        raise MeasureError(
            f"The model can't be sent to the process that measures it ({error}). "
            'Give a function that builds it, as "package.module:factory".'
        ) from error
    return buffer.getvalue()


def loaded(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)


def build(source: str | bytes) -> nn.Module:
    """From a saved module, or from the name of a factory."""
    module: nn.Module = factory.build() if (factory := parse_factory(source)) else loaded(cast(bytes, source))
    return module


def fill_missing_weights(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta:
            trained = isinstance(tensor, nn.Parameter)
            real = fill(torch.empty_like(tensor, device="cpu"), trained)
            real = nn.Parameter(real, tensor.requires_grad) if trained else real
            torch.utils.swap_tensors(tensor, real)  # type: ignore[no-untyped-call]  # in place, so ties hold


def watch(module: nn.Module, probe: Probe) -> None:
    for path, part in module.named_modules():
        if not isinstance(part, torch.jit.ScriptModule):
            # Forward hooks would turn off the fast path of nn.TransformerEncoderLayer.
            part.forward = _watched(part.forward, path, probe)


def set_up(module: nn.Module, options: Options, device: torch.device, probe: Probe) -> nn.Module:
    fill_missing_weights(module)
    watch(module, probe)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    parts = dict(module.named_modules())
    _check_patterns("--freeze", options.freeze, [*parameters, *parts])
    _check_patterns("--checkpoint", options.checkpoint, list(parts))
    for name, parameter in parameters.items():
        if _outermost_match(name, options.freeze):
            parameter.requires_grad_(False)
    for path, part in parts.items():
        is_region = options.mode != "infer" and _outermost_match(path, options.checkpoint) == path
        if is_region and isinstance(part, nn.ModuleList | nn.ModuleDict):
            raise OptionError(f"--checkpoint: {path} is a list of modules and is never called. Pass '{path}.*'.")
        if is_region and not isinstance(part, torch.jit.ScriptModule):
            part.forward = partial(checkpoint, part.forward, use_reentrant=False)
    if dtypes := model_dtypes(options.precision):
        module.to(torch_dtype("float32", dtypes))
    return module.to(device)


def bind(module: nn.Module, inputs: Mapping[str, Tensor]) -> Arguments:
    """Passes the inputs by name if `forward` has all of their names, and otherwise in the graph's order."""
    if inputs.keys() <= inspect.signature(module.forward).parameters.keys():
        return Arguments((), inputs)
    return Arguments(tuple(inputs.values()), {})


def _watched(forward: Callable[..., Any], path: str, probe: Probe) -> Callable[..., Any]:
    @wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        probe.claim((args, kwargs))  # what led up to the call is the caller's
        with probe.running(path):
            output = forward(*args, **kwargs)
            probe.claim(output)
        return output

    return watched


def _outermost_match(name: str, patterns: Sequence[str]) -> str | None:
    paths = accumulate(name.split("."), "{}.{}".format)
    return next((path for path in paths if path and any(fnmatchcase(path, glob) for glob in patterns)), None)


def _check_patterns(flag: str, patterns: Sequence[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise OptionError(
                f"{flag} {pattern!r} matches the graph but nothing in the module, whose paths look like "
                f"{', '.join([name for name in names if name][:3])}. Give the module that the file was exported from."
            )
