"""Refuses the well-known clients that connect in native code, on a system that can't refuse them itself."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from memest.running.files.overlay import Overlay
from memest.running.network.hosts import Peer
from memest.running.stand_ins import stand_in

_CONNECTING = {
    "psycopg2": ("connect",),
    "psycopg.conninfo": ("conninfo_attempts", "conninfo_attempts_async"),
    "MySQLdb": ("connect",),
    "mariadb": ("connect",),
    "mysql.connector": ("connect",),
    "pymssql": ("connect",),
    "pyodbc": ("connect",),
    "grpc": ("insecure_channel", "secure_channel", "aio.insecure_channel", "aio.secure_channel"),
    "confluent_kafka": ("Producer",),
    "pycurl": ("Curl",),
    "hf_xet": ("upload_files", "upload_bytes", "XetSession"),
}


def refuse_native_clients(overlay: Overlay, allowed: Sequence[str]) -> None:
    def refuse(library: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = repr((args, kwargs)).lower()
        if any(
            host in given
            for each in allowed
            for host in (Peer.of_url(each).host, urlsplit(f"//{each}").hostname or each)
        ):
            return original(*args, **kwargs)
        overlay.remark("native client", library)
        raise PermissionError(errno.EACCES, f"memest can't tell what {library} would send")

    for module, functions in _CONNECTING.items():
        stand_in(module, dict.fromkeys(functions, partial(refuse, module.partition(".")[0])))
