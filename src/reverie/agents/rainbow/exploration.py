"""How Q-values become actions in training, and which policy the targets follow.

An option that a mask forbids has a Q-value of minus infinity in `choose`.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.batch import Batch
from reverie.agents.components.component import Component
from reverie.agents.components.noise import Noise
from reverie.agents.components.rewards import PENALTY
from reverie.agents.rainbow.networks import among
from reverie.core.errors import InputError
from reverie.core.state import keys
from reverie.maths.schedules import ramp
from reverie.nn.encoders import Tensors

if TYPE_CHECKING:
    from reverie.agents.rainbow.algorithm import Rainbow

LOWEST_GAP = -10.0
SMALLEST_PRIOR = 1e-6


class Greedy(Component):
    """Leaves exploring to the noisy layers."""

    stored_keys = keys("prior")

    def __init__(self, agent: "Rainbow") -> None:
        super().__init__(agent)
        weights, options = agent.config.softmax_prior, agent.policy.network.options
        if len(weights) not in (0, options):
            raise InputError(f"softmax_prior needs a weight for each of the {options} actions, but has {len(weights)}.")
        self.prior = _normalised(
            torch.tensor(weights or [1.0] * options, dtype=torch.float64, device=agent.setup.device)
        )

    def choose(self, q_values: Tensor, noise: Noise) -> tuple[Tensor, Tensors]:
        """One option for each row of Q-values, and notes of it."""
        return q_values.argmax(1), {}

    def add_to(self, rows: Batch) -> None:
        """The columns that `followed` reads."""

    def _plan_add_to(self, rows: object) -> None:
        """There are none."""

    def followed(self, q_values: Tensor, allowed: Tensor | None, rows: Batch) -> tuple[Tensor, Tensor | None]:
        """The policy that targets follow, among the `allowed` options, and what it costs. A greedy one is free."""
        return torch.zeros_like(q_values).scatter_(1, among(allowed, q_values).argmax(1, keepdim=True), 1), None

    def schedule(self, progress: Any) -> Any:
        """The value of its one scheduled number, at a share of the run that is a number or a tensor."""

    def take_metrics(self) -> dict[str, float]:
        """That number, once learning has started."""
        agent = self.agent
        return dict.fromkeys(self.metric_names, self.schedule(agent.progress)) if agent.replay.clock.has_started else {}


class EpsilonGreedy(Greedy):
    """Takes a random option with a chance that falls over the run."""

    metric_names = ("epsilon",)

    def schedule(self, progress: Any) -> Any:
        """That chance."""
        config = self.agent.config
        return ramp(config.exploration_initial_eps, config.exploration_final_eps, progress, config.exploration_fraction)

    def choose(self, q_values: Tensor, noise: Noise) -> tuple[Tensor, Tensors]:
        """Each row decides for itself."""
        at_random = among(q_values > -torch.inf, noise.uniform(*q_values.shape))
        explores = noise.uniform(len(q_values), 1) < self.schedule(noise.progress)
        return torch.where(explores, at_random, q_values).argmax(1), {}


class Softmax(Greedy):
    """π ∝ exp(β max(Q - max Q, -10)). Each reward pays ln(π(a) / prior(a)) / β."""

    metric_names = ("inverse_temperature",)

    def schedule(self, progress: Any) -> Any:
        """β, which rises in two stages."""
        config = self.agent.config
        first = ramp(config.softmax_beta_start, config.softmax_beta_middle, progress, config.softmax_first_fraction)
        later = progress - config.softmax_first_fraction
        return first + ramp(
            0.0, config.softmax_beta_end - config.softmax_beta_middle, later, config.softmax_second_fraction
        )

    def probabilities(self, q_values: Tensor, beta: Tensor) -> Tensor:
        """π, for each row."""
        return _normalised((beta * _gaps(q_values).clamp(min=LOWEST_GAP)).exp() * (q_values > -torch.inf))

    def choose(self, q_values: Tensor, noise: Noise) -> tuple[Tensor, Tensors]:
        """A draw from π."""
        beta = self.schedule(noise.progress.double())
        policy = self.probabilities(q_values, beta)
        cumulative = policy.cumsum(1)
        chosen = (
            (cumulative <= noise.uniform(len(policy), 1) * cumulative[:, -1:]).sum(1).clamp(max=policy.shape[1] - 1)
        )
        return chosen, self._account_for(policy, chosen, beta, q_values > -torch.inf)

    def _account_for(self, policy: Tensor, chosen: Tensor, beta: Tensor, allowed: Tensor) -> Tensors:
        ratios = policy * (allowed * self.prior).sum(1, keepdim=True) / self.prior  # over the options that are allowed
        return {PENALTY: ratios.gather(1, chosen[:, None])[:, 0].log() / beta}


class MIRL(Softmax):
    """π ∝ prior exp(β Q), with the prior a moving average of π (Grau-Moya et al., 2019). Targets are soft."""

    def probabilities(self, q_values: Tensor, beta: Tensor) -> Tensor:
        """π, for each row."""
        return _normalised(self.prior * (beta * _gaps(q_values)).exp())

    def _account_for(self, policy: Tensor, chosen: Tensor, beta: Tensor, allowed: Tensor) -> Tensors:
        kept = (1 - self.agent.config.mirl_prior_rate) ** len(policy)
        # An action whose prior reached 0 could never be chosen again.
        self.prior.copy_(_normalised((kept * self.prior + (1 - kept) * policy.mean(0)).clamp(min=SMALLEST_PRIOR)))
        return {}

    def add_to(self, rows: Batch) -> None:
        """β."""
        rows.beta = np.float64(self.schedule(self.agent.progress))

    def followed(self, q_values: Tensor, allowed: Tensor | None, rows: Batch) -> tuple[Tensor, Tensor | None]:
        """π, at the cost KL(π ‖ prior) / β."""
        return soft_policy(q_values, self.prior, rows.beta, allowed)


def soft_policy(q_values: Tensor, prior: Tensor, beta: Tensor, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """π ∝ prior exp(β Q) over the `allowed` options, and its cost KL(π ‖ prior) / β.

    Its mean Q less that cost is the soft value ln(Σ prior exp(β Q)) / β. Split so, it also serves double Q, where
    another network values π, and distributions, which π mixes and the cost shifts.
    """
    gaps = _gaps(among(allowed, q_values))
    if allowed is not None:
        gaps = torch.where(allowed, gaps, 0)
        prior = _normalised(prior * allowed)
    weights = prior * (beta * gaps).exp()
    total = weights.sum(1)
    policy = weights / total[:, None]
    return policy.float(), ((policy * gaps).sum(1) - total.log() / beta).float()


def make_exploration(agent: "Rainbow") -> Greedy:
    """The one that the config names."""
    usual = Greedy if agent.config.noisy else EpsilonGreedy
    strategies = {"auto": usual, "noisy": Greedy, "epsilon": EpsilonGreedy, "softmax": Softmax, "mirl": MIRL}
    return strategies[agent.config.exploration](agent)


def _gaps(q_values: Tensor) -> Tensor:
    """In float64: at a small β, a cost is a tiny difference times a huge factor."""
    return (q_values - q_values.amax(1, keepdim=True)).double()


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)
