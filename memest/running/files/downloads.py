"""Keeps what the clients of the Hugging Face Hub and of torch.hub download, so that it is fetched only once.

The protected process can't write to the caches, where people also keep their own work. So a download goes to the
overlay like any other file, and memest's own process then adds it to the cache.
"""

from __future__ import annotations

import json
import os
import shutil
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from memest.running.files.overlay import Overlay, is_within, mode_of, real
from memest.running.stand_ins import stand_in

_CLIENTS = {
    "huggingface_hub.file_download": ("hf_hub_download",),
    "huggingface_hub._snapshot_download": ("snapshot_download",),
    "torch.hub": ("download_url_to_file", "_get_cache_or_reload"),
}
_UNFINISHED = (".lock", ".incomplete", ".partial")


def download_caches(variables: Mapping[str, str]) -> tuple[str, ...]:
    cache = variables.get("XDG_CACHE_HOME") or "~/.cache"
    folders = (
        os.path.join(variables.get("HF_HOME") or os.path.join(cache, "huggingface"), "hub"),
        os.path.join(variables.get("TORCH_HOME") or os.path.join(cache, "torch"), "hub"),
        *(variables.get(name) for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")),
    )
    return tuple(os.path.realpath(os.path.expanduser(folder)) for folder in folders if folder)


def watch_downloads(overlay: Overlay, caches: Sequence[str], inbox: str) -> None:
    def download(original: Any, *args: Any, **kwargs: Any) -> Any:
        with overlay.watching() as written:
            result = original(*args, **kwargs)
        names = [name for name in written or () if _is_in(name, caches) and not name.endswith(_UNFINISHED)]
        places = {name: overlay.resolve(name, follow=False)[1] for name in names if not mode_of(name)}
        if new := {name: place for name, place in places.items() if mode_of(place)}:
            _hand_over(new, inbox)
            for name in filter(mode_of, new):
                overlay.show_real(name)  # native code and Python's imports see only real files
        return result

    # Xet downloads in native code, where memest can't tell a download from an upload. The Hub then serves plain HTTP.
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_ENABLE_HF_TRANSFER="0")
    for module, functions in _CLIENTS.items():
        stand_in(module, dict.fromkeys(functions, download))


def _hand_over(places: dict[str, str], inbox: str) -> None:
    request = os.path.join(inbox, uuid.uuid4().hex)
    with real.open_file(request, "w") as file:
        json.dump(places, file)
    real.rename(request, f"{request}.json")
    while mode_of(f"{request}.json"):
        time.sleep(0.01)


def keep_downloads(caches: Sequence[str], inbox: str) -> None:
    """Runs in memest's own process. It only adds files, and each appears whole."""
    for request in Path(inbox).glob("*.json"):
        for name, place in json.loads(request.read_text()).items():
            if _is_in(name, caches) and not os.path.lexists(name):
                with suppress(OSError):  # with a full or read-only cache, the run goes on with its own copy
                    _add(place, name)
        request.unlink()


def _add(place: str, name: str) -> None:
    os.makedirs(os.path.dirname(name), exist_ok=True)
    if os.path.islink(place):
        os.symlink(os.readlink(place), name)
        return
    with TemporaryDirectory(dir=os.path.dirname(name)) as folder:
        os.rename(shutil.move(place, folder), name)  # from another disk, the move is a slow copy


def _is_in(name: str, caches: Sequence[str]) -> bool:
    return any(is_within(name, cache) for cache in caches)
