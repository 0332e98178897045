"""How Q-values become actions in training. `progress` is the share of the run that is done.

An option that a mask forbids has a Q-value of minus infinity here.
"""

import numpy as np

from reverie.agents.rainbow.config import RainbowConfig
from reverie.core.errors import InputError
from reverie.core.state import Stateful, keys
from reverie.maths.schedules import ramp

LOWEST_GAP = -10.0
SMALLEST_PRIOR = 1e-6


class Greedy(Stateful):
    """Leaves exploring to the noisy layers."""

    stored_keys = keys("prior", "penalties")

    def __init__(self, config: RainbowConfig, options: int, num_envs: int) -> None:
        self.config = config
        if len(config.softmax_prior) not in (0, options):
            raise InputError(
                f"softmax_prior needs a weight for each of the {options} actions, but has {len(config.softmax_prior)}."
            )
        self.prior = _normalised(np.array(config.softmax_prior or [1.0] * options))
        self.penalties = np.zeros(num_envs)  # to take off the rewards of the latest choices

    def choose(self, q_values: np.ndarray, progress: float, generator: np.random.Generator) -> np.ndarray:
        """One option for each row of Q-values."""
        return q_values.argmax(1)

    def target_beta(self, progress: float) -> float:
        """The inverse temperature of the policy that targets follow; 0 stands for greedy."""
        return 0.0

    def schedule(self, progress: float) -> dict[str, float]:
        """Its scheduled values, for the log."""
        return {}


class EpsilonGreedy(Greedy):
    """Takes a random option with a chance that falls over the run."""

    def epsilon(self, progress: float) -> float:
        """That chance."""
        config = self.config
        return ramp(config.exploration_initial_eps, config.exploration_final_eps, progress, config.exploration_fraction)

    def choose(self, q_values: np.ndarray, progress: float, generator: np.random.Generator) -> np.ndarray:
        """See `Greedy`."""
        chosen, epsilon = q_values.argmax(1), self.epsilon(progress)
        for env in range(len(chosen)):
            if generator.random() < epsilon:
                allowed = np.flatnonzero(q_values[env] > -np.inf)
                chosen[env] = allowed[generator.integers(len(allowed))]
        return chosen

    def schedule(self, progress: float) -> dict[str, float]:
        """See `Greedy`."""
        return {"epsilon": self.epsilon(progress)}


class Softmax(Greedy):
    """π ∝ exp(β max(Q - max Q, -10)). Each reward pays ln(π(a) / prior(a)) / β."""

    def beta(self, progress: float) -> float:
        """The inverse temperature, which rises in two stages."""
        config = self.config
        if progress < config.softmax_first_fraction:
            return ramp(config.softmax_beta_start, config.softmax_beta_middle, progress, config.softmax_first_fraction)
        progress -= config.softmax_first_fraction
        return ramp(config.softmax_beta_middle, config.softmax_beta_end, progress, config.softmax_second_fraction)

    def probabilities(self, q_values: np.ndarray, beta: float) -> np.ndarray:
        """π, for each row."""
        return _normalised(np.exp(beta * np.maximum(_gaps(q_values), LOWEST_GAP)) * (q_values > -np.inf))

    def choose(self, q_values: np.ndarray, progress: float, generator: np.random.Generator) -> np.ndarray:
        """See `Greedy`."""
        beta = self.beta(progress)
        policy = self.probabilities(q_values, beta)
        cumulative = policy.cumsum(1)
        chosen = (cumulative <= generator.random((len(policy), 1)) * cumulative[:, -1:]).sum(1)
        self._account_for(policy, chosen, beta, q_values > -np.inf)
        return chosen

    def _account_for(self, policy: np.ndarray, chosen: np.ndarray, beta: float, allowed: np.ndarray) -> None:
        ratios = policy * (allowed @ self.prior)[:, None] / self.prior  # the prior is normalised over those allowed
        self.penalties[:] = np.log(ratios[np.arange(len(chosen)), chosen]) / beta

    def schedule(self, progress: float) -> dict[str, float]:
        """See `Greedy`."""
        return {"inverse_temperature": self.beta(progress)}


class MIRL(Softmax):
    """π ∝ prior exp(β Q), with the prior a moving average of π. Targets are soft, so rewards pay nothing."""

    def probabilities(self, q_values: np.ndarray, beta: float) -> np.ndarray:
        """π, for each row."""
        return _normalised(self.prior * np.exp(beta * _gaps(q_values)))

    def _account_for(self, policy: np.ndarray, chosen: np.ndarray, beta: float, allowed: np.ndarray) -> None:
        kept = (1 - self.config.mirl_prior_rate) ** len(policy)
        # An action whose prior reached 0 could never be chosen again.
        self.prior[:] = _normalised(np.maximum(kept * self.prior + (1 - kept) * policy.mean(0), SMALLEST_PRIOR))

    def target_beta(self, progress: float) -> float:
        """See `Greedy`."""
        return self.beta(progress)


def make_exploration(config: RainbowConfig, options: int, num_envs: int) -> Greedy:
    """The one that the config names."""
    usual = Greedy if config.noisy else EpsilonGreedy
    strategies = {"auto": usual, "noisy": Greedy, "epsilon": EpsilonGreedy, "softmax": Softmax, "mirl": MIRL}
    return strategies[config.exploration](config, options, num_envs)


def _gaps(q_values: np.ndarray) -> np.ndarray:
    return q_values.astype(np.float64) - q_values.max(1, keepdims=True)


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(-1, keepdims=True)
