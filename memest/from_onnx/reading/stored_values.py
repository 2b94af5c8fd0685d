"""Fetches the values of stored tensors on demand: from the proto, the model's file, or its external data."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np
import onnx

from memest.from_onnx.graph import DTYPE_BITS, byte_size
from memest.from_onnx.reading import without_weights
from memest.from_onnx.reading.facts import DTYPE_NAMES, Array, is_small

# These fields are laid out as an array; the rest are varints.
_PLAIN_FIELDS = (without_weights.RAW_DATA, without_weights.FLOAT_DATA, without_weights.DOUBLE_DATA)
_Place = tuple[Path, int, int, int]  # file, field, offset, length


class Store:
    def __init__(self, path: Path | None) -> None:
        self.path = path and path.absolute()
        self._protos: dict[str, onnx.TensorProto | bytes] = {}
        self._distinct: dict[bytes, bytes] = {}  # a function's constants come again with each call
        self.fills: dict[str, tuple[Array, tuple[int, ...]]] = {}  # one value repeated over a shape
        self._files: dict[str, Path | None] = {}

    def add(self, name: str, proto: onnx.TensorProto) -> None:
        """One message keeps its whole model in memory, so it is serialized, unless that would copy a weight."""
        if proto.external_data or is_small(tuple(proto.dims), DTYPE_NAMES[proto.data_type]):
            data = proto.SerializeToString()
            self._protos[name] = self._distinct.setdefault(data, data)
        else:
            self._protos[name] = proto

    def read(self, name: str) -> Array | None:
        if name in self.fills:
            value, shape = self.fills[name]
            return np.full(shape, value)
        return None if (proto := self._proto(name)) is None else self.decode(proto)

    def sample(self, name: str, flat_indices: Sequence[int]) -> Array | None:
        if name in self.fills:
            return np.full(len(flat_indices), self.fills[name][0])
        if (proto := self._proto(name)) is None:
            return None
        dtype, place = DTYPE_NAMES[proto.data_type], self._place(proto)
        width, packed = divmod(DTYPE_BITS[dtype], 8)
        if not place or place[1] not in _PLAIN_FIELDS or packed or not width:
            whole = self.decode(proto)
            return None if whole is None else whole.ravel()[list(flat_indices)]
        positions = range(prod(proto.dims))
        data = _read(place[0], [place[2] + positions[index] * width for index in flat_indices], width)
        return None if data is None else np.frombuffer(data, dtype)

    def decode(self, proto: onnx.TensorProto) -> Array | None:
        if proto.external_data or proto.data_location == proto.EXTERNAL:
            place = self._place(proto)
            if not place or (data := _read(place[0], [place[2]], place[3])) is None:
                return None
            proto = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type)
            proto.MergeFromString(without_weights.delimited(place[1], data))
        try:
            return onnx.numpy_helper.to_array(proto)
        except ValueError:  # the values were stripped, and the shape left
            return None

    def _proto(self, name: str) -> onnx.TensorProto | None:
        kept = self._protos.get(name)
        return onnx.TensorProto.FromString(kept) if isinstance(kept, bytes) else kept

    def _place(self, proto: onnx.TensorProto) -> _Place | None:
        if self.path is None:
            return None
        entries = {entry.key: entry.value for entry in proto.external_data}
        try:
            if without_weights.SKIPPED in entries:
                field, offset, length = map(int, entries[without_weights.SKIPPED].split())
                return self.path, field, offset, length
            location, offset = entries["location"], int(entries.get("offset") or 0)
            if location not in self._files:
                self._files[location] = _inside(self.path, location)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            return None
        file = self._files[location]
        length = byte_size(tuple(proto.dims), DTYPE_NAMES[proto.data_type])
        return (file, without_weights.RAW_DATA, offset, length) if file else None


def _inside(model: Path, location: str) -> Path | None:
    """The data file, if it really lies in the model's folder once links are followed."""
    file = (model.parent / location).resolve()
    return file if file.is_relative_to(model.parent.resolve()) and file.is_file() else None


def _read(path: Path, offsets: Sequence[int], length: int) -> bytes | None:
    try:
        if min(length, *offsets, 0) < 0 or max(offsets, default=0) + length > path.stat().st_size:
            return None
        with path.open("rb") as file:
            chunks = []
            for offset in offsets:
                file.seek(offset)
                chunks.append(file.read(length))
    except OSError:
        return None
    return b"".join(chunks)
