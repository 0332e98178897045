"""The world model's open-loop prediction of a real episode, from its actions."""

from typing import NamedTuple

import torch
from torch import Tensor

from reverie.agents.storm.networks import STORMPolicy
from reverie.nn.encoders import Tensors


class Dream(NamedTuple):
    """Row t is the observation after step t. Both kinds of frame are as the decoder is trained to give them."""

    real: Tensors
    predicted: Tensors
    rewards: Tensor  # predicted
    steps_ahead: list[int]  # since the last observation that the model saw


@torch.no_grad()
def predict(policy: STORMPolicy, observations: Tensors, actions: Tensor, horizon: int) -> Dream:
    """Every `horizon` steps the model is shown the truth up to then; in between it follows its most likely latents."""
    world, config = policy.world, policy.config
    prepared = world.codec.prepare(observations)
    seen = world.as_row(world.see(observations, None, frozen=True))
    predicted, summaries = [], []
    for t in range(len(actions)):
        if t % horizon == 0:
            history = seen[max(t - config.imagination_context, 0) : t + 1]
        history = history[-config.sequence_length :]
        tokens = world.tokens(history, actions[t + 1 - len(history) : t + 1])
        summary = world.transformer(tokens[None], torch.arange(len(tokens), device=policy.device)[None])[:, -1]
        predicted.append(world.as_row(world.follow(history[-1:], summary, None)))
        summaries.append(world.with_events(summary, history[-1:], predicted[-1]))
        history = torch.cat([history, predicted[-1]])
    return Dream(
        real={key: frames[1:] for key, frames in prepared.items()},
        predicted=world.codec.expected(torch.cat(predicted)),
        rewards=world.outcomes(torch.cat(summaries))[0],
        steps_ahead=[t % horizon + 1 for t in range(len(actions))],
    )
