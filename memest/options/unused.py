"""Finds the options that were given and change nothing, so that none is ignored in silence."""

from __future__ import annotations

from collections.abc import Iterator

from memest.options import Options, flag_of

_FOR_TRAINING = ("optimizer", "loss", "accumulate", "freeze", "checkpoint", "ema", "dropout")
_FOR_TORCH = (
    "memory_format",
    "attention",
    "torch_version",
    "tied_embeddings",
    "inplace",
    "hold_variables",
    "folded_batch_norm",
)


def ignored_options(options: Options) -> Iterator[str]:
    """Takes settled options, since a graph that can't train is estimated for inference."""
    names: tuple[str, ...]
    if options.runtime == "onnxruntime":
        names, why = (*_FOR_TRAINING, *_FOR_TORCH), "ONNX Runtime runs the file as it is, and only for inference"
    elif options.mode == "infer":
        names, why = _FOR_TRAINING, "the estimate is for inference"
    elif options.runtime == "keep-all":
        names, why = ("loss", "accumulate", "memory_format"), "keep-all only adds up the sizes of the layers"
    else:
        return
    flags = [flag_of(name) for name in names if name in options.given and _is_in_use(name, options)]
    if len(flags) > 1:
        yield f"{', '.join(flags[:-1])} and {flags[-1]} have no effect: {why}."
    elif flags:
        yield f"{flags[0]} has no effect: {why}."


def _is_in_use(name: str, options: Options) -> bool:
    return bool(getattr(options, name)) and (name, options.optimizer) != ("optimizer", "none")
