"""The host side of CQN: two memories, exploration, and the batches that a path learns from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.fast import FastPath
from reverie.agents.cqn.networks import CQNPolicy
from reverie.agents.cqn.torch_path import LOSS_METRICS, TorchPath, lay_out_weights
from reverie.agents.off_policy import OffPolicyAgent
from reverie.agents.protocol import COMPILED_PATH, MetricMeans, Setup
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.transition import Transition
from reverie.maths.schedules import ramp
from reverie.memory.replay import Replay
from reverie.nn.encoders import join_batches
from reverie.nn.graphs import prefixed, scalars
from reverie.nn.layers import seeded_torch

RANGE_WIDENING = 0.2
NARROWEST_RANGE = 0.1  # for a dimension that the demonstrations hardly move


class CQN(OffPolicyAgent):
    """A stored action is the critic's own, in [-1, 1], followed by 1 if the row counts as a demonstration."""

    transient = ("compute", "target_weights", "stored_actions")
    config: CQNConfig
    policy: CQNPolicy

    def __init__(self, config: CQNConfig, setup: Setup) -> None:
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = CQNPolicy(config, setup.observations, setup.actions).to(setup.device)
        super().__init__(config, setup, action_size=setup.actions.size + 1)
        self.demos: Replay | None = None
        if setup.has_demos:
            self.demos = self._new_replay(setup.actions.size + 1, config.demo_buffer_size, envs=1)
        self.optimiser, self.target_weights = lay_out_weights(self.policy, setup.ranks)
        self.generator = setup.generator("cqn")
        self.episode_lengths = np.zeros(setup.num_envs, np.int64)
        self.successes_added = 0
        self.stored_actions = np.zeros((setup.num_envs, setup.actions.size + 1), np.float32)

        self.metrics = MetricMeans((*LOSS_METRICS, *(f"q_level_{level}" for level in range(config.levels))))
        self.metric_names = (*self.metrics.names, *self._schedules())
        has_kernels = setup.device.type == "cpu" and not (config.encoder or setup.observations.images)
        compiled, fastest = setup.allow_compiled and has_kernels, COMPILED_PATH if has_kernels else "batched path"
        self.path = fastest if setup.allow_compiled else "reference path (compiled is off)"
        parts = (self.policy, self.target_weights, self.optimiser)
        self.compute: FastPath | TorchPath = FastPath(*parts, setup.has_demos) if compiled else TorchPath(*parts, setup)
        setup.mix_precision(self.policy)

    def warm_up(self) -> None:
        if isinstance(self.compute, FastPath):
            self.compute.warm_up()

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

    def act(self, observations: Observations) -> np.ndarray:
        stacked, shape = self._stack(observations), (self.setup.num_envs, self.setup.actions.size)
        inputs: dict[str, np.ndarray | Tensor]
        if self.learning_since is None:
            inputs = {"noise": self.generator.uniform(-1, 1, shape)}
        else:
            inputs = prefixed("now", stacked) | {"tie_bins": self._tie_bins(shape[0])}
            inputs["noise"] = self.generator.normal(0, self._noise_std(), shape)
        self.stored_actions[:, :-1], rows = self.compute.act(inputs)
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

    def _learn(self) -> None:
        stats = self.compute.learn(self.draw_inputs())
        if not np.isfinite(stats).all():
            raise diverged("the loss or its gradient")
        self.metrics.add(stats)
        self._watch_edges(float(stats[LOSS_METRICS.index("edge_share")]))

    def _schedules(self) -> dict[str, float]:
        v_min, v_max = self._support_ends()
        now = {"learning_rate": self._learning_rate(), "noise_std": self._noise_std()}
        return now | {"v_min": v_min, "v_max": v_max, "successes_added": self.successes_added}

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take() | ({} if self.learning_since is None else self._schedules())
