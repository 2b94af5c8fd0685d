"""A Transformer for translation. Batches are padded to their longest sentence, and a few sentences are long."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from tqdm import tqdm

random.seed(1)
VOCABULARY = 12_000


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(VOCABULARY, 256, 0), nn.Embedding(VOCABULARY, 256, 0)
        self.transformer = nn.Transformer(256, 4, 2, 2, 1024, batch_first=True)
        self.head = nn.Linear(256, VOCABULARY)

    def forward(self, source, target):
        future = torch.ones(target.size(1), target.size(1), dtype=torch.bool, device=target.device).triu(1)
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        masks |= {"tgt_mask": future, "tgt_key_padding_mask": target == 0}
        return self.head(self.transformer(self.source(source), self.target(target), **masks))


def pairs(count):
    return [tuple(torch.randint(1, VOCABULARY, (random.randint(8, 40),)) for _ in "st") for _ in range(count)]


def collate(rows):
    return tuple(pad_sequence(side, batch_first=True) for side in zip(*rows))


def run_epoch(loader, is_training):
    model.train(is_training)
    for source, target in tqdm(loader):
        source, target = source.cuda(), target.cuda()
        with torch.set_grad_enabled(is_training):
            loss = criterion(model(source, target[:, :-1]).flatten(0, 1), target[:, 1:].flatten())
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


training = pairs(64 * 100)
training[4000] = training[4000][0], torch.randint(1, VOCABULARY, (150,))
model = Translator().cuda()
criterion = nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
train_loader = DataLoader(training, 64, shuffle=True, collate_fn=collate, num_workers=2)
test_loader = DataLoader(pairs(64 * 10), 64, collate_fn=collate)
for _ in range(3):
    run_epoch(train_loader, True)
    run_epoch(test_loader, False)
