"""What memest's own process and the protected ones agree on."""

from __future__ import annotations

import os
from typing import NamedTuple


class Rules(NamedTuple):
    writable: str  # the one folder that the guard leaves open; the scratch folders are inside it
    caches: tuple[str, ...]
    allowed_hosts: tuple[str, ...]
    checks_connections: bool = False

    @property
    def inbox(self) -> str:
        return os.path.join(self.writable, "downloads")

    @property
    def judged_threads(self) -> str:
        return os.path.join(self.writable, "threads")
