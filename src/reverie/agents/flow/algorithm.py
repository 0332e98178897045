"""Flow matching (Lipman et al., arXiv:2210.02747) on chunks, and Q-chunking's best of n (Li et al., arXiv:2507.07969).

The critics learn as in IQL (Kostrikov et al., arXiv:2110.06169), so an update draws no candidates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.components.chunk_replay import ChunkReplay
from reverie.agents.components.noise import Noise
from reverie.agents.flow.config import FlowConfig
from reverie.agents.flow.networks import FlowPolicy
from reverie.agents.flow.scales import Scales
from reverie.agents.setup import Setup
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys
from reverie.maths.schedules import schedule_factor
from reverie.nn.augmentation import shifted_images
from reverie.nn.encoders import Tensors
from reverie.nn.optimisers import AdamW, polyak_update

_LARGEST_EXPONENT = 2.0  # of a row's weight


@dataclass(kw_only=True)
class FlowBatch(LossBatch):
    """Rows from replay, then any from the demonstrations. Chunks are standardised, and [batch, chunk, action size]."""

    observation: Tensors  # as stored, with pictures shifted at random
    features: Tensor  # the encoder's, with gradients
    chunk: Tensor  # the actions that were executed from there on
    known: Tensor  # [batch, chunk]: 1, or 0 past the episode's end
    noise: Tensor  # like `chunk`
    time: Tensor  # [batch, 1], uniform in [0, 1)
    imitation: Tensor  # [batch]: how much each row counts; 1 for a demonstration


@dataclass(kw_only=True)
class FlowCriticBatch(LossBatch):
    """The first of those rows: all that have rewards. Tensors are [batch], in units of the largest return."""

    q_values: Tensor  # [critics, batch], of the executed chunks, with gradients
    value: Tensor  # with gradients
    target: Tensor  # R + Γ V', from the target value after up to n steps


class Flow(Algorithm):
    """A flow from noise to chunks of actions. It clones the demonstrations, and then its own better chunks."""

    stored_keys = keys("target", "replay", "scales")
    transient = ("_first_rate",)
    config_class = FlowConfig
    policy_class = FlowPolicy
    config: FlowConfig
    policy: FlowPolicy
    metric_names: tuple[str, ...] = ("loss_flow", "loss_q", "loss_value", "value", "gradient_norm", "learning_rate")

    def __init__(self, config: FlowConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        floats = 6 * (config.depth * config.width + config.chunk * setup.actions.size + 3 * sum(config.hidden_sizes))
        self.require_batch_memory(config.batch_size, floats)
        self.target = self.frozen_copy(self.policy.value)
        self.optimiser = AdamW(self.named_parameters().values(), config.learning_rate, weight_decay=config.weight_decay)
        self._first_rate = config.learning_rate
        self.replay = ChunkReplay(self)
        self.replay.needs_demo_rewards = False
        self.scales = Scales(self)

    def finish_building(self) -> None:
        """A clone that will never have critics draws one chunk, and no candidates."""
        super().finish_building()
        self._draw_candidates(bool(self.setup.total_steps or self.policy.critic_updates))

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """Their rewards, if they have any, train the critics."""
        super().learn_from(demonstrations)
        self._draw_candidates(self.policy.draws > 1 or self.scales.demos_have_rewards)

    def _draw_candidates(self, has_critics: bool) -> None:
        self.policy.draws = self.config.candidates if has_critics and self.config.improve else 1

    def choose(self, observation: Tensors, noise: Noise) -> tuple[Tensor, Tensors]:
        """The next pending action. The flow's own noise is all the exploration that it has."""
        drawn = noise.normal(*self.policy.noise_shape(self.setup.num_envs))
        return self.policy.follow(observation, self.config.temperature * drawn)

    def loss(self, batch: FlowBatch) -> dict[str, Tensor]:
        """For a chunk A, noise z and a time t, over the actions that are known:

        flow = E w (v(s, (1 - t) z + t A, t) - (A - z))², where w is the row's `imitation`
        """
        velocity = self.policy.velocity
        # Where an action is unknown, its padding would give the last known one away.
        noisy = torch.lerp(batch.noise, batch.chunk, (batch.time * batch.known)[..., None])
        errors = (velocity(velocity.state(batch.features), noisy, batch.time) - (batch.chunk - batch.noise)).square()
        weights = batch.known * batch.imitation[:, None]
        return {"flow": (errors.mean(2) * weights).sum() / weights.sum().clamp(min=1)}

    def critic_loss(self, batch: FlowCriticBatch) -> dict[str, Tensor]:
        """A critic sees all the actions that are played, so a return over those has no off-policy bias.

        q     = E (Q(s, A) - (R + Γ V'))²
        value = E |κ - 1(u < 0)| u², where u = mean Q(s, A) - V(s), with Q held constant
        """
        gap, expectile = batch.q_values.detach().mean(0) - batch.value, self.config.expectile
        batch.metrics["value"] = batch.value.detach().mean() * self.policy.return_unit
        return {
            "q": (batch.q_values - batch.target).square().mean(),
            "value": (torch.where(gap < 0, 1 - expectile, expectile) * gap.square()).mean(),
        }

    def learn(self) -> None:
        """One step of the critics, on the rows that have rewards, and one of the flow."""
        config, rows = self.config, self.replay.sample()
        demonstrated = rows.get("demonstrated")
        own = config.batch_size - (0 if demonstrated is None else int(demonstrated.sum()))
        valued = config.improve * (config.batch_size if self.scales.demos_have_rewards else own)
        if valued:
            rows.return_unit = np.float32(self.scales.peak)
            rows.critic_factor = np.float32(config.critic_learning_rate / self._first_rate)
            rows.played = self._played(rows, valued)
        self.traced(self.gradient_step, rows, own, valued)

    @torch.no_grad()
    def _played(self, rows: Batch, valued: int) -> Tensor:
        """The chunks for the critics. Padding would give an episode's end away, so the flow fills in what is missing."""
        policy = self.policy
        chunks, known = policy.standardised(rows.chunk[:valued]), rows.known[:valued]
        if len(cut := (known[:, self.config.play - 1] == 0).nonzero()[:, 0]):
            features = policy.features({key: each[cut] for key, each in rows.observation.items()})
            chunks[cut] = policy.completed(features, chunks[cut], known[cut], torch.randn_like(chunks[cut]))
        return chunks

    def gradient_step(self, rows: Batch, own: int, valued: int) -> None:
        """The first `own` rows are the agent's, and the first `valued` have rewards."""
        policy = self.policy
        observation = shifted_images(rows.observation, self.setup.observations, self.config.shift_pixels)
        features = policy.features(observation)
        # Without critics it has nothing to learn from its own steps.
        imitation = torch.zeros_like(rows.returns[:own])
        if valued:
            advantage = self.critic_step(rows, features[:valued].detach())
            imitation = self.weights_for(advantage[:own]) if own else imitation
        batch = FlowBatch(
            rows=rows,
            observation=observation,
            features=features,
            chunk=policy.standardised(rows.chunk),
            known=rows.known,
            noise=torch.randn_like(rows.chunk),
            time=torch.rand_like(features[:, :1]),
            imitation=torch.cat([imitation, torch.ones_like(rows.returns[own:])]),
        )
        _, rows.metrics["gradient_norm"] = self.minimise(self.loss(batch), batch)

    def critic_step(self, rows: Batch, features: Tensor) -> Tensor:
        """On as many rows as there are features. Returns by how much each turned out better than its state's value."""
        policy, count = self.policy, len(features)
        with torch.no_grad():
            self.setup.average(unit := policy.return_unit.copy_(rows.return_unit))
            ahead = self.target(policy.features({key: each[:count] for key, each in rows.next_observation.items()}))
            target = rows.returns[:count] / unit.clamp(min=1e-12) + rows.discounts[:count] * ahead
            policy.critic_updates.add_(1)
        q_values, value = policy.q_values(features, rows.played), policy.value(features)
        batch = FlowCriticBatch(rows=rows, q_values=q_values, value=value, target=target)
        self.minimise(self.critic_loss(batch), batch, factor=rows.critic_factor)
        polyak_update(self.target, policy.value, self.config.tau)
        return target - value.detach()

    def weights_for(self, advantage: Tensor) -> Tensor:
        """exp(β × the standardised advantage), with a mean of 1 (Peng et al., arXiv:1910.00177). 0 in the warm-up."""
        centred = advantage - advantage.mean()
        exponents = self.config.advantage_weight * centred * (centred.square().mean() + 1e-12).rsqrt()
        weights = exponents.clamp(max=_LARGEST_EXPONENT).exp()
        return weights / weights.mean() * self.policy.trusts_critics

    def scheduled_share(self) -> float:
        """The schedule runs once over the cloning, and once over the steps."""
        config = self.config
        if self.updates < config.pretrain_updates:
            return schedule_factor(config.lr_schedule, self.updates / config.pretrain_updates)
        return config.online_rate_share * super().scheduled_share()

    def take_metrics(self) -> dict[str, float]:
        """With the flow's present learning rate."""
        rate = {"learning_rate": self.logged_rate(self.rate_factor())} if self.replay.clock.has_started else {}
        return super().take_metrics() | rate
