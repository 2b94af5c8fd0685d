"""Gives the common HTTP clients an empty success for a request that is held back, so that the script goes on."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from memest.running.files.overlay import Overlay
from memest.running.network.hosts import Peer
from memest.running.network.outgoing import only_reads
from memest.running.stand_ins import stand_in


def answer_held_requests(overlay: Overlay, is_allowed: Callable[[Peer], bool]) -> None:
    def is_held_back(method: str, url: object) -> bool:
        if only_reads(method.upper(), str(url)) or is_allowed(peer := Peer.of_url(str(url))):
            return False
        overlay.remark("upload", str(peer))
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

    async def through_async_httpx(library: str, original: Any, transport: Any, request: Any) -> Any:
        if not is_held_back(request.method, request.url):
            return await original(transport, request)
        return sys.modules[library].Response(200, json={})

    def through_urllib(original: Any, handler: Any, connection: Any, request: Any, **kwargs: Any) -> Any:
        if not is_held_back(request.get_method(), request.full_url):
            return original(handler, connection, request, **kwargs)
        answer = sys.modules["urllib.response"].addinfourl(io.BytesIO(b"{}"), {}, request.full_url, 200)
        answer.msg = "OK"
        return answer

    stand_in("requests.adapters", {"HTTPAdapter.send": through_requests})
    stand_in("urllib.request", {"AbstractHTTPHandler.do_open": through_urllib})
    for library in ("httpx", "httpx2"):
        transports = {
            "HTTPTransport.handle_request": partial(through_httpx, library),
            "AsyncHTTPTransport.handle_async_request": partial(through_async_httpx, library),
        }
        stand_in(library, transports)  # type: ignore[arg-type]
