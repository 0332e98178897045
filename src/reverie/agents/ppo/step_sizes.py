"""The rates of PPO's actor and critic: on a schedule, or following the KL as in rsl_rl (arXiv:2109.11978)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.batch import Minibatches
from reverie.agents.components.component import Component
from reverie.core.state import keys
from reverie.nn.modes import evaluating

if TYPE_CHECKING:
    from reverie.agents.ppo.algorithm import PPO, PPOBatch

LOWEST_RATE = 1e-5
HIGHEST_RATE = 1e-2
FACTOR = 1.5


def adapted_rate(rate: Tensor, kl: Tensor, desired_kl: float) -> Tensor:
    """Lower where the KL is over twice the desired one, and higher where it is under half of it."""
    lowered = (rate / FACTOR).clamp(min=LOWEST_RATE).minimum(rate)
    raised = (rate * FACTOR).clamp(max=HIGHEST_RATE).maximum(rate)
    return torch.where(kl > 2 * desired_kl, lowered, torch.where((kl > 0) & (kl < desired_kl / 2), raised, rate))


class StepSizes(Component):
    """Takes each minibatch's step. Shared layers have the actor's rate."""

    stored_keys = keys("adaptive_rate", "adapted_from")

    def __init__(self, agent: "PPO") -> None:
        super().__init__(agent)
        self.adaptive_rate = torch.tensor(agent.config.learning_rate, device=agent.setup.device)
        self.adapted_from = agent.config.learning_rate  # a callback that sets another starts it again
        self._has_moved = False  # in this update

    def _factors(self) -> tuple[float, float]:
        """The actor's and the critic's. An adaptive update multiplies them by `adaptive_rate`."""
        agent, config = self.agent, self.agent.config
        factor = agent.rate_factor() / (config.learning_rate if config.lr_schedule == "adaptive" else 1)
        critics_share = (config.critic_learning_rate or config.learning_rate) / config.learning_rate
        return factor * agent.imitation.actors_share_of_rate(), factor * critics_share

    def add_to(self, minibatches: Minibatches) -> None:
        """The columns that `minimise` reads."""
        config = self.agent.config
        if config.learning_rate != self.adapted_from:
            self.adapted_from = config.learning_rate
            self.adaptive_rate.fill_(config.learning_rate)
        actor, critic = self._factors()
        minibatches.add(actor_factor=actor, critic_factor=critic)
        if config.lr_schedule == "adaptive":
            minibatches.columns["has_moved"] = (np.arange(len(minibatches)) + self._has_moved > 0).astype(np.float32)
        self._has_moved = True

    def minimise(
        self, terms: Mapping[str, Tensor], batch: "PPOBatch", *, with_actor: bool, acts_otherwise: bool
    ) -> None:
        """Like the agent's own `minimise`, but the critic may have a rate and a limit of its own."""
        agent, config = self.agent, self.agent.config
        rate = self._adapt(batch, acts_otherwise) if config.lr_schedule == "adaptive" else 1
        descent, groups = agent.descent(), agent.policy.parameter_groups()
        trained = descent.backward(agent.total(terms, batch), () if with_actor else groups["actor"].values())
        of_the_critic = set(groups["critic"].values())
        critics = [parameter for parameter in trained if parameter in of_the_critic]
        others = [parameter for parameter in trained if parameter not in of_the_critic]
        if config.critic_max_grad_norm is None:
            norm = descent.clip(trained, config.max_grad_norm)
        else:
            norms = descent.clip(others, config.max_grad_norm), descent.clip(critics, config.critic_max_grad_norm)
            norm = torch.stack(norms).norm()
        if config.critic_learning_rate or agent.imitation.cloning:
            descent.step(others, batch.actor_factor * rate)
            descent.step(critics, batch.critic_factor * rate)
        else:
            descent.step(trained, batch.actor_factor * rate)
        batch.metrics["gradient_norm"] = norm
        agent.require_finite(norm + batch.metrics["approx_kl"], batch)

    @torch.no_grad()
    def _adapt(self, batch: "PPOBatch", acts_otherwise: bool) -> Tensor:
        """Moves the adaptive rate by the exact KL from the policy that acted, and returns it."""
        agent, now = self.agent, batch.distribution
        earlier = (
            agent.old_policy.distribution(batch.observation).parameters()
            if agent.old_policy
            else batch.old_distribution
        )
        if acts_otherwise:
            with evaluating(agent.policy):
                now = agent.policy.distribution(batch.observation)
        kl = now.kl_from(earlier).mean()
        agent.setup.ranks.average(kl)
        batch.metrics["kl"] = kl
        # An update's first KL is 0 but for rounding, which would raise the rate by chance.
        self.adaptive_rate.copy_(adapted_rate(self.adaptive_rate, kl * batch.has_moved, agent.config.desired_kl))
        return self.adaptive_rate

    def finish_update(self) -> None:
        """Logs the actor's rate."""
        agent = self.agent
        rate = float(self.adaptive_rate) if agent.config.lr_schedule == "adaptive" else 1
        agent.metrics.add({"learning_rate": agent.logged_rate(self._factors()[0] * rate)})
        self._has_moved = False
