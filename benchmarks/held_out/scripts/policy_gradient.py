"""Proximal policy optimization from pixels, with its rollouts on the GPU. The batch is the number of environments."""

import torch
from options import args, device
from torch import nn
from torch.distributions import Categorical

layers = nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()
agent = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 7)).to(device)
optimizer = torch.optim.Adam(agent.parameters(), 2.5e-4, eps=1e-5)
frames = torch.zeros(48, args.batch_size, 4, 84, 84, device=device)
actions, chances, values = (torch.zeros(48, args.batch_size, device=device) for _ in range(3))

for _ in range(args.steps // 8):
    for time in range(48):
        frames[time] = torch.randint(255, frames.shape[1:], dtype=torch.uint8).to(device)
        with torch.no_grad():
            output = agent(frames[time] / 255)
        policy = Categorical(logits=output[:, 1:])
        actions[time] = policy.sample()
        chances[time], values[time] = policy.log_prob(actions[time]), output[:, 0]
    returns = torch.randn_like(values).flip(0).cumsum(0).flip(0).flatten()
    for _ in range(2):
        for chosen in torch.randperm(len(returns)).chunk(2):
            output = agent(frames.flatten(0, 1)[chosen] / 255)
            policy, advantage = Categorical(logits=output[:, 1:]), (returns - values.flatten())[chosen]
            ratio = (policy.log_prob(actions.flatten()[chosen]) - chances.flatten()[chosen]).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage) + 0.01 * policy.entropy()
            optimizer.zero_grad()
            ((output[:, 0] - returns[chosen]).square() - gain).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
