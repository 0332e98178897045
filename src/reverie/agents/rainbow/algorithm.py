"""Rainbow: Hessel et al. (2018), arXiv:1710.02298. With every switch off it is DQN."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.components.noise import Noise
from reverie.agents.components.replay import Replay
from reverie.agents.components.rewards import PENALTY
from reverie.agents.components.scouting.ruts import Ruts
from reverie.agents.components.scouting.scout import Scout
from reverie.agents.components.value_support import ValueSupport
from reverie.agents.rainbow.behaviour import BehaviourLog
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.rainbow.exploration import make_exploration
from reverie.agents.rainbow.networks import QPolicy, among
from reverie.agents.rainbow.valuation import require_one_valuation, valuing_as
from reverie.agents.setup import Setup
from reverie.core.errors import InputError
from reverie.core.state import State, keys
from reverie.maths.categorical import beyond_support, project
from reverie.maths.schedules import ramp
from reverie.nn.encoders import Tensors
from reverie.nn.modes import evaluating
from reverie.nn.noisy import noise_factors
from reverie.nn.optimisers import AdamW, polyak_update

LONGEST_WARM_UP = 0.25  # of the run


@dataclass(kw_only=True)
class RainbowBatch(LossBatch):
    """Rows from replay. Tensors are [batch] unless they say otherwise.

    A network's outputs are [batch, options, atoms]: logits, or with a single atom the Q-values. `Rainbow.q_values`
    turns either into [batch, options].
    """

    observation: Tensors  # prepared: normalised
    action: Tensor  # the option's index
    returns: Tensor  # the rewards of up to n steps, discounted, less the cost of a soft `next_policy`
    discounts: Tensor  # γ to the number of those steps, or 0 after a termination
    next_observation: Tensors  # after those steps
    weights: Tensor  # importance weights
    outputs: Tensor  # the online network's at `observation`, with gradients
    target_outputs: Tensor  # the target network's at `next_observation`
    next_policy: Tensor  # [batch, options]: the probabilities of the actions that the target follows
    priorities: Tensor | None = None  # the loss sets these
    mean_targets: Tensor | None = None  # and these, which a derived support widens to hold


class Rainbow(Algorithm):
    """Off-policy Q-learning for discrete actions. `target` is the delayed copy of `policy.network`."""

    stored_keys = keys("target", "replay", "value_support", "exploration", "behaviour", "scout", "ruts")
    takes_masks = True
    takes_lost_lives = True
    config_class = RainbowConfig
    policy_class = QPolicy
    config: RainbowConfig
    policy: QPolicy
    logged_terms = ("td",)
    metric_names: tuple[str, ...] = (
        *("loss", "loss_min", "loss_max", "q_value", "priority_mean", "priority_max", "weight_mean", "weight_min"),
        *("edge_share", "gradient_norm", "learning_rate"),
    )

    def __init__(self, config: RainbowConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        network = self.policy.network
        widths = config.hidden_sizes + config.stream_sizes
        self.require_batch_memory(config.batch_size, 6 * network.options * network.atoms + 3 * sum(widths))
        self.target = self.frozen_copy(network)
        self.optimiser = AdamW(
            self.policy.parameters(), config.learning_rate, eps=config.adam_eps, weight_decay=config.weight_decay
        )
        alpha = config.priority_alpha if config.prioritized else 0.0
        encode = self.policy.options_of if setup.actions.size > 1 else None
        self.replay = Replay(self, demonstrations="mixed", priority_alpha=alpha, encode=encode)
        self.replay.clock.may_start = self._has_met_rewards
        self.value_support = ValueSupport(self, self.replay, self._critics, is_logged=config.distributional)
        self.exploration = make_exploration(self)
        self.behaviour = BehaviourLog(self)
        self.scout = Scout.of(self, Rainbow)
        self.ruts = Ruts(self) if self.scout and setup.observations.images else None

    def q_values(self, outputs: Tensor) -> Tensor:
        """[batch, options], from a network's outputs. Learning, acting, `inspect` and the export all go by it."""
        return self.policy.q_values(outputs)

    def choose(self, observation: Tensors, noise: Noise) -> tuple[Tensor, Tensors]:
        """The `exploration` picks an option by its Q-value."""
        policy, network = self.policy, self.policy.network
        factors = noise_factors(noise.normal(network.noise_size)) if network.noise_size else None
        q_values = self.q_values(network(policy.prepare(observation), factors))
        option, notes = self.exploration.choose(among(policy.allowed(observation), q_values), noise)
        return policy.option_rows[option], notes | {"q_total": q_values.sum(1)}

    def loss(self, batch: RainbowBatch) -> dict[str, Tensor]:
        """The Huber loss to R + Γ Q', or for distributions the cross-entropy or KL to the projected R + Γ Z'."""
        support = self.policy.support
        taken = batch.outputs.gather(1, batch.action[:, None, None].expand(-1, 1, batch.outputs.shape[2]))[:, 0]
        mean_target = batch.returns + batch.discounts * (batch.next_policy * self.q_values(batch.target_outputs)).sum(1)
        if self.config.distributional:
            ahead = (batch.next_policy[..., None] * batch.target_outputs.softmax(-1)).sum(1)
            target = project(ahead, batch.returns, batch.discounts, support)
            losses = -(target * taken.log_softmax(-1)).sum(1)
            if self.config.priority_loss == "kl":
                losses = losses + torch.xlogy(target, target).sum(1)
            batch.priorities = losses
            batch.mean_targets = mean_target
            batch.metrics["edge_share"] = beyond_support(mean_target, support).float().mean()
        else:
            losses = torch.nn.functional.huber_loss(taken[:, 0], mean_target, reduction="none")
            batch.priorities = (taken[:, 0] - mean_target).abs()
            batch.metrics["edge_share"] = support.new_zeros(())
        batch.metrics |= {"loss_min": losses.min(), "loss_max": losses.max(), "q_value": self.q_values(taken).mean()}
        return {"td": (batch.weights * losses).mean()}

    def batch_of(self, rows: Batch) -> RainbowBatch:
        """Runs the networks over drawn rows. Each of the three passes has noise of its own."""
        policy, network = self.policy, self.policy.network
        size = network.noise_size
        noise: Any = noise_factors(torch.randn(3, size, device=policy.device)) if size else [None] * 3
        observation, next_observation = policy.prepare(rows.observation), policy.prepare(rows.next_observation)
        with torch.no_grad(), evaluating(network):  # dropout and spectral norms act only in the pass that is trained
            target_outputs = self.target(next_observation, noise[2])
            choosing = network(next_observation, noise[1]) if self.config.double else target_outputs
            followed, cost = self.exploration.followed(self.q_values(choosing), policy.allowed(next_observation), rows)
        return RainbowBatch(
            rows=rows,
            observation=observation,
            action=rows.action[:, 0].long(),
            returns=rows.returns if cost is None else rows.returns - rows.discounts * cost,
            discounts=rows.discounts,
            next_observation=next_observation,
            weights=rows.weights,
            outputs=network(observation, noise[0]),
            target_outputs=target_outputs,
            next_policy=followed,
        )

    def gradient_step(self, rows: Batch) -> Tensors:
        """Returns the new priorities."""
        batch = self.batch_of(rows)
        loss, norm = self.minimise(self.loss(batch), batch, max_norm=self.config.max_grad_norm)
        if self.config.tau:
            polyak_update(self.target, self.policy.network, self.config.tau)
        weights, priorities = batch.weights, batch.priorities
        batch.metrics |= {
            "loss": loss,
            "gradient_norm": norm,
            "weight_mean": weights.mean(),
            "weight_min": weights.min(),
        }
        results = self.value_support.overshoot(batch.mean_targets)
        if priorities is not None:
            results |= {"priorities": priorities, "priority_mean": priorities.mean(), "priority_max": priorities.max()}
        elif self.config.prioritized:
            raise InputError(
                "Prioritized replay needs the loss to set batch.priorities. Do so, or turn prioritized off."
            )
        return results

    def learn(self) -> None:
        """One step, on rows that are drawn by their priorities."""
        rows = self.replay.sample(beta=self._priority_beta())
        self.exploration.add_to(rows)
        results = self.traced(self.gradient_step, rows)
        self.value_support.follow(results)
        if self.config.prioritized:
            self.replay.reprioritise(results["priorities"])

    def update(self) -> None:
        """Learns, and every `target_update_interval` steps copies the online network to the target."""
        super().update()
        config = self.config
        if (
            not config.tau
            and self.replay.clock.has_started
            and self.steps % config.target_update_interval < self.setup.num_envs
        ):
            self.target.load_state_dict(self.policy.network.state_dict())

    def _steps_until_update_must_run(self) -> int:
        if self.config.tau:
            return super()._steps_until_update_must_run()
        interval = self.config.target_update_interval
        return -((self.steps % interval - interval) // self.setup.num_envs)

    def learn_offline(self) -> None:
        """With a copy to the target after as many updates as there would be online."""
        self.learn()
        config = self.config
        interval = max(config.target_update_interval * config.gradient_steps // config.train_freq, 1)
        if not config.tau and (self.updates + 1) % interval == 0:
            self.target.load_state_dict(self.policy.network.state_dict())

    def start_learning(self) -> None:
        """A derived support starts at a return of 0."""
        super().start_learning()
        if self.policy.gives_logits:
            self.value_support.start_at_no_return()

    def notes_for(self, observation: Tensors, action: Tensor) -> Tensors:
        """It costs nothing, as it was not the policy's choice."""
        return {PENALTY: torch.zeros(len(action))}

    def take_metrics(self) -> dict[str, float]:
        """With its schedules' present values."""
        schedules = {"learning_rate": self.logged_rate(self.rate_factor())}
        if self.config.prioritized:
            schedules["priority_beta"] = self._priority_beta()
        return super().take_metrics() | (schedules if self.replay.clock.has_started else {})

    def _has_met_rewards(self) -> bool:
        """A greedy policy that has learned from no reward explores far less than a random one."""
        return self.value_support.survey.paid_count >= self.config.warm_up_rewards or self.progress >= LONGEST_WARM_UP

    def _critics(self) -> tuple[torch.nn.Module, ...]:
        return self.policy.network, self.target

    def _priority_beta(self) -> float:
        return ramp(self.config.priority_beta, 1.0, self.progress, 1.0) if self.config.prioritized else 0.0

    _plan__priority_beta = _priority_beta  # it goes by the counts alone

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.q_values is not Rainbow.q_values:
            cls.policy_class = valuing_as(cls)

    def finish_building(self) -> None:
        """Refuses a `q_values` that a saved policy could not repeat."""
        super().finish_building()
        require_one_valuation(self)

    def get_state(self) -> State:
        """Likewise, as it may have come to depend on the agent since."""
        require_one_valuation(self)
        return super().get_state()
