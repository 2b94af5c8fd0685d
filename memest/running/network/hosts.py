"""The other end of a connection, and whether the user has allowed it."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

LOCAL = "localhost"
DNS = 53  # the port where names are looked up, which is always allowed


class Peer(NamedTuple):
    host: str  # a name or an address
    port: int | None = None  # None for every port, and for a Unix socket

    @classmethod
    def of(cls, host: str, port: int | None = None) -> Peer:
        """Gives every name of this machine's loopback, and every spelling of a name, one form."""
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            address = getattr(address, "ipv4_mapped", None) or address
            host = LOCAL if address.is_loopback or address.is_unspecified else str(address)
        return cls(host.lower().rstrip(".") or LOCAL, port)

    @classmethod
    def of_url(cls, url: str) -> Peer:
        """Also takes "host" and "host:port"."""
        parts = urlsplit(url if "://" in url else f"//{url}")
        return cls.of(parts.hostname or "", parts.port or {"http": 80, "https": 443}.get(parts.scheme))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    def is_among(self, allowed: Sequence[str]) -> bool:
        hosts = [each.host for each in map(Peer.of_url, allowed) if each.port in (None, self.port)]
        return self.host in hosts or any(self.host in _addresses_of(host) for host in hosts)


def _addresses_of(host: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        return [Peer.of(str(found[4][0])).host for found in socket.getaddrinfo(host, None)]
    return []
