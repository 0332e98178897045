"""`TorchPath` on the CPU through the compiled kernels, for observations without images."""

from typing import Any

import numpy as np
from torch import Tensor

from reverie.agents.compiled import adam_arrays
from reverie.agents.cqn.compiled_critic import CompiledCritic
from reverie.agents.cqn.networks import CQNPolicy
from reverie.agents.cqn.torch_path import LOSS_METRICS, decay_weights, follow_critic
from reverie.core.observations import VECTOR
from reverie.kernels import adam, cqn, mlp
from reverie.maths.categorical import beyond_support
from reverie.nn.flat import FlatAdam

_let_nan_through = np.errstate(invalid="ignore", over="ignore")  # the agent reports it, in its own words


class FastPath:
    def __init__(self, policy: CQNPolicy, target_weights: Tensor, optimiser: FlatAdam, has_demos: bool) -> None:
        self.config, self.has_demos = policy.config, has_demos
        self.target_weights, self.optimiser, self.adam = target_weights, optimiser, adam_arrays(optimiser)
        self.critic, self.target = CompiledCritic(policy.critic), CompiledCritic(policy.target)
        self.support, self.low, self.high = (
            part.numpy() for part in (policy.support, policy.action_low, policy.action_high)
        )
        self.normaliser = (policy.normalizer.shift.numpy(), policy.normalizer.scale.numpy(), policy.normalizer.clip)

    def _states(self, vectors: np.ndarray) -> np.ndarray:
        states = np.empty(vectors.shape, np.float32)
        mlp.normalise(vectors, *self.normaliser, states)
        return states.T

    @_let_nan_through
    def act(self, inputs: dict[str, Any]) -> np.ndarray:
        actions = inputs["noise"]
        if "tie_bins" in inputs:
            actor = self.target if self.config.act_with_target else self.critic
            _, centres = actor.search(self._states(inputs[f"now.{VECTOR}"]), self.support, inputs["tie_bins"])
            actions = centres[-1] + actions
        if np.isfinite(actions).all():
            actions = cqn.encode(actions, self.config.levels, self.config.bins)[1][-1]
        return np.stack([actions, self.low + (actions + 1) / 2 * (self.high - self.low)])

    def _targets(self, inputs: dict[str, Any]) -> tuple[np.ndarray, float]:
        """[levels, batch, dimensions, atoms], and the share of them whose mean lies outside the support."""
        support, returns, discounts = self.support, inputs["returns"], inputs["discounts"]
        states = self._states(inputs[f"next.{VECTOR}"])
        code, centres = self.critic.search(states, support, inputs["tie_bins"])
        ahead = cqn.softmax(self.target.taken(states, code, centres).reshape(code.size, -1))
        means = returns[:, None] + discounts[:, None] * (ahead @ support).reshape(code.shape)
        wanted = cqn.project(ahead.reshape(*code.shape, -1), returns, discounts, support)
        return wanted, float(beyond_support(means, support).mean())

    @_let_nan_through
    def compute_gradients(self, inputs: dict[str, Any]) -> np.ndarray:
        """Leaves them in the optimiser. Returns what `learn` does, with a norm of 0."""
        config, critic, flags = self.config, self.critic, inputs["actions"][:, -1]
        wanted, edge_share = self._targets(inputs)
        code, centres = cqn.encode(inputs["actions"][:, :-1].astype(np.float64), config.levels, config.bins)
        logits = critic.taken(self._states(inputs[f"now.{VECTOR}"]), code, centres)
        deltas = cqn.softmax(logits.reshape(code.size, -1))
        td = -float(np.vdot(wanted, logits)) / code.size
        q_values = (deltas @ self.support).reshape(config.levels, -1).mean(1)
        deltas -= wanted.reshape(deltas.shape)
        deltas *= config.td_weight / code.size

        rows, bin_deltas, dominance, margin = np.flatnonzero(np.tile(flags, config.levels)), None, 0.0, 0.0
        if self.has_demos and len(rows):
            per_bin = critic.every_bin(rows)
            bin_deltas = cqn.softmax(per_bin.reshape(-1, config.n_atoms)).reshape(per_bin.shape)
            dominance, margin = cqn.imitation_gradients(
                bin_deltas.reshape(-1, config.bins, config.n_atoms),
                critic.code[rows].ravel(),
                self.support,
                *map(float, (config.margin, config.dominance_weight, config.margin_weight)),
            )
        critic.backward(deltas.reshape(logits.shape), rows, bin_deltas)
        loss = config.td_weight * td + config.dominance_weight * dominance + config.margin_weight * margin
        return np.array([loss, td, dominance, margin, edge_share, flags.mean() * self.has_demos, 0, *q_values])

    def learn(self, inputs: dict[str, Any]) -> np.ndarray:
        stats, rate = self.compute_gradients(inputs), float(inputs["learning_rate"])
        self.optimiser.ranks.average(self.optimiser.gradients)
        decay_weights(self.optimiser, rate, self.config.weight_decay)
        stats[LOSS_METRICS.index("gradient_norm")] = adam.clip_and_step(*self.adam, 0.0, rate)
        follow_critic(self.target_weights, self.optimiser, self.config.tau)
        return stats

    def warm_up(self) -> None:
        """Only the gradients, which are not state, change."""
        states, ones = np.zeros((2, len(self.normaliser[0])), np.float32), np.ones(2, np.float32)
        inputs = {f"now.{VECTOR}": states, f"next.{VECTOR}": states, "returns": ones, "discounts": ones}
        inputs["actions"] = np.ones((2, len(self.low) + 1), np.float32)
        self.compute_gradients(inputs | {"tie_bins": np.zeros((self.config.levels, 2, len(self.low)), np.int64)})
        adam.clip_and_step(*self.adam._replace(bounds=self.adam.bounds[:1]), 0.0, 0.0)  # no groups
