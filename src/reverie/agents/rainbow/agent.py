"""The host side of Rainbow: shapes and stores experience, and schedules the updates that a path computes."""

import copy
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from reverie.agents.off_policy import OffPolicyAgent
from reverie.agents.protocol import MetricMeans, Setup, pick_path
from reverie.agents.rainbow import fast
from reverie.agents.rainbow.behaviour import BehaviourLog
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.rainbow.exploration import make_exploration
from reverie.agents.rainbow.networks import QPolicy
from reverie.agents.rainbow.reference import UPDATE_METRICS, Draws, ReferencePath
from reverie.agents.rnd import RND, RND_METRICS
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.transition import Transition
from reverie.maths.schedules import ramp
from reverie.memory.replay import Replay
from reverie.nn.flat import FlatAdam, flatten
from reverie.nn.layers import seeded_torch
from reverie.nn.noisy import draw_factors

_EDGE_SHARE = UPDATE_METRICS.index("edge_share")


class Rainbow(OffPolicyAgent):
    transient = ("compute", "target_weights", "option_rows", "chosen", "noise_size", "no_noise")
    config: RainbowConfig
    policy: QPolicy

    def __init__(self, config: RainbowConfig, setup: Setup) -> None:
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = QPolicy(config, setup.observations, setup.actions)
        self.option_rows = self.policy.option_rows.numpy()
        self.policy.to(setup.device)
        network = self.policy.network
        super().__init__(config, setup, action_size=1, alpha=config.priority_alpha if config.prioritized else 0.0)
        self.target = copy.deepcopy(network).requires_grad_(False)
        self.target_weights = flatten(list(self.target.parameters()))
        self.optimiser = FlatAdam([network.parameters()], eps=config.adam_eps, ranks=setup.ranks)
        self.exploration = make_exploration(config, network.options, setup.num_envs)
        self.rnd = RND(config, setup) if config.rnd else None
        self.generator = setup.generator("rainbow")
        self.noise_size, self.no_noise = network.noise_size, np.zeros((3, 0), np.float32)

        self.metrics, self.behaviour = MetricMeans(UPDATE_METRICS), BehaviourLog(network.options, setup.num_envs)
        self.metric_names = (*UPDATE_METRICS, *self._schedules(), *RND_METRICS * config.rnd, *self.behaviour.names)
        compiled, self.path = pick_path(setup, fast.obstacle(self.policy))
        self.compute: fast.FastPath | ReferencePath = (
            fast.FastPath(self.policy, self.target_weights, self.optimiser, setup.num_envs)
            if compiled
            else ReferencePath(self.policy, self.target, self.optimiser, setup)
        )
        setup.mix_precision(self.policy, self.target)

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They are replayed like the agent's own steps, until the memory overwrites them."""
        self._preload(
            [
                dataclasses.replace(
                    episode,
                    actions=self.policy.options_of(episode.actions)[:, None],
                    rewards=self._clipped(episode.rewards),
                )
                for episode in demonstrations
            ]
        )

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.clip(-1, 1) if self.config.clip_rewards else rewards

    def _noise(self, rows: int) -> np.ndarray:
        return draw_factors(self.generator, rows, self.noise_size) if self.noise_size else self.no_noise

    def warm_up(self) -> None:
        """Runs each kernel once, on a scratch memory; only the gradients, which are not state, change."""
        layout, compute = self.setup.observations, self.compute
        scratch = Replay(
            layout, action_size=1, capacity=256, envs=1, stack=self.config.frame_stack, n_steps=1, gamma=1.0, alpha=0.0
        )
        blank, no = layout.zeros(1), np.zeros(1, bool)
        step = Transition(blank, np.zeros((1, 1), np.float32), np.zeros(1), blank, no, no)
        scratch.add(step, np.zeros((1, 1), np.int64), step.reward)
        batch = scratch.sample(np.zeros(1), 0.0)
        scratch.reprioritise(batch.rows, np.ones(1))
        if isinstance(compute, fast.FastPath):
            noise = np.zeros((3, self.noise_size), np.float32)
            compute.compute_gradients(batch, Draws(noise, self.exploration.prior, 0.0))
            compute.warm_up_step()

    def act(self, observations: Observations) -> np.ndarray:
        stacked = self._stack(observations)
        if self.learning_since is None:
            self.chosen = self.generator.integers(len(self.option_rows), size=self.setup.num_envs)
        else:
            q_values = self.compute.q_values(stacked, self._noise(1)[0])
            if not math.isfinite(sum(q_values.ravel().tolist())):
                raise diverged("a Q-value")
            self.chosen = self.exploration.choose(q_values, self.progress, self.generator)
        return self.option_rows.take(self.chosen, axis=0)

    def override(self, actions: np.ndarray) -> None:
        self.chosen = self.policy.options_of(actions)
        self.exploration.penalties[:] = 0  # it was not the policy's choice

    def observe(self, transition: Transition) -> None:
        clipped = self._clipped(transition.reward)
        shaped = self.exploration.charge(clipped)
        if self.rnd:
            shaped = shaped + self.rnd.bonus(transition.next_observation)
        self._store(transition, self.chosen[:, None], shaped, clipped)
        self.behaviour.add(transition, self.chosen, clipped, shaped)

    def abandon(self, env: int, observations: Observations) -> None:
        super().abandon(env, observations)
        self.behaviour.forget(env)

    def update(self) -> None:
        super().update()
        if self.learning_since is not None and self.steps % self.config.target_update_interval < self.setup.num_envs:
            self._copy_to_target()

    def _copy_to_target(self) -> None:
        self.target_weights.copy_(self.optimiser.weights)
        for theirs, ours in zip(self.target.buffers(), self.policy.network.buffers(), strict=True):
            theirs.copy_(ours)

    def _learn(self) -> None:
        config, progress = self.config, self.progress
        beta = self._priority_beta() if config.prioritized else 0.0
        batch = self.replay.sample(self.generator.random(config.batch_size), beta)
        draws = Draws(self._noise(3), self.exploration.prior, self.exploration.target_beta(progress))
        priorities, stats = self.compute.learn(batch, draws, self._learning_rate())
        if not math.isfinite(stats.item(0) + stats.item(-1)):
            raise diverged("the loss or its gradient")
        if config.prioritized:
            self.replay.reprioritise(batch.rows, priorities)
        if config.distributional:
            self._watch_edges(stats.item(_EDGE_SHARE))
        self.metrics.add(stats)

    def _priority_beta(self) -> float:
        return ramp(self.config.priority_beta, 1.0, self.progress, 1.0)

    def _schedules(self) -> dict[str, float]:
        schedules = {"learning_rate": self._learning_rate(), **self.exploration.schedule(self.progress)}
        if self.config.prioritized:
            schedules["priority_beta"] = self._priority_beta()
        if self.config.distributional:
            schedules["v_min"], schedules["v_max"] = self._support_ends()
        return schedules

    def take_metrics(self) -> dict[str, float]:
        schedules = {} if self.learning_since is None else self._schedules()
        return self.metrics.take() | schedules | self.behaviour.take() | (self.rnd.metrics.take() if self.rnd else {})
