"""The host side of PPO: fills rollouts, and schedules the epochs that a path then computes."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from reverie.agents.ppo.cloning import Cloning
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.ppo.fast import FastPath
from reverie.agents.ppo.gail import GAIL, GAIL_METRICS
from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.ppo.reference import Epoch, ReferencePath
from reverie.agents.ppo.targets import TargetMaker
from reverie.agents.protocol import Agent, MetricMeans, PolicyModule, Setup, pick_path
from reverie.agents.rnd import RND, RND_METRICS
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.core.seeds import derive_generator, derive_seed
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.memory.frames import FrameStack
from reverie.memory.rollout import Rollout, merge_steps
from reverie.nn.distributions import draw_noise
from reverie.nn.encoders import to_tensors
from reverie.nn.flat import FlatAdam
from reverie.nn.layers import seeded_torch

_MINIBATCH_METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")
_ROLLOUT_METRICS = ("entropy_loss", "value_error", "explained_variance", "learning_rate")
# In nats beyond the entropy. The ratio of a still less likely action could overflow within one update.
_LARGEST_SURPRISE = 10.0


class PPO(Agent):
    transient = ("compute", "has_acted")
    policy: ActorCritic

    def __init__(self, config: PPOConfig, setup: Setup) -> None:
        self.config, self.setup = config, setup
        self.rollout = Rollout(
            setup.observations, setup.actions.size, config.n_steps, setup.num_envs, config.frame_stack
        )
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = ActorCritic(config, setup.observations, setup.actions).to(setup.device)
        self.optimiser = FlatAdam(self.policy.parameter_groups(), eps=config.adam_eps, ranks=setup.ranks)
        self.frames = FrameStack(setup.observations, setup.num_envs, config.frame_stack)
        self.target_maker = TargetMaker(config, setup.num_envs, setup.ranks)
        self.generator = setup.generator("ppo")
        self.updates = 0
        self.minibatches = 0
        self.rnd = RND(config, setup) if config.rnd else None
        epochs = config.cloning_epochs(setup.has_demos)
        self.demos = demos = DemonstratedSteps(config.frame_stack) if setup.has_demos else None
        self.cloning = Cloning(self.policy, self.optimiser, demos, epochs, setup) if demos and epochs else None
        self.gail = GAIL(config, setup, demos) if demos and config.gail else None
        self.has_acted = False
        self.metrics = MetricMeans(_MINIBATCH_METRICS + _ROLLOUT_METRICS)
        self.metric_names = self.metrics.names + RND_METRICS * config.rnd + GAIL_METRICS * config.gail
        self.log_every = config.n_steps * setup.num_envs
        obstacle = "the observation has images" if setup.observations.images else ""
        compiled, self.path = pick_path(setup, "the encoder is your own" if config.encoder else obstacle)
        parts = (self.policy, self.optimiser, self.rollout)
        self.compute: FastPath | ReferencePath = FastPath(*parts) if compiled else ReferencePath(*parts, setup)
        setup.mix_precision(self.policy)
        self._start_rollout()
        if 0 < setup.total_steps < self.log_every:
            setup.warn(
                f"steps is {setup.total_steps:,}, but the first update comes after {self.log_every:,} "
                "(n_steps x num_envs), so nothing will be learned."
            )

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        assert self.demos
        config = self.config
        generator = derive_generator(self.setup.seed, "demos")  # the same on every rank
        self.demos.fill(
            demonstrations, every=config.demo_every, window=(config.demo_start, config.demo_end), generator=generator
        )
        if self.cloning:
            self.cloning.fit_normaliser()
        if self.gail:
            self.gail.fit_normaliser()

    def start_from(self, policy: PolicyModule) -> None:
        """The actor and its normaliser. The critic starts fresh, as the rewards may be other ones."""
        for name in ("normalizer", "torso", "actor_head"):
            self.policy.get_submodule(name).load_state_dict(policy.get_submodule(name).state_dict())

    @property
    def needs_pretraining(self) -> bool:
        return self.cloning is not None and self.cloning.epoch < self.cloning.epochs

    def pretrain(self) -> dict[str, float]:
        assert self.cloning
        return self.cloning.train_epoch()

    def _start_rollout(self) -> None:
        self.rollout.clear()
        self.rollout.noise[:] = draw_noise(self.generator, self.setup.actions, *self.rollout.values.shape)

    def warm_up(self) -> None:
        if isinstance(self.compute, FastPath):
            self.compute.warm_up()

    def act(self, observations: Observations) -> np.ndarray:
        self.has_acted = True
        return self.compute.act(self.frames.push(observations), self.rollout.filled)

    @torch.no_grad()
    def override(self, actions: np.ndarray) -> None:
        """Learned from as if the policy had drawn them. One that it all but rules out trains only the critic."""
        rollout, t, policy = self.rollout, self.rollout.filled, self.policy
        seen = to_tensors({key: array[t] for key, array in rollout.observations.items()}, policy.device)
        distribution = policy.distribution(policy.prepare(seen))
        raw = distribution.unsquash(torch.from_numpy(actions).to(policy.device))
        rollout.actions[t] = raw.cpu().numpy()
        rollout.log_probs[t] = (
            distribution.log_prob(raw).maximum(-distribution.entropy() - _LARGEST_SURPRISE).cpu().numpy()
        )

    def observe(self, transition: Transition) -> None:
        rollout = self.rollout
        t = rollout.filled
        rollout.filled, self.has_acted = t + 1, False
        rollout.rewards[t] = transition.reward.clip(-1, 1) if self.config.clip_rewards else transition.reward
        if self.gail:
            rollout.rewards[t] *= self.config.gail_env_weight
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
            reached = (
                rollout.values[t + 1] if self.has_acted else self.compute.critic_outputs(self.frames.peek(observations))
            )
            rollout.final_values[t, env] = reached[env]
        self.frames.restart(env)

    def update(self) -> None:
        if self.rollout.filled < self.config.n_steps:
            return
        config, ranks = self.config, self.setup.ranks
        if self.gail:
            self._add_imitation_rewards(self.gail)
        targets = self.target_maker.make(self.rollout, self.policy.value_scale, self.compute.scan)
        self.compute.load(targets)
        stats = []
        for _ in range(config.n_epochs):
            epoch = self._plan_epoch()
            stats.append(self.compute.train_epoch(epoch))
            if config.target_kl:
                own_kl = stats[-1][:, _MINIBATCH_METRICS.index("approx_kl")].mean()
                if np.mean(ranks.gather(own_kl)) > config.target_kl:
                    break
        means = np.concatenate(stats).mean(0)
        if not np.isfinite(means).all() or not self.optimiser.weights.isfinite().all():
            raise diverged("the loss or its gradient")
        entropy_loss = -means[_MINIBATCH_METRICS.index("entropy")]
        self.metrics.add(
            np.array([*means, entropy_loss, targets.value_error, targets.explained_variance, epoch.actor_rate])
        )
        # Only now, so that the whole update saw the inputs that the policy acted on.
        # A cloned actor keeps the demonstrations' statistics: new ones would change what it does.
        if VECTOR in self.rollout.observations and not self.cloning:
            self.policy.normalizer.update(torch.from_numpy(merge_steps(self.rollout.observations[VECTOR])), ranks)
        self.updates += 1
        self._start_rollout()

    def _add_imitation_rewards(self, gail: GAIL) -> None:
        rollout, layout = self.rollout, self.setup.actions
        executed = merge_steps(rollout.actions).copy()
        values = executed[:, len(layout.choices) :]
        values[:] = np.where(
            layout.bounded, np.tanh(values) if self.config.distribution == "tanh" else values.clip(-1, 1), values
        )
        observations = {key: merge_steps(array) for key, array in rollout.observations.items()}
        rewards = gail.score_and_learn(
            observations, executed, schedule_factor(self.config.lr_schedule, self._progress())
        )
        rollout.rewards += (1 - self.config.gail_env_weight) * rewards.reshape(rollout.rewards.shape)

    def _progress(self) -> float:
        """Measured at the rollout's start, so that a linear schedule's last update still moves."""
        return self.updates * self.rollout.values.size / max(self.setup.total_steps, 1)

    def _plan_epoch(self) -> Epoch:
        config, rows, progress = self.config, self.rollout.values.size, self._progress()
        rate_factor = schedule_factor(config.lr_schedule, progress)
        numbers = self.minibatches + 1 + np.arange(math.ceil(rows / config.batch_size))
        self.minibatches = int(numbers[-1])
        images = len(self.setup.observations.images) if config.crop_size else 0
        return Epoch(
            order=self.generator.permutation(rows),
            with_actor=numbers % config.actor_update_every == 0,
            crop_noise=self.generator.random((rows, images, 2), np.float32) if images else None,
            clip_range=config.clip_range * schedule_factor(config.clip_schedule, progress),
            actor_rate=config.learning_rate * rate_factor * (config.bc_rate_factor if self.cloning else 1),
            critic_rate=(config.critic_learning_rate or config.learning_rate) * rate_factor,
        )

    def take_metrics(self) -> dict[str, float]:
        metrics = self.metrics.take() | (self.rnd.metrics.take() if self.rnd else {})
        return metrics | (self.gail.metrics.take() if self.gail else {})
