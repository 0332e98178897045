"""Behaviour cloning: the phase before PPO's first step, in which the actor fits the demonstrated actions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from reverie.agents.components.rollout import HAS_BEGUN
from reverie.agents.ppo.networks import ACTOR_STATE
from reverie.compiler.inputs import prefixed, scalars, under
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.core.state import Stateful, keys
from reverie.maths.schedules import schedule_factor
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.nn.distributions import ActionDistribution
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating

if TYPE_CHECKING:
    from reverie.agents.ppo.algorithm import PPO

MAX_LOGGED_DIMENSIONS = 32


def cloning_loss(
    distribution: ActionDistribution, actions: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Cross-entropy of each choice, plus squared error of each continuous value as it would be executed.

    Also gives the greedy action's mean error in each dimension: absolute, or for a choice the share that are wrong.
    The rows' `weights` sum to 1.
    """
    choices, values = actions.split(distribution.split, dim=1)
    greedy_choices, greedy_values = distribution.squash(distribution.mode()).split(distribution.split, dim=1)
    cross_entropy = -distribution.log_probs.gather(-1, choices.long()[..., None]).sum((1, 2))
    losses = cross_entropy + (greedy_values - values).square().sum(1)
    errors = torch.cat([(greedy_choices != choices).float(), (greedy_values - values).abs()], 1).detach()
    return (losses.mean(), errors.mean(0)) if weights is None else (weights @ losses, weights @ errors)


class Cloning(Stateful):
    """It borrows PPO's optimiser, and hands it back fresh."""

    stored_keys = keys("generator", "epoch")

    def __init__(self, agent: "PPO", demos: DemonstratedSteps) -> None:
        self.agent = agent
        self.policy = agent.policy
        self.config = agent.config
        self.demos = demos
        self.generator = agent.setup.generator("cloning")
        self.epoch = 0
        self._optimisers_rate = agent.config.learning_rate  # which a callback's change leaves as it is
        self.minimise = agent.setup.function(self._step, "Cloning")

    @property
    def epochs(self) -> int:
        """How many it has in all."""
        return self.config.cloning_epochs(has_demos=True)

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on, and those held out. Episodes are shuffled, and at most one is on both sides."""
        rows = self.demos.rows
        kept = max(round(len(rows) * (1 - self.config.bc_held_out)), 1)
        return rows[:kept], rows[kept:]

    def begin(self) -> None:
        """Fits the policy's normaliser, unless it came with one."""
        if VECTOR in self.demos.arrays and not self.policy.normalizer.moments.count:
            vectors = torch.from_numpy(self.demos.arrays[VECTOR][self.split()[0]])
            self.policy.normalizer.update(vectors.repeat(1, self.config.frame_stack))

    def train_epoch(self) -> dict[str, float]:
        """Returns its diagnostics."""
        config = self.config
        learned, held_out = self.split()
        factor = config.bc_learning_rate / self._optimisers_rate * schedule_factor("step", self.epoch / self.epochs)
        loss, errors = self._pass_over(learned, factor)
        row = {"loss": loss}
        if len(held_out):
            row["held_out_loss"], errors = self._pass_over(held_out, None)
        if not np.isfinite(loss):
            raise diverged("the cloning loss")
        self.epoch += 1
        if self.epoch == self.epochs:
            for optimiser in self.agent.descent().optimisers:
                optimiser.state.clear()
            self.policy.actor_head.limit_log_std(config.bc_log_std, self.policy.commands.noise_scale())
        return row | {f"error_{index}": error for index, error in enumerate(errors[:MAX_LOGGED_DIMENSIONS])}

    def _step(self, inputs: Tensors) -> Tensors:
        """With a `factor` for the learning rate among the inputs, it also learns."""
        policy = self.policy
        carried = {}
        learns = "factor" in inputs
        with torch.set_grad_enabled(learns), evaluating(*[policy] * (not learns)):
            prepared = policy.prepare(under("now", inputs), at_random=learns)
            if ACTOR_STATE in prepared:
                hidden, carried["state"] = policy.torso.unroll(policy.actor_inputs(prepared))
                distribution = policy.distribution_from(hidden, prepared)
            else:
                distribution = policy.distribution(prepared)
            loss, errors = cloning_loss(distribution, inputs["actions"], inputs.get("weights"))
        if learns:
            self.agent.descent()(loss, inputs["factor"])
        return {"results": torch.cat([loss[None], errors])} | carried

    def _pass_over(self, rows: np.ndarray, factor: float | None) -> tuple[float, list[float]]:
        policy, config = self.policy, self.config
        totals = np.zeros(1 + policy.action_layout.size)
        batches = self._single_steps if config.recurrent == "none" else self._sequences
        carried: dict[str, np.ndarray] = {}
        for count, inputs in batches(rows, self.generator if factor else None):
            found = self.minimise(inputs | carried | (scalars(factor=factor) if factor and count else {}))
            totals += count * found["results"]
            carried = {f"now.{ACTOR_STATE}": found["state"].copy()} if "state" in found else {}
        mean_loss, *mean_errors = (totals / len(rows)).tolist()
        return mean_loss, mean_errors

    def _single_steps(
        self, rows: np.ndarray, shuffler: np.random.Generator | None
    ) -> Iterator[tuple[int, Observations]]:
        """Each minibatch's inputs, after the number of its rows that count."""
        rows = shuffler.permutation(rows) if shuffler else rows
        for start in range(0, len(rows), self.config.bc_batch_size):
            observations, actions = self.demos.take(rows[start : start + self.config.bc_batch_size])
            yield len(actions), prefixed("now", observations) | {"actions": actions}

    def _sequences(self, rows: np.ndarray, shuffler: np.random.Generator | None) -> Iterator[tuple[int, Observations]]:
        """Likewise, for a cell that reads whole episodes a stretch at a time. Only `rows` add to the loss."""
        length = self.config.steps_in_a_sequence
        lanes = self.demos.lanes(rows, max(self.config.bc_batch_size // length, 1), shuffler)
        lanes = np.pad(lanes, ((0, -len(lanes) % length), (0, 0)), constant_values=-1)
        stretches = lanes.reshape(-1, length * lanes.shape[1])
        blank = self.policy.blank_memory(lanes.shape[1])[ACTOR_STATE].cpu().numpy()
        for stretch, counts in zip(stretches, np.isin(stretches, rows), strict=True):
            observations, actions = self.demos.take(stretch.clip(0))
            observations |= {ACTOR_STATE: blank, HAS_BEGUN: self.demos.arrays["ages"][stretch.clip(0)] > 0}
            count = int(counts.sum())
            weights = (counts / max(count, 1)).astype(np.float32)
            yield count, prefixed("now", observations) | {"actions": actions, "weights": weights}
