"""Reads the servers that the user's code may reach."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv6Address

from memest.errors import OptionError
from memest.notes import Label, Note

_BETWEEN_URLS = re.compile(r"\s+|,(?=[a-z][a-z0-9+.-]*://)")
_PATH_AND_QUERY = re.compile(r"/[^?#,]*|[?#].*")
_SERVER = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>\w[\w-]*(?:\.[\w-]+)*)\.?)(?::(?P<port>[0-9]{1,5}))?")


def parse_hosts(given: object, option: Label) -> tuple[str, ...]:
    """Each as "host" or "host:port" in lower case, from names, addresses or URLs. An IPv6 address is in brackets."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    hosts = [host for item in items for host in _hosts(item) or [None]]
    if None in hosts:  # the value isn't quoted, since it may hold a password
        cure = "such as db.example.com, localhost:5432 or [::1]:5432, or a URL with its password left out"
        raise OptionError(Note("{} takes a host with an optional port from 1 to 65535, {}.", option, cure))
    return tuple(dict.fromkeys(filter(None, hosts)))


def _hosts(item: object) -> list[str | None]:
    hosts: list[str | None] = []
    for part in _BETWEEN_URLS.split(item.lower()) if isinstance(item, str) else ():
        rest = part.split("://", 1)[-1]
        if re.search(r"[/?#].*@", rest):  # it may be a password with a slash, whose start would pass for a host
            return []
        servers = _PATH_AND_QUERY.sub("", rest)
        if rest != part:  # a URL's credentials may hold a comma, and several hosts may follow them
            servers = servers.rpartition("@")[2]
        hosts += [_host(server.rpartition("@")[2]) for server in servers.split(",") if server]
    return hosts


def _host(word: str) -> str | None:
    if word.count(":") > 1 and not word.startswith("["):
        word = f"[{word}]"
    if (match := _SERVER.fullmatch(word)) and 0 < int(match["port"] or 1) < 1 << 16:
        with suppress(ValueError):
            host = match["name"] or f"[{IPv6Address(match['address'])}]"
            return f"{host}:{int(match['port'])}" if match["port"] else host
    return None
