"""Saves matplotlib's animations without drawing them, which can take minutes and needs no GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from memest.patching.library import Library
from memest.patching.patches import Patches, TracePatches

MATPLOTLIB = Library("matplotlib", "3.11")


def animate_without_drawing(patches: TracePatches) -> None:
    """The script's own function still runs for every frame, since it may call a model."""
    MATPLOTLIB.when_imported(patches, "matplotlib.animation", lambda x: patches.wrap(x.Animation, "save", _save))


def _save(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    animation = sys.modules["matplotlib.animation"]
    has_a_frame = False

    def grab_the_first(grab: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        nonlocal has_a_frame
        if not has_a_frame:  # a file needs one
            has_a_frame = True
            grab(*args, **kwargs)

    with Patches() as patches:
        for writer in (animation.PillowWriter, animation.MovieWriter, animation.FileMovieWriter):
            patches.wrap(writer, "grab_frame", grab_the_first)
        patches.answer(sys.modules["matplotlib.backend_bases"].FigureCanvasBase, "draw_idle", lambda *_, **__: None)
        patches.wrap(sys.modules["matplotlib.axes"].Axes, "clear", _remove_the_plots)
        save(*args, **kwargs)


def _remove_the_plots(clear: Callable[[Any], None], axes: Any) -> None:
    """Most of the time of a true `clear` goes into making the ticks again. It also sets up new axes."""
    if not (hasattr(axes, "patch") and axes.has_data()):
        return clear(axes)
    for artist in (*axes.images, *axes.lines, *axes.collections, *axes.patches, *axes.texts):
        artist.remove()
    axes.set_autoscale_on(False)  # each plot would set the limits of all the axes that share them
    return None
