"""Where the example graphs are."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
MIB, GIB = 1 << 20, 1 << 30


def example(name):
    return ROOT / "models" / f"{name}.onnx"
