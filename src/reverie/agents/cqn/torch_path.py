"""CQN's acting and update in PyTorch, on any device. With `compiled` off, it has the level-by-level losses."""

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.cqn.loss import Rows, batched_losses
from reverie.agents.cqn.networks import CQNPolicy, Features
from reverie.agents.cqn.reference import level_by_level_losses
from reverie.agents.protocol import Setup
from reverie.backends.ranks import Ranks
from reverie.maths import zoom
from reverie.nn.augmentation import random_shift
from reverie.nn.encoders import Tensors
from reverie.nn.flat import FlatAdam, flatten
from reverie.nn.graphs import Inputs, under

LOSS_METRICS = ("loss", "td_loss", "dominance_loss", "margin_loss", "edge_share", "demo_share", "gradient_norm")


def _split_by_decay(module: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    parameters = list(module.parameters())
    return [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]


def lay_out_weights(policy: CQNPolicy, ranks: Ranks) -> tuple[FlatAdam, Tensor]:
    """The optimiser, and the target's weights. In this order those that decay lie together, and so do the critic's."""
    encoder, critic, target = map(_split_by_decay, (policy.encoder, policy.critic, policy.target))
    decaying = [weight for weight in encoder[0] if weight.requires_grad]  # a user's frozen ones must not decay
    optimiser = FlatAdam([decaying, critic[0], critic[1], encoder[1]], eps=1e-8, ranks=ranks)
    return optimiser, flatten([*target[0], *target[1]])


def decay_weights(optimiser: FlatAdam, learning_rate: float | Tensor, decay: float) -> None:
    if decay:
        optimiser.weights[: optimiser.bounds[2]] *= 1 - learning_rate * decay


def follow_critic(target_weights: Tensor, optimiser: FlatAdam, tau: float) -> None:
    target_weights.lerp_(optimiser.weights[optimiser.bounds[1] : optimiser.bounds[3]], tau)


class TorchPath:
    def __init__(self, policy: CQNPolicy, target_weights: Tensor, optimiser: FlatAdam, setup: Setup) -> None:
        self.policy, self.target_weights, self.optimiser = policy, target_weights, optimiser
        self.config, self.has_demos = policy.config, setup.has_demos
        self.losses = setup.fused(batched_losses) if setup.allow_compiled else level_by_level_losses
        self.features = setup.fused(self._features)
        self.graphed, self.acting = setup.graphed(self._update), setup.graphed(self._act, is_update=False)

    @torch.no_grad()
    def _act(self, inputs: Tensors) -> Tensor:
        actions, flaw = inputs["noise"], inputs["noise"].new_zeros((), dtype=torch.float32)
        if "tie_bins" in inputs:
            greedy, q_values = self.policy.greedy(under("now", inputs), inputs["tie_bins"])
            actions, flaw = greedy + actions, (q_values * 0).sum()
        actions = zoom.snap(actions, self.config.levels, self.config.bins) + flaw
        return torch.stack([actions, self.policy.to_rows(actions)])

    def act(self, inputs: Inputs) -> np.ndarray:
        """The critic's actions, and the rows that they stand for. Both are NaN if a Q-value is not finite."""
        return self.acting(inputs).cpu().numpy()

    def _features(self, observations: Tensors, shifts: Tensor) -> Features:
        """Each image of each row is shifted by its own amount, which its stacked frames share."""
        for index, image in enumerate(self.policy.observation_layout.images[: len(shifts)]):
            # On a small grid, the usual 4 pixels would push most of the picture out.
            pixels = min(self.config.shift_pixels, min(image.shape[1:]) // 12)
            observations[image.key] = random_shift(observations[image.key], pixels, shifts[index])
        return self.policy.features(observations)

    def rows_of(self, inputs: Tensors) -> Rows:
        with torch.no_grad():
            next_features = self.features(under("next", inputs), inputs["shifts"][0])
        return Rows(
            features=self.features(under("now", inputs), inputs["shifts"][1]),
            code=zoom.encode(inputs["actions"][:, :-1], self.config.levels, self.config.bins),
            returns=inputs["returns"],
            discounts=inputs["discounts"],
            next_features=next_features,
            tie_bins=inputs["tie_bins"],
            demonstrated=inputs["actions"][:, -1] if self.has_demos else None,
        )

    def _update(self, inputs: Tensors) -> Tensor:
        config, optimiser, rate, rows = self.config, self.optimiser, inputs["learning_rate"], self.rows_of(inputs)
        losses = self.losses(self.policy, rows)
        loss = config.td_weight * losses.td + config.dominance_weight * losses.dominance
        loss = loss + config.margin_weight * losses.margin
        optimiser.gradients.zero_()
        loss.backward()
        norm = optimiser.clip(0)
        decay_weights(optimiser, rate, config.weight_decay)
        optimiser.step([rate] * 4)
        follow_critic(self.target_weights, optimiser, config.tau)
        demo_share = loss.new_zeros(()) if rows.demonstrated is None else rows.demonstrated.mean()
        return torch.cat([torch.stack([loss, *losses[:4], demo_share, norm]), losses.q_values]).detach()

    def learn(self, inputs: Inputs) -> np.ndarray:
        """One update. Returns `LOSS_METRICS`, then each level's mean Q-value."""
        return self.graphed(inputs).cpu().numpy()
