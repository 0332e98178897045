"""Coarse-to-fine Q-Network: Seo et al. (2024), arXiv:2407.07787. All levels are learned in one pass."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.actor import Decision
from reverie.agents.continuous import RANGE_WIDENING, ContinuousActor, ContinuousAgent
from reverie.agents.cqn.config import CQNConfig
from reverie.agents.cqn.networks import CQNPolicy, Features, pick
from reverie.agents.descent import Descent, Named
from reverie.agents.q_learning import QLearningAgent
from reverie.agents.setup import Setup
from reverie.agents.stock import Batch
from reverie.agents.transitions import transition_inputs
from reverie.compiler.inputs import prefixed, scalars, under
from reverie.core.demonstration import Demonstration
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths import zoom
from reverie.maths.categorical import beyond_support, project
from reverie.maths.schedules import ramp
from reverie.nn.augmentation import shifted_images
from reverie.nn.encoders import Tensors
from reverie.nn.modes import training
from reverie.nn.optimisers import AdamW, polyak_update

LOSS_METRICS = ("loss", "td_loss", "dominance_loss", "margin_loss", "edge_share", "demo_share", "gradient_norm")
NARROWEST_RANGE = 0.1  # for a dimension that the demonstrations hardly move


@dataclass(kw_only=True)
class CQNBatch(Batch):
    """Rows from replay, then any from the demonstrations. Tensors are [batch] unless they say otherwise."""

    observation: Tensors  # as stored, with pictures shifted at random
    features: Features  # the encoder's, with gradients
    action: Tensor  # [batch, dimensions], in the critic's own [-1, 1]
    code: Tensor  # [levels, batch, dimensions]: that action's bins
    returns: Tensor  # the rewards of up to n steps, discounted
    discounts: Tensor  # γ to the number of those steps, or 0 after a termination
    next_features: Features  # after those steps
    tie_bins: Tensor  # like `code`: the bins to take at the next state, where all are worth the same
    demonstrated: Tensor | None  # 1 or 0; None in a run without demonstrations
    mean_targets: Tensor | None = None  # the loss sets these, and a derived support widens to hold them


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


def _tie_bins(generator: np.random.Generator, config: CQNConfig, rows: int, dimensions: int) -> np.ndarray:
    return generator.integers(config.bins, size=(config.levels, rows, dimensions))


class CQNActor(ContinuousActor):
    """Adds noise to the greedy action, and snaps it to the finest cells.

    A stored action is the critic's own, in [-1, 1], followed by 1 if the row counts as a demonstration.
    """

    policy: CQNPolicy

    @property
    def noise_std(self) -> float:
        """On its schedule."""
        config = self.policy.config
        return ramp(config.noise_std_start, config.noise_std_end, self.progress, config.noise_fraction)

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`. In the warm-up, the noise is the whole action."""
        config, actions, results = self.policy.config, inputs["noise"], {}
        if "tie_bins" in inputs:
            greedy, q_values = self.policy.greedy(under("now", inputs), inputs["tie_bins"])
            actions = greedy + actions
            results["q_total"] = q_values.sum()
        actions = zoom.snap(actions, config.levels, config.bins)
        return results | {"stored": torch.nn.functional.pad(actions, (0, 1)), "rows": self.policy.to_rows(actions)}

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`."""
        shape = (self.setup.num_envs, self.setup.actions.size)
        if self.is_warming_up:
            found = self.choose({"noise": self.generator.uniform(-1, 1, shape)})
        else:
            draws = {"tie_bins": _tie_bins(self.generator, self.policy.config, *shape)}
            draws["noise"] = self.generator.normal(0, self.noise_std, shape)
            found = self.choose(prefixed("now", inputs) | draws)
            if not np.isfinite(found["q_total"]):
                raise diverged("a Q-value")
        return Decision(inputs, found["rows"], found)

    def stored(self, rows: np.ndarray, *, demonstrated: bool) -> np.ndarray:
        """See `ContinuousActor`."""
        actions = self.policy.from_rows(torch.from_numpy(rows).to(self.setup.device)).cpu().numpy()
        return np.pad(actions, ((0, 0), (0, 1)), constant_values=demonstrated)


class CQN(QLearningAgent, ContinuousAgent):
    """Off-policy Q-learning for continuous actions, with a second memory of demonstrations and successes."""

    stored_keys = keys("episode_lengths", "successes_added")
    transient = ("compiled_features", "compiled_loss")
    config_class = CQNConfig
    policy_class = CQNPolicy
    config: CQNConfig
    policy: CQNPolicy
    actor: CQNActor

    def __init__(self, config: CQNConfig, setup: Setup) -> None:
        super().__init__(config, setup, "cqn")
        logits = setup.actions.size * config.n_atoms * (3 * config.bins + 4 * config.levels)
        rows = config.batch_size + config.demo_batch_size * setup.has_demos
        name = "batch_size or demo_batch_size" if setup.has_demos else "batch_size"
        self.require_batch_memory(rows, logits + 6 * config.levels * sum(config.hidden_sizes), name)
        self.make_memories(setup.actions.size + 1)
        self.actor = CQNActor(self.policy, setup)
        trained = self.trained_parameters().values()
        groups = [
            {"name": name, "params": [each for each in trained if self.group_for(each) == name], "weight_decay": decay}
            for name, decay in {"matrices": config.weight_decay, "vectors": 0.0}.items()
        ]
        self.optimiser = AdamW(groups, config.learning_rate)
        self.descend = Descent(self, "optimiser", self.trained_parameters, config.learning_rate, setup.ranks)
        self.episode_lengths = np.zeros(setup.num_envs, np.int64)
        self.successes_added = 0
        self.compiled_features = setup.compiled(self._features)
        self.compiled_loss = setup.compiled(lambda batch: self.loss(batch))
        self.minimise = setup.function(self._step, "The update")
        self.metric_names = (*LOSS_METRICS, *(f"q_level_{level}" for level in range(config.levels)), *self._schedules())

    def trained_parameters(self) -> Named:
        """Without the target's, which the policy holds too."""
        return {name: each for name, each in super().trained_parameters().items() if not name.startswith("target.")}

    def group_for(self, parameter: Tensor) -> str:
        """Only matrices decay."""
        return "matrices" if parameter.ndim > 1 else "vectors"

    # Storing

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They go into both memories."""
        assert self.demos
        if self.config.scale_actions_to_demos and not self.is_inherited:
            self._fit_action_range(np.concatenate([episode.actions for episode in demonstrations]))
        stored = []
        for episode in demonstrations:
            actions = self.actor.stored(episode.actions, demonstrated=True)
            terminated = episode.terminated and not self.config.always_bootstrap
            stored.append(dataclasses.replace(episode, actions=actions, terminated=terminated))
        self.preload(stored)
        self.demos.preload(stored, "demo_buffer_size")

    def _fit_action_range(self, rows: np.ndarray) -> None:
        low, high = rows.min(0), rows.max(0)
        low = low - RANGE_WIDENING * np.abs(low)
        high = high + RANGE_WIDENING * np.abs(high)
        slack = np.maximum(NARROWEST_RANGE - (high - low), 0) / 2
        limit = np.where(self.setup.actions.bounded, 1, np.inf)
        self.set_action_range(np.maximum(low - slack, -limit), np.minimum(high + slack, limit))

    def store(self, transition: Transition, decision: Decision) -> None:
        """Adds a step to the replay memory. An episode that succeeds joins the demonstrations."""
        rewards = self.parts.rewards(transition, transition.reward)
        if self.config.always_bootstrap:
            ended = transition.terminated | transition.truncated
            transition = dataclasses.replace(transition, terminated=np.zeros_like(ended), truncated=ended)
        self.survey_step(transition, rewards, transition.reward)
        self.add_step(transition, decision, rewards)
        self.episode_lengths += 1
        for unstored in (transition.idle, transition.lost):
            self.episode_lengths -= 0 if unstored is None else unstored
        if transition.any_ended:
            if self.demos and self.config.imitate_successes:
                for env in (env for env in transition.succeeded if self.episode_lengths[env]):
                    self.replay.flag_latest(env, int(self.episode_lengths[env]))
                    self.demos.add_episode(self.replay.latest(env, int(self.episode_lengths[env])))
                    self.successes_added += 1
            self.episode_lengths[transition.terminated | transition.truncated] = 0

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        super().abandon(env, observations)
        self.episode_lengths[env] = 0

    # Learning

    def critics(self) -> tuple[nn.Module, ...]:
        """See `QLearningAgent`."""
        return self.policy.critic, self.policy.target

    def loss(self, batch: CQNBatch) -> dict[str, Tensor]:
        """For each level and dimension, the cross-entropy to the projected R + Γ Z', in which the online critic picks
        the next bins and the target values them. Demonstrated rows add `imitation_losses`.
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
            dominance, margin = (loss.mean((0, 2)) @ shares for loss in both)
        log_probabilities = logits.log_softmax(-1)
        td = -(target * log_probabilities).sum() / batch.code.numel()
        q_values = (log_probabilities.detach().exp() @ support).mean((1, 2))
        batch.metrics |= {"td_loss": td, "dominance_loss": dominance, "margin_loss": margin}
        batch.metrics |= {f"q_level_{level}": q_value for level, q_value in enumerate(q_values.unbind())}
        batch.metrics["edge_share"] = beyond_support(batch.mean_targets, support).float().mean()
        return {
            "td": config.td_weight * td,
            "dominance": config.dominance_weight * dominance,
            "margin": config.margin_weight * margin,
        }

    def _shifted(self, observations: Tensors, shifts: Tensor) -> Tensors:
        return shifted_images(observations, self.setup.observations, self.config.shift_pixels, shifts)

    def _features(self, observations: Tensors) -> Features:
        return self.policy.features(observations)

    def _batch(self, inputs: Tensors) -> CQNBatch:
        with torch.no_grad():
            next_features = self.compiled_features(self._shifted(under("next", inputs), inputs["shifts"][0]))
        observation = self._shifted(under("now", inputs), inputs["shifts"][1])
        return CQNBatch(
            observation=observation,
            features=self.compiled_features(observation),
            action=inputs["actions"][:, :-1],
            code=zoom.encode(inputs["actions"][:, :-1], self.config.levels, self.config.bins),
            returns=inputs["returns"],
            discounts=inputs["discounts"],
            next_features=next_features,
            tie_bins=inputs["tie_bins"],
            demonstrated=inputs["actions"][:, -1] if self.demos else None,
        )

    def _step(self, inputs: Tensors) -> Tensors:
        with training(self.policy):
            self.policy.target.eval()
            batch = self._batch(inputs)
            loss = self.total(self.compiled_loss(batch), batch, ("td", "dominance", "margin"))
        norm = self.descend(loss, inputs["rate"])
        polyak_update(self.policy.target, self.policy.critic, self.config.tau)
        demo_share = loss.new_zeros(()) if batch.demonstrated is None else batch.demonstrated.mean()
        results = {"loss": loss, "demo_share": demo_share, "gradient_norm": norm}
        return batch.metrics | results | self.overshoot_of(batch.mean_targets)

    def draw_inputs(self) -> dict[str, Any]:
        """A batch, and every random number that its update needs."""
        config = self.config
        batches = [self.draw_from(self.replay, config.batch_size)]
        if self.demos:
            batches.append(self.draw_from(self.demos, config.demo_batch_size))
        inputs = transition_inputs(batches, self.setup.device)
        rows = len(inputs["actions"])
        images = len(self.setup.observations.images) if config.shift_pixels else 0
        inputs["shifts"] = self.generator.random((2, images, rows, 2), np.float32)
        inputs["tie_bins"] = _tie_bins(self.generator, config, rows, self.setup.actions.size)
        return inputs | scalars(rate=config.learning_rate * self.rate_factor)

    def learn(self) -> None:
        """See `ReplayAgent`."""
        inputs = self.draw_inputs()
        self.fit_pixels(under("now", inputs))
        self.log(self.minimise(inputs), "loss", "gradient_norm")

    def _schedules(self) -> dict[str, float]:
        v_min, v_max = self.support_ends()
        rate = self.descend.rate_of(self.config.learning_rate * self.rate_factor)
        now = {"learning_rate": rate, "noise_std": self.actor.noise_std}
        return now | {"v_min": v_min, "v_max": v_max, "successes_added": self.successes_added}

    def take_metrics(self) -> dict[str, float]:
        """See `Agent`."""
        return super().take_metrics() | ({} if self.learning_since is None else self._schedules())
