"""Pipelines with the real classes and tiny sizes."""

import json
import shutil

import pytest

CLIP = ("CLIPTextModel", {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1})
T5 = {"d_model": 512, "d_ff": 2048, "num_heads": 2, "num_layers": 1, "vocab_size": 8}
VAE = {"block_out_channels": [32, 32], "sample_size": 32, "force_upcast": False}
VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
UNET = {"sample_size": 16, "block_out_channels": [64], "cross_attention_dim": 32, "layers_per_block": 1}
UNET |= {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
WAN = ("WanTransformer3DModel", {"num_layers": 1, "num_attention_heads": 1, "ffn_dim": 64, "text_dim": 512})


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    pytest.importorskip("diffusers")
    from benchmarks.pipelines.folders import UNIPC, pipeline, write

    parent, euler = tmp_path_factory.mktemp("pipelines"), ("EulerDiscreteScheduler", {"steps_offset": 1})
    kind, parts = pipeline(
        "StableDiffusionPipeline", euler, ("UNet2DConditionModel", UNET), ("AutoencoderKL", VAE), CLIP
    )
    write(parent / "image", kind, parts)
    unchecked = {"safety_checker": [None, None], "feature_extractor": [None, None]}
    write(parent / "image-to-image", "StableDiffusionImg2ImgPipeline", parts, **unchecked)
    vae = ("AutoencoderKLWan", {"base_dim": 8, "num_res_blocks": 1})
    kind, parts = pipeline("WanPipeline", UNIPC, WAN, vae, ("UMT5EncoderModel", T5))
    write(parent / "video", kind, parts)
    write(parent / "two-denoisers", kind, parts | {"transformer_2": WAN}, boundary_ratio=0.5)
    return parent


@pytest.fixture
def edited(folders, tmp_path):
    """A copy of a pipeline, with other fields in one of its files."""

    def edit(name, file="model_index.json", **fields):
        path = shutil.copytree(folders / name, tmp_path / name) / file
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        return tmp_path / name

    return edit
