"""Soft actor-critic: Haarnoja et al. (2018), arXiv:1812.05905, with the switches of XQC (arXiv:2509.25174)."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.components.noise import Noise
from reverie.agents.components.replay import Replay
from reverie.agents.components.scouting.scout import Scout
from reverie.agents.sac.cloning import CloningWeights, bend, spread_error
from reverie.agents.sac.config import SACConfig
from reverie.agents.sac.iql import IQLBatch, iql_batch, iql_terms, value_network
from reverie.agents.sac.networks import SACPolicy, rescale_to_unit_weights, squashed_sample
from reverie.agents.sac.reward_scale import RewardScale
from reverie.agents.setup import Setup
from reverie.core.state import keys
from reverie.maths.categorical import beyond_support, project
from reverie.nn.augmentation import shifted_images
from reverie.nn.batch_norm import Statistics, running_statistics
from reverie.nn.encoders import Tensors
from reverie.nn.optimisers import AdamW, polyak_update


@dataclass(kw_only=True)
class SACBatch(LossBatch):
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
class SACActorBatch(LossBatch):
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
    q_value: Tensor  # the lower critic's, or the mean of more than two
    bend: Tensor | None = None  # with `straightness`, a scalar: how far the actor is from linear, weighted
    spread: Tensor | None = None  # with `steady_clone`, a scalar: how far its noise is from a clone's


class SAC(Algorithm):
    """An actor that maximises its critics' value plus its own entropy, whose weight is learned."""

    stored_keys = keys("target", "replay", "reward_scale", "iql_value", "cloning_weights", "scout")
    config_class = SACConfig
    policy_class = SACPolicy
    config: SACConfig
    policy: SACPolicy
    logged_terms = ("td", "policy", "temperature")
    metric_names: tuple[str, ...] = (
        *("critic_loss", "q_value", "edge_share", "gradient_norm"),
        *("actor_loss", "entropy", "temperature", "reward_scale", "learning_rate"),
    )

    def __init__(self, config: SACConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        critics = self.policy.critics
        self.require_batch_memory(config.batch_size, 6 * len(critics) * (sum(config.hidden_sizes) + config.n_atoms))
        self.target = copy.deepcopy(critics).requires_grad_(False)  # in their modes: dropout works here too (DroQ)
        self.iql_value = value_network(self, SAC) if config.pretrain_updates else None
        self.optimiser = AdamW(self.named_parameters().values(), config.learning_rate)
        self.replay = Replay(self)
        self.reward_scale = RewardScale(self)
        self.cloning_weights = CloningWeights(self)
        self.scout = Scout.of(self, SAC)
        if not setup.actions.bounded.all():
            setup.warn("sac keeps an unbounded action within a range of 2. Give the action space the bounds it needs.")

    def choose(self, observation: Tensors, noise: Noise) -> Tensor:
        """A draw from the policy."""
        return squashed_sample(self.policy.actor(self.policy.features(observation)), noise.for_actions())[0]

    def loss(self, batch: SACBatch) -> dict[str, Tensor]:
        """The critics'. Their target is y = R + Γ (Z' - α ln π'), where Z' is the lower of two target critics' (eq. 6).

        td = Σ_critics ½ E (Q - y)², or with `distributional` the cross-entropy to y, projected onto the atoms
        """
        policy = self.policy
        with torch.no_grad():
            ahead = policy.lower_outputs(*policy.random_pair(batch.target_outputs))
            soft_returns = batch.returns - batch.discounts * batch.temperature * batch.next_log_prob
            target = soft_returns + batch.discounts * policy.q_value(ahead)
            batch.metrics["q_value"] = policy.q_value(batch.outputs[0]).mean()
        if not self.config.distributional:
            errors = [0.5 * (policy.q_value(outputs) - target).square() for outputs in batch.outputs]
        else:
            batch.metrics["edge_share"] = beyond_support(target, policy.support).float().mean()
            target = project(ahead.softmax(-1), soft_returns, batch.discounts, policy.support)
            errors = [-(target * outputs.log_softmax(-1)).sum(-1) for outputs in batch.outputs]
        return {"td": sum(errors[1:], errors[0]).mean()}

    def actor_loss(self, batch: SACActorBatch) -> dict[str, Tensor]:
        """Eq. 7 and 18. With the entropy H = -E ln π, and H* the one to aim for:

        policy      = E (α ln π - Q), with α held constant
        temperature = α (H - H*), with H held constant
        cloning     = bc_weight E |Q| × the mean over demonstrated rows of (greedy action - a)², with Q held constant
        bend        = the same weight × the batch's `bend`, for each dimension

        With `steady_clone`, that weight is multiplied by the batch's `hold`. While that is over 1, α stands still and

        spread      = (hold - 1) E (ln σ + 2.5)²
        """
        entropy = -batch.log_prob.detach().mean()
        wanted = (self.config.entropy_per_dimension + self.policy.commands.noise_scale().log()).sum()
        batch.metrics |= {"entropy": entropy, "temperature": batch.temperature}
        terms = {
            "policy": (batch.temperature * batch.log_prob - batch.q_value).mean(),
            "temperature": self.policy.log_temperature.exp() * (entropy - wanted),
        }
        if not self.config.bc_weight or batch.demonstrated is None:
            return terms
        weight = self.config.bc_weight * batch.q_value.detach().abs().mean()
        if batch.spread is not None:
            # Against critics that are still flat, the entropy's bonus would widen the noise until nothing succeeded.
            terms["temperature"] = terms["temperature"] * (batch.hold == 1)
            terms["spread"] = (batch.hold - 1) * batch.spread
            weight = weight * batch.hold
        terms["cloning"] = weight * _cloning_error(batch.greedy_action, batch.stored_action, batch.demonstrated)
        if batch.bend is not None:
            terms["bend"] = weight * batch.bend / batch.action.shape[1]
        return terms

    def offline_loss(self, batch: IQLBatch) -> dict[str, Tensor]:
        """Every network's, on demonstrations alone: in `offline`, and in the `pretrain_updates`. See `iql_terms`."""
        return iql_terms(batch, self.policy)

    def learn(self) -> None:
        """One step of the critics, and after every `actor_update_every` of those, one of the actor."""
        with_actor = (self.updates + 1) % self.config.actor_update_every == 0
        rows = self.reward_scale.add_to(self.replay.sample())
        self.cloning_weights.add_to(rows)
        self.traced(self.gradient_step, rows, with_actor)

    def gradient_step(self, rows: Batch, with_actor: bool) -> None:
        """Whatever a subclass adds to the policy is trained by either loss that depends on it."""
        policy, config = self.policy, self.config
        observation = self._shifted(rows.observation)
        features = policy.features(observation)
        batch = self.batch_of(rows, observation, features)
        terms = self.loss(batch)
        if config.bc_weight and rows.get("demonstrated") is not None and self.setup.observations.images:
            # Trained by the critics alone, the encoder would drop what the actor needs in order to imitate.
            greedy = policy.greedy(policy.actor(features))
            terms = {
                **terms,
                "encoder_cloning": config.bc_weight * _cloning_error(greedy, rows.action, rows.demonstrated),
            }
        loss, norm = self.minimise(terms, batch, without=policy.parameters_of("actor", "log_temperature"))
        rows.metrics |= {"critic_loss": loss, "gradient_norm": norm}
        self._after_step(policy.critics)
        polyak_update(self.target, policy.critics, config.tau)
        if with_actor:
            actors = self.actor_batch_of(batch, features.detach())
            critics = policy.parameters_of("critics", "encoder", "projection")
            rows.metrics["actor_loss"], _ = self.minimise(self.actor_loss(actors), actors, without=critics)
            self._after_step(policy.actor)

    def batch_of(self, rows: Batch, observation: Tensors, features: Tensor) -> SACBatch:
        """Runs the critics over drawn rows."""
        policy, count = self.policy, len(features)
        with torch.no_grad():
            next_features = policy.features(self._shifted(rows.next_observation))
            next_action, next_log_prob = squashed_sample(policy.actor(next_features), torch.randn_like(rows.action))
        now = torch.cat([features, rows.action], 1)
        ahead = torch.cat([next_features, next_action], 1)
        if self.config.norm == "batch":
            # Stored and fresh actions differ in their spread, so both halves must be normalised as one (CrossQ).
            now = ahead = torch.cat([now, ahead])
        with torch.no_grad():
            target_outputs = [critic(ahead, Statistics.BATCH, slice(-count, None)) for critic in self.target]
        return SACBatch(
            rows=rows,
            observation=observation,
            action=rows.action,
            returns=self.reward_scale.returns_of(rows),
            discounts=rows.discounts,
            temperature=policy.log_temperature.detach().exp(),
            outputs=[critic(now, Statistics.TRACKED, slice(count)) for critic in policy.critics],
            target_outputs=target_outputs,
            next_log_prob=next_log_prob,
        )

    def actor_batch_of(self, batch: SACBatch, features: Tensor) -> SACActorBatch:
        """Runs the actor over the same rows."""
        outputs = self.policy.actor(features, Statistics.TRACKED)
        action, log_prob = squashed_sample(outputs, torch.randn_like(batch.action))
        is_held = batch.rows.get("hold") is not None
        return SACActorBatch(
            rows=batch.rows,
            observation=batch.observation,
            features=features,
            stored_action=batch.action,
            demonstrated=batch.rows.get("demonstrated"),
            temperature=batch.temperature,
            action=action,
            greedy_action=self.policy.greedy(outputs),
            log_prob=log_prob,
            q_value=self.policy.value_of(features, action),
            bend=bend(self.policy, features[len(features) // 2 :], batch.rows),  # the demonstrations' half
            spread=spread_error(self.policy, outputs.chunk(2, dim=1)[1]) if is_held else None,
        )

    def learn_offline(self) -> None:
        """One step of implicit Q-learning."""
        rows = self.reward_scale.add_to(self.replay.sample())
        self.cloning_weights.add_to(rows)
        self.traced(self.offline_step, rows)

    def offline_step(self, rows: Batch) -> None:
        """Of every network at once."""
        assert self.iql_value
        policy = self.policy
        ends = self._shifted(rows.observation), self._shifted(rows.next_observation)
        batch = iql_batch(policy, self.target, self.iql_value, rows, *ends, self.reward_scale.returns_of(rows))
        terms = self.offline_loss(batch)
        rows.metrics["loss"], rows.metrics["gradient_norm"] = self.minimise(terms, batch)
        rows.metrics |= {f"loss_{name}": terms[name] for name in self.logged_terms if name in terms}
        self._after_step(policy.critics)
        self._after_step(policy.actor)
        polyak_update(self.target, policy.critics, self.config.tau)

    def _shifted(self, observations: Tensors) -> Tensors:
        return shifted_images(observations, self.setup.observations, self.config.shift_pixels)

    def _after_step(self, network: nn.Module) -> None:
        self.setup.average(*running_statistics(network))
        if self.config.unit_weights:
            rescale_to_unit_weights(network)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """With those of the value network that offline learning has."""
        return super().named_parameters() | dict(self.iql_value.named_parameters("iql_value") if self.iql_value else ())

    def scheduled_share(self) -> float:
        """It ends on `final_rate_share`."""
        final = self.config.final_rate_share
        return final + (1 - final) * super().scheduled_share()

    def take_metrics(self) -> dict[str, float]:
        """With the present learning rate."""
        rate = {"learning_rate": self.logged_rate(self.rate_factor())} if self.replay.clock.has_started else {}
        return super().take_metrics() | rate


def _cloning_error(greedy: Tensor, stored: Tensor, demonstrated: Tensor) -> Tensor:
    return (greedy - stored).square().mean(1) @ demonstrated / demonstrated.sum()
