"""Observes the calls of modules, on the pretend GPU or on a real one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

from memest.from_torch.gpu.private import MODULE_CALL
from memest.patching.patches import Patches


@dataclass(slots=True)
class ModuleCall:
    """An observer must not keep it, since it holds the call's tensors."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None  # set once the module has returned


def observe_module_calls(patches: Patches, observer: Callable[[ModuleCall], AbstractContextManager[object]]) -> None:
    """Each call of a module, on any thread, runs inside `with observer(call)`. A later observer is the outer one.

    Forward hooks can't do this job: they turn off fast paths, such as that of nn.TransformerEncoderLayer.
    """

    def observed(run: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with observer(call := ModuleCall(module, args, kwargs)):
            call.output = run(module, *args, **kwargs)
        return call.output

    patches.wrap(*MODULE_CALL, observed)
