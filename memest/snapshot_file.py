"""Tells memest's snapshots from other pickles by their first bytes, since unpickling a file could run its code."""

PROTOCOL = 4  # the highest that the viewer's own unpickler reads
SIGNATURE = "estimated_by_memest"  # the first key of a snapshot
HEAD = 64  # bytes that hold the signature


def is_pickle(head: bytes) -> bool:
    return head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def is_own_snapshot(head: bytes) -> bool:
    return is_pickle(head) and SIGNATURE.encode() in head[:HEAD]
