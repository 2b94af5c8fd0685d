"""Which settings are in use and who honours them, so that none is ignored in silence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from memest.errors import OptionError
from memest.notes import Note, Setting, Text, listed
from memest.options.table import DEFAULTS, SETTINGS, Options

# The settings that only make up for what an ONNX file leaves out.
FOR_FILES = frozenset(name for name, each in SETTINGS.items() if each.models == ("onnx",) and not each.runtimes)
# The first of these that applies is the reason given.
_WHY_IGNORED = {
    "onnxruntime": "ONNX Runtime runs the file as it is, and only for inference",
    "infer": "the estimate is for inference",
    "keep-all": "keep-all only adds up the sizes of the layers",
}


def honoured_by(kind: str) -> frozenset[str]:
    """The settings that one of MODEL_KINDS follows. A front end whose batch is fixed takes "batch" out."""
    return frozenset(name for name, option in SETTINGS.items() if kind in option.models)


def settings_of(options: Options) -> dict[str, Any]:
    """The settings that the user named or that differ from their defaults, as the keywords that would give them."""
    defaults = Options(mode=options.mode, batch=options.batch)  # every report states these two anyway
    values = {name: getattr(options, name) for name in SETTINGS}
    return {name: value for name, value in values.items() if name in options.given or value != getattr(defaults, name)}


def refuse(options: Options, settings: Iterable[str], what: Text) -> None:
    """Raises OptionError if one of these settings is in use. `what` names the kind of model and the cure."""
    for name in sorted(settings):
        if getattr(options, name) != getattr(DEFAULTS, name):
            raise OptionError(Note("{} doesn't apply to {}.", Setting(name), what))


def ignored_options(options: Options) -> Iterator[Note]:
    """Takes settled options, since a graph that can't train is estimated for inference."""
    case = next((each for each in _WHY_IGNORED if each in (options.runtime, options.mode)), "")
    ignored = [Setting(name) for name, each in SETTINGS.items() if case in each.ignored_in and _is_on(name, options)]
    if ignored:
        yield Note("{} {} no effect: {}.", listed(ignored), "have" if ignored[1:] else "has", _WHY_IGNORED[case])


def _is_on(name: str, options: Options) -> bool:
    return name in options.given and getattr(options, name) not in (False, (), "none")
