"""One job, as a user would write it. A model without images is read from FOLDER by from_pretrained.

python job.py NUMBER FOLDER
"""

import sys

import peft
import torch
import transformers
from cases import IMAGE_TOKEN, JOBS, PROCESSORS, config_of
from PIL import Image


def load(job, folder):
    trains = not job.get("generate") and job.get("mode") != "infer"
    config = config_of(job)
    config.get_text_config().use_cache = bool(job.get("generate"))
    if job["model"] in PROCESSORS:
        with torch.device("cuda"):
            model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    else:
        if trains and hasattr(config, "quantization_config"):
            config.quantization_config["dequantize"] = True
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, device_map="cuda")
    if job.get("adapter"):
        return peft.PeftModel.from_pretrained(model, f"{folder}/adapter")
    if job.get("checkpoint"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.get("lora"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=job["lora"], target_modules="all-linear"))
    torch.cuda.empty_cache()
    return model.train(trains)


def batch_for(job):
    size, length = map(int, job["inputs"][0].split("x"))
    batch = {"input_ids": torch.randint(3, 25000, (size, length))}
    if job["model"] in PROCESSORS:
        name, settings, tokens = PROCESSORS[job["model"]]
        shape = job["inputs"][1].partition(":")[2] if job["inputs"][1:] else f"{size}x1x3x1024x1024"
        _, count, _, height, width = map(int, shape.split("x"))
        image = Image.effect_noise((width, height), 50).convert("RGB")
        made = getattr(transformers, name)(**settings)([[image] * count] * size, return_tensors="pt")
        batch |= {key: made[key] for key in made if not key.startswith("num_")}
        for start in range(4, count * (tokens + 4), tokens + 4):
            batch["input_ids"][:, start : start + tokens] = IMAGE_TOKEN
        is_image = (batch["input_ids"] == IMAGE_TOKEN).long()
        if job["model"].startswith("qwen"):
            batch["mm_token_type_ids"] = is_image
        elif job["model"] == "gemma3":
            batch["token_type_ids"] = is_image
        elif job["model"] == "paligemma":  # the answer, after the image and the question
            batch["token_type_ids"] = (torch.arange(length) > tokens + 64).long().repeat(size, 1)
        elif job["model"] == "mllama":
            batch["cross_attention_mask"] = torch.ones(size, length, count, 4, dtype=torch.int64)
    return {key: x.to("cuda", torch.bfloat16 if x.is_floating_point() else None) for key, x in batch.items()}


def run(job, folder):
    model, batch = load(job, folder), batch_for(job)
    if new := job.get("generate"):
        mask = torch.ones_like(batch["input_ids"])
        model.generate(**batch, attention_mask=mask, do_sample=False, min_new_tokens=new, max_new_tokens=new)
    elif not model.training:
        for _ in range(3):
            with torch.inference_mode():
                model(**batch)
    else:
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5)
        for _ in range(3):
            loss = model(**batch, labels=batch["input_ids"]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    run(JOBS[int(sys.argv[1])], sys.argv[2])
