"""Has the bytes judged where Python hands them to a socket or to TLS, which every client written in Python does."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from memest.running.files.overlay import Overlay, real
from memest.running.network.hosts import DNS, LOCAL, Peer
from memest.running.network.outgoing import HELLO_BYTES, Outgoing, Policy
from memest.running.stand_ins import after_import, stand_in

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_SYSTEM_LOG = "/dev/log"


def judge_sockets(overlay: Overlay, allowed: Sequence[str], judged_threads: str | None) -> Callable[[Peer], bool]:
    """Installs the checks. Returns a function that says whether everything may be sent to a peer.

    The supervisor refuses connections from native code. To tell Python's own from those, a thread keeps a file named
    by its number in the folder `judged_threads` while it connects.
    """

    def vouched_for(original: Any, *args: Any, **kwargs: Any) -> Any:
        if judged_threads is None:
            return original(*args, **kwargs)
        real.open_file(mark := os.path.join(judged_threads, str(threading.get_native_id())), "wb").close()
        try:
            return original(*args, **kwargs)
        finally:
            with suppress(FileNotFoundError):  # a signal's handler may have connected meanwhile
                real.unlink(mark)

    sockets = _Sockets(overlay, allowed, vouched_for)
    stand_in(
        "socket",
        {
            **dict.fromkeys(("socket.send", "socket.sendall"), sockets.send),
            **dict.fromkeys(("socket.connect", "socket.connect_ex"), sockets.connect),
            **{f"socket.{name}": getattr(sockets, name) for name in ("sendto", "sendmsg", "sendfile", "listen")},
            "getaddrinfo": sockets.getaddrinfo,
        },
    )
    stand_in(
        "ssl",
        {
            **{f"SSL{name}": sockets.send for name in ("Socket.send", "Socket.write", "Object.write")},
            "SSLContext.wrap_socket": sockets.wrap_socket,
            "SSLContext.wrap_bio": sockets.wrap_bio,
            "SSLObject.do_handshake": sockets.do_handshake,
        },
    )
    stand_in("OpenSSL.SSL", {f"Connection.{name}": sockets.send for name in ("send", "sendall", "write")})
    stand_in("multiprocessing.connection", {"SocketClient": sockets.connect_to_manager})
    stand_in("os", {"write": sockets.write})
    stand_in("asyncio.windows_events", {"IocpProactor.send": sockets.send_overlapped})
    # uvloop takes over a socket that Python has connected, and writes to it in native code.
    after_import("uvloop", lambda uvloop: setattr(uvloop, "Loop", sys.modules["asyncio"].SelectorEventLoop))
    return sockets.is_allowed


class _Sockets:
    """Each method that takes `original` replaces the function or method of that name."""

    def __init__(self, overlay: Overlay, allowed: Sequence[str], vouched_for: Callable[..., Any]) -> None:
        self._overlay, self._allowed, self._vouched_for = overlay, allowed, vouched_for
        self._policy = Policy(self.is_allowed, overlay.remark, handshakes={})
        self._outgoing: WeakKeyDictionary[Any, Outgoing] = WeakKeyDictionary()
        self._buffers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._names: dict[str, str] = {}  # by address

    def is_allowed(self, peer: Peer) -> bool:
        is_own = peer.host in (LOCAL, socket.gethostname().lower()) and self._is_own_port(peer.port)
        return is_own or peer.is_among(self._allowed)

    def send(self, original: Any, stream: Any, *args: Any, **kwargs: Any) -> Any:
        return self._checked(stream, args[0] if args else kwargs["data"], lambda: original(stream, *args, **kwargs))

    def write(self, original: Any, descriptor: int, data: Any) -> Any:
        for reference in self._outgoing.keyrefs():
            if isinstance(stream := reference(), socket.socket) and stream.fileno() == descriptor:
                return self._checked(stream, data, lambda: original(descriptor, data))
        return original(descriptor, data)

    def send_overlapped(self, original: Any, proactor: Any, stream: Any, data: Any, *args: Any) -> Any:
        if isinstance(stream, socket.socket):
            self._checked(stream, data, lambda: None)
        return original(proactor, stream, data, *args)

    def sendmsg(self, original: Any, stream: Any, buffers: Any, *args: Any) -> Any:
        buffers = list(buffers)
        if args[2:] and args[2]:
            self._require_open(stream.family, args[2])
            return original(stream, buffers, *args)
        return self._checked(stream, b"".join(buffers), lambda: original(stream, buffers, *args))

    def sendto(self, original: Any, stream: Any, *args: Any) -> Any:
        """A refused datagram is dropped without an error, as the network may drop one."""
        try:
            self._require_open(stream.family, args[-1])
        except PermissionError:
            return len(args[0])
        return self._vouched_for(original, stream, *args)

    def sendfile(self, original: Any, stream: Any, *args: Any, **kwargs: Any) -> Any:
        return self._checked(stream, b"\0", lambda: original(stream, *args, **kwargs))

    def connect(self, original: Any, stream: Any, address: Any) -> Any:
        with suppress(TypeError, ValueError, IndexError, AttributeError):  # the original says what is wrong
            self._outgoing[stream] = self._to(stream.family, address)
        return self._vouched_for(original, stream, address)

    def connect_to_manager(self, original: Any, address: Any) -> Any:
        """A client of multiprocessing writes to its socket as to a file, so it is judged when it connects."""
        self._require_open(socket.AF_INET if isinstance(address, tuple) else None, address)
        return original(address)

    def listen(self, original: Any, stream: Any, *args: Any) -> None:
        original(stream, *args)
        if stream.family in _INTERNET:
            self._overlay.remark("port", str(stream.getsockname()[1]))

    def getaddrinfo(self, original: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
        found = self._vouched_for(original, host, *args, **kwargs)
        self._names.update({each[4][0]: os.fsdecode(host) for each in found if host and each[4][0] != host})
        return found

    def wrap_socket(self, original: Any, context: Any, sock: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._outgoing.get(sock)
        secure = original(context, sock, *args, **kwargs)
        if before:
            self._outgoing[secure] = Outgoing(self._policy, before.peer)
        return secure

    def wrap_bio(self, original: Any, context: Any, incoming: Any, outgoing: Any, *args: Any, **kwargs: Any) -> Any:
        tls = original(context, incoming, outgoing, *args, **kwargs)
        self._outgoing[tls] = Outgoing(self._policy, Peer.of(tls.server_hostname or "", 443), tls.server_side)
        self._buffers[tls] = outgoing
        return tls

    def do_handshake(self, original: Any, tls: Any) -> None:
        """Asynchronous clients encrypt in memory. The socket that carries the result is known by the first message."""
        try:
            original(tls)
        finally:
            if (buffer := self._buffers.pop(tls, None)) and buffer.pending:
                buffer.write(hello := buffer.read())
                self._policy.handshakes[hello[:HELLO_BYTES]] = self._outgoing[tls]

    def _checked(self, stream: Any, data: Any, send: Callable[[], int | None]) -> int | None:
        if (outgoing := self._outgoing.get(stream)) is None:
            try:
                address, own = stream.getpeername(), stream.getsockname()
            except OSError:
                return send()  # it isn't connected, and fails
            is_accepted = stream.family in _INTERNET and self._is_own_port(own[1])
            outgoing = self._outgoing[stream] = self._to(stream.family, address, is_accepted)
        outgoing.check(data)
        outgoing.sent(count := send())
        return count

    def _to(self, family: int | None, address: Any, is_open: bool = False) -> Outgoing:
        if family in _INTERNET:
            host = os.fsdecode(address[0])
            peer = Peer.of(self._names.get(host, host), address[1])
            return Outgoing(self._policy, peer, is_open or peer.port == DNS)
        # A server's Unix socket has a path. The two ends of a pair have none.
        path = os.fsdecode(address) if isinstance(address, str | bytes) else ""
        is_own = path[:1] in ("", "\0") or path == _SYSTEM_LOG or self._overlay.is_writable(path)
        return Outgoing(self._policy, Peer(LOCAL), is_own)

    def _require_open(self, family: int | None, address: Any) -> None:
        self._to(family, address).check(b"\0")

    def _is_own_port(self, port: int | None) -> bool:
        return str(port) in self._overlay.remarks("port")
