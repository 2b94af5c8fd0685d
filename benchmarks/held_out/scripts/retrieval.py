"""No training: an fp16 encoder embeds a corpus of padded texts, and queries are matched against it."""

import torch
from options import args, device
from transformers import XLMRobertaConfig, XLMRobertaModel

config = XLMRobertaConfig(num_hidden_layers=4, max_position_embeddings=514)
model = XLMRobertaModel(config).to(device).eval()
model = model.half() if device == "cuda" else model


@torch.inference_mode()
def embed(count, longest):
    found = []
    for lengths in torch.randint(8, longest, (count,)).split(args.batch_size):
        mask = (torch.arange(lengths.max()) < lengths[:, None]).long().to(device)
        states = model(torch.randint(3, 30000, mask.shape).to(device), attention_mask=mask).last_hidden_state
        found.append(torch.nn.functional.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)))
    return torch.cat(found)


corpus, queries = embed(args.steps * args.batch_size, 500), embed(1000, 32)
print((queries @ corpus.T).topk(2).indices[0].tolist())
