"""Speech recognition with CTC: spectrograms of padded sound, and a packed bidirectional LSTM."""

import torch
from options import args, device
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

front = nn.Sequential(nn.Conv2d(1, 32, (41, 11), 2, (20, 5)), nn.BatchNorm2d(32), nn.Hardtanh(0, 20, inplace=True))
recurrent, head = nn.LSTM(32 * 81, 384, 2, batch_first=True, bidirectional=True), nn.Linear(768, 29)
optimizer = torch.optim.AdamW(nn.ModuleList([front, recurrent, head]).to(device).parameters(), 1e-4)
window = torch.hann_window(320, device=device)
for _ in range(args.steps):
    samples = torch.randint(16_000, 64_000, (args.batch_size,))
    sound = nn.utils.rnn.pad_sequence([torch.randn(count) for count in samples.tolist()], batch_first=True).to(device)
    spectrogram = torch.stft(sound, 320, 160, window=window, return_complex=True).abs().log1p()
    features, frames = front(spectrogram[:, None]).flatten(1, 2).transpose(1, 2), samples // 320
    states, _ = recurrent(pack_padded_sequence(features, frames, batch_first=True, enforce_sorted=False))
    scores = head(pad_packed_sequence(states)[0]).log_softmax(-1)
    letters = torch.randint(1, 29, (args.batch_size, 40), device=device)
    loss = nn.functional.ctc_loss(scores, letters, frames, frames // 5, zero_infinity=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
