"""Keeps a run from publishing anything: its weights are empty, and its losses are made up."""

from __future__ import annotations

import io
import os
import sys
from concurrent.futures import Future
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from memest.running.files.overlay import Overlay
from memest.running.stand_ins import Replacement, StandIns

_TRACKER_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Each of these methods of HfApi ends in a commit, or changes a repository in another way.
_HUB_CHANGES = [
    "create_commit",
    "upload_file",
    "upload_folder",
    "upload_large_folder",
    "preupload_lfs_files",
    "delete_file",
    "delete_files",
    "delete_folder",
    "create_branch",
    "delete_branch",
    "create_tag",
    "delete_tag",
    "delete_repo",
    "move_repo",
    "update_repo_settings",
    "super_squash_history",
]


def stop_uploads(overlay: Overlay, stand_ins: StandIns) -> None:
    _switch_off_trackers(overlay, stand_ins)
    _skip_hub_pushes(overlay, stand_ins)
    _hold_back_requests(overlay, stand_ins)


def _switch_off_trackers(overlay: Overlay, stand_ins: StandIns) -> None:
    def forcing(**forced: Any) -> Replacement:
        """An argument in the script would win over the environment."""
        return lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced})

    def succeed(original: Any, *args: Any, **kwargs: Any) -> bool:
        return True

    store = f"sqlite:///{os.path.join(overlay.scratch, 'mlflow.db')}"
    for name, value in {**_TRACKER_SWITCHES, "MLFLOW_TRACKING_URI": store, "MLFLOW_REGISTRY_URI": store}.items():
        stand_ins.set_variable(name, value)
    for tracker in ("wandb", "swanlab"):
        stand_ins.replace(tracker, {"init": forcing(mode="disabled"), "login": succeed})
    stand_ins.replace("neptune", {"init_run": forcing(mode="debug")})
    stand_ins.replace("comet_ml", {"Experiment.__init__": forcing(disabled=True), "login": succeed})
    stand_ins.replace("mlflow", {"set_tracking_uri": succeed, "set_registry_uri": succeed})


def _skip_hub_pushes(overlay: Overlay, stand_ins: StandIns) -> None:
    def create_repo(original: Any, *args: Any, **kwargs: Any) -> Any:
        overlay.remark("upload", "the Hugging Face Hub")
        name = kwargs.get("repo_id") or next(each for each in args if isinstance(each, str))
        hub = sys.modules["huggingface_hub.hf_api"]
        return hub.RepoUrl(name if "/" in name else f"user/{name}")

    def change(original: Any, *args: Any, **kwargs: Any) -> Any:
        overlay.remark("upload", "the Hugging Face Hub")
        hub = sys.modules["huggingface_hub.hf_api"]
        url = f"{hub.constants.ENDPOINT}/user/model/commit/0"
        commit = hub.CommitInfo(commit_url=url, commit_message="", commit_description="", oid="0")
        if not kwargs.get("run_as_future"):
            return commit
        done: Future[Any] = Future()
        done.set_result(commit)
        return done

    functions = {"create_repo": create_repo, **dict.fromkeys(_HUB_CHANGES, change)}
    methods = {f"HfApi.{name}": replacement for name, replacement in functions.items()}
    stand_ins.replace("huggingface_hub.hf_api", functions | methods)


def _hold_back_requests(overlay: Overlay, stand_ins: StandIns) -> None:
    """Covers every other tracker, webhook and object store: an HTTP request that would change something isn't sent."""

    def is_held_back(method: str, url: Any, host: str | None = None) -> bool:
        parts = urlsplit(str(url))
        # The Hub answers a question about a repository's files to a POST.
        if method.upper() in ("GET", "HEAD", "OPTIONS") or "/paths-info/" in parts.path:
            return False
        overlay.remark("upload", parts.hostname or host or "a server")
        return True

    def through_requests(original: Any, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_held_back(request.method, request.url):
            return original(adapter, request, *args, **kwargs)
        answer = sys.modules["urllib3"].HTTPResponse(io.BytesIO(b"{}"), status=200, preload_content=False)
        return adapter.build_response(request, answer)

    def through_httpx(library: str, original: Any, transport: Any, request: Any) -> Any:
        if not is_held_back(request.method, request.url):
            return original(transport, request)
        return sys.modules[library].Response(200, json={})

    def refusing(original: Any, client: Any, method: str, url: Any, *args: Any, **kwargs: Any) -> Any:
        if is_held_back(method, url, getattr(client, "host", None)):
            raise PermissionError(f"memest doesn't let the script send {method} requests: its results aren't real.")
        return original(client, method, url, *args, **kwargs)

    def through_urllib(original: Any, handler: Any, connection: Any, request: Any, **kwargs: Any) -> Any:
        if not is_held_back(request.get_method(), request.full_url):
            return original(handler, connection, request, **kwargs)
        answer = sys.modules["urllib.response"].addinfourl(io.BytesIO(b"{}"), {}, request.full_url, 200)
        answer.msg = "OK"
        return answer

    stand_ins.replace("requests.adapters", {"HTTPAdapter.send": through_requests})
    for library in ("httpx", "httpx2"):
        stand_ins.replace(library, {"HTTPTransport.handle_request": partial(through_httpx, library)})
    stand_ins.replace("urllib.request", {"AbstractHTTPHandler.do_open": through_urllib})
    stand_ins.replace("http.client", {"HTTPConnection.putrequest": refusing})
    stand_ins.replace("aiohttp", {"ClientSession._request": refusing})
