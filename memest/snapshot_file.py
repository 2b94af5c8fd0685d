"""Tells memest's snapshots from other pickles by their first bytes, since unpickling a file could run its code."""

from memest.file_kinds import FileKind, kind_of

PROTOCOL = 4  # the highest that the viewer's own unpickler reads
SIGNATURE = "estimated_by_memest"  # the first key of a snapshot
_HEAD = 64  # bytes that hold the signature


def is_own_snapshot(head: bytes) -> bool:
    return kind_of(head) is FileKind.PICKLE and SIGNATURE.encode() in head[:_HEAD]
