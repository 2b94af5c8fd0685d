"""Keeps a fork from waiting on a queue whose reading thread it lacks, such as TensorBoard's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from multiprocessing import queues
from queue import Full, Queue
from typing import Any
from weakref import WeakSet

from memest.patching.patches import Patches


def drop_what_nobody_reads(patches: Patches) -> None:
    """Call it in the fork, which has only the thread that made it."""
    made_here = WeakSet[Any]()

    def make(original: Callable[..., None], queue: Any, *args: Any, **kwargs: Any) -> None:
        original(queue, *args, **kwargs)
        made_here.add(queue)

    def put(
        original: Callable[..., None], queue: Queue[Any], item: Any, block: bool = True, timeout: Any = None
    ) -> None:
        if queue in made_here or not block:
            original(queue, item, block, timeout)
            return
        with suppress(Full):
            original(queue, item, False)

    def put_if_made_here(original: Callable[..., None], queue: Any, *args: Any, **kwargs: Any) -> None:
        if queue in made_here:
            original(queue, *args, **kwargs)

    patches.wrap(Queue, "__init__", make)
    patches.wrap(Queue, "put", put)
    # The places in a queue between processes are shared with the script, which would never get them back.
    for kind in (queues.Queue, queues.JoinableQueue):
        patches.wrap(kind, "put", put_if_made_here)
    patches.wrap(queues.Queue, "__init__", make)
    patches.wrap(Queue, "join", lambda original, queue: original(queue) if queue in made_here else None)
