"""Finding a pipeline, and refusing what is none. The mock of the Hub lives in the HTTP client: no socket is opened."""

import hashlib
import shutil
import sys

import pytest

import memest
from memest.errors import ModelError, OptionError, ShapeError
from tests.from_torch.config.test_hub import httpx, hub

COMMIT = "a" * 40
NOT_FETCHED = ("unet/diffusion_pytorch_model.safetensors", "unet/x.safetensors.index.json", "README.md", "demo/a.json")


class MockHub:
    def __init__(self, folder):
        self.files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        self.needed, self.fetched, self.reachable = set(self.files), set(), True
        self.files |= dict.fromkeys(NOT_FETCHED, b"{}")

    def __call__(self, request):
        if not self.reachable:
            raise httpx.ConnectError("Name or service not known")
        path, tags = request.url.path, {name: hashlib.sha1(x).hexdigest() for name, x in self.files.items()}
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(x), "oid": tags[name]} for name, x in self.files.items()
            ]
            return httpx.Response(200, json=listed)
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": "acme/painter", "sha": COMMIT, "siblings": siblings})
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in self.files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        self.fetched.add(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{tags[name]}"', "Content-Length": str(len(self.files[name]))}
        return httpx.Response(200, headers=headers, content=self.files[name] if request.method == "GET" else b"")


@pytest.fixture
def mock_hub(folders, tmp_path, monkeypatch):
    served = MockHub(folders / "image")
    for name, value in {"CACHE": str(tmp_path / "cache"), "OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True}.items():
        monkeypatch.setattr(hub.constants, f"HF_HUB_{name}", value)
    hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(served)))
    yield served
    hub.set_client_factory(hub.utils._http.default_client_factory)


def test_only_configs_and_tokenizers_are_fetched_and_the_cache_serves_without_a_network(mock_hub, folders):
    by_name = memest.estimate("hf:acme/painter")
    assert (by_name.model, mock_hub.fetched) == ("hf:acme/painter", mock_hub.needed)
    mock_hub.reachable = False
    others = ("https://huggingface.co/acme/painter/blob/main/model_index.json", folders / "image" / "model_index.json")
    assert [memest.estimate(each).peak for each in others] == [by_name.peak] * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"_class_name": "StableDifusionPipeline"}, "doesn't have.*StableDiffusionPipeline.*pip install --upgrade"),
        ({"_class_name": None}, "describes no pipeline"),
        ({"_class_name": "AutoencoderKL"}, "is no DiffusionPipeline"),
        ({"_class_name": ["my_pipeline", "Mine"]}, "code from outside diffusers and transformers"),
        ({"unet": ["this", "Unet"]}, "code from outside diffusers and transformers"),
        ({"unet": [None, None]}, "no denoiser"),
        ({"_class_name": "KandinskyV22Pipeline"}, "needs image_embeds.*script"),
    ],
)
def test_an_index_that_memest_cannot_follow_is_refused(edited, fields, message):
    with pytest.raises(ModelError, match=message):
        memest.estimate(edited("image", **fields))
    assert "this" not in sys.modules


@pytest.mark.parametrize(("part", "message"), [("unet", "config.json can't be read"), ("tokenizer", "is missing")])
def test_a_missing_part_is_named(edited, part, message):
    shutil.rmtree((folder := edited("image")) / part)
    with pytest.raises(ModelError, match=f"{part}.*{message}"):
        memest.estimate(folder)


def test_a_config_that_its_class_refuses_is_named(edited):
    with pytest.raises(ModelError, match="unet can't be loaded"):
        memest.estimate(edited("image", "unet/config.json", block_out_channels=[64, 64]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": "2x2048"}, "images x 3 x height x width"),
        ({"inputs": "1x3x9x64x64"}, "images x 3 x height x width"),
        ({"inputs": {"prompt": "1x77"}}, "takes one shape"),
        ({"generate": 8}, "generate= doesn't apply to a diffusion pipeline"),
        ({"devices": 2}, "devices= doesn't apply to a diffusion pipeline"),
        ({"offload": "optimizer"}, 'Use offload="models" or offload="layers"'),
        ({"offload": "layers", "quantize": "nf4"}, "not modelled with quantized weights"),
        ({"offload": "layers", "mode": "train"}, "not modelled with training"),
        ({"precision": "amp-bf16"}, 'Use precision="bf16"'),
        ({"lora": 4, "mode": "infer"}, 'needs mode="train"'),
        ({"quantize": "nf4", "mode": "train"}, "Add adapters"),
    ],
)
def test_an_option_that_a_pipeline_cannot_follow_is_refused(folders, settings, message):
    with pytest.raises(OptionError, match=message):
        memest.estimate(folders / "image", **settings)


@pytest.mark.parametrize(("size", "message"), [("36x36", "divisible by 8"), ("16384x64", "at most 8,192 pixels")])
def test_a_size_that_it_cannot_run_is_refused(folders, size, message):
    with pytest.raises(ShapeError, match=message):
        memest.estimate(folders / "image", size)


@pytest.mark.parametrize("settings", [{"vae_tiling": True}, {"offload": "models"}])
def test_other_models_refuse_the_options_of_pipelines(save_config, settings):
    with pytest.raises(OptionError, match="is for a diffusion pipeline"):
        memest.estimate(save_config(), "1x16", **settings)


def test_without_diffusers_it_gives_the_install_command(folders, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ModelError, match=r"needs diffusers, which is not installed. Run: pip install diffusers"):
        memest.estimate(folders / "image")
