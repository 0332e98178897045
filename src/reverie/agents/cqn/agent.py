"""The host side of CQN: two memories, exploration, and the updates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.base import MetricMeans, Setup
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.loss import Rows, batched_losses
from reverie.agents.cqn.networks import CQNPolicy, Features
from reverie.agents.cqn.reference import level_by_level_losses
from reverie.agents.off_policy import OffPolicyAgent
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.transition import Transition
from reverie.maths import zoom
from reverie.maths.schedules import ramp
from reverie.memory.replay import Replay
from reverie.nn.augmentation import random_shift
from reverie.nn.encoders import Tensors, join_batches
from reverie.nn.flat import FlatAdam, flatten
from reverie.nn.graphs import prefixed, scalars, under
from reverie.nn.layers import seeded_torch

RANGE_WIDENING = 0.2
NARROWEST_RANGE = 0.1  # for a dimension that the demonstrations hardly move
_LOSS_METRICS = ("loss", "td_loss", "dominance_loss", "margin_loss", "edge_share", "demo_share", "gradient_norm")


def _split_by_decay(module: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    parameters = list(module.parameters())
    return [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]


class CQN(OffPolicyAgent):
    """A stored action is the critic's own, in [-1, 1], followed by 1 if the row counts as a demonstration."""

    transient = ("losses", "target_weights", "stored_actions", "graphed", "acting")
    config: CQNConfig
    policy: CQNPolicy

    def __init__(self, config: CQNConfig, setup: Setup) -> None:
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = CQNPolicy(config, setup.observations, setup.actions).to(setup.device)
        super().__init__(config, setup, action_size=setup.actions.size + 1)
        self.demos: Replay | None = None
        if setup.has_demos:
            self.demos = self._new_replay(setup.actions.size + 1, config.demo_buffer_size, envs=1)
        # In this order, the weights that decay lie together, and so do the critic's.
        encoder, critic, target = map(_split_by_decay, (self.policy.encoder, self.policy.critic, self.policy.target))
        encoder[0][:] = [weight for weight in encoder[0] if weight.requires_grad]  # a user's frozen ones must not decay
        self.optimiser = FlatAdam([encoder[0], critic[0], critic[1], encoder[1]], eps=1e-8, team=setup.team)
        self.target_weights = flatten([*target[0], *target[1]])
        self.generator = setup.generator("cqn")
        self.episode_lengths = np.zeros(setup.num_envs, np.int64)
        self.successes_added = 0
        self.stored_actions = np.zeros((setup.num_envs, setup.actions.size + 1), np.float32)

        self.metrics = MetricMeans((*_LOSS_METRICS, *(f"q_level_{level}" for level in range(config.levels))))
        self.metric_names = (*self.metrics.names, *self._schedules())
        self.losses = batched_losses if setup.allow_compiled else level_by_level_losses
        self.graphed, self.acting = setup.graphed(self._update), setup.graphed(self._act, is_update=False)
        setup.mix_precision(self.policy)
        self.path = "batched path" if setup.allow_compiled else "reference path (compiled is off)"

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        assert self.demos
        if self.config.scale_actions_to_demos:
            self._fit_action_range(np.concatenate([episode.actions for episode in demonstrations]))
        stored = []
        for episode in demonstrations:
            actions = self.policy.from_rows(self._tensor(episode.actions)).cpu().numpy()
            flagged = np.pad(actions, ((0, 0), (0, 1)), constant_values=1)
            terminated = episode.terminated and not self.config.always_bootstrap
            stored.append(dataclasses.replace(episode, actions=flagged, terminated=terminated))
        self._preload(stored)
        self.demos.preload(stored, "demo_buffer_size")

    def _fit_action_range(self, rows: np.ndarray) -> None:
        low, high = rows.min(0), rows.max(0)
        low, high = low - RANGE_WIDENING * np.abs(low), high + RANGE_WIDENING * np.abs(high)
        slack = np.maximum(NARROWEST_RANGE - (high - low), 0) / 2
        limit = np.where(self.setup.actions.bounded, 1, np.inf)
        self.policy.action_low.copy_(torch.from_numpy(np.maximum(low - slack, -limit)))
        self.policy.action_high.copy_(torch.from_numpy(np.minimum(high + slack, limit)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.setup.device)

    def _tie_bins(self, rows: int) -> np.ndarray:
        return self.generator.integers(self.config.bins, size=(self.config.levels, rows, self.setup.actions.size))

    def _noise_std(self) -> float:
        config = self.config
        return ramp(config.noise_std_start, config.noise_std_end, self.progress, config.noise_fraction)

    @torch.no_grad()
    def _act(self, inputs: Tensors) -> Tensor:
        """The critic's actions, and the rows that they stand for. Both are NaN if a Q-value is not finite."""
        actions, flaw = inputs["noise"], inputs["noise"].new_zeros((), dtype=torch.float32)
        if "tie_bins" in inputs:
            greedy, q_values = self.policy.greedy(under("now", inputs), inputs["tie_bins"])
            actions, flaw = greedy + actions, (q_values * 0).sum()
        actions = zoom.snap(actions, self.config.levels, self.config.bins) + flaw
        return torch.stack([actions, self.policy.to_rows(actions)])

    def act(self, observations: Observations) -> np.ndarray:
        stacked, shape = self._stack(observations), (self.setup.num_envs, self.setup.actions.size)
        inputs: dict[str, np.ndarray | Tensor]
        if self.learning_since is None:
            inputs = {"noise": self.generator.uniform(-1, 1, shape)}
        else:
            inputs = prefixed("now", stacked) | {"tie_bins": self._tie_bins(shape[0])}
            inputs["noise"] = self.generator.normal(0, self._noise_std(), shape)
        self.stored_actions[:, :-1], rows = self.acting(inputs).cpu().numpy()
        if not np.isfinite(rows).all():
            raise diverged("a Q-value")
        return rows

    def override(self, actions: np.ndarray) -> None:
        self.stored_actions[:, :-1] = self.policy.from_rows(self._tensor(actions)).cpu().numpy()

    def observe(self, transition: Transition) -> None:
        if self.config.always_bootstrap:
            ended = transition.terminated | transition.truncated
            transition = dataclasses.replace(transition, terminated=np.zeros_like(ended), truncated=ended)
        self._store(transition, self.stored_actions, transition.reward, transition.reward)
        self.episode_lengths += 1
        if transition.any_ended:
            if self.demos and self.config.imitate_successes:
                for env in transition.succeeded:
                    self.replay.flag_latest(env, int(self.episode_lengths[env]))
                    self.demos.add_episode(self.replay.latest(env, int(self.episode_lengths[env])))
                    self.successes_added += 1
            self.episode_lengths[transition.terminated | transition.truncated] = 0

    def abandon(self, env: int, observations: Observations) -> None:
        super().abandon(env, observations)
        self.episode_lengths[env] = 0

    def draw_inputs(self) -> dict[str, Any]:
        """A batch, and every random number that its update needs."""
        config = self.config
        batches = [self.replay.sample(self.generator.random(config.batch_size), 0.0)]
        if self.demos:
            batches.append(self.demos.sample(self.generator.random(config.demo_batch_size), 0.0))
        parts = [
            prefixed("now", batch.observations)
            | prefixed("next", batch.next_observations)
            | {"actions": batch.actions, "returns": batch.returns, "discounts": batch.discounts}
            for batch in batches
        ]
        inputs = join_batches(parts, self.setup.device)
        rows, images = len(inputs["actions"]), len(self.setup.observations.images) if config.shift_pixels else 0
        shifts = self.generator.random((2, images, rows, 2), np.float32)
        return (
            inputs | {"shifts": shifts, "tie_bins": self._tie_bins(rows)} | scalars(learning_rate=self._learning_rate())
        )

    def _features(self, observations: Tensors, shifts: Tensor) -> Features:
        """Each image of each row is shifted by its own amount, which its stacked frames share."""
        for index, image in enumerate(self.setup.observations.images[: len(shifts)]):
            # On a small grid, the usual 4 pixels would push most of the picture out.
            pixels = min(self.config.shift_pixels, min(image.shape[1:]) // 12)
            observations[image.key] = random_shift(observations[image.key], pixels, shifts[index])
        return self.policy.features(observations)

    def rows_of(self, inputs: Tensors) -> Rows:
        with torch.no_grad():
            next_features = self._features(under("next", inputs), inputs["shifts"][0])
        return Rows(
            features=self._features(under("now", inputs), inputs["shifts"][1]),
            code=zoom.encode(inputs["actions"][:, :-1], self.config.levels, self.config.bins),
            returns=inputs["returns"],
            discounts=inputs["discounts"],
            next_features=next_features,
            tie_bins=inputs["tie_bins"],
            demonstrated=inputs["actions"][:, -1] if self.demos else None,
        )

    def _update(self, inputs: Tensors) -> Tensor:
        config, optimiser, rate, rows = self.config, self.optimiser, inputs["learning_rate"], self.rows_of(inputs)
        losses = self.losses(self.policy, rows)
        loss = config.td_weight * losses.td + config.dominance_weight * losses.dominance
        loss = loss + config.margin_weight * losses.margin
        optimiser.gradients.zero_()
        loss.backward()
        norm = optimiser.clip(0)
        if config.weight_decay:
            optimiser.weights[: optimiser.bounds[2]] *= 1 - rate * config.weight_decay
        optimiser.step([rate] * 4)
        self.target_weights.lerp_(optimiser.weights[optimiser.bounds[1] : optimiser.bounds[3]], config.tau)
        demo_share = loss.new_zeros(()) if rows.demonstrated is None else rows.demonstrated.mean()
        return torch.cat([torch.stack([loss, *losses[:4], demo_share, norm]), losses.q_values]).detach()

    def _learn(self) -> None:
        stats = self.graphed(self.draw_inputs()).cpu().numpy()
        if not np.isfinite(stats).all():
            raise diverged("the loss or its gradient")
        self.metrics.add(stats)
        self._watch_edges(float(stats[_LOSS_METRICS.index("edge_share")]))

    def _schedules(self) -> dict[str, float]:
        v_min, v_max = self._support_ends()
        now = {"learning_rate": self._learning_rate(), "noise_std": self._noise_std()}
        return now | {"v_min": v_min, "v_max": v_max, "successes_added": self.successes_added}

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take() | ({} if self.learning_since is None else self._schedules())
