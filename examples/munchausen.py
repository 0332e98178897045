"""Munchausen DQN: Vieillard et al. (2020), arXiv:2007.14430.

reverie train examples/munchausen.py:Munchausen CartPole-v1 --preset dqn
"""

from torch import Tensor

from reverie.extend import Rainbow, RainbowBatch


class Munchausen(Rainbow):
    """Adds the scaled log-probability of the action to its reward, and bootstraps from a soft policy."""

    temperature = 0.03
    alpha = 0.9
    lowest_bonus = -1.0

    def log_policy(self, outputs: Tensor) -> Tensor:
        return (self.q_values(outputs) / self.temperature).log_softmax(1)

    def loss(self, batch: RainbowBatch) -> dict[str, Tensor]:
        taken = self.log_policy(self.target(batch.observation)).gather(1, batch.action[:, None])[:, 0]
        bonus = self.alpha * (self.temperature * taken).clamp(self.lowest_bonus, 0)
        next_log_policy = self.log_policy(batch.target_outputs)
        batch.next_policy = next_log_policy.exp()
        entropy = -(batch.next_policy * next_log_policy).sum(1)
        batch.returns = batch.returns + bonus + batch.discounts * self.temperature * entropy
        batch.metrics["bonus"] = bonus.mean()
        return super().loss(batch)
