"""The host side of STORM: stores steps, and alternates updates of the world model and of the agent."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.policy_memory import PolicyMemory
from reverie.agents.protocol import Agent, MetricMeans, Setup, updates_in, warn_if_too_short
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Noise, imagine, imagine_plainly
from reverie.agents.storm.loss import AgentLosses, agent_losses
from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.world_model import WorldLosses
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.limits import require_memory
from reverie.core.observations import VECTOR, Observations
from reverie.core.seeds import derive_seed
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.memory.replay import Replay
from reverie.memory.sequences import draw_contexts, draw_windows
from reverie.nn.encoders import Tensors, join_batches
from reverie.nn.flat import FlatAdam, flatten
from reverie.nn.graphs import Inputs, prefixed, scalars, under
from reverie.nn.layers import seeded_torch
from reverie.nn.precision import autocast

PERCENTILE_DECAY = 0.99
NARROWEST_FOR_BFLOAT16 = 256
_METRICS = (*WorldLosses._fields, "world_gradient_norm", *AgentLosses._fields, "agent_gradient_norm")


def _least_bytes(config: STORMConfig, frame_bytes: int) -> int:
    """The largest weights with their optimiser, and the largest activations of an update."""
    latent, width, hidden = config.latent_variables * config.latent_classes, config.width, sum(config.hidden_sizes)
    weights = 8 * config.layers * width**2 + 2 * latent * (width + config.hidden_sizes[0])
    windows = config.batch_size * config.sequence_length * (frame_bytes + 6 * latent + 16 * config.layers * width)
    imagined = config.horizon * (2 * config.layers * width + 4 * hidden + 3 * config.n_bins)
    contexts = config.imagination_context * (frame_bytes // 4 + latent)
    return 16 * weights + 4 * (windows + config.imagination_batch_size * (imagined + contexts))


class STORM(Agent):
    transient = ("slow_weights", "imagine", "world_losses", "agent_losses", "uses_bfloat16", "graphed", "acting")
    policy: STORMPolicy

    def __init__(self, config: STORMConfig, setup: Setup) -> None:
        self.config, self.setup = config, setup
        require_memory(
            "An update of this size",
            _least_bytes(config, setup.observations.nbytes),
            "Use smaller batches, or a smaller model.",
        )
        self.replay = self._new_replay(config.buffer_size, setup.num_envs)
        self.demos = self._new_replay(config.demo_buffer_size, 1) if setup.has_demos else None
        with seeded_torch(derive_seed(setup.seed, "weights")):
            self.policy = policy = STORMPolicy(config, setup.observations, setup.actions).to(setup.device)
        self.slow_critic = copy.deepcopy(policy.critic).requires_grad_(False)
        self.slow_weights = flatten(list(self.slow_critic.parameters()))
        self.world_optimiser = FlatAdam([policy.world.parameters()], eps=1e-8, ranks=setup.ranks)
        self.optimiser = FlatAdam(
            [itertools.chain(policy.critic.parameters(), policy.actor.parameters())], eps=1e-5, ranks=setup.ranks
        )
        self.percentiles = torch.zeros(2, device=setup.device)
        self.memory = PolicyMemory(policy, setup.num_envs)
        self.generator = setup.generator("storm")
        self.steps = self.updates = 0
        self.learning_since: int | None = None

        self.metrics, self.metric_names, self.log_every = MetricMeans(_METRICS), _METRICS, 500
        self.imagine = imagine if setup.allow_compiled else imagine_plainly
        self.world_losses, self.agent_losses = setup.fused(policy.world.losses), setup.fused(agent_losses)
        self.uses_bfloat16 = setup.uses_bfloat16(pays=config.width >= NARROWEST_FOR_BFLOAT16)
        self.graphed, self.acting = setup.graphed(self._update), setup.graphed(self._act, is_update=False)
        self.path = "cached path" if setup.allow_compiled else "reference path (compiled is off)"
        self.path += ", bfloat16" * self.uses_bfloat16
        warn_if_too_short(setup, config.learning_starts)

    def _new_replay(self, capacity: int, envs: int) -> Replay:
        layout, size = self.setup.observations, self.setup.actions.size
        return Replay(
            layout,
            action_size=size,
            capacity=capacity,
            envs=envs,
            stack=1,
            n_steps=1,
            gamma=1.0,
            alpha=0.0,
            device=self.setup.device,
        )

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        assert self.demos
        self.demos.preload(demonstrations, "demo_buffer_size")

    @torch.no_grad()
    def _act(self, inputs: Tensors) -> Tensor:
        return self.policy.sample_with(under("context", inputs), inputs["uniform"], inputs["noise"])

    def act(self, observations: Observations) -> np.ndarray:
        contexts = self.memory.push(observations)
        if self.learning_since is None:
            return self.setup.actions.random(self.generator, self.setup.num_envs)
        draws = self.policy.draws(self.generator, self.setup.num_envs)
        actions = self.acting(prefixed("context", contexts) | draws).cpu().numpy()
        if not np.isfinite(actions).all():
            raise diverged("the policy's output")
        return actions

    def observe(self, transition: Transition) -> None:
        self.replay.add(transition, transition.action, transition.reward)
        self.memory.record(transition.action)
        if transition.any_ended:
            self.memory.restart(transition.terminated | transition.truncated)
        self.steps += self.setup.num_envs

    def abandon(self, env: int, observations: Observations) -> None:
        self.replay.abandon(env)
        self.memory.restart(env)

    def update(self) -> None:
        config = self.config
        if self.steps < config.learning_starts:
            return
        if self.learning_since is None:
            self.learning_since = self.steps
        while self.updates < updates_in(self.steps - self.learning_since, config):
            self._learn()
            self.updates += 1

    def _draw(self, draw: Callable[[Replay, np.ndarray], dict[str, Any]], own: int, demonstrated: int) -> Inputs:
        batches = [draw(self.replay, self.generator.random(own))]
        if self.demos and demonstrated:
            batches.append(draw(self.demos, self.generator.random(demonstrated)))
        return join_batches(batches, self.setup.device)

    def draw_windows(self) -> Inputs:
        def flat_windows(replay: Replay, uniform: np.ndarray) -> dict[str, Any]:
            fields = draw_windows(replay, uniform, self.config.sequence_length)._asdict()
            return fields.pop("observations") | fields

        return self._draw(flat_windows, self.config.batch_size, self.config.demo_batch_size)

    def draw_contexts(self) -> Inputs:
        config = self.config
        return self._draw(
            lambda replay, uniform: draw_contexts(replay, uniform, config.imagination_context),
            config.imagination_batch_size,
            config.demo_imagination_batch_size,
        )

    def _learn(self) -> None:
        windows, contexts = self.draw_windows(), self.draw_contexts()
        if VECTOR in windows:
            self.policy.world.codec.normalizer.update(torch.as_tensor(windows[VECTOR]).flatten(0, 1), self.setup.ranks)
        rate_factor = scalars(rate_factor=schedule_factor(self.config.lr_schedule, self.steps / self.setup.total_steps))
        with seeded_torch(int(self.generator.integers(2**63)), self.setup.device):
            stats = (
                self.graphed(prefixed("window", windows) | prefixed("context", contexts) | rate_factor).cpu().numpy()
            )
        if not np.isfinite(stats).all():
            raise diverged("the loss or its gradient")
        self.metrics.add(stats)

    def _update(self, inputs: Tensors) -> Tensor:
        world = self.update_world(under("window", inputs), inputs["rate_factor"])
        return torch.cat([world, self.update_agent(under("context", inputs), inputs["rate_factor"])])

    def update_world(self, windows: Tensors, rate_factor: Tensor | float = 1.0) -> Tensor:
        config, world, device = self.config, self.policy.world, self.setup.device
        uniform = torch.rand(*windows["positions"].shape, config.latent_variables, device=device)
        world.train()
        with autocast(device, self.uses_bfloat16):
            losses = self.world_losses(windows, uniform)
        world.eval()
        norm = self.world_optimiser.descend(losses.world_loss, config.max_grad_norm, config.learning_rate * rate_factor)
        for picture in world.codec.pictures.values():
            for statistics in filter(Tensor.is_floating_point, [*picture.norms.buffers(), *picture.decoder.buffers()]):
                self.setup.ranks.average(statistics)
        return torch.stack([*losses, norm]).detach()

    def update_agent(self, contexts: Tensors, rate_factor: Tensor | float = 1.0) -> Tensor:
        config, policy = self.config, self.policy
        noise = Noise.draw(policy, len(contexts["length"]))
        with autocast(self.setup.device, self.uses_bfloat16):
            losses = self.agent_losses(
                policy, self.slow_critic, self.imagine(policy, contexts, noise), self._return_scale
            )
        norm = self.optimiser.descend(
            losses.agent_loss, config.actor_max_grad_norm, config.actor_learning_rate * rate_factor
        )
        self.slow_weights.lerp_(self.optimiser.weights[: len(self.slow_weights)], config.tau)
        return torch.stack([*losses, norm]).detach()

    def _return_scale(self, returns: Tensor) -> Tensor:
        """Moves the running 5th and 95th percentiles towards this batch's, and returns their distance."""
        ordered = returns.flatten().sort().values
        tail = round(0.05 * (len(ordered) - 1))
        percentiles = torch.stack([ordered[tail], ordered[-1 - tail]])
        self.setup.ranks.average(percentiles)
        self.percentiles.lerp_(percentiles, 1 - PERCENTILE_DECAY)
        return self.percentiles[1] - self.percentiles[0]

    def take_metrics(self) -> dict[str, float]:
        return self.metrics.take()
