"""STORM: Zhang et al. (2023), arXiv:2310.09615. Each update trains the world model, then the agent inside it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.actor import Actor, Decision
from reverie.agents.descent import Descent, Named
from reverie.agents.off_policy import ReplayAgent
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.agents.stock import Batch
from reverie.agents.storm.actor_critic import ImaginedBatch, actor_critic_loss, value_rollouts
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Noise, Rollouts, imagine
from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.transformer import visible
from reverie.compiler.inputs import prefixed, scalars, under
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.limits import require_memory
from reverie.core.masks import MASK
from reverie.core.observations import VECTOR, Observations
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths import two_hot
from reverie.memory.replay import Replay
from reverie.memory.sequences import draw_contexts, draw_windows
from reverie.nn.encoders import Tensors, join_batches
from reverie.nn.modes import training
from reverie.nn.optimisers import AdamW, polyak_update
from reverie.nn.precision import autocast

NARROWEST_FOR_BFLOAT16 = 256
_WORLD_TERMS = ("reconstruction", "reward", "termination", "dynamics", "representation")


@dataclass(kw_only=True)
class WorldBatch(Batch):
    """Windows of real steps. Row t holds an observation, the action taken there, and what that action paid.

    Tensors are [windows, length] unless they say otherwise. A window may hold stretches of several episodes.
    """

    observation: Tensors  # prepared, as [windows × length, ...]: what the decoder should give back
    action: Tensor  # [windows, length, action size]
    reward: Tensor
    terminated: Tensor
    has_step: Tensor  # False where an observation is its episode's last, and the three above mean nothing
    is_predicted: Tensor  # whether the steps before an observation are known
    positions: Tensor  # how many earlier rows of its episode the window holds
    # The model's, with gradients.
    posterior: Tensor  # [windows, length, variables, classes]
    prior: Tensor  # likewise
    latent: Tensor  # [windows, length, variables × classes]: a sample of the posterior
    summary: Tensor  # [windows, length, width]: the transformer's output, which predicts the step's outcome


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Over the places where `mask` holds."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def balanced_kl(posterior: Tensor, prior: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mean KL(posterior ‖ prior) twice: with a gradient for the prior only, and for the posterior only."""
    log_posterior, log_prior = posterior.log(), prior.log()
    dynamics = (posterior.detach() * (log_posterior.detach() - log_prior)).sum((-2, -1))
    representation = (posterior * (log_posterior - log_prior.detach())).sum((-2, -1))
    return masked_mean(dynamics, mask), masked_mean(representation, mask)


def recall_loss(posterior: Tensor, recalled: Tensor, positions: Tensor) -> Tensor:
    """The mean KL(m ‖ recalled), where m is the mean posterior of the steps that a summary has seen."""
    shares = visible(positions)[:, 0] / (positions[..., None] + 1)
    seen = (shares @ posterior.flatten(2)).float().view_as(posterior)
    return (seen * (seen.log() - recalled.log())).sum((-2, -1)).mean()


def _least_bytes(config: STORMConfig, frame_bytes: int) -> int:
    """The largest weights with their optimiser, and the largest activations of an update."""
    latent, width, hidden = config.latent_variables * config.latent_classes, config.width, sum(config.hidden_sizes)
    weights = 8 * config.layers * width**2 + 2 * latent * (width + config.hidden_sizes[0])
    windows = config.batch_size * config.sequence_length * (frame_bytes + 6 * latent + 16 * config.layers * width)
    imagined = config.horizon * (2 * config.layers * width + 4 * hidden + 3 * config.n_bins)
    contexts = config.imagination_context * (frame_bytes // 4 + latent)
    return 16 * weights + 4 * (windows + config.imagination_batch_size * (imagined + contexts))


class STORMActor(Actor):
    """Reads its episode's latest steps through the world model, and samples the actor."""

    policy: STORMPolicy

    def __init__(self, policy: STORMPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.is_warming_up = True

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`."""
        return {"action": self.policy.sample_with(under("context", inputs), inputs["uniform"], inputs["noise"])}

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`."""
        if self.is_warming_up:
            return Decision(
                inputs, self.setup.actions.random(self.generator, self.setup.num_envs, inputs.get(MASK)), {}
            )
        draws = self.policy.draws(self.generator, self.setup.num_envs)
        actions = self.choose(prefixed("context", inputs) | draws)["action"]
        if not np.isfinite(actions).all():
            raise diverged("the policy's output")
        return Decision(inputs, actions, {})


class STORM(ReplayAgent):
    """Model-based: `world_loss` trains the world model, and `loss` the actor and the critic."""

    stored_keys = keys("demos", "slow_critic", "percentiles", world_optimiser="descend_world")
    transient = ("world_optimiser", "uses_bfloat16", "compiled_world", "compiled_agent")
    takes_masks = True
    takes_lost_lives = True
    config_class = STORMConfig
    policy_class = STORMPolicy
    config: STORMConfig
    policy: STORMPolicy
    metric_names: tuple[str, ...] = (
        *("world_loss", *(f"{name}_loss" for name in _WORLD_TERMS), "kl", "world_gradient_norm"),
        *("agent_loss", "policy_loss", "value_loss", "slow_value_loss", "entropy", "imagined_return"),
        *("return_scale", "normalising_ratio", "agent_gradient_norm"),
    )
    log_every = 500

    def __init__(self, config: STORMConfig, setup: Setup) -> None:
        nbytes = _least_bytes(config, setup.observations.nbytes)
        require_memory(
            "An update of this size", nbytes, "Lower batch_size or imagination_batch_size, or the model's size."
        )
        super().__init__(config, setup, "storm")
        self.replay = self._new_replay(config.buffer_size, setup.num_envs)
        self.demos = self._new_replay(config.demo_buffer_size, 1) if setup.has_demos else None
        self.actor = STORMActor(self.policy, setup)
        self.slow_critic = copy.deepcopy(self.policy.critic).requires_grad_(False)
        self.descend_world = self._descent("world_optimiser", config.learning_rate, 1e-8, of_world=True)
        self.descend = self._descent("optimiser", config.actor_learning_rate, 1e-5, of_world=False)
        self.percentiles = torch.zeros(2, device=setup.device)
        self.uses_bfloat16 = setup.uses_bfloat16(pays=config.width >= NARROWEST_FOR_BFLOAT16)
        self.compiled_world = setup.compiled(self._world_terms)
        self.compiled_agent = setup.compiled(lambda batch: self.loss(batch))
        self.minimise = setup.function(
            self._step, "The update", eager=self.uses_bfloat16 and setup.device.type == "cpu"
        )

    def _parameters(self, *, of_world: bool) -> Named:
        """Those that a subclass adds are trained by whichever loss depends on them."""
        others = ("actor.", "critic.") if of_world else ("world.",)
        return {name: each for name, each in self.trained_parameters().items() if not name.startswith(others)}

    def _descent(self, attribute: str, rate: float, eps: float, *, of_world: bool) -> Descent:
        setattr(self, attribute, AdamW(self._parameters(of_world=of_world).values(), rate, eps=eps))
        return Descent(self, attribute, self.trained_parameters, rate, self.setup.ranks)

    def descents(self) -> dict[str, Descent]:
        """The agent's, and the world model's."""
        return super().descents() | {"world_optimiser": self.descend_world}

    def start_from(self, policy: PolicyModule) -> None:
        """Its networks act from the first step, also while `learning_starts` holds the updates back."""
        self.policy.load_state_dict(policy.state_dict())
        self.slow_critic.load_state_dict(self.policy.critic.state_dict())
        self.actor.is_warming_up = False

    # Storing

    def _new_replay(self, capacity: int, envs: int) -> Replay:
        setup = self.setup
        single_steps: dict[str, Any] = {"stack": 1, "n_steps": 1, "gamma": 1.0, "alpha": 0.0}
        sizes = {"action_size": setup.actions.size, "capacity": capacity, "envs": envs}
        return Replay(setup.observations, **sizes, **single_steps, device=setup.device)

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They stay in a memory of their own, which adds rows to every batch."""
        assert self.demos
        self.demos.preload(demonstrations, "demo_buffer_size")
        self.parts.begin()

    def store(self, transition: Transition, decision: Decision) -> None:
        """Adds a step to the replay memory."""
        self.replay.add(transition, transition.action, self.parts.rewards(transition, transition.reward))
        self.steps += self.setup.num_envs - transition.uncounted

    # The world model

    def world_loss(self, batch: WorldBatch) -> dict[str, Tensor]:
        """Reconstruction, the step's reward and end, and the KL that ties the prior to the posterior."""
        config, world = self.config, self.policy.world
        reconstruction = world.codec.reconstruction_loss(batch.latent.flatten(0, 1), batch.observation)
        reward = two_hot.cross_entropy(world.reward(batch.summary), batch.reward[..., None])[..., 0]
        ending = world.termination(batch.summary)[..., 0].float()
        termination = torch.nn.functional.binary_cross_entropy_with_logits(
            ending, batch.terminated.float(), reduction="none"
        )
        dynamics, representation = balanced_kl(batch.posterior, batch.prior, batch.is_predicted)
        terms = {
            "reconstruction": reconstruction,
            "reward": masked_mean(reward, batch.has_step),
            "termination": masked_mean(termination, batch.has_step),
            "dynamics": dynamics.clamp(min=config.free_bits),
            "representation": representation.clamp(min=config.free_bits),
        }
        batch.metrics |= {f"{name}_loss": term for name, term in terms.items()} | {"kl": dynamics}
        weights = {"dynamics": config.dynamics_weight, "representation": config.representation_weight}
        terms |= {name: weight * terms[name] for name, weight in weights.items()}
        if config.sharpness_weight:
            entropy = -(batch.posterior * batch.posterior.log()).sum((-2, -1)).mean()
            terms["sharpness"] = config.sharpness_weight * entropy
        if world.recall:
            recalled = world.latents.probabilities(world.recall(batch.summary))
            terms["recall"] = config.recall_weight * recall_loss(batch.posterior.detach(), recalled, batch.positions)
        return terms

    def world_batch(self, windows: Tensors, uniform: Tensor) -> WorldBatch:
        """Runs the model over `memory.sequences.Windows`. `uniform` has a number to draw each variable by."""
        world, latents = self.policy.world, self.policy.world.latents
        observation = world.codec.prepare({key: windows[key].flatten(0, 1) for key in self.setup.observations.seen})
        posterior = latents.probabilities(world.codec.encode(observation)).unflatten(0, windows["positions"].shape)
        latent = latents.straight_through(posterior, uniform)
        summary = world.transformer(world.tokens(latent, windows["actions"]), windows["positions"])
        before = torch.where(windows["is_first"][..., None], world.start, summary.roll(1, 1))
        return WorldBatch(
            observation=observation,
            action=windows["actions"],
            reward=windows["rewards"],
            terminated=windows["terminated"],
            has_step=windows["has_step"],
            is_predicted=windows["is_first"] | (windows["positions"] > 0),
            positions=windows["positions"],
            posterior=posterior,
            prior=latents.probabilities(world.prior(before)),
            latent=latent,
            summary=summary,
        )

    def _world_terms(self, windows: Tensors, uniform: Tensor) -> tuple[WorldBatch, dict[str, Tensor]]:
        batch = self.world_batch(windows, uniform)
        return batch, self.world_loss(batch)

    def update_world(self, windows: Tensors, rate_factor: Tensor) -> Tensors:
        """One step of the world model."""
        config, world, setup = self.config, self.policy.world, self.setup
        if VECTOR in windows:
            world.codec.normalizer.update(windows[VECTOR].flatten(0, 1), setup.ranks.stack)
        uniform = torch.rand(*windows["positions"].shape, config.latent_variables, device=setup.device)
        with training(self.policy), autocast(setup.device, self.uses_bfloat16):
            batch, terms = self.compiled_world(windows, uniform)
        loss = self.total(terms, batch, _WORLD_TERMS)
        others = [*self.policy.actor.parameters(), *self.policy.critic.parameters()]
        norm = self.descend_world(loss, config.learning_rate * rate_factor, config.max_grad_norm, others)
        for picture in world.codec.pictures.values():
            setup.ranks.average(
                *filter(Tensor.is_floating_point, [*picture.norms.buffers(), *picture.decoder.buffers()])
            )
        return batch.metrics | {"world_loss": loss, "world_gradient_norm": norm}

    # The agent

    def loss(self, batch: ImaginedBatch) -> dict[str, Tensor]:
        """-ln π(a) A - η H(π) for the actor, and for the critic its cross-entropy to both λ-returns."""
        return actor_critic_loss(batch, self.config.ent_coef)

    def imagined_batch(self, rollouts: Rollouts) -> ImaginedBatch:
        """Values `imagination.Rollouts`, and moves the running percentiles of their returns."""
        return value_rollouts(
            rollouts,
            self.config,
            actor=self.policy.actor,
            critic=self.policy.critic,
            slow_critic=self.slow_critic,
            percentiles=self.percentiles,
            average=self.setup.ranks.average,
        )

    def update_agent(self, contexts: Tensors, rate_factor: Tensor) -> Tensors:
        """Imagines a rollout after each context, and takes one step of the actor and the critic."""
        config, policy = self.config, self.policy
        noise = Noise.draw(policy, len(contexts["length"]))
        with autocast(self.setup.device, self.uses_bfloat16):
            rollouts = imagine(policy, contexts, noise)
            with training(policy.actor, policy.critic):
                batch = self.imagined_batch(rollouts)
                terms = self.compiled_agent(batch)
        loss = self.total(terms, batch, ("policy", "entropy", "value", "slow_value"))
        rate = config.actor_learning_rate * rate_factor
        norm = self.descend(loss, rate, config.actor_max_grad_norm, list(policy.world.parameters()))
        polyak_update(self.slow_critic, policy.critic, config.tau)
        return batch.metrics | {"agent_loss": loss, "agent_gradient_norm": norm}

    # An update

    def _step(self, inputs: Tensors) -> Tensors:
        world = self.update_world(under("window", inputs), inputs["rate_factor"])
        return world | self.update_agent(under("context", inputs), inputs["rate_factor"])

    def _draw(
        self, draw: Callable[[Replay, np.ndarray], dict[str, Any]], own: int, demonstrated: int
    ) -> dict[str, Any]:
        batches = [draw(self.replay, self.generator.random(own))]
        if self.demos and demonstrated:
            batches.append(draw(self.demos, self.generator.random(demonstrated)))
        return join_batches(batches, self.setup.device)

    def draw_windows(self) -> dict[str, Any]:
        """For the world model: the fields of `Windows`, with the observations' keys among them."""

        def flat_windows(replay: Replay, uniform: np.ndarray) -> dict[str, Any]:
            fields = draw_windows(replay, uniform, self.config.sequence_length)._asdict()
            return fields.pop("observations") | fields

        return self._draw(flat_windows, self.config.batch_size, self.config.demo_batch_size)

    def draw_contexts(self) -> dict[str, Any]:
        """The real steps that imagined rollouts go on from."""
        config = self.config
        return self._draw(
            lambda replay, uniform: draw_contexts(replay, uniform, config.imagination_context),
            config.imagination_batch_size,
            config.demo_imagination_batch_size,
        )

    def learn(self) -> None:
        """See `ReplayAgent`."""
        windows = self.draw_windows()
        self.fit_pixels(windows)
        inputs = prefixed("window", windows) | prefixed("context", self.draw_contexts())
        results = self.minimise(inputs | scalars(rate_factor=self.rate_factor))
        self.log(results, "world_loss", "world_gradient_norm", "agent_loss", "agent_gradient_norm")
