"""The optimizers that --optimizer names. To add one, add a row here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Optimizer(NamedTuple):
    factory: str | None  # as "module:class"
    keywords: Mapping[str, Any]
    state_tensors: int  # for each parameter, each of its size and dtype


OPTIMIZERS = {
    "adamw": Optimizer("torch.optim:AdamW", {}, 2),
    "adam": Optimizer("torch.optim:Adam", {}, 2),
    "adamw-fused": Optimizer("torch.optim:AdamW", {"fused": True}, 2),
    "adamw-8bit": Optimizer("bitsandbytes.optim:AdamW8bit", {}, 2),
    "adafactor": Optimizer("torch.optim:Adafactor", {}, 0),
    "rmsprop": Optimizer("torch.optim:RMSprop", {}, 1),
    "sgd-momentum": Optimizer("torch.optim:SGD", {"momentum": 0.9}, 1),
    "sgd": Optimizer("torch.optim:SGD", {}, 0),
    "none": Optimizer(None, {}, 0),
}
STATE_TENSORS = {name: optimizer.state_tensors for name, optimizer in OPTIMIZERS.items()}
