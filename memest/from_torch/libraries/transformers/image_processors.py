"""Finds the image processor of a model, with the settings that its whole processor would call it with."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from memest.from_torch.libraries.transformers.names import TRANSFORMERS

_MIN_AREA = 100_000  # a limit above this counts pixels, and one below it is a side
_LARGEST_AREA = 1 << 27


def image_processor(config: Any, saved: Mapping[str, Any] | None) -> Callable[..., Mapping[str, Any]]:
    """`saved` is the model's preprocessor_config.json. Without it, the class's defaults are fitted to the config."""
    transformers = import_module("transformers")
    TRANSFORMERS.check("transformers.processing_utils")
    whole = transformers.PROCESSOR_MAPPING.get(type(config), None)
    defaults = whole.valid_processor_kwargs._defaults.get("images_kwargs", {}) if whole else {}
    fields = {key: value for key, value in (saved or {}).items() if key != "auto_map"}
    if "image_processor_type" not in fields:
        if not (name := _class_name(config, whole)):
            raise LookupError("no preprocessor_config.json beside the config names its image processor")
        fields["image_processor_type"] = name
    with tempfile.TemporaryDirectory() as folder:  # AutoImageProcessor reads only files

        def build(settings: Mapping[str, Any]) -> Any:
            Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
            return transformers.AutoImageProcessor.from_pretrained(folder, config=config, trust_remote_code=False)

        processor = build(fields)
        if saved is None:
            processor = build(fields | _from_config(config, processor.to_dict()))
    known = processor.valid_kwargs.__annotations__
    keywords = {key: value for key, value in defaults.items() if key in known}
    # Where the model merges patches and the image processor doesn't know it, the sides must suit the merged ones.
    if (merged := vars(config).get("spatial_merge_size")) and "patch_size" in known and "merge_size" not in known:
        keywords["patch_size"] = config.vision_config.patch_size * merged
    return partial(processor, **keywords, return_tensors="pt")


def _class_name(config: Any, whole: Any) -> str | None:
    """A model may have no image processor of its own, and share that of the models with the same whole processor."""
    for_images = import_module("transformers.models.auto.image_processing_auto").IMAGE_PROCESSOR_MAPPING_NAMES
    wholes = import_module("transformers.models.auto.processing_auto").PROCESSOR_MAPPING_NAMES
    relatives = [kind for kind, name in wholes.items() if whole and name == whole.__name__]
    for kind in (config.model_type, *relatives):
        if names := for_images.get(kind):
            return str(next(filter(None, names.values() if isinstance(names, Mapping) else names)))
    return None


def _from_config(config: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    vision = getattr(config, "vision_config", None) or config
    stated = config.to_dict() | vision.to_dict()
    stated |= {"merge_size": stated.get("spatial_merge_size"), "max_image_tiles": stated.get("max_num_tiles")}
    shared = ("patch_size", "temporal_patch_size", "merge_size", "image_grid_pinpoints", "max_image_tiles")
    settings = {key: stated[key] for key in shared if key in defaults and stated.get(key)}
    sizes = {
        key: defaults[key] for key in ("max_image_size", "crop_size", "size") if isinstance(defaults.get(key), dict)
    }
    if sizes.get("size", {}).get("longest_edge", 0) > _MIN_AREA:  # the model's own limit may be far above the default
        return settings | {"size": sizes["size"] | {"longest_edge": _LARGEST_AREA}}
    if sizes and isinstance(side := stated.get("image_size"), int | list | tuple):
        # The first of these is the tile that the model sees, and the others keep their ratio to it.
        side, tile = side if isinstance(side, int) else side[0], max(next(iter(sizes.values())).values())
        settings |= {key: {name: each * side // tile for name, each in size.items()} for key, size in sizes.items()}
    return settings
