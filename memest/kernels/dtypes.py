"""The sizes of element types and of tensors."""

from __future__ import annotations

from math import prod

Shape = tuple[int, ...]

# A dtype is its numpy or ml_dtypes name.
DTYPE_BITS: dict[str, int] = {
    **dict.fromkeys(("complex128",), 128),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 64),
    **dict.fromkeys(("float32", "int32", "uint32", "complex32"), 32),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 16),
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e8m0fnu"), 8),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 8),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("int2", "uint2"), 2),
    "string": 0,  # strings never leave the host
}


def byte_size(shape: Shape, dtype: str) -> int:
    return (prod(shape) * DTYPE_BITS[dtype] + 7) // 8


def element_size(dtype: str) -> int:
    return byte_size((), dtype)


def is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")
