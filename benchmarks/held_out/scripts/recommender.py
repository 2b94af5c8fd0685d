"""Two towers with sparse embeddings and in-batch negatives, and then a ranking of all items."""

import torch
from options import args, device
from torch import nn
from torch.nn import functional as F

history, items = nn.EmbeddingBag(300_000, 64, sparse=True).to(device), nn.Embedding(300_000, 64, sparse=True).to(device)
tower = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 64)).to(device)
sparse, dense = torch.optim.SparseAdam([history.weight, items.weight]), torch.optim.Adagrad(tower.parameters())
users = 100 * args.batch_size
for _ in range(args.steps):
    seen, wanted = torch.randint(300_000, (users, 30), device=device), torch.randint(300_000, (users,), device=device)
    scores = F.normalize(tower(history(seen))) @ F.normalize(items(wanted)).T / 0.05
    loss = F.cross_entropy(scores, torch.arange(users, device=device))
    sparse.zero_grad()
    dense.zero_grad()
    loss.backward()
    sparse.step()
    dense.step()
with torch.inference_mode():
    best = [(tower.eval()(history(part)) @ items.weight.T).topk(50).indices.cpu() for part in seen[:1024].split(256)]
