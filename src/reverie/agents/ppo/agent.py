"""The host side of PPO: fills rollouts, and schedules the epochs that a path then computes."""

import math

import numpy as np
import torch

from reverie.agents.base import Agent, MetricMeans, Setup, pick_path
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.ppo.fast import FastPath
from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.ppo.reference import Epoch, ReferencePath
from reverie.agents.ppo.targets import TargetMaker
from reverie.agents.rnd import RND, RND_METRICS
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.core.seeds import derive_generator, derive_seed
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.frames import FrameStack
from reverie.memory.rollout import Rollout, merge_steps
from reverie.nn.distributions import draw_noise
from reverie.nn.flat import FlatAdam
from reverie.nn.layers import seeded_torch

_MINIBATCH_METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")
_ROLLOUT_METRICS = ("entropy_loss", "value_error", "explained_variance", "learning_rate")


class PPO(Agent):
    transient = ("compute",)
    policy: ActorCritic

    def __init__(self, config: PPOConfig, setup: Setup) -> None:
        self.config, self.setup = config, setup
        self.rollout = Rollout(
            setup.observations, setup.actions.size, config.n_steps, setup.num_envs, config.frame_stack
        )
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = ActorCritic(config, setup.observations, setup.actions).to(setup.device)
        self.optimiser = FlatAdam(self.policy.parameter_groups(), eps=config.adam_eps)
        self.frames = FrameStack(setup.observations, setup.num_envs, config.frame_stack)
        self.target_maker = TargetMaker(config, setup.num_envs)
        self.generator = derive_generator(setup.seed, "ppo")
        self.updates = 0
        self.minibatches = 0
        self.rnd = RND(config, setup) if config.rnd else None
        self.metrics = MetricMeans(_MINIBATCH_METRICS + _ROLLOUT_METRICS)
        self.metric_names = self.metrics.names + RND_METRICS * config.rnd
        self.log_every = config.n_steps * setup.num_envs
        compiled, self.path = pick_path(setup, "the observation has images" if setup.observations.images else "")
        self.compute = (FastPath if compiled else ReferencePath)(self.policy, self.optimiser, self.rollout)
        self._start_rollout()
        if setup.total_steps < self.log_every:
            setup.warn(
                f"steps is {setup.total_steps:,}, but the first update comes after {self.log_every:,} "
                "(n_steps x num_envs), so nothing will be learned."
            )

    def _start_rollout(self) -> None:
        self.rollout.clear()
        self.rollout.noise[:] = draw_noise(self.generator, self.setup.actions, *self.rollout.values.shape)

    def warm_up(self) -> None:
        if isinstance(self.compute, FastPath):
            self.compute.warm_up()

    def act(self, observations: Observations) -> np.ndarray:
        return self.compute.act(self.frames.push(observations), self.rollout.filled)

    def observe(self, transition: Transition) -> None:
        rollout = self.rollout
        t = rollout.filled
        rollout.filled = t + 1
        rollout.rewards[t] = transition.reward.clip(-1, 1) if self.config.clip_rewards else transition.reward
        if self.rnd:
            rollout.rewards[t] += self.rnd.bonus(transition.next_observation)
        if rollout.filled == self.config.n_steps or (transition.any_ended and transition.truncated.any()):
            rollout.final_values[t] = self.compute.critic_outputs(self.frames.peek(transition.next_observation))
        if transition.any_ended:
            rollout.terminated[t], rollout.truncated[t] = transition.terminated, transition.truncated
            self.frames.restart(transition.terminated | transition.truncated)

    def abandon(self, env: int, observations: Observations) -> None:
        rollout, t = self.rollout, self.rollout.filled - 1
        if t < 0:
            self.target_maker.discounted_return[env] = 0
        elif not (rollout.terminated[t, env] or rollout.truncated[t, env]):
            rollout.truncated[t, env] = True
            rollout.final_values[t, env] = self.compute.critic_outputs(self.frames.peek(observations))[env]
        self.frames.restart(env)

    def update(self) -> None:
        if self.rollout.filled < self.config.n_steps:
            return
        config = self.config
        targets = self.target_maker.make(self.rollout, self.policy.value_scale, self.compute.scan)
        self.compute.load(targets)
        stats = []
        for _ in range(config.n_epochs):
            epoch = self._plan_epoch()
            stats.append(self.compute.train_epoch(epoch))
            if config.target_kl and stats[-1][:, _MINIBATCH_METRICS.index("approx_kl")].mean() > config.target_kl:
                break
        means = np.concatenate(stats).mean(0)
        if not np.isfinite(means).all() or not self.optimiser.weights.isfinite().all():
            raise diverged("the loss or its gradient")
        entropy_loss = -means[_MINIBATCH_METRICS.index("entropy")]
        self.metrics.add(
            np.array([*means, entropy_loss, targets.value_error, targets.explained_variance, epoch.actor_rate])
        )
        # Only now, so that the whole update saw the inputs that the policy acted on.
        if VECTOR in self.rollout.observations:
            self.policy.normalizer.update(torch.from_numpy(merge_steps(self.rollout.observations[VECTOR])))
        self.updates += 1
        self._start_rollout()

    def _plan_epoch(self) -> Epoch:
        config, rows = self.config, self.rollout.values.size
        # Measured at the rollout's start, so that a linear schedule's last update still moves.
        progress = self.updates * rows / self.setup.total_steps
        rate_factor = schedule_factor(config.lr_schedule, progress)
        numbers = self.minibatches + 1 + np.arange(math.ceil(rows / config.batch_size))
        self.minibatches = int(numbers[-1])
        images = len(self.setup.observations.images) if config.crop_size else 0
        return Epoch(
            order=self.generator.permutation(rows),
            with_actor=numbers % config.actor_update_every == 0,
            crop_noise=self.generator.random((rows, images, 2), np.float32) if images else None,
            clip_range=config.clip_range * schedule_factor(config.clip_schedule, progress),
            actor_rate=config.learning_rate * rate_factor,
            critic_rate=(config.critic_learning_rate or config.learning_rate) * rate_factor,
        )

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take() | (self.rnd.metrics.take() if self.rnd else {})
