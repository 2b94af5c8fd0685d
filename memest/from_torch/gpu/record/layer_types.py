"""The `type` of a row. Common layers have the names that they have in the report of an ONNX file."""

from __future__ import annotations

import re
from functools import cache

_MODULES = {
    r"(Lazy)?Conv\dd": "Conv",
    r"(Lazy)?ConvTranspose\dd": "ConvTranspose",
    r"(Lazy|NonDynamicallyQuantizable)?Linear": "Linear",
    r"(Lazy)?BatchNorm\dd|SyncBatchNorm": "BatchNorm",
    r"(Lazy)?InstanceNorm\dd": "InstanceNormalization",
    r"MaxPool\dd": "MaxPool",
    r"(Adaptive)?AvgPool\dd": "AveragePool",
    r"Dropout(\dd)?": "Dropout",
    r"Upsample|Upsampling\w+": "Resize",
    r"\w+Pad\dd": "Pad",
    "Embedding": "Gather",
    "ReLU": "Relu",
    "ReLU6|Hardtanh": "Clip",
    "LeakyReLU": "LeakyRelu",
    "PReLU": "PRelu",
    "GELU": "Gelu",
    "SiLU": "Silu",
    "ELU": "Elu",
    "Hardswish": "HardSwish",
    "Hardsigmoid": "HardSigmoid",
}
_OPERATORS = {
    "convolution": "Conv",
    "addmm": "Linear",
    "mm|bmm|baddbmm": "MatMul",
    "cat": "Concat",
    "to_copy": "Cast",
    "clone": "Contiguous",
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "embedding": "Gather",
    r"scaled_dot_product\w+|native_multi_head_attention": "Attention",
    r"\w*batch_norm\w*": "BatchNorm",
    r"\w*layer_norm": "LayerNorm",
    r"\w*group_norm": "GroupNorm",
    r"\w*rms_norm": "RMSNorm",
    r"\w*dropout": "Dropout",
    r"max_pool\w+": "MaxPool",
    r"\w*avg_pool\dd": "AveragePool",
    r"upsample_\w+": "Resize",
    r"\w+_pad(_nd|\dd)": "Pad",
    "(safe_)?softmax": "Softmax",
}


def _looked_up(name: str, table: dict[str, str]) -> str | None:
    return next((shown for pattern, shown in table.items() if re.fullmatch(pattern, name)), None)


@cache
def type_of_module(class_name: str) -> str:
    return _looked_up(class_name, _MODULES) or class_name


@cache
def type_of_operator(operator: str) -> str:
    name = operator.strip("_")
    return _looked_up(name, _OPERATORS) or name.title().replace("_", "")
