"""Coarse-to-fine Q-Network: Seo et al. (2024), arXiv:2407.07787. All levels are learned in one pass."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.base import Algorithm
from reverie.agents.components.batch import Batch, LossBatch
from reverie.agents.components.component import Step
from reverie.agents.components.noise import Noise
from reverie.agents.components.replay import Replay
from reverie.agents.components.value_support import ValueSupport
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.imitation import Imitation
from reverie.agents.cqn.networks import CQNPolicy, Features, pick
from reverie.agents.cqn.sequences import Reach, SequencePolicy, SequenceRows
from reverie.agents.cqn.successes import Successes
from reverie.agents.setup import Setup
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys
from reverie.maths import zoom
from reverie.maths.categorical import beyond_support, project
from reverie.maths.schedules import ramp
from reverie.nn.augmentation import shifted_images
from reverie.nn.encoders import Tensors
from reverie.nn.optimisers import AdamW, polyak_update


@dataclass(kw_only=True)
class CQNBatch(LossBatch):
    """Rows from replay, then any from the demonstrations. Tensors are [batch] unless they say otherwise."""

    observation: Tensors  # as stored, with pictures shifted at random
    features: Features  # the encoder's, with gradients
    action: Tensor  # [batch, dimensions], in the critic's own [-1, 1]; with chunks, one action after another
    code: Tensor  # [levels, batch, dimensions]: that action's bins
    returns: Tensor  # the rewards of up to n steps, discounted
    discounts: Tensor  # γ to the number of those steps, or 0 after a termination
    next_features: Features  # after those steps
    tie_bins: Tensor  # like `code`: the bins to take at the next state, where all are worth the same
    demonstrated: Tensor | None  # 1 or 0; None in a run without demonstrations
    imitated: Tensor | None = None  # with chunks, like `action`: 0 for what follows a correction or a success
    mean_targets: Tensor | None = None  # the loss sets these, and a derived support widens to hold them


class CQN(Algorithm):
    """Off-policy Q-learning for continuous actions, with a second memory of demonstrations and successes."""

    stored_keys = keys("replay", "value_support", "successes", "imitation")
    transient = ("compiled_features", "compiled_loss")
    config_class = CQNConfig
    policy_class = CQNPolicy
    config: CQNConfig
    policy: CQNPolicy
    logged_terms = ("td", "dominance", "margin")

    def __init__(self, config: CQNConfig, setup: Setup) -> None:
        super().__init__(config, setup)
        logits = config.chunk * setup.actions.size * config.n_atoms * (3 * config.bins + 4 * config.levels)
        rows = config.batch_size + config.demo_batch_size * setup.has_demos
        name = "batch_size or demo_batch_size" if setup.has_demos else "batch_size"
        self.require_batch_memory(rows, logits + 6 * config.levels * sum(config.hidden_sizes), name)
        trained = self.named_parameters().values()
        groups = [
            {"name": name, "params": [each for each in trained if self.group_for(each) == name], "weight_decay": decay}
            for name, decay in {"matrices": config.weight_decay, "vectors": 0.0}.items()
        ]
        self.optimiser = AdamW(groups, config.learning_rate)
        if config.chunk == 1:
            self.replay = Replay(self, demonstrations="both")
        else:
            self.replay = SequenceRows(self)
            Reach(self)
        self.value_support = ValueSupport(self, self.replay, lambda: (self.policy.critic, self.policy.target))
        self.successes = Successes(self)
        self.imitation = Imitation(self)
        self.compiled_features = setup.compiled(lambda observation: self.policy.features(observation))
        self.compiled_loss = setup.compiled(lambda batch: self.loss(batch))
        self.metric_names = (
            *("loss", "td_loss", "dominance_loss", "margin_loss", "edge_share", "demo_share", "gradient_norm"),
            *(f"q_level_{level}" for level in range(config.levels)),
            *("learning_rate", "noise_std"),
        )

    def choose(self, observation: Tensors, noise: Noise) -> tuple[Tensor, Tensors]:
        """The greedy action with noise, snapped to the finest cells."""
        config, shape = self.config, (self.setup.num_envs, self.setup.actions.size)
        if isinstance(self.policy, SequencePolicy):
            drawn = noise.normal(*self.policy.noise_shape(self.setup.num_envs))
            return self.policy.follow(observation, self._noise_std(noise.progress) * drawn)
        greedy, q_values = self.policy.greedy(observation, self._bins(noise.uniform(config.levels, *shape)))
        spread = self._noise_std(noise.progress) * self.policy.commands.noise_scale()
        action = zoom.snap(greedy + spread * noise.normal(*shape), config.levels, config.bins)
        return action, {"q_total": q_values.sum((0, 2, 3))}

    def choose_at_random(self, drawn: np.ndarray) -> np.ndarray:
        """Snapped too, as the critic values only those cells."""
        return zoom.snap(torch.from_numpy(drawn), self.config.levels, self.config.bins).numpy()

    def loss(self, batch: CQNBatch) -> dict[str, Tensor]:
        """For each level and dimension, the cross-entropy to the projected R + Γ Z', in which the online critic picks
        the next bins and the target values them. Demonstrated rows add `imitation_losses`, and a `Predictor` its own.
        """
        config, critic, support = self.config, self.policy.critic, self.policy.support
        returns, discounts = batch.returns[:, None], batch.discounts[:, None]
        with torch.no_grad():
            next_code, _ = critic.search(critic.project(batch.next_features), support, batch.tie_bins)
            ahead = self.policy.target.taken(self.policy.target.project(batch.next_features), next_code).softmax(-1)
            target = project(ahead, returns, discounts, support)
            batch.mean_targets = returns + discounts * (ahead @ support)
        if batch.demonstrated is None:
            logits = critic.taken(critic.project(batch.features), batch.code)
            dominance = margin = logits.new_zeros(())
        else:
            every_bin = critic.along(critic.project(batch.features), batch.code)
            logits = pick(every_bin, batch.code).squeeze(-2)
            shares = batch.demonstrated / batch.demonstrated.sum().clamp(min=1)
            atoms = torch.linspace(-2, 2, len(support), device=support.device) if config.relative_margin else support
            both = imitation_losses(every_bin.softmax(-1), batch.code, atoms, config.margin)
            if batch.imitated is not None:
                both = both[0] * batch.imitated, both[1] * batch.imitated
            dominance, margin = (loss.mean((0, 2)) @ shares for loss in both)
        log_probabilities = logits.log_softmax(-1)
        td = -(target * log_probabilities).sum() / batch.code.numel()
        q_values = (log_probabilities.detach().exp() @ support).mean((1, 2))
        batch.metrics |= {"td_loss": td, "dominance_loss": dominance, "margin_loss": margin}
        batch.metrics |= {f"q_level_{level}": q_value for level, q_value in enumerate(q_values.unbind())}
        batch.metrics["edge_share"] = beyond_support(batch.mean_targets, support).float().mean()
        terms = {
            "td": config.td_weight * td,
            "dominance": config.dominance_weight * dominance,
            "margin": config.margin_weight * margin,
        }
        if config.prediction_weight and (predictor := self.policy.step_predictor):
            error = predictor.loss(batch.features, batch.action, batch.returns, batch.next_features[-1], support)
            terms["prediction"] = config.prediction_weight * error
        return terms

    def batch_of(self, rows: Batch) -> CQNBatch:
        """Runs the encoder over drawn rows."""
        config, layout = self.config, self.setup.observations
        with torch.no_grad():
            next_features = self.compiled_features(shifted_images(rows.next_observation, layout, config.shift_pixels))
        observation = shifted_images(rows.observation, layout, config.shift_pixels)
        action, imitated = rows.action, None
        if isinstance(self.policy, SequencePolicy):
            action = self.policy.flattened(rows.chunk)
            imitated = rows.imitated[..., None].expand_as(rows.chunk).flatten(1)
        code = zoom.encode(action, config.levels, config.bins)
        return CQNBatch(
            rows=rows,
            observation=observation,
            features=self.compiled_features(observation),
            action=action,
            code=code,
            returns=rows.returns,
            discounts=rows.discounts,
            next_features=next_features,
            tie_bins=self._bins(torch.rand(code.shape, device=code.device)),
            demonstrated=rows.get("demonstrated"),
            imitated=imitated,
        )

    def gradient_step(self, rows: Batch) -> Tensors:
        """Returns how far its targets pass the support."""
        batch = self.batch_of(rows)
        loss, norm = self.minimise(self.compiled_loss(batch), batch)
        polyak_update(self.policy.target, self.policy.critic, self.config.tau)
        demo_share = loss.new_zeros(()) if batch.demonstrated is None else batch.demonstrated.mean()
        batch.metrics |= {"loss": loss, "demo_share": demo_share, "gradient_norm": norm}
        return self.value_support.overshoot(batch.mean_targets)

    def learn(self) -> None:
        """One step, on the agent's own rows and `demo_batch_size` more."""
        rows = self.replay.sample(self.config.batch_size, self.config.demo_batch_size)
        if self.imitation.is_over:
            rows.columns.pop("demonstrated", None)
        self.value_support.follow(self.traced(self.gradient_step, rows))

    def store(self, step: Step) -> None:
        """With `always_bootstrap`, a termination counts as a time limit."""
        if self.config.always_bootstrap:
            ended = step.transition.terminated | step.transition.truncated
            step.transition = dataclasses.replace(step.transition, terminated=np.zeros_like(ended), truncated=ended)
        super().store(step)

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """Likewise, once their true ends have shown how long to imitate."""
        self.imitation.judge(demonstrations)
        ends = not self.config.always_bootstrap
        super().learn_from([dataclasses.replace(each, terminated=each.terminated and ends) for each in demonstrations])

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Without the target's, which the policy holds too."""
        return {name: each for name, each in super().named_parameters().items() if not name.startswith("target.")}

    def group_for(self, parameter: Tensor) -> str:
        """Only matrices decay."""
        return "matrices" if parameter.ndim > 1 else "vectors"

    def take_metrics(self) -> dict[str, float]:
        """With its schedules' present values."""
        schedules = {"learning_rate": self.logged_rate(self.rate_factor()), "noise_std": self._noise_std(self.progress)}
        return super().take_metrics() | (schedules if self.replay.clock.has_started else {})

    def _noise_std(self, progress: float | Tensor) -> float:
        return ramp(self.config.noise_std_start, self.config.noise_std_end, progress, self.config.noise_fraction)

    def _bins(self, uniform: Tensor) -> Tensor:
        return (uniform * self.config.bins).long().clamp(max=self.config.bins - 1)


def imitation_losses(probabilities: Tensor, code: Tensor, support: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """For [..., bins, atoms] with cumulative sums F, and the demonstrated bin k*, the means over bins k of

    dominance = Σ_atoms max(0, F[k*] - F[k])
    margin    = max(0, margin - (Q[k*] - Q[k])), and 0 for k* itself
    """
    cumulative = probabilities @ support.new_ones(len(support), len(support)).triu()  # quicker than a running sum
    q_values = probabilities @ support[:, None]
    dominance = (pick(cumulative, code) - cumulative).relu().sum(-1).mean(-1)
    shortfall = (margin - pick(q_values, code) + q_values).relu().squeeze(-1)
    return dominance, shortfall.mean(-1) - margin / shortfall.shape[-1]
