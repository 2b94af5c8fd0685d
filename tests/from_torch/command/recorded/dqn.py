"""Deep Q-learning on frames of noise. Learning starts once the replay buffer holds 600 transitions."""

import copy
import random
from collections import deque

import numpy as np
import torch
from torch import nn

device = "cuda:0" if torch.cuda.is_available() else "cpu"
network = nn.Sequential(
    *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)),
).to(device)
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), 1e-4)
replay, frames = deque(maxlen=5000), np.random.randint(0, 255, (16, 4, 84, 84), dtype=np.uint8)


def learn():
    states, actions, rewards, following = map(np.array, zip(*random.sample(replay, 512)))
    states, following = (torch.as_tensor(each, device=device) / 255 for each in (states, following))
    with torch.no_grad():
        wanted = torch.tensor(rewards, dtype=torch.float32, device=device) + 0.99 * target(following).max(1).values
    found = network(states).gather(1, torch.as_tensor(actions, device=device)[:, None]).squeeze(1)
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(found, wanted).backward()
    optimizer.step()


steps = 0
for episode in range(8):
    state, done, length = frames[0], False, 0
    while not done:
        with torch.no_grad():
            action = network(torch.from_numpy(state)[None].to(device) / 255).argmax().item()
        following, length, steps = frames[random.randrange(16)], length + 1, steps + 1
        done = length == 100
        replay.append((state, action, random.random(), following))
        state = following
        if len(replay) >= 600 and steps % 4 == 0:
            learn()
        if steps % 250 == 0:
            target.load_state_dict(network.state_dict())
    print(episode, steps)
