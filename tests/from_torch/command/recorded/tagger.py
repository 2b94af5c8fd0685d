"""A bidirectional GRU on packed sentences. It keeps each step's predictions with their graph, a common leak."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

embed, head = nn.Embedding(20_000, 256).cuda(), nn.Linear(1024, 300).cuda()
gru = nn.GRU(256, 512, 2, batch_first=True, bidirectional=True).cuda()
optimizer = torch.optim.RMSprop([*embed.parameters(), *gru.parameters(), *head.parameters()])
lengths, seen = torch.arange(64).flip(0) + 17, []
for _ in range(400):
    words, tags = torch.randint(20_000, (64, 80)).cuda(), torch.randint(300, (64, 80)).cuda()
    packed, _ = gru(pack_padded_sequence(embed(words), lengths, batch_first=True))
    scores = head(pad_packed_sequence(packed, batch_first=True)[0])
    optimizer.zero_grad()
    nn.functional.cross_entropy(scores.transpose(1, 2), tags).backward()
    optimizer.step()
    seen.append(scores)
print(len(seen))
