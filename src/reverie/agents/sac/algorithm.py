"""Soft actor-critic: Haarnoja et al. (2018), arXiv:1812.05905, with the switches of XQC (arXiv:2509.25174)."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reverie.agents.actor import Decision
from reverie.agents.continuous import ContinuousAgent
from reverie.agents.descent import Descent, Named
from reverie.agents.policy import PolicyModule
from reverie.agents.sac.acting import SACActor
from reverie.agents.sac.config import SACConfig
from reverie.agents.sac.iql import IQLBatch, iql_batch, iql_terms
from reverie.agents.sac.networks import SUPPORT_END, Network, SACPolicy, rescale_to_unit_weights, squashed_sample
from reverie.agents.sac.reward_scale import RewardScale
from reverie.agents.setup import Setup
from reverie.agents.stock import Batch
from reverie.agents.support import LONGEST_HORIZON
from reverie.agents.transitions import transition_inputs
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.inputs import scalars, under
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.categorical import beyond_support, project
from reverie.nn.augmentation import shifted_images
from reverie.nn.batch_norm import Statistics, running_statistics
from reverie.nn.encoders import Tensors
from reverie.nn.modes import training
from reverie.nn.optimisers import AdamW, polyak_update

_ACTORS = ("actor.", "log_temperature")
_CRITICS = ("critics.", "encoder.", "projection.")


@dataclass(kw_only=True)
class SACBatch(Batch):
    """Rows from replay, then any from the demonstrations. Tensors are [batch] unless they say otherwise."""

    observation: Tensors  # as stored, with pictures shifted at random
    action: Tensor  # [batch, dimensions], in [-1, 1]
    returns: Tensor  # the rewards of up to n steps, discounted and scaled
    discounts: Tensor  # γ to the number of those steps, or 0 after a termination
    temperature: Tensor  # α, a scalar
    outputs: list[Tensor]  # each critic's [batch, atoms or 1], with gradients
    target_outputs: list[Tensor]  # each target critic's, after those steps and for an action drawn there
    next_log_prob: Tensor  # of that action


@dataclass(kw_only=True)
class SACActorBatch(Batch):
    """The same rows, once the critics have taken their step."""

    observation: Tensors
    features: Tensor  # the encoder's, without gradients
    stored_action: Tensor
    demonstrated: Tensor | None  # 1 or 0; None in a run without demonstrations
    temperature: Tensor
    # Drawn from the policy as it is now, with gradients.
    action: Tensor
    greedy_action: Tensor
    log_prob: Tensor
    q_value: Tensor  # the lower critic's


def _cloning_error(greedy: Tensor, stored: Tensor, demonstrated: Tensor) -> Tensor:
    return (greedy - stored).square().mean(1) @ demonstrated / demonstrated.sum()


class SAC(ContinuousAgent):
    """An actor that maximises two critics' lower value plus its own entropy, whose weight is learned."""

    stored_keys = keys("target", "reward_scale", "iql_value")
    transient = ("minimise_offline",)
    config_class = SACConfig
    policy_class = SACPolicy
    config: SACConfig
    policy: SACPolicy
    metric_names: tuple[str, ...] = (
        *("critic_loss", "q_value", "edge_share", "gradient_norm"),
        *("actor_loss", "entropy", "temperature", "reward_scale", "learning_rate"),
    )

    def __init__(self, config: SACConfig, setup: Setup) -> None:
        super().__init__(config, setup, "sac")
        self.require_batch_memory(config.batch_size, 12 * (sum(config.hidden_sizes) + config.n_atoms))
        self.make_memories(setup.actions.size)
        self.actor = SACActor(self.policy, setup)
        self.target = copy.deepcopy(self.policy.critics).requires_grad_(False)
        self.iql_value: Network | None = None
        self.minimise_offline: ArrayFunction | None = None
        if config.pretrain_updates:
            self._prepare_for_iql()
        self.optimiser = AdamW(self.trained_parameters().values(), config.learning_rate)
        self.descend = Descent(self, "optimiser", self.trained_parameters, config.learning_rate, setup.ranks)
        self.reward_scale = RewardScale(config, setup.num_envs)
        self.minimise = setup.function(self._step, "The update")
        if not setup.actions.bounded.all():
            setup.warn("sac keeps an unbounded action within a range of 2. Give the action space the bounds it needs.")

    def _prepare_for_iql(self) -> None:
        setup = self.setup
        self.iql_value = Network(self.config, self.policy.feature_size, self.config.hidden_sizes, 1).to(setup.device)
        self.minimise_offline = setup.function(self._offline_step, "The offline update")
        changed = [name for name in ("loss", "actor_loss") if getattr(type(self), name) is not getattr(SAC, name)]
        if changed and type(self).offline_loss is SAC.offline_loss:
            setup.warn(
                f"Before its first step, {type(self).__name__} learns by offline_loss, and not by its own "
                f"{changed[0]}. Override offline_loss too."
            )

    def trained_parameters(self) -> Named:
        """With those of the value network that offline learning has."""
        return super().trained_parameters() | dict(
            self.iql_value.named_parameters("iql_value") if self.iql_value else ()
        )

    def _parameters_under(self, prefixes: tuple[str, ...]) -> list[Tensor]:
        """Whatever a subclass adds is under neither side's, and so is trained by either loss that depends on it."""
        return [parameter for name, parameter in self.policy.named_parameters() if name.startswith(prefixes)]

    # Storing

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They have a memory of their own, which is never overwritten (Ball et al., arXiv:2302.02948)."""
        assert self.demos
        stored = [
            dataclasses.replace(episode, actions=self.actor.stored(episode.actions, demonstrated=True))
            for episode in demonstrations
        ]
        self.demos.preload(stored, "demo_buffer_size")
        self.fit_normaliser_to(demonstrations)
        for episode in demonstrations:  # a sparse task has no other reward to go by
            self.reward_scale.add_episode(episode)
        self.parts.begin()

    def start_from(self, policy: PolicyModule) -> None:
        """See `ContinuousAgent`."""
        super().start_from(policy)
        self.target.load_state_dict(self.policy.critics.state_dict())
        if policy.critics is not self.policy.critics:  # new critics find a scale of their own
            self.reward_scale.expect(SUPPORT_END * float(self.policy.reward_scale))

    def store(self, transition: Transition, decision: Decision) -> None:
        """Rewards are stored as they are, and scaled when they are drawn."""
        rewards = self.parts.rewards(transition, transition.reward)
        self.reward_scale.add_step(transition, rewards)
        self.add_step(transition, decision, rewards)

    # Learning

    def start_learning(self) -> None:
        """With hindsight, the rewards' scale must leave room for staying at a goal."""
        super().start_learning()
        if found := self.reward_at_a_goal():
            reward, terminates = found
            self.reward_scale.expect(reward if terminates else reward / max(1 - self.config.gamma, 1 / LONGEST_HORIZON))

    def loss(self, batch: SACBatch) -> dict[str, Tensor]:
        """The critics'. Their target is y = R + Γ (Z' - α ln π'), where Z' is the target critic's with the lower mean.

        td = Σ_critics ½ E (Q - y)², or with `distributional` the cross-entropy to y, projected onto the atoms
        """
        policy = self.policy
        with torch.no_grad():
            ahead = policy.lower_outputs(*batch.target_outputs)
            soft_returns = batch.returns - batch.discounts * batch.temperature * batch.next_log_prob
            target = soft_returns + batch.discounts * policy.q_value(ahead)
            batch.metrics["q_value"] = policy.q_value(batch.outputs[0]).mean()
        if not self.config.distributional:
            errors = [0.5 * (policy.q_value(outputs) - target).square() for outputs in batch.outputs]
        else:
            batch.metrics["edge_share"] = beyond_support(target, policy.support).float().mean()
            target = project(ahead.softmax(-1), soft_returns, batch.discounts, policy.support)
            errors = [-(target * outputs.log_softmax(-1)).sum(-1) for outputs in batch.outputs]
        return {"td": (errors[0] + errors[1]).mean()}

    def actor_loss(self, batch: SACActorBatch) -> dict[str, Tensor]:
        """With the entropy H = -E ln π, and H* the one to aim for:

        policy      = E (α ln π - Q), with α held constant
        temperature = α (H - H*), with H held constant
        cloning     = bc_weight E |Q| × the mean over demonstrated rows of (greedy action - a)², with Q held constant
        """
        entropy = -batch.log_prob.detach().mean()
        wanted = self.config.entropy_per_dimension * self.setup.actions.size
        batch.metrics |= {"entropy": entropy, "temperature": batch.temperature}
        terms = {
            "policy": (batch.temperature * batch.log_prob - batch.q_value).mean(),
            "temperature": self.policy.log_temperature.exp() * (entropy - wanted),
        }
        if self.config.bc_weight and batch.demonstrated is not None:
            weight = self.config.bc_weight * batch.q_value.detach().abs().mean()
            terms["cloning"] = weight * _cloning_error(batch.greedy_action, batch.stored_action, batch.demonstrated)
        return terms

    def offline_loss(self, batch: IQLBatch) -> dict[str, Tensor]:
        """Every network's, on demonstrations alone: in `offline`, and in the `pretrain_updates`. See `iql_terms`."""
        return iql_terms(batch, self.policy)

    def _batch(self, inputs: Tensors, observation: Tensors, features: Tensor) -> SACBatch:
        policy = self.policy
        with torch.no_grad():
            next_features = policy.features(self._shifted(inputs, "next"))
            next_action, next_log_prob = squashed_sample(policy.actor(next_features), inputs["noise"][0])
        now = torch.cat([features, inputs["actions"]], 1)
        ahead = torch.cat([next_features, next_action], 1)
        if self.config.norm == "batch":
            # Stored and fresh actions differ in their spread, so both halves must be normalised as one (CrossQ).
            now = ahead = torch.cat([now, ahead])
        rows = len(features)
        with torch.no_grad():
            target_outputs = [critic(ahead, Statistics.BATCH, slice(-rows, None)) for critic in self.target]
        return SACBatch(
            observation=observation,
            action=inputs["actions"],
            returns=inputs["returns"] / policy.reward_scale,
            discounts=inputs["discounts"],
            temperature=policy.log_temperature.detach().exp(),
            outputs=[critic(now, Statistics.TRACKED, slice(rows)) for critic in policy.critics],
            target_outputs=target_outputs,
            next_log_prob=next_log_prob,
        )

    def _shifted(self, inputs: Tensors, when: str) -> Tensors:
        shifts = inputs["shifts"][int(when == "now")]
        return shifted_images(under(when, inputs), self.setup.observations, self.config.shift_pixels, shifts)

    def _step(self, inputs: Tensors, with_actor: bool) -> Tensors:
        """The critics' step, and then perhaps the actor's. Dropout works in the target critics too, as in DroQ."""
        with training(self.policy, self.target):
            return self._both_steps(inputs, with_actor)

    def _both_steps(self, inputs: Tensors, with_actor: bool) -> Tensors:
        policy, rate = self.policy, inputs["rate"]
        policy.reward_scale.copy_(inputs["reward_scale"])
        self.setup.ranks.average(policy.reward_scale)
        observation = self._shifted(inputs, "now")
        features = policy.features(observation)
        batch = self._batch(inputs, observation, features)
        loss = self.total(self.loss(batch), batch, ("td",))
        if self.config.bc_weight and "demonstrated" in inputs and self.setup.observations.images:
            # Trained by the critics alone, the encoder would drop what the actor needs in order to imitate.
            greedy = policy.actor(features)[:, : batch.action.shape[1]].tanh()
            loss = loss + self.config.bc_weight * _cloning_error(greedy, batch.action, inputs["demonstrated"])
        norm = self.descend(loss, rate, without=self._parameters_under(_ACTORS))
        self._after_step(policy.critics)
        polyak_update(self.target, policy.critics, self.config.tau)
        results = batch.metrics | {"critic_loss": loss, "gradient_norm": norm}
        return results | self._actor_step(batch, features.detach(), inputs) if with_actor else results

    def _actor_step(self, critics_batch: SACBatch, features: Tensor, inputs: Tensors) -> Tensors:
        policy, rate = self.policy, inputs["rate"]
        outputs = policy.actor(features, Statistics.TRACKED)
        action, log_prob = squashed_sample(outputs, inputs["noise"][1])
        batch = SACActorBatch(
            observation=critics_batch.observation,
            features=features,
            stored_action=critics_batch.action,
            demonstrated=inputs.get("demonstrated"),
            temperature=critics_batch.temperature,
            action=action,
            greedy_action=outputs[:, : action.shape[1]].tanh(),
            log_prob=log_prob,
            q_value=policy.lower_q_value(features, action),
        )
        loss = self.total(self.actor_loss(batch), batch, ("policy", "temperature"))
        self.descend(loss, rate, without=self._parameters_under(_CRITICS))
        self._after_step(policy.actor)
        return batch.metrics | {"actor_loss": loss}

    def _offline_step(self, inputs: Tensors) -> Tensors:
        assert self.iql_value
        policy = self.policy
        policy.reward_scale.copy_(inputs["reward_scale"])
        now, ahead = (self._shifted(inputs, when) for when in ("now", "next"))
        with training(policy, self.target):
            batch = iql_batch(policy, self.target, self.iql_value, now, ahead, inputs)
            loss = self.total(self.offline_loss(batch), batch, ())
        norm = self.descend(loss, inputs["rate"])
        self._after_step(policy.critics)
        self._after_step(policy.actor)
        polyak_update(self.target, policy.critics, self.config.tau)
        return batch.metrics | {"loss": loss, "gradient_norm": norm}

    def _after_step(self, network: torch.nn.Module) -> None:
        self.setup.ranks.average(*running_statistics(network))
        if self.config.unit_weights:
            rescale_to_unit_weights(network)

    @property
    def learning_rate(self) -> float:
        """On its schedule."""
        final = self.config.final_rate_share
        return self.config.learning_rate * (final + (1 - final) * self.rate_factor)

    def draw_inputs(self) -> dict[str, Any]:
        """A batch, and every random number that its update needs."""
        config, generator = self.config, self.generator
        rows = config.batch_size
        from_demos = 0 if not self.demos else rows // 2 if self.replay.can_sample else rows
        shares = {self.replay: rows - from_demos, self.demos: from_demos}
        batches = [self.draw_from(memory, share) for memory, share in shares.items() if memory and share]
        inputs = transition_inputs(batches, self.setup.device)
        if from_demos:
            inputs["demonstrated"] = (np.arange(rows) >= rows - from_demos).astype(np.float32)
        images = len(self.setup.observations.images) if config.shift_pixels else 0
        inputs["shifts"] = generator.random((2, images, rows, 2), np.float32)
        inputs["noise"] = generator.standard_normal((2, rows, self.setup.actions.size), np.float32)
        return inputs | scalars(rate=self.learning_rate, reward_scale=self.reward_scale.divisor)

    def learn(self) -> None:
        """See `ReplayAgent`."""
        inputs = self.draw_inputs()
        self.fit_pixels(under("now", inputs))
        with_actor = (self.updates + 1) % self.config.actor_update_every == 0
        self.log(self.minimise(inputs, with_actor), "critic_loss", "gradient_norm", *["actor_loss"] * with_actor)

    def learn_offline(self) -> None:
        """See `ReplayAgent`."""
        assert self.minimise_offline
        inputs = self.draw_inputs()
        self.fit_pixels(under("now", inputs))
        self.log(self.minimise_offline(inputs), "loss", "gradient_norm")

    def take_metrics(self) -> dict[str, float]:
        """See `Agent`."""
        if self.learning_since is None:
            return super().take_metrics()
        rate = self.descend.rate_of(self.learning_rate)
        return super().take_metrics() | {"reward_scale": self.reward_scale.divisor, "learning_rate": rate}
