"""What nvidia-smi shows for this process."""

from __future__ import annotations

import os

from memest.hardware.nvml import read_gpus


def process_bytes() -> int | None:
    """None where NVML doesn't list the process, as in many containers and on Windows."""
    users = (user for gpu in read_gpus().gpus for user in gpu.users)
    return max((user.used for user in users if user.pid == os.getpid() and user.used), default=None)
