"""Loading: weights stay on disk, and what is not a sound ONNX file gets one clear message."""

import gzip
import io
import json
import pickle
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import memest
from memest.errors import ModelError, ShapeError
from memest.from_onnx.model import load
from memest.from_onnx.reading import model_file, without_weights
from memest.from_onnx.reading.external_files import files_of
from memest.from_onnx.reading.stored_values import Store
from memest.options import Options
from tests.from_onnx.helpers import graph_of, output_shapes, parse

WEIGHT = np.arange(20_000, dtype="float32").reshape(100, 200) % 1024
LINEAR = "g (float[N,100] x) => (y) { t = MatMul(x, w)  y = Reshape(t, parts) }"


def linear():
    return parse(LINEAR, w=WEIGHT, parts=[-1, 20, 10])


def saved(model, folder, **settings):
    onnx.save(model, folder / "model.onnx", **settings)
    return folder / "model.onnx"


def with_external_data(folder):
    return saved(linear(), folder, save_as_external_data=True, location="weights", size_threshold=0)


@pytest.mark.parametrize(
    ("dtype", "raw"), [("float32", True), ("float32", False), ("float16", False), ("int64", False)]
)
@pytest.mark.parametrize("place", ["initializer", "node", "branch"])
def test_weights_are_skipped_and_read_on_demand(tmp_path, monkeypatch, place, dtype, raw):
    monkeypatch.setattr(model_file, "_PARSE_WHOLE_BELOW", 0)
    weight = WEIGHT.astype(dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
    tensor = onnx.helper.make_tensor("w", code, weight.shape, weight.tobytes() if raw else weight, raw)
    model = parse(
        "g () => (y) { y = If(yes) <then_branch = a () => (u) { u = Neg(w) }, else_branch = b () => (v) {"
        " v = Not(yes) }> }",
        yes=True,
    )
    if place == "node":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        (model.graph if place == "initializer" else model.graph.node[0].attribute[0].g).initializer.append(tensor)
    path = saved(model, tmp_path)
    with path.open("rb") as file:
        assert len(without_weights.without_weights(file, path.stat().st_size)) < 400
    graph = graph_of(path)
    assert (graph.tensors["w"].origin, graph.tensors["w"].bytes) == ("initializer", weight.nbytes)
    np.testing.assert_array_equal(graph.stored.read("w"), weight)
    np.testing.assert_array_equal(graph.stored.sample("w", [5, 19_999]), weight.flat[[5, 19_999]])


def test_external_data_is_read_where_it_is_needed(tmp_path):
    graph = load(with_external_data(tmp_path)).graph(Options(batch=3))
    assert output_shapes(graph) == [(3, 20, 10)]
    np.testing.assert_array_equal(graph.stored.sample("w", [201]), [201])
    np.testing.assert_array_equal(graph.stored.read("w"), WEIGHT)


def test_absent_weights_do_no_harm(tmp_path):
    path = saved(linear(), tmp_path, save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    graph = graph_of(path)
    assert output_shapes(graph) == [(1, 20, 10)]
    assert graph.stored.read("w") is graph.stored.sample("w", [0]) is None


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "absent"])
def test_external_data_is_never_read_from_outside_the_folder(tmp_path, way):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    (folder := tmp_path / "inner").mkdir()
    (folder / "link").symlink_to(tmp_path / "weights")
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"parent": "../weights", "absolute": str(tmp_path / "weights")}.get(way, way)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert Store(folder / "model.onnx").decode(model.graph.initializer[0]) is None
    with pytest.raises(ShapeError, match=r"'parts'.*external data file"):
        graph_of(folder / "model.onnx")


@pytest.mark.parametrize(("dtype", "size"), [("INT4", 5 * 10**11), ("FLOAT8E4M3FN", 10**12), ("FLOAT", 4 * 10**12)])
def test_a_huge_declared_tensor_is_only_arithmetic(dtype, size):
    model = parse("g () => (y) { y = Identity(w) }", opset=21)
    model.graph.initializer.add(name="w", dims=[10**6, 10**6], data_type=getattr(onnx.TensorProto, dtype))
    assert graph_of(model).tensors["y"].bytes == size


def test_a_huge_list_of_sizes_is_refused_unexpanded():
    with pytest.raises(ShapeError, match="more than 32 axes"):
        graph_of(parse("g (int64[2000000000] sizes) => (y) { y = ConstantOfShape(sizes) }"))


def test_what_the_file_says_of_its_nodes_and_tensors_is_kept():
    model = parse(
        "g (float[N,2] x) => (y) <float[2] w> { w = Constant<value_floats=[1.0,2.0]>()  same = Identity(w)"
        " y = Mul(x, same) }"
    )
    model.graph.node[2].metadata_props.add(key="namespace", value="scale")
    model.graph.value_info[0].metadata_props.add(key="kind", value="PARAMETER")
    graph = graph_of(model)
    assert [(node.name, node.metadata) for node in graph.nodes] == [
        ("Identity_1", {}),
        ("Mul_2", {"namespace": "scale"}),
    ]
    assert (graph.tensors["w"].origin, graph.tensors["w"].metadata) == ("initializer", {"kind": "PARAMETER"})
    assert [graph.tensors[name].depends_on_input for name in ("x", "w", "same", "y")] == [True, False, False, True]
    assert graph.tensors["same"].value.tolist() == [1, 2]


def test_nodes_out_of_order_are_sorted():
    graph = graph_of(parse("g (float[1] x) => (y) { y = Add(a, b)  b = Neg(a)  a = Relu(x) }"))
    assert [node.op for node in graph.nodes] == ["Relu", "Neg", "Add"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(a)  a = Add(x, b)  b = Neg(a)", "cycle: node 'Add_1'"),
        ("y = Add(x, lost)", "'lost', which nothing makes"),
        ("y = Relu(x)  y = Neg(x)", "Two nodes write the tensor 'y'"),
    ],
)
def test_a_broken_graph(body, message):
    with pytest.raises(ModelError, match=message):
        load(parse(f"g (float[1] x) => (y) {{ {body} }}"))


def checkpoint(**settings):
    torch.save({"w": torch.zeros(2)}, file := io.BytesIO(), **settings)
    return file.getvalue()


def safetensors(length):
    return struct.pack("<Q", length) + json.dumps({"w": {"dtype": "F32"}}).encode().ljust(length)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (linear().SerializeToString()[:5000], "cut short"),
        (b"\x08\x0a", "cut short"),
        (b"hello, world\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'{"error": "not found"}', "is JSON"),
        (checkpoint(), "PyTorch checkpoint.*torch.onnx.export"),
        (checkpoint(_use_new_zipfile_serialization=False), "torch.onnx.export"),
        (pickle.dumps([1]), "pickle"),
        (safetensors(64), "safetensors.*torch.onnx.export"),
        (safetensors(0x108), "safetensors"),
        (safetensors(0x380), "safetensors"),
        (b'ir_version: 10 graph { node { op_type: "Rel', "ONNX as text, but it can't be parsed"),
        (b'name: "LeNet"\nlayer {', "Caffe"),
        ("ir_version: 10".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"x"), "Unpack"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_onnx_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "model.onnx")


@pytest.mark.parametrize(("name", "message"), [("modle.onnx", "does not exist"), (".", "is a folder")])
def test_a_wrong_path_suggests_the_file(tmp_path, name, message):
    saved(linear(), tmp_path)
    with pytest.raises(ModelError, match=rf"{message}.*model\.onnx"):
        load(tmp_path / name)


def test_a_standard_graph_needs_no_slow_import(tmp_path):
    script = (
        "import sys; from memest.from_onnx.model import load; from memest.options import Options;"
        "load(sys.argv[1]).graph(Options()); print({'onnx_ir', 'sympy', 'onnx.reference'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved(linear(), tmp_path)], text=True) == "set()\n"


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("text_format", ["textproto", "onnxtxt", "json"])
@pytest.mark.parametrize(("name", "start", "newline"), [("model.onnx", "", "\n"), ("model.json", "\ufeff", "\r\n")])
def test_a_text_format_gives_the_same_estimate(tmp_path, text_format, name, start, newline):
    model = parse(LINEAR, w=WEIGHT[:, :4], parts=[-1, 2, 2])
    onnx.save(model, path := tmp_path / (name if text_format == "json" else "model.txt"), text_format)
    path.write_text(start + path.read_text(), "utf-8", newline=newline)
    assert memest.estimate(path, batch=3).peak == memest.estimate(model, batch=3).peak


def test_the_files_of_a_model_include_those_that_bodies_and_attributes_name(tmp_path):
    def external(location):
        entry = onnx.StringStringEntryProto(key="location", value=location)
        return onnx.TensorProto(name=location, data_type=1, data_location=1, external_data=[entry])

    model = parse("g (bool x) => (y) { y = If(x) <then_branch = a () => (u) { u = Not(x) }> }")
    body = model.graph.node[0].attribute[0].g
    model.graph.initializer.append(external("main"))
    body.initializer.append(external("sub/body"))
    body.sparse_initializer.add(values=external("sparse"))
    model.functions.add().node.append(onnx.helper.make_node("Constant", [], ["c"], value=external("function")))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert set(files_of(path)) == {tmp_path / name for name in ("model.onnx", "main", "sub/body", "sparse", "function")}
