"""Behaviour cloning: the phase before PPO's first step, in which the actor fits the demonstrated actions."""

import numpy as np
import torch
from torch import Tensor

from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.protocol import Setup
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR
from reverie.core.state import Stateful
from reverie.maths.schedules import schedule_factor
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.distributions import ActionDistribution
from reverie.nn.encoders import to_tensors
from reverie.nn.flat import FlatAdam

MAX_LOGGED_DIMENSIONS = 32


def cloning_loss(distribution: ActionDistribution, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy of each choice, plus squared error of each continuous value as it would be executed.

    Also gives the greedy action's mean error in each dimension: absolute, or for a choice the share that are wrong.
    """
    choices, values = actions.split(distribution.split, dim=1)
    greedy_choices, greedy_values = distribution.squash(distribution.mode()).split(distribution.split, dim=1)
    cross_entropy = -distribution.log_probs.gather(-1, choices.long()[..., None]).sum()
    loss = (cross_entropy + (greedy_values - values).square().sum()) / len(actions)
    return loss, torch.cat([(greedy_choices != choices).float(), (greedy_values - values).abs()], 1).mean(0).detach()


class Cloning(Stateful):
    """It borrows PPO's optimiser, and hands it back fresh."""

    transient = ("policy", "optimiser", "demos", "epochs")

    def __init__(
        self, policy: ActorCritic, optimiser: FlatAdam, demos: DemonstratedSteps, epochs: int, setup: Setup
    ) -> None:
        self.policy, self.optimiser, self.demos, self.epochs, self.config = (
            policy,
            optimiser,
            demos,
            epochs,
            policy.config,
        )
        self.generator = setup.generator("cloning")
        self.epoch = 0

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """Episodes lie in a shuffled order, so at most one of them is on both sides."""
        rows = self.demos.rows
        kept = max(round(len(rows) * (1 - self.config.bc_held_out)), 1)
        return rows[:kept], rows[kept:]

    def fit_normaliser(self) -> None:
        if VECTOR in self.demos.arrays and not self.policy.normalizer.moments.count:
            vectors = torch.from_numpy(self.demos.arrays[VECTOR][self.split()[0]])
            self.policy.normalizer.update(vectors.repeat(1, self.config.frame_stack))

    def train_epoch(self) -> dict[str, float]:
        config, (training, held_out) = self.config, self.split()
        rate = config.bc_learning_rate * schedule_factor("step", self.epoch / self.epochs)
        loss, errors = self._pass_over(self.generator.permutation(training), rate)
        row = {"loss": loss}
        if len(held_out):
            with torch.no_grad():
                row["held_out_loss"], errors = self._pass_over(held_out, None)
        if not np.isfinite(loss):
            raise diverged("the cloning loss")
        self.epoch += 1
        if self.epoch == self.epochs:
            self.optimiser.reset()
            self.policy.actor_head.set_log_std(config.bc_log_std)
        return row | {f"error_{index}": error for index, error in enumerate(errors[:MAX_LOGGED_DIMENSIONS])}

    def _pass_over(self, rows: np.ndarray, rate: float | None) -> tuple[float, list[float]]:
        policy, config = self.policy, self.config
        totals = torch.zeros(1 + policy.action_layout.size, device=policy.device)
        for start in range(0, len(rows), config.bc_batch_size):
            observations, actions = self.demos.take(rows[start : start + config.bc_batch_size])
            crop_noise = None
            if rate and config.crop_size:
                shape = (len(actions), len(policy.observation_layout.images), 2)
                crop_noise = torch.from_numpy(self.generator.random(shape, np.float32)).to(policy.device)
            distribution = policy.distribution(policy.prepare(to_tensors(observations, policy.device), crop_noise))
            loss, errors = cloning_loss(distribution, torch.from_numpy(actions).to(policy.device))
            if rate:
                self.optimiser.descend(loss, 0, rate)
            totals += len(actions) * torch.cat([loss.detach()[None], errors])
        mean_loss, *mean_errors = (totals / len(rows)).tolist()
        return mean_loss, mean_errors
