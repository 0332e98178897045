"""Flow matching (Lipman et al., arXiv:2210.02747) on chunks, and Q-chunking's best of n (Li et al., arXiv:2507.07969).

The critics bootstrap from a value of states, so an update draws no candidates.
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
from reverie.agents.flow.scales import OUT_OF_REACH, Scales
from reverie.agents.setup import Setup
from reverie.core.demonstration import Demonstration
from reverie.core.observations import VECTOR
from reverie.core.state import keys
from reverie.maths.schedules import schedule_factor
from reverie.nn.augmentation import shifted_images
from reverie.nn.encoders import Tensors
from reverie.nn.optimisers import AdamW, polyak_update

_UPDATES_FOR_A_CLONES_STEP = 4  # once it acts, a clone has little left to learn
_CORRECTED_RATE = 5  # times the flow's usual one, as corrections are news to it
_LENS_RATE = 0.03


@dataclass(kw_only=True)
class FlowBatch(LossBatch):
    """Rows from replay, then any from the demonstrations. Chunks are standardised, and [batch, chunk, action size]."""

    observation: Tensors  # as stored, with pictures shifted at random
    features: Tensor  # the encoder's, with gradients
    chunk: Tensor  # the actions that were executed from there on
    known: Tensor  # [batch, chunk]: 1, or 0 past the episode's end
    noise: Tensor  # like `chunk`
    time: Tensor  # [batch, 1], in [0, 1]: mostly early, where the observation decides the chunk
    imitation: Tensor  # [batch]: 1 for a demonstration, or a chunk of its own that turned out well; else 0


@dataclass(kw_only=True)
class FlowCriticBatch(LossBatch):
    """The first of those rows: all that have rewards. Tensors are [batch], in units of the largest return."""

    q_values: Tensor  # [critics, batch], of the executed chunks, with gradients
    value: Tensor  # with gradients
    target: Tensor  # R + Γ V', from the target value after up to n steps


class Flow(Algorithm):
    """A flow from noise to chunks of actions. It clones the demonstrations, and its critics pick among its draws."""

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
        value = E (V(s) - (R + Γ V'))²
        """
        batch.metrics["value"] = batch.value.detach().mean() * self.policy.return_unit
        return {
            "q": (batch.q_values - batch.target).square().mean(),
            "value": (batch.value - batch.target).square().mean(),
        }

    def learn(self) -> None:
        """One step of the critics, on the rows that have rewards, and perhaps one of the flow."""
        config, rows = self.config, self.replay.sample()
        demonstrated = rows.get("demonstrated")
        own = config.batch_size - (0 if demonstrated is None else int(demonstrated.sum()))
        self.scales.follow_batch(rows)
        valued = self._rows_for_critics(own)
        if valued:
            rows.return_unit = np.float32(self.scales.peak)
            rows.critic_factor = np.float32(self._phase_share() * config.critic_learning_rate / self._first_rate)
            rows.played = self._played(rows, valued)
        if self.scales.is_corrected:  # the scales make room for a correction only once it has ended
            rows.known = rows.known * (self.policy.standardised(rows.chunk).abs().amax(2) <= OUT_OF_REACH)
        is_settled = self._is_a_clone and valued > 0 and not self.scales.is_corrected
        with_flow = not is_settled or self.updates % _UPDATES_FOR_A_CLONES_STEP == 0
        if valued or own < config.batch_size or self.setup.ranks.size > 1:
            rows.jitter = np.float32(self.scales.jitter)
            results = self.traced(self.gradient_step, rows, own, valued, with_flow)
            if "loss_flow" in results and own < config.batch_size:
                self.scales.follow_error(float(results["loss_flow"]))

    def _rows_for_critics(self, own: int) -> int:
        """There are none unless every rank has some, as they must take the same steps."""
        if not self.config.improve:
            return 0
        rows = self.config.batch_size if self.scales.demos_have_rewards else own
        return rows if self.setup.mean_of(rows > 0) == 1 else 0

    @property
    def _is_a_clone(self) -> bool:
        """Whether it has finished its cloning, or has inherited a flow and does none."""
        cloning = self.config.pretrain_updates
        return self.updates >= cloning if cloning else self.setup.inherits

    @torch.no_grad()
    def _played(self, rows: Batch, valued: int) -> Tensor:
        """The critics' chunks. Padding would give an episode's end away, so the flow fills in what is missing."""
        policy = self.policy
        chunks, known = policy.standardised(rows.chunk[:valued]), rows.known[:valued]
        if len(cut := (known[:, self.config.play - 1] == 0).nonzero()[:, 0]):
            features = policy.features({key: each[cut] for key, each in rows.observation.items()})
            chunks[cut] = policy.completed(features, chunks[cut], known[cut], torch.randn_like(chunks[cut]))
        return chunks

    def gradient_step(self, rows: Batch, own: int, valued: int, with_flow: bool) -> None:
        """The first `own` rows are the agent's, and the first `valued` have rewards."""
        policy = self.policy
        observation = shifted_images(rows.observation, self.setup.observations, self.config.shift_pixels)
        features = policy.features(observation, self._jitter(observation, own, rows.jitter))
        # Without critics it has nothing to learn from its own steps.
        imitation = torch.zeros_like(rows.returns[:own])
        if valued:
            advantage = self.critic_step(rows, features[:valued].detach())
            imitation = ((advantage[:own] > self.config.margin) & policy.trusts_critics).float()
        if not with_flow:
            return
        batch = FlowBatch(
            rows=rows,
            observation=observation,
            features=features,
            chunk=policy.standardised(rows.chunk),
            known=rows.known,
            noise=torch.randn_like(rows.chunk),
            time=1 - torch.rand_like(features[:, :1]).sqrt(),
            imitation=torch.cat([imitation, torch.ones_like(rows.returns[own:])]),
        )
        _, rows.metrics["gradient_norm"] = self.minimise(self.loss(batch), batch)

    def _jitter(self, observation: Tensors, own: int, most: Tensor) -> Tensor | None:
        """Most demonstrations get little, so the flow stays precise. A few get much, so it copes without any."""
        if not (self.config.jitter and self.config.normalize_observations and VECTOR in observation):
            return None
        vector = observation[VECTOR]
        spread = most * torch.rand_like(vector[own:, :1]) ** 3
        return torch.cat([torch.zeros_like(vector[:own]), spread * torch.randn_like(vector[own:])])

    def critic_step(self, rows: Batch, features: Tensor) -> Tensor:
        """On as many rows as there are features. Returns by how much each turned out better than its state's value."""
        policy = self.policy
        now, after = (
            {key: end[key][: len(features)] for key in end} for end in (rows.observation, rows.next_observation)
        )
        with torch.no_grad():
            unit = policy.return_unit.copy_(rows.return_unit)
            if VECTOR in now:
                policy.lens.follow(policy.normalizer(now[VECTOR]), _LENS_RATE * ~policy.trusts_critics)
            self.setup.average(unit, *policy.lens.buffers())
            policy.critic_updates.add_(1)
            ahead = self.target(policy.situations(after, policy.features(after)))
            target = rows.returns[: len(ahead)] / unit.clamp(min=1e-12) + rows.discounts[: len(ahead)] * ahead
            situations = policy.situations(now, features)
        q_values, value = policy.q_values(situations, rows.played), policy.value(situations)
        batch = FlowCriticBatch(rows=rows, q_values=q_values, value=value, target=target)
        self.minimise(self.critic_loss(batch), batch, factor=rows.critic_factor)
        polyak_update(self.target, policy.value, self.config.tau)
        return target - value.detach()

    def _phase_share(self) -> float:
        """The schedule runs once over the cloning, and once over the steps."""
        if self.updates < self.config.pretrain_updates:
            return schedule_factor(self.config.lr_schedule, self.updates / self.config.pretrain_updates)
        return super().scheduled_share()

    def scheduled_share(self) -> float:
        """The flow's. At its full rate, a clone would lose the precision that it has gained."""
        if not self._is_a_clone:
            return self._phase_share()
        share = self.config.online_rate_share
        if self.scales.is_corrected:
            share = min(_CORRECTED_RATE * share, 1)
        return self._phase_share() * share

    def take_metrics(self) -> dict[str, float]:
        """With the flow's present learning rate."""
        rate = {"learning_rate": self.logged_rate(self.rate_factor())} if self.replay.clock.has_started else {}
        return super().take_metrics() | rate
