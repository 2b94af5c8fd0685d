"""Answers seccomp's questions about the protected process. It is a thread of memest's own process."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from memest.running.files.overlay import is_within
from memest.running.guards.libc import SYSTEM_FOLDERS
from memest.running.guards.seccomp import CALLS, number_of
from memest.running.network.hosts import DNS, LOCAL, Peer
from memest.running.rules import Rules

_RECEIVE, _ANSWER = 0xC0502100, 0xC0182101
_QUESTION = struct.Struct("=QIIiIQ6Q")  # id, thread, flags, call, architecture, instruction, arguments
_GO_ON = 1
_WORKING_FOLDER = -100
_LONGEST_PATH = 4096
_FOLLOWS_A_LAST_LINK = ("open", "openat", "creat", "truncate", "chmod", "fchmodat")
_LISTENING = "0A"
# The C library, the GPU's driver and plotting libraries ask these for names and settings.
_SYSTEM_SOCKETS = (
    *("/dev/", "/run/nscd/", "/run/nslcd/", "/run/systemd/", "/run/dbus/", "/run/user/", "/run/avahi-daemon/"),
    *("/var/lib/sss/", "/run/samba/", "/run/nvidia", "/tmp/nvidia-mps/", "/tmp/.X11-unix/"),
)


@dataclass
class Supervisor:
    process: int
    rules: Rules
    refused: list[str]
    _listening: set[str] = field(default_factory=set)  # the sockets of the code's own servers

    def serve(self, channel: socket.socket, stop: int) -> None:
        """Returns once the other end of the pipe `stop` is closed."""
        import fcntl  # Windows lacks it

        names = {number_of(each): name for name, each in CALLS.items()}
        with open(stop, "rb"), suppress(OSError, IndexError):
            with channel:
                open(f"/proc/{self.process}/mem", "rb").close()  # some systems forbid this, and get no filter
                channel.send(b"\0")
                listener = socket.recv_fds(channel, 1, 1)[1][0]
            with open(listener, "rb"):
                os.set_inheritable(listener, False)
                poll = select.poll()
                poll.register(listener, select.POLLIN)
                poll.register(stop, select.POLLIN)
                while poll.poll() == [(listener, select.POLLIN)]:
                    with suppress(OSError):  # a signal has ended the call
                        fcntl.ioctl(listener, _RECEIVE, question := bytearray(_QUESTION.size))
                        key, thread, _, number, _, _, *arguments = _QUESTION.unpack(question)
                        error = self._error_for(names[number], thread, arguments)
                        fcntl.ioctl(listener, _ANSWER, struct.pack("=QqiI", key, 0, -error, 0 if error else _GO_ON))

    def _error_for(self, name: str, thread: int, arguments: list[int]) -> int:
        """The errno that the call fails with, or 0 to let it go on."""
        try:
            if name == "listen":
                self._listening.add(os.readlink(f"/proc/{thread}/fd/{arguments[0] & 0xFFFFFFFF}"))
            elif not CALLS[name].paths:
                address, length = arguments[1:3] if name == "connect" else arguments[4:6]
                is_judged = os.path.exists(os.path.join(self.rules.judged_threads, str(thread)))
                return 0 if is_judged else self._connecting(thread, _read(thread, address, length & 0xFF))
            for folder, path in CALLS[name].paths:
                place = _place(thread, _WORKING_FOLDER if folder is None else arguments[folder], arguments[path], name)
                if not any(is_within(place, each) for each in (self.rules.writable, *SYSTEM_FOLDERS)):
                    return errno.EEXIST if name.startswith("mkdir") and os.path.lexists(place) else errno.EACCES
        except (OSError, ValueError, struct.error):
            return errno.EACCES
        return 0

    def _connecting(self, thread: int, address: bytes) -> int:
        family = struct.unpack_from("H", address)[0]
        if family == socket.AF_UNIX:
            return self._to_unix_socket(thread, os.fsdecode(address[2:].partition(b"\0")[0]))
        if family not in (socket.AF_INET, socket.AF_INET6):
            return 0
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        peer = Peer.of(host, int.from_bytes(address[2:4]))
        if peer.port in (0, DNS) or peer.is_among(self.rules.allowed_hosts):
            return 0
        if _is_this_machine(family, host):
            if not (servers := _servers_at(peer.port)):
                return errno.ECONNREFUSED  # as it would be anyway, so the report needn't say
            if servers & self._listening:  # such as the store of torch.distributed, or the daemon that MPI starts
                return 0
        return self._refuse(peer)

    def _to_unix_socket(self, thread: int, path: str) -> int:
        place = os.path.realpath(os.path.join(f"/proc/{thread}/cwd", path))
        if not path or not os.path.exists(place) or place.startswith((self.rules.writable, *_SYSTEM_SOCKETS)):
            return 0
        return 0 if Peer(LOCAL).is_among(self.rules.allowed_hosts) else self._refuse(Peer(LOCAL))

    def _refuse(self, peer: Peer) -> int:
        self.refused.append(str(peer))
        return errno.EACCES


def _is_this_machine(family: int, host: str) -> bool:
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((host, 0))
        return True
    return False


def _servers_at(port: int | None) -> set[str]:
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {f"socket:[{row[9]}]" for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}


def _read(thread: int, address: int, length: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, address)  # it stops at the end of what is mapped


def _place(thread: int, folder: int, address: int, call: str) -> str:
    """The file that a call's path leads to."""
    path = os.fsdecode(_read(thread, address, _LONGEST_PATH).partition(b"\0")[0])
    if path.startswith(("/dev/std", "/dev/fd/", "/proc/self/", "/proc/thread-self/")):  # here they would be memest's
        return os.path.normpath(path)
    is_relative_to_descriptor = folder & 0xFFFFFFFF != _WORKING_FOLDER & 0xFFFFFFFF
    start = f"fd/{folder & 0xFFFFFFFF}" if is_relative_to_descriptor else "cwd"
    parent, name = os.path.split(os.path.join(f"/proc/{thread}/{start}", path).rstrip("/"))
    if call in _FOLLOWS_A_LAST_LINK or name in (os.curdir, os.pardir):
        return os.path.realpath(os.path.join(parent, name))
    return os.path.join(os.path.realpath(parent), name)
