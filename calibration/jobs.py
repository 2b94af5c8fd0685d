"""Jobs that fragment memory: their batches differ in shape, or a few of their tensors are very large.

    python calibration/jobs.py NAME BATCH STEPS [SEED]

It is a plain training script, so memest can estimate it. calibration.long_runs records it on a GPU.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Job(NamedTuple):
    model: Callable[[], nn.Module]
    draw: Callable[[Random, int], list[Tensor]]  # one batch of this many samples, on the CPU
    run: Callable[..., Tensor]  # takes the model and the batch, and returns the loss or the result
    trains: bool = True
    autocast: bool = True


def length(random: Random, typical: int, most: int, spread: float = 0.6) -> int:
    return max(8, min(most, int(typical * random.lognormvariate(0, spread))))


def padded(typical: int, most: int, random: Random, batch: int) -> list[Tensor]:
    lengths = torch.tensor([length(random, typical, most) for _ in range(batch)])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return [mask * 5, mask]


def text_pairs(random: Random, batch: int) -> list[Tensor]:
    return [*padded(100, 512, random, batch), padded(30, 160, random, batch)[0]]


def bucketed(random: Random, batch: int) -> list[Tensor]:
    """As many sequences of one length as make up a budget of tokens."""
    tokens = length(random, 120, 512)
    mask = torch.ones(batch * 512 // tokens, tokens, dtype=torch.int64)
    return [mask * 5, mask]


def full_text(tokens: int, random: Random, batch: int) -> list[Tensor]:
    return [torch.full((batch, tokens), 5), torch.ones(batch, tokens, dtype=torch.int64)]


def photos(random: Random, batch: int) -> list[Tensor]:
    """All upright or all lying, as a sampler that groups by aspect ratio gives them."""
    order = random.choice((1, 1, -1))
    sides = [random.choice((480, 427, 426, random.randint(320, 640))) for _ in range(batch)]
    return [torch.zeros(3, *(side, 640)[::order]) for side in sides]


def mixed_photos(random: Random, batch: int) -> list[Tensor]:
    return [photos(random, 1)[0] for _ in range(batch)]


def squares(random: Random, batch: int) -> list[Tensor]:
    return [torch.zeros(batch, 3, side := random.randrange(160, 321, 32), side)]


def crops(least: int, most: int, random: Random, batch: int) -> list[Tensor]:
    return [torch.zeros(batch, 3, random.randrange(least, most, 8), random.randrange(least, most, 8))]


def waveforms(random: Random, batch: int) -> list[Tensor]:
    return [torch.zeros(batch, max(length(random, 70_000, 250_000, 0.4) for _ in range(batch)))]


def graph(nodes: int, degree: float) -> list[Tensor]:
    return [torch.zeros(nodes, 128), torch.arange(2 * int(nodes * degree)).remainder(nodes).view(2, -1)]


def small_graphs(random: Random, batch: int) -> list[Tensor]:
    return graph(sum(length(random, 600, 6000, 0.8) for _ in range(batch)), random.uniform(9, 12))


def whole_graph(degree: int, random: Random, batch: int) -> list[Tensor]:
    return graph(1000 * batch, degree)


def vision(name: str, **settings: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def language(kind: str, task: str, dtype: torch.dtype = torch.float32, **settings: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, f"AutoModel{task}").from_config(config, dtype=dtype)


def llama(layers: int, vocabulary: int, dtype: torch.dtype = torch.float32) -> nn.Module:
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "use_cache": False}
    return language("llama", "ForCausalLM", dtype, num_hidden_layers=layers, vocab_size=vocabulary, **sizes)


def with_lora(vocabulary: int, checkpoint: bool) -> nn.Module:
    import peft

    model = llama(6, vocabulary, torch.bfloat16)
    if checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.cells, self.head = nn.Embedding(20_000, 512), nn.LSTM(512, 512, 2), nn.Linear(512, 20_000)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.cells(self.embed(tokens.T))[0])


class GraphNetwork(nn.Module):
    """Passes a message along each edge, so a tensor for the edges is many times one for the nodes."""

    def __init__(self, layers: int, attends: bool) -> None:
        super().__init__()
        self.layers, self.attends = nn.ModuleList(nn.Linear(128, 128) for _ in range(layers)), attends

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        weights = torch.ones_like(source, dtype=x.dtype)[:, None]
        for layer in self.layers:
            x = layer(x)
            if self.attends:
                scores = x.sum(1, keepdim=True)
                weights = (scores.index_select(0, source) + scores.index_select(0, target)).sigmoid()
            x = F.dropout(torch.zeros_like(x).index_add_(0, target, weights * x.index_select(0, source)).relu())
        return x


class WideGraphNetwork(nn.Module):
    """Sums over the neighbours, with batch norm. One tensor for the edges makes up half of the peak."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((128, 256), (256, 256), (256, 40)))
        self.norms = nn.ModuleList(nn.BatchNorm1d(256) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for at, layer in enumerate(self.layers):
            x = layer(x)
            x = torch.zeros_like(x).scatter_add_(
                0, edges[1, :, None].expand(-1, x.shape[1]), x.index_select(0, edges[0])
            )
            x = F.dropout(self.norms[at](x).relu()) if at < len(self.norms) else x
        return x


class Index(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vectors = torch.zeros(1_000_000, 768, device="cuda")

    def forward(self, queries: Tensor) -> Tensor:
        return (queries @ self.vectors.T).softmax(1).amax(1)


def upscaler() -> nn.Module:
    body = [layer for _ in range(4) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.GELU())]
    return nn.Sequential(nn.Conv2d(3, 64, 3), *body, nn.Conv2d(64, 256, 3), nn.PixelShuffle(2), nn.Conv2d(64, 3, 3))


def detection_loss(model: nn.Module, *images: Tensor) -> Tensor:
    boxes = torch.tensor([[10.0 * n, 10.0 * n, 20.0 * n + 60, 15.0 * n + 80] for n in range(8)]).cuda()
    target = {"boxes": boxes, "labels": torch.ones(8, dtype=torch.int64, device="cuda")}
    return sum(model(list(images), [target] * len(images)).values())


def class_loss(scores: Tensor) -> Tensor:
    return F.cross_entropy(scores, scores.new_zeros(scores[:, 0].shape, dtype=torch.int64))


def classified(model: nn.Module, *batch: Tensor) -> Tensor:
    return class_loss(model(*batch))


def text_classified(model: nn.Module, *batch: Tensor) -> Tensor:
    return class_loss(model(*batch).logits)


def next_token_loss(model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def chunked_loss(model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    """The scores are made 128 tokens at a time, as litgpt does."""
    model = model.get_base_model()
    scores = [model.lm_head(part) for part in model.model(tokens).last_hidden_state.split(128, 1)]
    return sum(class_loss(part.flatten(0, 1)) for part in scores)


def detector(name: str, **settings: Any) -> Job:
    return Job(partial(vision, name, weights_backbone=None, **settings), photos, detection_loss)


bert = partial(language, "bert", "ForSequenceClassification", num_hidden_layers=4)
wav2vec2 = partial(language, "wav2vec2", "ForCTC", num_hidden_layers=2, layerdrop=0, mask_time_prob=0)
sentences, documents = partial(padded, 70, 512), partial(padded, 250, 1024)

VARYING = {
    "retinanet": detector("retinanet_resnet50_fpn"),
    "fcos": detector("fcos_resnet50_fpn", min_size=(480, 544, 608, 672, 736, 800)),
    "retinanet_ungrouped": detector("retinanet_resnet50_fpn")._replace(draw=mixed_photos),
    "faster_rcnn": detector("fasterrcnn_resnet50_fpn"),
    "multiscale": Job(partial(vision, "resnet34"), squares, classified),
    "segmenter": Job(
        partial(vision, "fcn_resnet50", weights_backbone=None),
        partial(crops, 256, 520),
        lambda model, images: class_loss(model(images)["out"]),
    ),
    "upscaler": Job(upscaler, partial(crops, 300, 1000), nn.Module.__call__, trains=False),
    "bert": Job(bert, sentences, text_classified),
    "bert_buckets": Job(bert, bucketed, text_classified),
    "bert_inference": Job(bert, sentences, text_classified, trains=False, autocast=False),
    "llama": Job(partial(llama, 4, 32_000), documents, next_token_loss),
    "llama_lora": Job(partial(with_lora, 50_000, True), documents, next_token_loss, autocast=False),
    "llama_lora_chunks": Job(partial(with_lora, 50_000, False), documents, chunked_loss, autocast=False),
    "t5": Job(
        partial(language, "t5", "ForSeq2SeqLM", num_layers=3, decoder_start_token_id=0),
        text_pairs,
        lambda model, tokens, mask, labels: model(tokens, mask, labels=labels).loss,
    ),
    "lstm": Job(Recurrent, sentences, lambda model, tokens, _: class_loss(model(tokens).flatten(0, 1)), autocast=False),
    "speech": Job(wav2vec2, waveforms, text_classified),
    "graphs": Job(partial(GraphNetwork, 4, True), small_graphs, classified, autocast=False),
}
STEADY = {
    "lora": Job(partial(with_lora, 50_000, True), partial(full_text, 512), next_token_loss, autocast=False),
    "lora_chunks": Job(partial(with_lora, 128_000, False), partial(full_text, 512), chunked_loss, autocast=False),
    "graph_convolution": Job(partial(GraphNetwork, 3, False), partial(whole_graph, 14), classified, autocast=False),
    "graph_attention": Job(partial(GraphNetwork, 2, True), partial(whole_graph, 8), classified, autocast=False),
    "graph_wide": Job(WideGraphNetwork, partial(whole_graph, 14), classified, autocast=False),
    "index": Job(Index, lambda _, batch: [torch.zeros(batch, 768)], nn.Module.__call__, False, False),
}
JOBS = VARYING | STEADY


class Batches(Dataset):
    def __init__(self, job: Job, batch: int, steps: int, seed: int) -> None:
        self._job, self._batch, self._steps, self._seed = job, batch, steps, seed

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, step: int) -> list[Tensor]:
        return self._job.draw(Random(f"{self._seed} {step}"), self._batch)


def steps_of(job: Job, model: nn.Module, batches: Batches) -> Iterator[int]:
    """Runs the job, and yields the number of elements in each batch after its step."""
    model.cuda().train(job.trains)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7) if job.trains else None
    for batch in DataLoader(batches, batch_size=None):
        batch = [tensor.cuda() for tensor in batch]
        with torch.set_grad_enabled(job.trains), torch.autocast("cuda", torch.bfloat16, job.autocast):
            result = job.run(model, *batch)
        if optimizer:
            optimizer.zero_grad()
            result.backward()
            optimizer.step()
        yield sum(tensor.numel() for tensor in batch)


def main(name: str, batch: str, steps: str, seed: str = "0") -> None:
    job = JOBS[name]
    for _ in steps_of(job, job.model(), Batches(job, int(batch), int(steps), int(seed))):
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
