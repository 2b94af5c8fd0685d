"""What the protected process prints, which goes to a file."""

from __future__ import annotations

import os
import re
from pathlib import Path

_LAST_LINES, _LAST_BYTES = 12, 2**16
_CRASH = re.compile(r"(?s)Fatal Python error: (?:.*?Current thread[^\n]*\n\s*(File [^\n]*))?.*")


class Output:
    def __init__(self, path: Path) -> None:
        self.path, self._start, self._taken = path, 0, 0

    def forget(self) -> None:
        self._start = self.path.stat().st_size

    def take_lines(self) -> str:
        """The whole lines that are new since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._taken)
            new = file.read()
        whole = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        self._taken += len(whole)
        return whole.decode(errors="replace")

    def last_lines(self) -> str:
        """Of a crash, Python prints every thread's stack. Only the line that crashed is kept."""
        with self.path.open("rb") as file:
            file.seek(max(self._start, file.seek(0, os.SEEK_END) - _LAST_BYTES))
            text = file.read().decode(errors="replace")
        text = _CRASH.sub(lambda crash: f"It crashed at {crash[1]}" if crash[1] else "", text)
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
        return "\n".join([line for line in lines if line][-_LAST_LINES:])
