"""Shape rules for the operators of ai.onnx.ml, which scikit-learn and gradient-boosting converters write.

onnx gives most of them only a dtype. These follow ONNX Runtime, which takes a vector as one sample.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from memest.from_onnx.reading.facts import Fact, Facts
from memest.from_onnx.shapes.contradictions import expect
from memest.registry import Registry

RULES = Registry()


def _samples(x: Fact) -> int:
    return prod(x.shape[:-1])


def _labels(x: Fact, attributes: dict[str, Any]) -> tuple[Fact, int]:
    """A classifier's first output, and its number of classes."""
    names = attributes.get("classlabels_strings")
    labels = names or attributes.get("classlabels_ints") or attributes["classlabels_int64s"]
    return Fact((_samples(x),), "string" if names else "int64"), len(labels)


@RULES.register("Scaler", "Normalizer")
def _to_float(x: Fact, *, scale: Sequence[float] = (), **_: Any) -> Facts:
    if len(scale) > 1 and len(x.shape) < 3:
        expect("features", len(scale), x, -1)
    return (Fact(x.shape, "float32"),)


@RULES.register("Binarizer", "Imputer", "ZipMap")
def _same(x: Fact, **_: Any) -> Facts:
    """ZipMap gives a list of dictionaries, which holds as many numbers as the tensor."""
    return (Fact(x.shape, x.dtype),)


@RULES.register("LinearRegressor")
def _linear_regressor(x: Fact, *, coefficients: Sequence[float], targets: int = 1, **_: Any) -> Facts:
    expect("features", len(coefficients) // targets, x, -1)
    return (Fact((_samples(x), targets), "float32"),)


@RULES.register("SVMRegressor", "TreeEnsembleRegressor")
def _regressor(x: Fact, *, n_targets: int = 1, **_: Any) -> Facts:
    return (Fact((_samples(x), n_targets), "float32"),)


@RULES.register("LinearClassifier", "TreeEnsembleClassifier")
def _classifier(x: Fact, **attributes: Any) -> Facts:
    labels, classes = _labels(x, attributes)
    return labels, Fact((_samples(x), classes), "float32")


@RULES.register("SVMClassifier")
def _svm_classifier(x: Fact, **attributes: Any) -> Facts:
    """With support vectors and without probabilities, there is a score for each pair of classes."""
    labels, classes = _labels(x, attributes)
    is_pairwise = classes > 2 and sum(attributes.get("vectors_per_class", ())) and not attributes.get("prob_a")
    return labels, Fact((_samples(x), classes * (classes - 1) // 2 if is_pairwise else classes), "float32")


@RULES.register("FeatureVectorizer")
def _joined_features(*inputs: Fact, inputdimensions: Sequence[int]) -> Facts:
    samples = inputs[0].shape[0] if len(inputs[0].shape) > 1 else 1
    return (Fact((samples, sum(inputdimensions)), "float32"),)


@RULES.register("ArrayFeatureExtractor")
def _chosen_features(x: Fact, indices: Fact) -> Facts:
    return (Fact((*(x.shape[:-1] or (1,)), indices.size), x.dtype),)


@RULES.register("DictVectorizer")
def _from_dictionary(x: Fact, *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()) -> Facts:
    return (Fact((1, len(string_vocabulary or int64_vocabulary)), x.dtype),)


@RULES.register("CastMap")
def _cast_map(x: Fact, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Facts | None:
    dtype = {"TO_FLOAT": "float32", "TO_INT64": "int64", "TO_STRING": "string"}[cast_to]
    return None if map_form == "DENSE" else (Fact((1, max_map), dtype),)  # a dense result is as long as the map
