"""Proximal Policy Optimization: Schulman et al. (2017), arXiv:1707.06347."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch, LossBatch, Minibatches
from reverie.agents.components.noise import Noise
from reverie.agents.components.rollout import Rollout, Steps, minibatch_size
from reverie.agents.components.scouting.scout import Scout
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.ppo.imitation import Imitation
from reverie.agents.ppo.networks import ACTOR_STATE, CRITIC_STATE, ActorCritic
from reverie.agents.ppo.return_scale import ReturnScale
from reverie.agents.ppo.step_sizes import StepSizes
from reverie.agents.setup import Setup
from reverie.core.state import keys
from reverie.maths.returns import gae
from reverie.maths.schedules import schedule_factor
from reverie.nn.distributions import ActionDistribution
from reverie.nn.encoders import Tensors
from reverie.nn.modes import depends_on_mode, evaluating
from reverie.nn.optimisers import AdamW

# In nats beyond the entropy. The ratio of a still less likely action could overflow within one update.
_LARGEST_SURPRISE = 10.0
_ACTOR_TERMS = ("policy", "entropy", "bounds")


@dataclass(kw_only=True)
class PPOBatch(LossBatch):
    """One minibatch. Tensors are [batch] unless they say otherwise, and values are in the critic's own units."""

    observation: Tensors  # prepared: normalised and cropped. With a recurrent cell, rows are [steps × sequences]
    action: Tensor  # [batch, action size], raw: before any tanh or clip
    advantage: Tensor  # standardised, if the config says so
    target: Tensor  # the critic's
    old_log_prob: Tensor  # under the policy that acted
    old_value: Tensor
    clip_range: Tensor  # a scalar, on its schedule
    # The policy as it is now, with gradients.
    distribution: ActionDistribution
    log_prob: Tensor
    value: Tensor


class PPO(Algorithm):
    """On-policy: fills a rollout, then makes several passes over it (Algorithm 1)."""

    stored_keys = keys("rollout", "return_scale", "step_sizes", "imitation", "old_policy", "scout")
    takes_masks = True
    takes_tensors = True
    config_class = PPOConfig
    policy_class = ActorCritic
    config: PPOConfig
    policy: ActorCritic
    logged_terms = ("policy", "value", "entropy")
    metric_names: tuple[str, ...] = (
        *("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm"),
        *("entropy_loss", "value_error", "explained_variance", "learning_rate", "predicted_value", "target_value"),
    )

    def __init__(self, config: PPOConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        self.rollout = Rollout(self, config.n_steps, values=["value"])
        self.require_batch_memory(self.minibatch_size, 3 * sum(config.hidden_sizes))
        self.optimiser = AdamW(
            self.policy.parameters(), config.learning_rate, eps=config.adam_eps, weight_decay=config.weight_decay
        )
        self.return_scale = ReturnScale(self)
        self.step_sizes = StepSizes(self)
        self.imitation = Imitation(self)
        self.old_policy = self.frozen_copy(self.policy) if self.policy.rescores_crops else None
        # A scout's steps are cloned, whatever advantage a subclass gives them.
        self.scout = Scout.of(self, PPO, "estimate", "learn", "batch_of")

    def finish_building(self) -> None:
        """Sizes a new policy's exploration to a `max_change`. With demonstrations, their components do that."""
        super().finish_building()
        setup, shares = self.setup, self.policy.commands.noise_scale()
        if setup.is_new and not (setup.has_demos or setup.parent) and shares.min() < 1:
            self.policy.actor_head.limit_log_std(self.config.log_std_init, shares)

    def choose(self, observation: Tensors, noise: Noise) -> tuple[Tensor, Tensors]:
        """Samples the policy, and notes the raw action, its log-probability and the critic's output."""
        distribution, value = self.policy.evaluate(self.policy.prepare(observation))
        raw = distribution.sample(noise.for_actions())
        notes = {"raw_action": raw, "old_log_prob": distribution.log_prob(raw), "value": value}
        if self.config.lr_schedule == "adaptive":
            notes["old_distribution"] = distribution.parameters()
        return distribution.squash(raw), notes

    def loss(self, batch: PPOBatch) -> dict[str, Tensor]:
        """The terms of eq. 9, which are summed and minimised. With ρ = π / π_old and ε = clip_range:

        policy  = -E min(ρ A, clip(ρ, 1 ± ε) A)
        value   = E (V - G)², or with `clip_range_vf` the larger of that and the same for a clipped V
        entropy = -E H(π)
        bounds  = E max(|μ| - 1, 0)², only with `bounds_coef`
        """
        config = self.config
        ratio = (batch.log_prob - batch.old_log_prob).exp()
        clipped_ratio = ratio.clamp(1 - batch.clip_range, 1 + batch.clip_range)
        surrogate = torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage)

        squared_error = (batch.value - batch.target).square()
        if reach := config.clip_range_vf:
            clipped_value = batch.value.clamp(batch.old_value - reach, batch.old_value + reach)
            squared_error = torch.maximum(squared_error, (clipped_value - batch.target).square())
        value_loss = squared_error.mean()

        with torch.set_grad_enabled(config.ent_coef > 0):
            entropy = batch.distribution.entropy().mean()
        batch.metrics |= {"value_loss": value_loss, "entropy": entropy, "entropy_loss": -entropy}
        terms = {
            "policy": -surrogate.mean(),
            "value": config.vf_coef * value_loss,
            "entropy": -config.ent_coef * entropy,
        }
        if config.bounds_coef:
            terms["bounds"] = config.bounds_coef * batch.distribution.overshoot().mean()
        return terms

    def estimate(self, steps: Steps) -> None:
        """Puts `advantage` (eq. 11), and the critic's `target` and `old_value`, on a full rollout."""
        config, scale = self.config, self.return_scale
        value, next_value = scale.as_returns(steps.value), scale.as_returns(steps.next_value)
        reward = scale.fit_to_rewards(steps)
        endings = (steps.terminated, steps.truncated)
        advantage = gae(reward, value, next_value, *endings, gamma=config.gamma, gae_lambda=config.gae_lambda)
        steps.advantage, steps.target, steps.old_value = scale.in_critics_units(advantage, value)

    def learn(self) -> None:
        """Makes `n_epochs` passes over the rollout."""
        config = self.config
        steps = self.rollout.take()
        if self.scout:
            self.scout.add_to(steps)
        self.estimate(steps)
        if self.old_policy:
            self.old_policy.load_state_dict(self.policy.state_dict())
        clip_range = config.clip_range * schedule_factor(config.clip_schedule, self.progress)
        acts_otherwise = depends_on_mode(self.policy)
        for _ in range(config.n_epochs):
            divergences = []
            for each in self.minibatches_of(steps):
                each.add(clip_range=clip_range)
                self.step_sizes.add_to(each)
                with_actor = each.first % config.actor_update_every == 0
                divergences.append(self.traced(self.gradient_step, each, with_actor, acts_otherwise)["approx_kl"])
            if config.target_kl and self.setup.mean_of(np.concatenate(divergences).mean()) > config.target_kl:
                break
        self.step_sizes.finish_update()

    def gradient_step(self, rows: Batch, with_actor: bool, acts_otherwise: bool) -> None:
        """One minibatch's."""
        batch = self.batch_of(rows, acts_otherwise)
        terms = self.loss(batch)
        if isinstance(terms, dict) and "policy" in terms:
            batch.metrics["policy_loss"] = terms["policy"]
        if not with_actor:
            terms = {name: term.detach() if name in _ACTOR_TERMS else term for name, term in terms.items()}
        log_ratio = (batch.log_prob - batch.old_log_prob).detach()
        change = log_ratio.exp() - 1
        batch.metrics["approx_kl"] = (change - log_ratio).mean()
        batch.metrics["clip_fraction"] = (change.abs() > batch.clip_range).float().mean()
        self.step_sizes.minimise(terms, batch, with_actor=with_actor, acts_otherwise=acts_otherwise)

    def batch_of(self, rows: Batch, acts_otherwise: bool = False) -> PPOBatch:
        """Runs the policy over a minibatch. It `acts_otherwise` than it learns if it has dropout or the like."""
        config, policy = self.config, self.policy
        observation = policy.prepare(rows.observation, at_random=True)
        old_log_prob, advantage = rows.old_log_prob, rows.advantage
        if self.old_policy:  # so that the ratio starts at 1 on each random crop
            old_log_prob = self.old_policy.distribution(observation).log_prob(rows.raw_action)
        scouted = rows.get("scouted")
        # A single row has no spread to divide by.
        if config.normalize_advantage and config.advantage_scope == "minibatch" and len(advantage) > 1:
            advantage = _standardised(advantage, scouted)
        if acts_otherwise:
            with torch.no_grad(), evaluating(policy):
                as_it_acts = policy.distribution(observation).log_prob(rows.raw_action)
        distribution, value = policy.evaluate(observation)
        log_prob = distribution.log_prob(rows.raw_action)
        if acts_otherwise:  # dropout then shapes the gradient, but the ratio stays that of the policy which acts
            old_log_prob = old_log_prob + (log_prob.detach() - as_it_acts)
        if scouted is not None:  # with a ratio of 1, the surrogate's gradient is that of cloning
            old_log_prob = torch.where(scouted, log_prob.detach(), old_log_prob)
            advantage = torch.where(scouted, rows.merit, advantage)
        return PPOBatch(
            rows=rows,
            observation=observation,
            action=rows.raw_action,
            advantage=advantage,
            target=rows.target,
            old_log_prob=old_log_prob,
            old_value=rows.old_value,
            clip_range=rows.clip_range,
            distribution=distribution,
            log_prob=log_prob,
            value=value,
        )

    def notes_for(self, observation: Tensors, action: Tensor) -> Tensors:
        """It is learned from as if the policy had drawn it. One that it all but rules out trains only the critic."""
        distribution = self.policy.distribution(self.policy.prepare(observation))
        raw = distribution.unsquash(action)
        log_prob = distribution.log_prob(raw).maximum(-distribution.entropy() - _LARGEST_SURPRISE)
        return {"raw_action": raw, "old_log_prob": log_prob}

    def minibatches_of(self, steps: Steps) -> Iterator[Minibatches]:
        """One epoch's."""
        return self.rollout.minibatches(
            steps,
            self.minibatch_size,
            sequence_length=self.config.steps_in_a_sequence,
            per_sequence=(ACTOR_STATE, CRITIC_STATE),
            singly=self.config.actor_update_every > 1,
        )

    @property
    def minibatch_size(self) -> int:
        """In rows."""
        config = self.config
        if config.n_minibatches:
            return minibatch_size(self.rollout, config.n_minibatches, config.steps_in_a_sequence)
        return min(config.batch_size, self.rollout.size)


def _standardised(advantage: Tensor, left_out: Tensor | None) -> Tensor:
    if left_out is None:
        return (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    counts = (~left_out).float()
    centred = advantage - (counts * advantage).sum() / counts.sum().clamp(min=1)
    return centred / (((counts * centred.square()).sum() / (counts.sum() - 1).clamp(min=1)).sqrt() + 1e-8)
