"""Rainbow: Hessel et al. (2018), arXiv:1710.02298. With every switch off it is DQN."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.actor import Actor, Decision
from reverie.agents.descent import Descent
from reverie.agents.policy import PolicyModule
from reverie.agents.q_learning import QLearningAgent
from reverie.agents.rainbow.behaviour import BehaviourLog
from reverie.agents.rainbow.config import RainbowConfig
from reverie.agents.rainbow.exploration import make_exploration
from reverie.agents.rainbow.networks import QPolicy, among, expected_values
from reverie.agents.setup import Setup
from reverie.agents.stock import Batch
from reverie.agents.support import logits_of_no_return
from reverie.compiler.inputs import prefixed, under
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, diverged
from reverie.core.masks import MASK, draw_allowed
from reverie.core.observations import Observations
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.maths.categorical import beyond_support, project
from reverie.maths.schedules import ramp
from reverie.nn.encoders import Tensors
from reverie.nn.modes import training
from reverie.nn.noisy import draw_factors
from reverie.nn.optimisers import AdamW, polyak_update

LONGEST_WARM_UP = 0.25  # of the run
UPDATE_METRICS = (
    *("loss", "loss_min", "loss_max", "q_value", "priority_mean", "priority_max", "weight_mean", "weight_min"),
    *("edge_share", "gradient_norm"),
)


@dataclass(kw_only=True)
class RainbowBatch(Batch):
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


def next_policy(
    q_values: Tensor, prior: Tensor | None, beta: Tensor | None, allowed: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The policy that targets follow, and what it costs. Without a `prior` and `beta` it is greedy, and free.

    MIRL's is π ∝ prior exp(β Q), at the cost KL(π ‖ prior) / β. Its mean Q less that cost is the
    soft value ln(Σ prior exp(β Q)) / β (Grau-Moya et al., 2019). Split so, it also serves double Q,
    where another network values π, and distributions, which π mixes and the cost shifts.

    Both keep to the `allowed` options, over which the prior is normalised again.
    """
    q_values = among(allowed, q_values)
    if prior is None or beta is None:
        return torch.zeros_like(q_values).scatter_(1, q_values.argmax(1, keepdim=True), 1), None
    # In float64: at a small β, the cost is a tiny difference times a huge factor.
    gaps = (q_values - q_values.amax(1, keepdim=True)).double()
    if allowed is not None:
        gaps = torch.where(allowed, gaps, 0)
        prior = prior * allowed
        prior = prior / prior.sum(1, keepdim=True)
    weights = prior * (beta * gaps).exp()
    total = weights.sum(1)
    policy = weights / total[:, None]
    return policy.float(), ((policy * gaps).sum(1) - total.log() / beta).float()


class RainbowActor(Actor):
    """Turns Q-values into options by its `exploration`, and notes what that choice costs."""

    stored_keys = keys("exploration")
    policy: QPolicy

    def __init__(self, policy: QPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.is_warming_up = True
        self.option_rows = policy.option_rows.cpu().numpy()
        self.option_columns = policy.option_columns.cpu().numpy()
        self.noise_size = policy.network.noise_size
        self.exploration = make_exploration(policy.config, len(self.option_rows), setup.num_envs)

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`."""
        noise = inputs.pop("noise", None)
        return {"q_values": self.policy.q_values(inputs, noise)}

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`."""
        allowed: Any = inputs[MASK][:, self.option_columns].all(2) if MASK in inputs else None
        if self.is_warming_up and allowed is not None:
            options = draw_allowed(self.generator, allowed)
        elif self.is_warming_up:
            options = self.generator.integers(len(self.option_rows), size=self.setup.num_envs)
        else:
            noise = {"noise": draw_factors(self.generator, self.noise_size)} if self.noise_size else {}
            q_values = self.choose(inputs | noise)["q_values"]
            if not math.isfinite(sum(q_values.ravel().tolist())):
                raise diverged("a Q-value")
            if allowed is not None:
                q_values = np.where(allowed, q_values, -np.inf)
            options = self.exploration.choose(q_values, self.progress, self.generator)
        notes = {"stored": options[:, None], "penalties": self.exploration.penalties}
        return Decision(inputs, self.option_rows.take(options, axis=0), notes)

    def override(self, decision: Decision, actions: np.ndarray) -> None:
        """They cost nothing, as they were not the policy's choice."""
        decision.action = actions
        decision.notes = {"stored": self.policy.options_of(actions)[:, None], "penalties": np.zeros(len(actions))}


class Rainbow(QLearningAgent):
    """Off-policy Q-learning for discrete actions. `target` is the delayed copy of `policy.network`."""

    stored_keys = keys("target", "behaviour")
    takes_masks = True
    takes_lost_lives = True
    reads_next_masks = True
    config_class = RainbowConfig
    policy_class = QPolicy
    config: RainbowConfig
    policy: QPolicy
    actor: RainbowActor

    def __init__(self, config: RainbowConfig, setup: Setup) -> None:
        super().__init__(config, setup, "rainbow")
        outputs = self.policy.network.options * self.policy.network.atoms
        self.require_batch_memory(config.batch_size, 6 * outputs + 3 * sum(config.hidden_sizes + config.stream_sizes))
        alpha = config.priority_alpha if config.prioritized else 0.0
        self.replay = self.new_replay(1, config.buffer_size, setup.num_envs, alpha)
        self.actor = RainbowActor(self.policy, setup)
        self.target = copy.deepcopy(self.policy.network).requires_grad_(False)
        self.optimiser = AdamW(
            self.policy.parameters(), config.learning_rate, eps=config.adam_eps, weight_decay=config.weight_decay
        )
        self.descend = Descent(self, "optimiser", self.trained_parameters, config.learning_rate, setup.ranks)
        self.minimise = setup.function(self._step, "The update")
        self.behaviour = BehaviourLog(self.policy.network.options, setup.num_envs)
        self.metric_names = (*UPDATE_METRICS, *self._schedules(), *self.behaviour.names)

    def start_from(self, policy: PolicyModule) -> None:
        """Its network acts from the first step, also while `learning_starts` holds the updates back."""
        self.policy.load_state_dict(policy.state_dict())
        self.target.load_state_dict(self.policy.network.state_dict())
        self.actor.is_warming_up = False

    # Storing

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They are replayed like the agent's own steps, until the memory overwrites them."""
        stored = []
        for episode in demonstrations:
            options = self.policy.options_of(episode.actions)[:, None]
            stored.append(dataclasses.replace(episode, actions=options, rewards=self._clipped(episode.rewards)))
        self.preload(stored)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.clip(-1, 1) if self.config.clip_rewards else rewards

    def store(self, transition: Transition, decision: Decision) -> None:
        """Adds a step to the replay memory."""
        clipped = self._clipped(transition.reward)
        shaped = self.parts.rewards(transition, clipped - decision.notes["penalties"])
        self.survey_step(transition, shaped, clipped)
        self.add_step(transition, decision, shaped)
        self.behaviour.add(transition, decision.notes["stored"], clipped, shaped)

    def abandon(self, env: int, observations: Observations) -> None:
        """See `Agent`."""
        super().abandon(env, observations)
        self.behaviour.forget(env)

    # Learning

    @property
    def has_enough_to_learn(self) -> bool:
        """A greedy policy that has learned from no reward explores far less than a random one."""
        has_waited = self.survey.paid_count >= self.config.warm_up_rewards or self.progress >= LONGEST_WARM_UP
        return has_waited and super().has_enough_to_learn

    def start_learning(self) -> None:
        """Even logits stand for the middle of the support. Where that is a loss, untried actions would look bad for
        good, so a derived support starts at a return of 0, as a plain DQN does.
        """
        super().start_learning()
        config = self.config
        support = self.policy.support
        is_derived = config.distributional and config.v_min is None and config.v_max is None
        if self.setup.inherits or not (is_derived and support.mean() < 0):
            return
        for *_, last in self.logit_layers():
            # With dueling that is the value stream's, as the advantages' mean is taken away.
            if last.bias is not None:
                last.bias.data.view(-1, len(support)).add_(logits_of_no_return(support))

    def critics(self) -> tuple[nn.Module, ...]:
        """See `QLearningAgent`."""
        return self.policy.network, self.target

    def q_values(self, outputs: Tensor) -> Tensor:
        """[batch, options], from a network's outputs."""
        return expected_values(outputs, self.policy.support)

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

    def _batch(self, inputs: Tensors) -> RainbowBatch:
        policy, network = self.policy, self.policy.network
        # Each of the three passes has noise of its own.
        noise = inputs["noise"].unbind() if "noise" in inputs else (None, None, None)
        observation, next_observation = (policy.prepare(under(end, inputs)) for end in ("now", "next"))
        allowed = policy.allowed(next_observation)
        with torch.no_grad():
            target_outputs = self.target(next_observation, noise[2])
            choosing = network(next_observation, noise[1]) if self.config.double else target_outputs
            followed, cost = next_policy(self.q_values(choosing), inputs.get("prior"), inputs.get("beta"), allowed)
        with training(policy):  # dropout and spectral norms act only in the pass that is trained
            outputs = network(observation, noise[0])
        return RainbowBatch(
            observation=observation,
            action=inputs["actions"][:, 0].long(),
            returns=inputs["returns"] if cost is None else inputs["returns"] - inputs["discounts"] * cost,
            discounts=inputs["discounts"],
            next_observation=next_observation,
            weights=inputs["weights"],
            outputs=outputs,
            target_outputs=target_outputs,
            next_policy=followed,
        )

    def _step(self, inputs: Tensors) -> Tensors:
        batch = self._batch(inputs)
        with training(self.policy):
            loss = self.total(self.loss(batch), batch, ("td",))
        if batch.priorities is None and self.config.prioritized:
            raise InputError(
                "Prioritized replay needs the loss to set batch.priorities. Do so, or turn prioritized off."
            )
        norm = self.descend(loss, inputs["rate"], self.config.max_grad_norm)
        if self.config.tau:
            polyak_update(self.target, self.policy.network, self.config.tau)
        results = {
            "loss": loss,
            "gradient_norm": norm,
            "weight_mean": batch.weights.mean(),
            "weight_min": batch.weights.min(),
        }
        if (priorities := batch.priorities) is not None:
            results |= {"priorities": priorities, "priority_mean": priorities.mean(), "priority_max": priorities.max()}
        return batch.metrics | results | self.overshoot_of(batch.mean_targets)

    def learn(self) -> None:
        """See `ReplayAgent`."""
        config, actor = self.config, self.actor
        rows = self.draw_from(self.replay, config.batch_size, self._priority_beta())
        self.fit_pixels(rows.observations, self.target)
        inputs = prefixed("now", rows.observations) | prefixed("next", rows.next_observations)
        inputs |= {
            "actions": rows.actions,
            "returns": rows.returns,
            "discounts": rows.discounts,
            "weights": rows.weights,
        }
        inputs["rate"] = np.float32(config.learning_rate * self.rate_factor)
        if actor.noise_size:
            inputs["noise"] = draw_factors(self.generator, 3, actor.noise_size)
        if beta := actor.exploration.target_beta(self.progress):
            inputs |= {"prior": actor.exploration.prior, "beta": np.float64(beta)}
        results = dict(self.minimise(inputs))
        priorities = results.pop("priorities", None)
        self.log(results, "loss", "gradient_norm")
        if config.prioritized and priorities is not None:
            self.replay.reprioritise(rows.rows, priorities.astype(np.float64))

    def update(self) -> None:
        """Learns, and every `target_update_interval` steps copies the online network to the target."""
        super().update()
        if self.config.tau:
            return
        if self.learning_since is not None and self.steps % self.config.target_update_interval < self.setup.num_envs:
            self.target.load_state_dict(self.policy.network.state_dict())

    def _priority_beta(self) -> float:
        return ramp(self.config.priority_beta, 1.0, self.progress, 1.0) if self.config.prioritized else 0.0

    def _schedules(self) -> dict[str, float]:
        schedules = {"learning_rate": self.descend.rate_of(self.config.learning_rate * self.rate_factor)}
        schedules |= self.actor.exploration.schedule(self.progress)
        if self.config.prioritized:
            schedules["priority_beta"] = self._priority_beta()
        if self.config.distributional:
            schedules["v_min"], schedules["v_max"] = self.support_ends()
        return schedules

    def take_metrics(self) -> dict[str, float]:
        """See `Agent`."""
        return (
            super().take_metrics() | ({} if self.learning_since is None else self._schedules()) | self.behaviour.take()
        )
