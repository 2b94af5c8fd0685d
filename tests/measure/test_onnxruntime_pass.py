"""The measuring pass, on the CPU provider where it can be."""

import json
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from memest.errors import MeasureError
from memest.measure.onnxruntime_pass import CUDA, make_feed, measure, profile_runs, with_weights
from tests.from_onnx.onnxruntime.oracle import model
from tests.models import example

CPU = ("CPUExecutionProvider", {})
HAS_CUDA = CUDA in ort.get_available_providers()
VGG = Path(__file__).parents[2] / "models" / "vgg16.onnx"
needs_gpu = pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu")


def saved(folder, batch="N"):
    proto = model(f"(float[{batch},256] x) => (float[?,?] y)", "[product] m = MatMul(x, w) y = Exp(m)", w=(256, 512))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="model.data")
    return folder / "model.onnx"


def test_the_result_is_plain_data_with_a_row_for_each_node(tmp_path):
    result = profile_runs(ort, saved(tmp_path), {"x": (64, 256)}, {}, CPU)
    assert json.loads(json.dumps(result)) == result
    assert [node["type"] for node in result["nodes"]] == ["MatMul", "Exp"]
    assert result["reserved"] >= result["allocated"] >= 2 * 64 * 512 * 4
    assert not result["made_up_weights"] and not result["out_of_memory"]


def test_absent_weights_are_made_up_elsewhere(tmp_path):
    path = saved(tmp_path)
    (tmp_path / "model.data").unlink()
    assert profile_runs(ort, path, {"x": (1, 256)}, {}, CPU)["made_up_weights"]
    assert list(tmp_path.iterdir()) == [path]


def test_values_steer_the_graph(tmp_path):
    onnx.save(model("(int64[2] size) => (float[?,?] y)", "y = ConstantOfShape(size)"), tmp_path / "model.onnx")
    result = profile_runs(ort, tmp_path / "model.onnx", {"size": (2,)}, {"size": (1024, 512)}, CPU)
    assert result["allocated"] >= 1024 * 512 * 4


def test_a_batch_that_the_file_forbids_says_what_to_do(tmp_path):
    with pytest.raises(MeasureError, match="dynamic axes"):
        profile_runs(ort, saved(tmp_path, batch=1), {"x": (4, 256)}, {}, CPU)


@pytest.mark.skipif(HAS_CUDA, reason="needs the CPU build")
def test_the_cpu_build_says_what_to_install(tmp_path):
    with pytest.raises(MeasureError, match=r"CPU build.*onnxruntime-gpu"):
        measure(saved(tmp_path), {"x": (1, 256)})


@pytest.mark.skipif(HAS_CUDA, reason="needs the CPU build")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_is_an_error(tmp_path):
    with pytest.raises(MeasureError, match="fell back to the CPU"):
        profile_runs(ort, saved(tmp_path), {"x": (1, 256)}, {}, (CUDA, {}))


@pytest.mark.gpu
@needs_gpu
def test_the_arena_holds_the_weights_and_the_process_holds_the_arena():
    result = measure(VGG, {"input": (4, 3, 224, 224)})
    assert 138_000_000 * 4 < result["allocated"] <= result["reserved"] < result["process"]


@pytest.mark.gpu
@needs_gpu
def test_running_out_of_memory_names_the_node_and_the_bytes():
    result = measure(VGG, {"input": (128, 3, 224, 224)}, arena="same-as-requested", gpu_mem_limit=1 << 30)
    assert "features.0" in result["out_of_memory"]["node"]
    assert result["out_of_memory"]["requested"] == 128 * 64 * 224 * 224 * 4


def test_a_weightless_training_export_runs_in_eval_mode(tmp_path):
    runnable = with_weights(example("unet"), tmp_path)
    norms = [node for node in onnx.load(runnable, load_external_data=False).graph.node if "BatchNorm" in node.op_type]
    assert norms and all(len(node.output) == 1 for node in norms)
    session = ort.InferenceSession(runnable, providers=["CPUExecutionProvider"])
    assert session.run(None, make_feed(session, {"input": (1, 3, 256, 256)}, {}))[0].shape[2:] == (256, 256)
