"""These names have moved to memest.options.parsing."""

from memest.options.parsing import Shape, nearest, parse_inputs, parse_version

__all__ = ["Shape", "nearest", "parse_inputs", "parse_version"]
