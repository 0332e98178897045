"""Rainbow's Q-values and update in plain PyTorch. This defines the result; `fast.py` mirrors it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reverie.agents.protocol import Setup
from reverie.agents.rainbow.loss import next_policy, q_losses
from reverie.agents.rainbow.networks import QNetwork, QPolicy, expected_values
from reverie.core.observations import Observations
from reverie.memory.replay import Batch
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.flat import FlatAdam
from reverie.nn.graphs import prefixed, scalars, under

UPDATE_METRICS = (
    "loss",
    "loss_min",
    "loss_max",
    "q_value",
    "priority_mean",
    "priority_max",
    "weight_mean",
    "weight_min",
    "edge_share",
    "gradient_norm",
)


class Draws(NamedTuple):
    """What an update needs besides its batch."""

    noise: np.ndarray  # [3, noise size]: for the online pass at s, the online pass at s', and the target pass
    prior: np.ndarray
    beta: float  # MIRL's inverse temperature; 0 for greedy targets


class ReferencePath:
    def __init__(self, policy: QPolicy, target: QNetwork, optimiser: FlatAdam, setup: Setup) -> None:
        self.policy, self.target, self.optimiser, self.config = policy, target, optimiser, policy.config
        self.device = policy.device
        self.graphed, self.acting = setup.graphed(self._update), setup.graphed(self._act, is_update=False)

    @torch.no_grad()
    def _act(self, inputs: Tensors) -> Tensor:
        return self.policy.q_values(under("now", inputs), inputs["noise"])

    def q_values(self, observations: Observations, noise: np.ndarray) -> np.ndarray:
        return self.acting(prefixed("now", observations) | {"noise": noise}).cpu().numpy()

    @staticmethod
    def _inputs(batch: Batch, draws: Draws) -> dict[str, np.ndarray | Tensor]:
        numbers = {name: getattr(batch, name) for name in ("actions", "returns", "discounts", "weights")}
        soft = {"beta": np.array(draws.beta)} if draws.beta else {}
        frames = prefixed("now", batch.observations) | prefixed("next", batch.next_observations)
        return frames | numbers | soft | {"noise": draws.noise, "prior": draws.prior}

    def _gradients(self, inputs: Tensors) -> Tensor:
        """Leaves them in the optimiser. Returns the priorities, then `UPDATE_METRICS` less the norm."""
        policy, noise, weights, discounts = self.policy, inputs["noise"], inputs["weights"], inputs["discounts"]
        with torch.no_grad():
            next_inputs = policy.prepare(under("next", inputs))
            target_outputs = self.target(next_inputs, noise[2])
            choosing = policy.network(next_inputs, noise[1]) if self.config.double else target_outputs
            followed, cost = next_policy(
                expected_values(choosing, policy.support), inputs["prior"], inputs.get("beta", 0.0)
            )
        policy.network.encoder.train()
        outputs = policy.network(policy.prepare(under("now", inputs)), noise[0])
        policy.network.encoder.eval()
        rows = q_losses(
            outputs=outputs,
            actions=inputs["actions"][:, 0].long(),
            returns=inputs["returns"] - discounts * cost,
            discounts=discounts,
            target_outputs=target_outputs,
            policy=followed,
            support=policy.support,
            kl=self.config.priority_loss == "kl",
        )
        loss = (weights * rows.losses).mean()
        self.optimiser.gradients.zero_()
        loss.backward()
        stats = [loss, rows.losses.min(), rows.losses.max(), rows.q_values.mean(), rows.priorities.mean()]
        stats += [rows.priorities.max(), weights.mean(), weights.min(), rows.beyond_support.float().mean()]
        return torch.cat([rows.priorities, torch.stack(stats)]).detach()

    def _update(self, inputs: Tensors) -> Tensor:
        found, norm = self._gradients(inputs), self.optimiser.clip(self.config.max_grad_norm)
        self.optimiser.step([inputs["learning_rate"]])
        return torch.cat([found, norm[None]])

    def compute_gradients(self, batch: Batch, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """`learn` without the step; the norm is left at 0."""
        found = self._gradients(to_tensors(self._inputs(batch, draws), self.device)).cpu().double().numpy()
        return found[: len(batch.rows)], np.append(found[len(batch.rows) :], 0)

    def learn(self, batch: Batch, draws: Draws, learning_rate: float) -> tuple[np.ndarray, np.ndarray]:
        """One update. Returns the priorities and `UPDATE_METRICS`."""
        found = self.graphed(self._inputs(batch, draws) | scalars(learning_rate=learning_rate)).cpu().double().numpy()
        return found[: len(batch.rows)], found[len(batch.rows) :]
