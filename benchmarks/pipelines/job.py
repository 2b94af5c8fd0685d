"""One job on a real GPU, written with diffusers alone. It takes the options of memest, and prints its peaks as JSON.

    python benchmarks/pipelines/job.py FOLDER --input 1x3x1024x1024 --precision bf16 [--cap BYTES] [...]

The weights are zeros. `--save` writes them beside the folder, for the jobs that need from_pretrained.
"""

import argparse
import importlib
import inspect
import json
import os
from pathlib import Path

import accelerate
import diffusers
import diffusers.training_utils
import peft
import pynvml
import torch
import transformers

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
PROMPT = "a harbour at dawn"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
for flag in ("--input", "--precision", "--offload", "--quantize", "--mode", "--checkpoint"):
    parser.add_argument(flag)
for flag in ("--lora", "--cap"):
    parser.add_argument(flag, type=int)
for flag in ("--vae-tiling", "--from-pretrained", "--save"):
    parser.add_argument(flag, action="store_true")
args = parser.parse_args()
dtype = DTYPES[args.precision.removeprefix("amp-")]
with_weights = f"{args.folder}-with-weights"


def built(name, library, kind):
    kind = getattr(importlib.import_module(library), kind)
    if not issubclass(kind, torch.nn.Module):
        return kind.from_pretrained(args.folder / name)
    with accelerate.init_empty_weights():
        if library == "transformers":
            model = kind(transformers.AutoConfig.from_pretrained(args.folder / name))
        else:
            model = kind.from_config(kind.load_config(args.folder / name))
    for module in model.modules():
        for key, weight in list(module.named_parameters(recurse=False)):
            setattr(module, key, torch.nn.Parameter(torch.zeros(weight.shape, dtype=dtype)))
    if library == "transformers":
        model.tie_weights()
    return model.to(dtype).eval()


def load():
    index = json.loads((args.folder / "model_index.json").read_text())
    kind = getattr(diffusers, index["_class_name"])
    if not (args.from_pretrained or args.quantize):
        parts = {name: built(name, *x) if x[0] else None for name, x in index.items() if isinstance(x, list)}
        return kind(**parts, **{name: x for name, x in index.items() if isinstance(x, bool)})
    fields = {"load_in_8bit": True}
    if args.quantize == "nf4":
        fields = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        fields |= {"bnb_4bit_compute_dtype": dtype}
    names = [name for name in index if name.startswith(("text_encoder", "transformer", "unet"))]
    backend = "bitsandbytes_4bit" if args.quantize == "nf4" else "bitsandbytes_8bit"
    quantization = args.quantize and diffusers.PipelineQuantizationConfig(backend, fields, names)
    return kind.from_pretrained(with_weights, torch_dtype=dtype, quantization_config=quantization)


def generate(pipeline, batch, frames, height, width):
    if args.offload == "layers":
        pipeline.enable_sequential_cpu_offload()
    elif args.offload:
        pipeline.enable_model_cpu_offload()
    else:
        pipeline.to("cuda")
    if args.vae_tiling:
        pipeline.vae.enable_tiling()
    size = {"num_frames": frames[0]} if frames else {"num_images_per_prompt": batch}
    prompt = " ".join([PROMPT] * 128) if args.cap else PROMPT
    prompt = [prompt] * batch if frames and batch > 1 else prompt
    pipeline(prompt=prompt, height=height, width=width, num_inference_steps=8 if args.cap else 4, **size)


def predict(pipeline, denoiser, noisy, timesteps, text):
    """What the training script of each family passes."""
    batch, name = len(noisy), type(pipeline).__name__
    if name == "StableDiffusionXLPipeline":
        added = {"text_embeds": text[2], "time_ids": torch.ones(batch, 6, device="cuda", dtype=dtype)}
        return denoiser(noisy, timesteps, text[0], added_cond_kwargs=added, return_dict=False)[0]
    if name == "FluxPipeline":
        height, width = noisy.shape[-2:]
        return denoiser(
            hidden_states=pipeline._pack_latents(noisy, *noisy.shape),
            timestep=timesteps / 1000,
            guidance=torch.ones(batch, device="cuda"),
            encoder_hidden_states=text[0],
            pooled_projections=text[1],
            txt_ids=text[2],
            img_ids=pipeline._prepare_latent_image_ids(batch, height // 2, width // 2, "cuda", dtype),
            return_dict=False,
        )[0]
    return denoiser(noisy, timesteps, text[0], return_dict=False)[0]


def train(pipeline, batch, frames, height, width):
    accelerator = accelerate.Accelerator(mixed_precision=args.precision.removeprefix("amp-"))
    denoiser = pipeline.components.get("unet") or pipeline.transformer
    frozen = [x for x in pipeline.components.values() if isinstance(x, torch.nn.Module) and x is not denoiser]
    if isinstance(pipeline, diffusers.StableDiffusionXLPipeline):
        pipeline.vae.float()
    for each in frozen:
        each.requires_grad_(False)
        each if args.offload else each.to("cuda")
    if args.lora:
        denoiser.requires_grad_(False).to("cuda")
        denoiser.add_adapter(peft.LoraConfig(r=args.lora, init_lora_weights="gaussian", target_modules=ATTENTION))
        if dtype == torch.float16:
            diffusers.training_utils.cast_training_params(denoiser)
    else:
        denoiser.float()
    if args.checkpoint:
        denoiser.enable_gradient_checkpointing()
    trained = [each for each in denoiser.parameters() if each.requires_grad]
    denoiser, optimizer = accelerator.prepare(denoiser.train(), torch.optim.AdamW(trained))
    takes = inspect.signature(pipeline.encode_prompt).parameters
    settings = {"do_classifier_free_guidance": False, "num_images_per_prompt": 1, "max_sequence_length": 512}
    settings = {name: value for name, value in settings.items() if name in takes}
    for _ in range(5):
        pixels = torch.randn(batch, 3, *frames, height, width).cuda()
        for each in frozen if args.offload else ():
            each.to("cuda")
        with torch.no_grad():
            latents = pipeline.vae.encode(pixels.to(pipeline.vae.dtype)).latent_dist.sample().to(dtype)
            text = pipeline.encode_prompt([PROMPT] * batch, device=torch.device("cuda"), **settings)
        for each in frozen if args.offload else ():
            each.to("cpu")
        noise, timesteps = torch.randn_like(latents), torch.randint(0, 1000, (batch,), device="cuda")
        prediction = predict(pipeline, denoiser, 0.5 * latents + 0.5 * noise, timesteps, text)
        loss = torch.nn.functional.mse_loss(prediction.float(), noise.reshape(prediction.shape).float())
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def main():
    if args.save:
        return load().save_pretrained(with_weights)
    if args.cap:
        torch.cuda.set_per_process_memory_fraction(args.cap / torch.cuda.mem_get_info()[1])
    batch, _, *frames, height, width = map(int, args.input.split("x"))
    (train if args.mode == "train" else generate)(load(), batch, frames, height, width)
    pynvml.nvmlInit()
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    held = next((each.usedGpuMemory for each in running if each.pid == os.getpid()), None)
    reserved = torch.cuda.max_memory_reserved()
    peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": reserved}
    peaks |= {"process": held and held - torch.cuda.memory_reserved() + reserved, "gpu": torch.cuda.get_device_name()}
    versions = {each.__name__: each.__version__ for each in (torch, diffusers, transformers)}
    return print(json.dumps(peaks | {"versions": versions}))


if __name__ == "__main__":
    main()
