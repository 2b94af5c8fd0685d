"""Copies a model's protobuf without its weights, by seeking past them. `onnx.load` would hold the file twice."""

from __future__ import annotations

from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from memest.errors import ModelError
from memest.from_onnx.reading.limits import MAX_STRUCTURE_BYTES

# A skipped tensor gets an `external_data` entry with this key and the value "FIELD OFFSET LENGTH".
SKIPPED = "memest.skipped"
RAW_DATA, FLOAT_DATA, DOUBLE_DATA = 9, 4, 10

_DATA_FIELDS = {FLOAT_DATA, 5, 6, 7, RAW_DATA, DOUBLE_DATA, 11}
# The fields that lead from a model to its tensors, by number in onnx.proto.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_COPY_BELOW = 12 << 10  # room for the largest tensor whose value is kept
_MAX_DEPTH = 100  # protobuf's own limit
_MAX_SCALARS = 1000  # in one message; past that the rest is unpacked numbers, quicker copied than walked
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def delimited(field: int, payload: bytes) -> bytes:
    return varint(field << 3 | _DELIMITED) + varint(len(payload)) + payload


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("broken number")


def without_weights(file: BinaryIO, end: int, kind: str = "model", depth: int = 0) -> bytes:
    """The message of this kind between the file's position and `end`."""
    if depth > _MAX_DEPTH:
        raise DecodeError("nested too deeply")
    out, scalars = bytearray(), 0

    def copy(start: int, stop: int) -> None:
        if len(out) + stop - start > MAX_STRUCTURE_BYTES:
            raise ModelError(
                f"The model is over {MAX_STRUCTURE_BYTES >> 20} MiB without its weights, which is past memest's "
                "limit. Export it again without debugging information, or estimate it in parts."
            )
        file.seek(start)
        out.extend(file.read(stop - start))

    while (start := file.tell()) < end:
        field, wire_type = divmod(_read_varint(file), 8)
        if field == 0 or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise DecodeError("unknown field")
        number = 0 if wire_type in _FIXED_BYTES else _read_varint(file)
        length = number if wire_type == _DELIMITED else _FIXED_BYTES.get(wire_type, 0)
        if (stop := file.tell() + length) > end:
            raise DecodeError("cut short")
        scalars += wire_type != _DELIMITED
        if length >= _COPY_BELOW and field in _CHILDREN[kind]:
            out += delimited(field, without_weights(file, stop, _CHILDREN[kind][field], depth + 1))
        elif length >= _COPY_BELOW and kind == "tensor" and field in _DATA_FIELDS:
            place = onnx.StringStringEntryProto(key=SKIPPED, value=f"{field} {file.tell()} {length}")
            out += onnx.TensorProto(external_data=[place]).SerializeToString()
            file.seek(stop)
        else:
            copy(start, end if scalars > _MAX_SCALARS else stop)
    return bytes(out)
