"""Proximal Policy Optimization: Schulman et al. (2017), arXiv:1707.06347."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.actor import Decision
from reverie.agents.descent import Descent
from reverie.agents.parts.protocol import RolloutSteps
from reverie.agents.policy import PolicyModule
from reverie.agents.ppo.acting import PPOActor
from reverie.agents.ppo.adaptive_rate import adapted_rate
from reverie.agents.ppo.config import PPOConfig
from reverie.agents.ppo.minibatches import Minibatches
from reverie.agents.ppo.networks import ACTOR_STATE, CRITIC_STATE, HAS_BEGUN, ActorCritic
from reverie.agents.ppo.targets import TargetMaker, Targets
from reverie.agents.setup import Setup
from reverie.agents.stock import Batch, StockAgent
from reverie.compiler.inputs import Outputs, prefixed, under
from reverie.core.arrays import stand_ins, to_host
from reverie.core.conversion import Conversion
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import VECTOR, Observations
from reverie.core.seeds import derive_generator
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.returns import linear_scan
from reverie.maths.schedules import schedule_factor
from reverie.memory.rollout import Rollout, merge_steps
from reverie.nn.distributions import ActionDistribution, parameter_count
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.modes import depends_on_mode, training
from reverie.nn.optimisers import AdamW

_SHORT_SEQUENCE = 8
_TOTAL = "the whole loss"
_ACTOR_TERMS = ("policy", "entropy", "bounds")
_STATES = (f"now.{ACTOR_STATE}", f"now.{CRITIC_STATE}")


@dataclass(kw_only=True)
class PPOBatch(Batch):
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


class PPO(StockAgent):
    """On-policy: fills a rollout, then makes several passes over it."""

    stored_keys = keys("rollout", "target_maker", "minibatches", "adaptive_rate", "uncounted")
    transient = ("rows", "old_policy", "batching")
    takes_masks = True
    takes_tensors = True
    needs_demo_rewards = False
    config_class = PPOConfig
    policy_class = ActorCritic
    config: PPOConfig
    policy: ActorCritic
    metric_names: tuple[str, ...] = (
        *("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm"),
        *("entropy_loss", "value_error", "explained_variance", "learning_rate", "predicted_value", "target_value"),
    )

    def __init__(self, config: PPOConfig, setup: Setup) -> None:
        super().__init__(config, setup, "ppo")
        self.rollout = Rollout(
            self.policy.stored_inputs(),
            action_size=setup.actions.size,
            distribution_size=parameter_count(setup.actions) if config.lr_schedule == "adaptive" else 0,
            steps=config.n_steps,
            envs=setup.num_envs,
            device=setup.device if setup.keeps_tensors else None,
        )
        self.batching = Minibatches(config, setup.num_envs)
        self.require_batch_memory(self.batching.sizes[0], 3 * sum(config.hidden_sizes))
        if config.gail:
            self.require_batch_memory(3 * config.gail_batch_size, 3 * sum(config.gail_hidden_sizes), "gail_batch_size")
        self.actor = PPOActor(self.policy, setup)
        self.optimiser = AdamW(
            self.policy.parameters(), config.learning_rate, eps=config.adam_eps, weight_decay=config.weight_decay
        )
        self.descend = Descent(self, "optimiser", self.trained_parameters, config.learning_rate, setup.ranks)
        self.target_maker = TargetMaker(config, setup.num_envs, setup.ranks)
        self.minibatches = 0
        self.uncounted = 0  # the rows of earlier rollouts that the run's step count leaves out
        self.adaptive_rate = torch.tensor(config.learning_rate, device=setup.device)
        self.rows: Tensors = {}  # the rollout and its targets, on the device
        self.old_policy: ActorCritic | None = None  # a copy, if random crops are scored again
        self.value_of = setup.backend.function(self._critic_output, "The critic", keeps_tensors=setup.keeps_tensors)
        self.minimise = setup.function(self._step, "The update")
        self.log_every = config.n_steps * setup.num_envs
        if 0 < setup.total_steps < self.log_every:
            setup.warn(
                f"steps is {setup.total_steps:,}, but the first update comes after {self.log_every:,} "
                "(n_steps x num_envs), so nothing will be learned."
            )
        if config.recurrent != "none" and not config.sequence_length and self.batching.length < _SHORT_SEQUENCE:
            setup.warn(
                f"The recurrent cell learns to remember only {self.batching.length} steps, the most that divide "
                "n_steps and batch_size. Make both multiples of 32."
            )

    def warm_up(self) -> None:
        """See `Agent`."""
        super().warm_up()
        linear_scan(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))

    def change_setting(self, name: str, value: Any) -> None:
        """See `Agent`."""
        super().change_setting(name, value)
        if name == "learning_rate":
            self.adaptive_rate.fill_(value)

    # Before the first step

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They are for its parts."""
        assert self.parts.demos
        config = self.config
        generator = derive_generator(self.setup.seed, "demos")  # the same on every rank
        window = (config.demo_start, config.demo_end)
        self.parts.demos.fill(demonstrations, every=config.demo_every, window=window, generator=generator)
        self.fit_pixels(self.parts.demos.arrays)
        self.parts.begin()

    def start_from(self, policy: PolicyModule) -> None:
        """See `Agent`. Layers that a subclass adds beside the actor and the critic start fresh."""
        for name in ("normalizer", "torso", "actor_head", *self.policy.critic_parts):
            if (part := getattr(self.policy, name)) is not None:
                part.load_state_dict(policy.get_submodule(name).state_dict())
        if policy.value_scale is not self.policy.value_scale:  # a new critic finds a scale of its own
            self.target_maker.start_at(self.policy.value_scale, self.rollout.size)
        conversion = Conversion.between(policy.action_layout, self.setup.actions)
        if conversion.changes_nothing:
            return
        if self.policy.actor_head.squashes:
            self.setup.warn("The policy squashes its actions into other bounds than these, so they are stretched.")
        else:
            self.policy.actor_head.convert(conversion)

    @property
    def needs_pretraining(self) -> bool:
        """See `Agent`."""
        return self.parts.phase is not None and not self.parts.phase.is_over

    def pretrain(self) -> dict[str, float]:
        """See `Agent`."""
        assert self.parts.phase
        return self.parts.phase.train_epoch()

    # Storing

    def store(self, transition: Transition, decision: Decision) -> None:
        """Fills the rollout's next row."""
        rollout, notes = self.rollout, decision.notes
        t = rollout.filled
        rollout.filled += 1
        for key, array in rollout.observations.items():
            array[t] = decision.inputs[key]
        rollout.actions[t] = notes["raw"]
        rollout.log_probs[t] = notes["log_prob"]
        rollout.values[t] = notes["value"]
        if "distribution" in notes:
            rollout.distributions[t] = notes["distribution"]
        rewards = transition.reward.clip(-1, 1) if self.config.clip_rewards else transition.reward
        rollout.rewards[t] = self.parts.rewards(transition, rewards) if self.parts.reward_models else rewards
        if rollout.filled == self.config.n_steps or (transition.any_ended and transition.truncated.any()):
            rollout.final_values[t] = self._value_after(decision.memory or {}, transition.next_observation)
        if transition.idle is not None:
            rollout.idle[t] = transition.idle
            rollout.uncounted += transition.uncounted
        if transition.any_ended:
            rollout.terminated[t] = transition.terminated
            rollout.truncated[t] = transition.truncated

    def _value_after(self, memory: Observations, observations: Observations) -> np.ndarray:
        """The critic's output, if these observations came next. The state that they lead to is dropped."""
        return self.value_of(prefixed("now", observations) | prefixed("memory", memory))["value"]

    @torch.no_grad()
    def _critic_output(self, inputs: Tensors) -> Tensors:
        recalled = self.policy.recall(under("now", inputs), under("memory", inputs))
        return {"value": self.policy.critic_output(self.policy.prepare(recalled))}

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        rollout, t = self.rollout, self.rollout.filled - 1
        if t < 0:
            self.target_maker.discounted_return[env] = 0
        elif not (rollout.terminated[t, env] or rollout.truncated[t, env]):
            rollout.truncated[t, env] = True
            own = [
                {key: array[env : env + 1] for key, array in each.items()}
                for each in (self.actor.carried.arrays, observations)
            ]
            rollout.final_values[t, env] = self._value_after(*own)[0]
        self.actor.carried.restart(env)

    # Learning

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
        batch.metrics |= {"value_loss": value_loss, "entropy": entropy}
        terms = {
            "policy": -surrogate.mean(),
            "value": config.vf_coef * value_loss,
            "entropy": -config.ent_coef * entropy,
        }
        if config.bounds_coef:
            terms["bounds"] = config.bounds_coef * batch.distribution.overshoot().mean()
        return terms

    def _batch(self, inputs: Tensors, acts_otherwise: bool = False) -> PPOBatch:
        config = self.config
        firsts = inputs["rows"][: len(inputs["rows"]) // self.batching.length]  # a state enters each sequence
        rows = {name: tensor[firsts if name in _STATES else inputs["rows"]] for name, tensor in self.rows.items()}
        observation = self.policy.prepare(under("now", rows), inputs.get("crop_noise"))
        old_log_prob, advantage = rows["log_probs"], rows["advantages"]
        if self.old_policy is not None:
            old_log_prob = self.old_policy.distribution(observation).log_prob(rows["actions"])
        # A single row has no spread to divide by.
        if config.normalize_advantage and config.advantage_scope == "minibatch" and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        if acts_otherwise:
            with torch.no_grad():
                as_it_acts = self.policy.distribution(observation).log_prob(rows["actions"])
        with training(self.policy):
            distribution, value = self.policy.evaluate(observation)
        log_prob = distribution.log_prob(rows["actions"])
        if acts_otherwise:  # dropout then shapes the gradient, but the ratio stays that of the policy which acts
            old_log_prob = old_log_prob + (log_prob.detach() - as_it_acts)
        return PPOBatch(
            observation=observation,
            action=rows["actions"],
            advantage=advantage,
            target=rows["targets"],
            old_log_prob=old_log_prob,
            old_value=rows["values"],
            clip_range=inputs["clip_range"],
            distribution=distribution,
            log_prob=log_prob,
            value=value,
        )

    def _step(self, inputs: Tensors, with_actor: bool, acts_otherwise: bool) -> Tensors:
        """One minibatch's step."""
        batch = self._batch(inputs, acts_otherwise)
        with training(self.policy):
            terms = self.loss(batch)
        factor = self._adapt(batch, inputs, acts_otherwise) if self.config.lr_schedule == "adaptive" else 1
        if isinstance(terms, dict) and "policy" in terms:
            batch.metrics["policy_loss"] = terms["policy"]
        if not with_actor:
            terms = {name: term.detach() if name in _ACTOR_TERMS else term for name, term in terms.items()}
        loss = self.total(terms, batch, ("policy", "value", "entropy"))
        norm = self._descend(loss, inputs["actor_rate"] * factor, inputs["critic_rate"] * factor, with_actor)
        log_ratio = (batch.log_prob - batch.old_log_prob).detach()
        change = log_ratio.exp() - 1
        clip_fraction = (change.abs() > batch.clip_range).float().mean()
        return batch.metrics | {
            "approx_kl": (change - log_ratio).mean(),
            "clip_fraction": clip_fraction,
            "gradient_norm": norm,
            _TOTAL: loss,
        }

    def _descend(self, loss: Tensor, actor_rate: Tensor, critic_rate: Tensor, with_actor: bool) -> Tensor:
        """The critic may have a rate and a limit of its own. Shared layers have the actor's."""
        config, descend, groups = self.config, self.descend, self.policy.parameter_groups()
        trained = descend.backward(loss, () if with_actor else groups["actor"].values())
        of_the_critic = set(groups["critic"].values())
        critics = [parameter for parameter in trained if parameter in of_the_critic]
        others = [parameter for parameter in trained if parameter not in of_the_critic]
        if config.critic_max_grad_norm is None:
            norm = descend.clip(trained, config.max_grad_norm)
        else:
            norms = descend.clip(others, config.max_grad_norm), descend.clip(critics, config.critic_max_grad_norm)
            norm = torch.stack(norms).norm()
        if config.critic_learning_rate or self.parts.phase:
            descend.step(others, actor_rate)
            descend.step(critics, critic_rate)
        else:
            descend.step(trained, actor_rate)
        return norm

    @torch.no_grad()
    def _adapt(self, batch: PPOBatch, inputs: Tensors, acts_otherwise: bool) -> Tensor:
        """Moves the adaptive rate by the exact KL from the policy that acted, and returns it."""
        if self.old_policy is None:
            earlier = self.rows["distributions"][inputs["rows"]]
        else:
            earlier = self.old_policy.distribution(batch.observation).parameters()
        now = self.policy.distribution(batch.observation) if acts_otherwise else batch.distribution
        kl = now.kl_from(earlier).mean()
        self.setup.ranks.average(kl)
        batch.metrics["kl"] = kl
        # An update's first KL is 0 but for rounding, which would raise the rate by chance.
        self.adaptive_rate.copy_(adapted_rate(self.adaptive_rate, kl * inputs["has_moved"], self.config.desired_kl))
        return self.adaptive_rate

    def update(self) -> None:
        """Once the rollout is full, makes `n_epochs` passes over it."""
        if self.rollout.filled < self.config.n_steps:
            return
        config, ranks, rollout = self.config, self.setup.ranks, self.rollout
        counted = self._rows_to_learn_from()
        if self.parts.reward_models:
            rewards = self.parts.rollout_rewards(self._rollout_steps(counted), rollout.rewards.flatten()[counted])
            rollout.rewards[:] = np.where(rollout.idle, 0, rewards.reshape(rollout.rewards.shape))
        targets = self.target_maker.make(rollout, self.policy.value_scale, counted)
        self._load(targets)
        results: list[Outputs] = []
        for _ in range(config.n_epochs):
            results += (epoch := self._train_epoch(counted, is_first=not results))
            if config.target_kl and np.mean(ranks.gather(_means(epoch)["approx_kl"])) > config.target_kl:
                break
        means = _means(results)
        is_finite = all(weight.isfinite().all() for weight in self.policy.parameters())
        if not (is_finite and math.isfinite(means["gradient_norm"] + means["approx_kl"] + means.pop(_TOTAL))):
            raise diverged("the loss or its gradient")
        self.metrics.add(means | ({"entropy_loss": -means["entropy"]} if "entropy" in means else {}))
        self.metrics.add(targets.diagnostics)
        factor = float(self.adaptive_rate) if config.lr_schedule == "adaptive" else 1
        self.metrics.add({"learning_rate": self.descend.rate_of(self._schedules()["actor_rate"] * factor)})
        # Only now, so that the whole update saw the inputs that the policy acted on.
        # A pretrained actor keeps its statistics: new ones would change what it does.
        if not self.parts.phase:
            self.fit_pixels(rollout.observations)
            if VECTOR in rollout.observations:
                self.policy.normalizer.update(
                    torch.as_tensor(merge_steps(rollout.observations[VECTOR])[counted]), ranks.stack
                )
        self.updates += 1
        self.uncounted += rollout.uncounted
        rollout.clear()

    def _rows_to_learn_from(self) -> np.ndarray | slice:
        """All of them, but a real step stands in for each idle one, so that shapes stay fixed.

        In a sequence that is an episode's first step, which clears the state as the idle row's successor does anyway.
        """
        idle = self.rollout.idle.reshape(-1)
        if not idle.any():
            return slice(None)
        candidates = ~idle
        if HAS_BEGUN in self.rollout.observations:
            candidates &= ~to_host(self.rollout.observations[HAS_BEGUN]).reshape(-1)
        return stand_ins(idle, candidates, self.generator)

    def _rollout_steps(self, rows: np.ndarray | slice) -> RolloutSteps:
        layout = self.setup.actions
        executed = to_host(merge_steps(self.rollout.actions))[rows].copy()
        values = executed[:, len(layout.choices) :]
        bounded = np.tanh(values) if self.config.distribution == "tanh" else values.clip(-1, 1)
        values[:] = np.where(layout.bounded, bounded, values)
        frames = self.rollout.observations
        observations = {key: to_host(merge_steps(frames[key]))[rows] for key in self.setup.observations.seen}
        return RolloutSteps(observations, executed, self._progress())

    def _load(self, targets: Targets) -> None:
        """Puts the rollout where `_batch` reads it: the same memory each time, as a back end needs."""
        config, rollout, setup = self.config, self.rollout, self.setup
        steps = prefixed("now", rollout.observations) | {"actions": rollout.actions, "log_probs": rollout.log_probs}
        steps |= {"distributions": rollout.distributions} if config.lr_schedule == "adaptive" else {}
        arrays = {name: merge_steps(array) for name, array in steps.items()}
        arrays |= {"advantages": targets.advantages, "values": targets.values, "targets": targets.targets}
        self.rows = self.rows or to_tensors(arrays, setup.device)
        for name, array in arrays.items():
            self.rows[name].copy_(torch.as_tensor(array))
        if config.crop_size and config.rescore_crops and setup.observations.images:
            if self.old_policy is None:
                self.old_policy = copy.deepcopy(self.policy).requires_grad_(False)
            self.old_policy.load_state_dict(self.policy.state_dict())

    def _steps_before_rollout(self) -> int:
        return self.updates * self.rollout.size - self.uncounted

    def _progress(self) -> float:
        """Measured at the rollout's start, so that a linear schedule's last update still moves."""
        return self._steps_before_rollout() / max(self.setup.total_steps, 1)

    def _schedules(self) -> dict[str, float]:
        config, progress = self.config, self._progress()
        rate_factor = schedule_factor(config.lr_schedule, progress)
        if config.lr_schedule == "adaptive":  # the update multiplies these by `adaptive_rate`
            rate_factor = 1 / config.learning_rate
        actor_factor = 1.0
        if self.parts.phase:  # a fresh critic's advantages are noise, which would undo the clone
            actor_factor = config.bc_rate_factor if self._steps_before_rollout() >= config.bc_critic_steps else 0.0
        return {
            "clip_range": config.clip_range * schedule_factor(config.clip_schedule, progress),
            "actor_rate": config.learning_rate * rate_factor * actor_factor,
            "critic_rate": (config.critic_learning_rate or config.learning_rate) * rate_factor,
        }

    def _train_epoch(self, counted: np.ndarray | slice = slice(None), *, is_first: bool = True) -> list[Outputs]:
        """Minibatches that are alike go to the back end together."""
        config, count, sizes = self.config, self.rollout.size, self.batching.sizes
        order = self.batching.draw(self.generator)
        per_row = {"rows": order if isinstance(counted, slice) else counted[order]}
        if config.crop_size and (images := len(self.setup.observations.images)):
            per_row["crop_noise"] = self.generator.random((count, images, 2), np.float32)
        kinds = [
            (size, number % config.actor_update_every == 0) for number, size in enumerate(sizes, self.minibatches + 1)
        ]
        self.minibatches += len(sizes)
        results: list[Outputs] = []
        start = 0
        acts_otherwise = depends_on_mode(self.policy)
        for (size, with_actor), alike in itertools.groupby(kinds):
            repeats = len(list(alike))
            span = slice(start, start := start + repeats * size)
            inputs = {name: array[span].reshape(repeats, size, *array.shape[1:]) for name, array in per_row.items()}
            inputs |= {name: np.full(repeats, value, np.float32) for name, value in self._schedules().items()}
            if config.lr_schedule == "adaptive":
                inputs["has_moved"] = (np.arange(repeats) + len(results) + (not is_first) > 0).astype(np.float32)
            results += self.minimise.repeat(inputs, with_actor, acts_otherwise)
        return results


def _means(results: list[Outputs]) -> dict[str, float]:
    """Over all minibatches."""
    names = dict.fromkeys(name for result in results for name in result)
    return {name: np.concatenate([each[name] for each in results if name in each]).mean(dtype=float) for name in names}
