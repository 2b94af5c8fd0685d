import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def run_in(folder, command):
    """Runs a line from the manual in a folder that has the clone's models and examples."""
    for name in ("models", "examples"):
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(ROOT / name)
    path = os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"]))
    environment = {**os.environ, "PATH": path, "COLUMNS": "110", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
