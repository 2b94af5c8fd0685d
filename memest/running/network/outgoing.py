"""Judges the bytes that a connection sends. Only HTTP requests that read get through, whichever client wrote them."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable
from dataclasses import dataclass

from memest.running.network.hosts import Peer

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r?\n")
_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:\s*(\d+)", re.IGNORECASE)
_HUB_QUESTION = re.compile(r"/api/\w+/[^?]+/paths-info/")  # the Hub tells of a repository's files in answer to a POST
HELLO_BYTES = 43  # the start of a TLS handshake, which ends with 32 random bytes


def only_reads(method: str, url: str) -> bool:
    return method in ("GET", "HEAD", "OPTIONS") or (method == "POST" and bool(_HUB_QUESTION.search(url)))


@dataclass(frozen=True)
class Policy:
    is_allowed: Callable[[Peer], bool]
    remark: Callable[[str, str], None]
    handshakes: dict[bytes, Outgoing]  # those that Python's TLS has begun, whose plain text is judged on its way in


class Outgoing:
    def __init__(self, policy: Policy, peer: Peer, is_open: bool = False) -> None:
        self.peer, self._policy = peer, policy
        self._is_open = is_open  # everything passes from now on
        self._headers: bytes | None = None  # of a request that has begun
        self._body = 0  # bytes that its headers announced
        self._unsent = 0  # bytes that have passed, and that the caller will offer again

    def check(self, data: bytes | memoryview) -> None:
        """Raises PermissionError unless all of it may be sent."""
        if self._policy.handshakes and (inner := self._policy.handshakes.pop(bytes(data)[:HELLO_BYTES], None)):
            inner.peer, inner._is_open, self._is_open = self.peer, self._is_open, True
        if self._is_open:
            return
        offered = bytes(data)
        rest = offered[self._unsent :]
        while rest and not self._is_open:
            if self._body:
                rest, self._body = rest[self._body :], max(0, self._body - len(rest))
            elif self._headers is None:
                self._begin(rest)
            else:
                rest = self._read_headers(self._headers + rest)
        self._unsent = max(self._unsent, len(offered))

    def sent(self, count: int | None) -> None:
        """None stands for everything that was offered."""
        self._unsent = 0 if count is None else max(0, self._unsent - count)

    def _begin(self, data: bytes) -> None:
        line = _REQUEST_LINE.match(data)
        method, target = (part.decode("latin-1") for part in line.groups()) if line else ("", "")
        # A request to a proxy names the real peer.
        peer = Peer.of_url(target) if method == "CONNECT" or target.startswith("http://") else self.peer
        if method == "CONNECT" or only_reads(method, target):
            self.peer, self._headers = peer, b""
        elif self._policy.is_allowed(peer):
            self._is_open = True
        else:
            self._policy.remark("upload" if line else "refused", str(peer))
            what = f"a {method} request" if line else "anything but HTTP requests that read"
            raise PermissionError(errno.EACCES, f"memest doesn't send {what} to {peer}")

    def _read_headers(self, data: bytes) -> bytes:
        if not (end := _END_OF_HEADERS.search(data)):
            self._headers = data
            return b""
        length = _CONTENT_LENGTH.search(data, 0, end.start())
        self._headers, self._body = None, int(length[1]) if length else 0
        return data[end.end() :]
