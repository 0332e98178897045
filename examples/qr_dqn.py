"""Quantile regression DQN: Dabney et al. (2018), arXiv:1710.10044. Rainbow's other switches still apply.

reverie train examples/qr_dqn.py:QRDQN CartPole-v1
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from reverie.extend import Rainbow, RainbowBatch, setting


@dataclass(frozen=True, kw_only=True)
class QRConfig(Rainbow.config_class):  # type: ignore[misc, valid-type]
    """QR-DQN: each action's n_atoms outputs are quantiles of its return."""

    kappa: float = setting(1.0, "The error up to which the quantile loss is quadratic.", above=0)


class QuantilePolicy(Rainbow.policy_class):  # type: ignore[misc, valid-type]
    def q_values(self, outputs: Tensor) -> Tensor:
        """Learning, acting, `inspect` and the export all go by this."""
        return outputs.mean(-1)


class QRDQN(Rainbow):
    config_class = QRConfig
    policy_class = QuantilePolicy
    config: QRConfig
    defaults: ClassVar = {"distributional": True, "n_atoms": 32}

    def loss(self, batch: RainbowBatch) -> dict[str, Tensor]:
        """Eq. 10: the quantile Huber loss of each predicted quantile to each of the target's."""
        count, kappa = batch.outputs.shape[2], self.config.kappa
        quantiles = batch.outputs.gather(1, batch.action[:, None, None].expand(-1, 1, count))[:, 0]
        ahead = (batch.next_policy[..., None] * batch.target_outputs).sum(1)
        targets = batch.returns[:, None] + batch.discounts[:, None] * ahead

        errors = targets[:, None, :] - quantiles[:, :, None]  # [batch, predicted, target]
        fractions = (torch.arange(count, device=errors.device)[:, None] + 0.5) / count
        huber = torch.where(errors.abs() <= kappa, errors.square() / 2, kappa * (errors.abs() - kappa / 2))
        losses = ((fractions - (errors < 0).float()).abs() * huber / kappa).mean(2).sum(1)

        batch.priorities = losses
        batch.metrics["q_value"] = quantiles.mean()
        return {"td": (batch.weights * losses).mean()}
