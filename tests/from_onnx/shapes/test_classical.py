"""The operators of ai.onnx.ml, against what onnxruntime computes."""

import numpy as np
import onnx
import pytest
from onnx import helper

import memest
from tests.from_onnx.helpers import assert_agrees_with_onnxruntime, graph_of, output_shapes

LEAF = {
    **{f"nodes_{name}": [0] for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")},
    "nodes_modes": ["LEAF"],
    "nodes_values": [0.0],
}
TARGETS = {"target_treeids": [0], "target_nodeids": [0], "target_ids": [0], "target_weights": [1.0]}
VOTES = {"class_treeids": [0], "class_nodeids": [0], "class_ids": [0], "class_weights": [1.0]}
VECTORS = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 3.0], "support_vectors": [1.0] * 16}
SVC = {**VECTORS, "vectors_per_class": [1] * 4, "coefficients": [1.0] * 12, "rho": [0.0] * 6}
FOUR = {"classlabels_ints": [0, 1, 2, 3]}
CASES = [
    ("Scaler", {"offset": [0.0], "scale": [2.0]}),
    ("Normalizer", {"norm": "L2"}),
    ("Binarizer", {}),
    ("Imputer", {"imputed_value_floats": [0.0], "replaced_value_float": 1.0}),
    ("OneHotEncoder", {"cats_int64s": [0, 1, 2]}),
    ("FeatureVectorizer", {"inputdimensions": [6]}),
    ("LinearRegressor", {"coefficients": [1.0] * 8, "intercepts": [0.0] * 2, "targets": 2}),
    ("SVMRegressor", {**VECTORS, "n_supports": 4, "coefficients": [1.0] * 4, "rho": [0.0]}),
    ("TreeEnsembleRegressor", {**LEAF, **TARGETS, "n_targets": 3}),
    ("TreeEnsembleClassifier", {**LEAF, **VOTES, "classlabels_int64s": [0, 1]}),
    ("LinearClassifier", {"coefficients": [1.0] * 4, "intercepts": [0.0], "classlabels_ints": [0, 1]}),
    ("LinearClassifier", {"coefficients": [1.0] * 16, "intercepts": [0.0] * 4, **FOUR}),
    ("SVMClassifier", SVC | FOUR),
    ("SVMClassifier", SVC | FOUR | {"prob_a": [1.0] * 6, "prob_b": [0.0] * 6}),
    ("ArrayFeatureExtractor", {}),
]


def classical(op, attributes, declared=None):
    outputs = ["y", "scores"] if op.endswith("Classifier") else ["y"]
    inputs = ["x", "columns"] if op == "ArrayFeatureExtractor" else ["x"]
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", **attributes)],
        "g",
        [declared or helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [None, 4])],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(np.array([0, 2]), "columns")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


@pytest.mark.parametrize(("op", "attributes"), CASES)
def test_shapes_and_placement(op, attributes):
    model = classical(op, attributes)
    assert_agrees_with_onnxruntime(model, graph_of(model, batch=5))
    result = memest.estimate(model, batch=5, runtime="onnxruntime")
    assert (result.peak.allocated, result.incomplete) == (0, False)
    assert "runs on the CPU" in result.warnings[0]
    assert "PyTorch doesn't run" in memest.estimate(model, batch=5, runtime="torch").warnings[0]


def test_a_dictionary_is_one_sample():
    floats = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    declared = helper.make_value_info("x", helper.make_map_type_proto(onnx.TensorProto.STRING, floats))
    model = classical("DictVectorizer", {"string_vocabulary": ["a", "b", "c"]}, declared)
    assert output_shapes(graph_of(model)) == [(1, 3)]


def test_the_wrong_number_of_features_is_refused():
    with pytest.raises(memest.ShapeError, match="takes 4 features"):
        graph_of(classical("LinearRegressor", {"coefficients": [1.0] * 4}), (5, 7))
