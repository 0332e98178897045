"""STORM: Zhang et al. (2023), arXiv:2310.09615. Each update trains the world model, then the agent inside it."""

import numpy as np
import torch
from torch import Tensor

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch
from reverie.agents.components.noise import Noise
from reverie.agents.components.replay import SequenceReplay
from reverie.agents.components.scouting.scout import Scout
from reverie.agents.setup import Setup
from reverie.agents.storm.actor_critic import ImaginedBatch, actor_critic_loss, value_rollouts
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.imagination import Draws, Rollouts, imagine
from reverie.agents.storm.networks import STORMPolicy
from reverie.agents.storm.pathwise import action_values, is_pathwise
from reverie.agents.storm.world_losses import WorldBatch, latent_terms, masked_mean, observed_terms
from reverie.agents.storm.world_model import LatentWorld
from reverie.core.limits import require_memory
from reverie.core.state import keys
from reverie.maths import two_hot
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating
from reverie.nn.optimisers import AdamW, polyak_update
from reverie.nn.precision import autocast

NARROWEST_FOR_BFLOAT16 = 256
_WORLD_TERMS = ("reconstruction", "reward", "termination", "dynamics", "representation")


class STORM(Algorithm):
    """Model-based: `world_loss` trains the world model, and `loss` the actor and the critic."""

    stored_keys = keys("replay", "slow_critic", "percentiles", "scout")
    transient = ("world_optimiser", "is_pathwise", "uses_bfloat16", "compiled_world", "compiled_agent")
    optimiser_names = ("optimiser", "world_optimiser")
    logged_terms = (*_WORLD_TERMS, "policy", "entropy", "value", "slow_value")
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
        super().__init__(config, setup)
        policy = self.policy
        self.replay = SequenceReplay(self)
        self.scout = Scout.of(self, STORM)
        self.slow_critic = self.frozen_copy(policy.critic)
        # What a subclass adds to the policy is trained by whichever loss depends on it.
        self.world_optimiser = AdamW(policy.parameters_outside("actor", "critic"), config.learning_rate)
        self.optimiser = AdamW(policy.parameters_outside("world"), config.actor_learning_rate, eps=1e-5)
        self.percentiles = torch.zeros(2, device=setup.device)
        self.is_pathwise = is_pathwise(self, STORM)
        self.uses_bfloat16 = setup.uses_bfloat16(pays=config.width >= NARROWEST_FOR_BFLOAT16)
        self.compiled_world = setup.compiled(self._world_terms)
        self.compiled_agent = setup.compiled(lambda batch: self.loss(batch))

    def choose(self, observation: Tensors, noise: Noise) -> Tensor:
        """Reads the episode's latest steps through the world model, and samples the actor."""
        uniform = noise.uniform(self.setup.num_envs, self.config.acting_context + 1, self.policy.world.draws)
        return self.policy.sample_with(observation, uniform, noise.for_actions())

    def learn(self) -> None:
        """One step of the world model on real windows, and one of the agent on what it imagines after real contexts."""
        config, replay = self.config, self.replay
        rows = Batch({}, self.setup.device)
        rows.windows = windows = replay.windows(config.sequence_length, config.batch_size, config.demo_batch_size)
        rows.columns |= {key: windows[key] for key in self.info_keys}
        sizes = (config.imagination_batch_size, config.demo_imagination_batch_size)
        rows.contexts = replay.contexts(config.imagination_context, *sizes, rewarded_share=config.rewarded_share)
        rows.actor_factor = np.float32(self.rate_factor("actor_learning_rate"))
        self.traced(self.gradient_step, rows, eager=self.uses_bfloat16 and self.setup.device.type == "cpu")

    def gradient_step(self, rows: Batch) -> None:
        """Both steps, in one trace."""
        self.update_world(rows)
        self.update_agent(rows)

    # The world model

    def world_loss(self, batch: WorldBatch) -> dict[str, Tensor]:
        """The step's reward and end, and the terms that teach it the next latent."""
        world, is_known = self.policy.world, batch.has_step
        summary = world.with_events(batch.summary, batch.latent, batch.latent.roll(-1, 1))
        if world.has_events:  # the window ends before its last step's result
            is_known = torch.nn.functional.pad(is_known[:, :-1], (0, 1))
        reward = two_hot.cross_entropy(world.reward(summary), batch.reward[..., None])[..., 0]
        ending = world.termination(summary)[..., 0].float()
        termination = torch.nn.functional.binary_cross_entropy_with_logits(
            ending, batch.terminated.float(), reduction="none"
        )
        terms = {"reward": masked_mean(reward, is_known), "termination": masked_mean(termination, is_known)}
        batch.metrics |= {f"{name}_loss": term for name, term in terms.items()}
        return terms | (latent_terms(world, batch) if isinstance(world, LatentWorld) else observed_terms(world, batch))

    def world_batch(self, rows: Batch, uniform: Tensor) -> WorldBatch:
        """Runs the model over the rows' `windows`. `uniform` has a number to draw each variable by."""
        world, windows = self.policy.world, rows.windows
        observation = world.codec.prepare({key: windows[key].flatten(0, 1) for key in self.setup.observations.seen})
        latent, posterior = world.infer(world.codec.encode(observation).unflatten(0, uniform.shape[:2]), uniform)
        summary = world.transformer(world.tokens(latent, windows["actions"]), windows["positions"])
        return WorldBatch(
            rows=rows,
            observation=observation,
            action=windows["actions"],
            reward=windows["rewards"],
            terminated=windows["terminated"],
            has_step=windows["has_step"],
            is_predicted=windows["is_first"] | (windows["positions"] > 0),
            positions=windows["positions"],
            posterior=posterior,
            prior=world.priors(summary, windows["is_first"]),
            latent=latent,
            summary=summary,
        )

    def _world_terms(self, rows: Batch, uniform: Tensor) -> dict[str, Tensor]:
        return self.world_loss(self.world_batch(rows, uniform))

    def update_world(self, rows: Batch) -> None:
        """One step of the world model."""
        config, policy, setup = self.config, self.policy, self.setup
        world, windows = policy.world, rows.windows
        world.fit_statistics(windows, setup.fit_normaliser)
        uniform = torch.rand(*windows["positions"].shape, world.draws, device=setup.device)
        with autocast(setup.device, self.uses_bfloat16):
            terms = self.compiled_world(rows, uniform)
        others = [*policy.actor.parameters(), *policy.critic.parameters()]
        loss, norm = self.minimise(terms, rows, self.world_optimiser, max_norm=config.max_grad_norm, without=others)
        rows.metrics |= {"world_loss": loss, "world_gradient_norm": norm}
        setup.average(*world.batch_statistics())

    # The agent

    def loss(self, batch: ImaginedBatch) -> dict[str, Tensor]:
        """-ln π(a) A - η H(π) for the actor, and for the critic its cross-entropy to both λ-returns.

        With a pathwise gradient, the batch's `action_value` takes the place of ln π(a) A.
        """
        return actor_critic_loss(batch, self.config.ent_coef)

    def imagined_batch(self, rows: Batch, rollouts: Rollouts) -> ImaginedBatch:
        """Values `imagination.Rollouts`, and moves the running percentiles of their returns."""
        batch = value_rollouts(
            rows,
            rollouts,
            self.config,
            actor=self.policy.actor,
            critic=self.policy.critic,
            slow_critic=self.slow_critic,
            percentiles=self.percentiles,
            average=self.setup.average,
        )
        if self.is_pathwise:
            values = action_values(self.policy, self.slow_critic, batch, rollouts.latents[1:])
            batch.action_value = values / rows.metrics["normalising_ratio"]
        return batch

    def update_agent(self, rows: Batch) -> None:
        """Imagines a rollout after each context, and takes one step of the actor and the critic."""
        config, policy = self.config, self.policy
        draws = Draws.for_rollouts(policy, len(rows.contexts["length"]))
        with autocast(self.setup.device, self.uses_bfloat16):
            with evaluating(policy):
                rollouts = imagine(policy, rows.contexts, draws)
            terms = self.compiled_agent(self.imagined_batch(rows, rollouts))
        world = list(policy.world.parameters())
        loss, norm = self.minimise(
            terms, rows, max_norm=config.actor_max_grad_norm, without=world, factor=rows.actor_factor
        )
        rows.metrics |= {"agent_loss": loss, "agent_gradient_norm": norm}
        polyak_update(self.slow_critic, policy.critic, config.tau)


def _least_bytes(config: STORMConfig, frame_bytes: int) -> int:
    """The largest weights with their optimiser, and the largest activations of an update."""
    latent, width, hidden = config.latent_variables * config.latent_classes, config.width, sum(config.hidden_sizes)
    weights = 8 * config.layers * width**2 + 2 * latent * (width + config.hidden_sizes[0])
    windows = config.batch_size * config.sequence_length * (frame_bytes + 6 * latent + 16 * config.layers * width)
    imagined = config.horizon * (2 * config.layers * width + 4 * hidden + 3 * config.n_bins)
    contexts = config.imagination_context * (frame_bytes // 4 + latent)
    return 16 * weights + 4 * (windows + config.imagination_batch_size * (imagined + contexts))
