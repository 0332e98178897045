"""Row 18: a TD3 update as scripts write it, eager, under reverie.compile, and under torch.compile.

    python3 run.py benchmark any_update

Networks of 64-64, a batch of 128 and torch.optim.Adam, on one pinned core. The three take turns.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import reverie

OBSERVATIONS, ACTIONS, BATCH = 3, 1, 128


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def td3(decorate: Callable[..., Any]) -> tuple[Callable[[int], object], nn.Module]:
    torch.manual_seed(0)
    actor = nn.Sequential(network(OBSERVATIONS, ACTIONS), nn.Tanh())
    critics = nn.ModuleList(network(OBSERVATIONS + ACTIONS, 1) for _ in range(2))
    online = nn.ModuleList([actor, critics])
    target_actor, target_critics = targets = copy.deepcopy(online)
    actor_optimiser = torch.optim.Adam(actor.parameters(), 3e-4)
    critic_optimiser = torch.optim.Adam(critics.parameters(), 3e-4)

    @decorate
    def update(state: Tensor, action: Tensor, reward: Tensor, ahead: Tensor, with_actor: bool) -> Tensor:
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)
            pair = torch.cat([ahead, (target_actor(ahead) + noise).clamp(-1, 1)], 1)
            wanted = reward + 0.99 * torch.min(target_critics[0](pair), target_critics[1](pair))
        loss = sum(nn.functional.mse_loss(critic(torch.cat([state, action], 1)), wanted) for critic in critics)
        critic_optimiser.zero_grad()
        loss.backward()
        critic_optimiser.step()
        if with_actor:
            actor_loss = -critics[0](torch.cat([state, actor(state)], 1)).mean()
            actor_optimiser.zero_grad()
            actor_loss.backward()
            actor_optimiser.step()
            for own, delayed in zip(online.parameters(), targets.parameters(), strict=True):
                delayed.data.copy_(0.005 * own.data + 0.995 * delayed.data)
        return loss.detach()

    batch = [torch.randn(BATCH, size) for size in (OBSERVATIONS, ACTIONS, 1, OBSERVATIONS)]
    return lambda step: update(*batch, step % 2 == 1), online


def seconds(update: Callable[[int], object], count: int) -> float:
    started = time.perf_counter()
    for step in range(count):
        update(step)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=2000)
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    ways = {"eager": lambda function: function, "reverie.compile": reverie.compile, "torch.compile": torch.compile}
    updates, start_up, weights = {}, {}, {}
    for name, decorate in ways.items():
        updates[name], networks = td3(decorate)
        start_up[name] = seconds(updates[name], 20)
        weights[name] = nn.utils.parameters_to_vector(networks.parameters()).detach()
    rounds = [{name: seconds(updates[name], options.updates) for name in ways} for _ in range(options.rounds)]
    micros = {name: 1e6 * statistics.median(each[name] for each in rounds) / options.updates for name in ways}
    print("| Way | µs an update | Beside eager | First 20 updates, s | Weights then differ by |\n|---|---|---|---|---|")
    for name in ways:
        gain, gap = micros["eager"] / micros[name], (weights[name] - weights["eager"]).abs().max()
        print(f"| {name} | {micros[name]:,.0f} | {gain:.1f}x | {start_up[name]:.1f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
