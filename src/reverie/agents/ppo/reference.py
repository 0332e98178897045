"""PPO's acting and minibatch steps in plain PyTorch. This defines the result; `fast.py` mirrors it."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reverie.agents.ppo.loss import ppo_losses, standardise
from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.ppo.targets import Targets
from reverie.agents.protocol import Setup
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.maths.returns import linear_scan
from reverie.memory.rollout import Rollout, merge_steps
from reverie.nn.encoders import Tensors, to_tensors
from reverie.nn.flat import FlatAdam
from reverie.nn.graphs import prefixed, scalars, under


class Epoch(NamedTuple):
    """Everything that is drawn or scheduled for one pass over a rollout."""

    order: np.ndarray  # a permutation of the rows
    with_actor: np.ndarray  # [minibatches] bool
    crop_noise: np.ndarray | None  # [rows, images, 2]
    clip_range: float
    actor_rate: float
    critic_rate: float


class ReferencePath:
    scan = staticmethod(linear_scan)

    def __init__(self, policy: ActorCritic, optimiser: FlatAdam, rollout: Rollout, setup: Setup) -> None:
        self.policy, self.optimiser, self.rollout, self.config = policy, optimiser, rollout, policy.config
        self.device = policy.device
        self.old_policy: ActorCritic | None = None
        self.batch: Tensors = {}
        self.graphed, self.acting = setup.graphed(self._update), setup.graphed(self._act, is_update=False)

    @torch.no_grad()
    def _act(self, inputs: Tensors) -> Tensor:
        distribution, value = self.policy.evaluate(self.policy.prepare(under("now", inputs)))
        raw = distribution.sample(inputs["noise"])
        return torch.column_stack([distribution.log_prob(raw), value, raw, distribution.squash(raw)])

    def act(self, observations: Observations, t: int) -> np.ndarray:
        rollout = self.rollout
        for key, array in observations.items():
            rollout.observations[key][t] = array
        found = self.acting(prefixed("now", observations) | {"noise": rollout.noise[t]}).cpu().numpy()
        rollout.log_probs[t], rollout.values[t] = found[:, :2].T
        rollout.actions[t], actions = np.hsplit(found[:, 2:], 2)
        if not np.isfinite(rollout.log_probs[t]).all():
            raise diverged("the policy's output")
        return actions.copy()

    @torch.no_grad()
    def critic_outputs(self, observations: Observations) -> np.ndarray:
        return self.policy.critic_output(self.policy.prepare(to_tensors(observations, self.device))).cpu().numpy()

    def load(self, targets: Targets) -> None:
        """Takes the full rollout as the batch of the epochs that follow."""
        rollout = self.rollout
        arrays = rollout.observations | {"actions": rollout.actions, "log_probs": rollout.log_probs}
        arrays = {name: merge_steps(array) for name, array in arrays.items()}
        arrays |= {"advantages": targets.advantages, "values": targets.values, "targets": targets.targets}
        if self.batch and self.device.type != "cpu":  # a CUDA graph reads the same memory each time
            for name, array in arrays.items():
                self.batch[name].copy_(torch.from_numpy(array))
        else:
            self.batch = to_tensors(arrays, self.device)
        if self.config.crop_size and self.config.rescore_crops and self.policy.observation_layout.images:
            self.old_policy = self.old_policy or copy.deepcopy(self.policy)
            self.old_policy.load_state_dict(self.policy.state_dict())

    def compute_gradients(
        self, rows: Tensor, clip_range: float | Tensor, with_actor: bool, crop_noise: Tensor | None = None
    ) -> Tensor:
        """Leaves one minibatch's gradients in the optimiser, and returns its `Losses` as a row."""
        config, batch = self.config, {name: tensor[rows] for name, tensor in self.batch.items()}
        actions = batch["actions"]
        inputs = self.policy.prepare({key: batch[key] for key in self.rollout.observations}, crop_noise)
        old_log_prob = batch["log_probs"]
        if self.old_policy is not None:
            with torch.no_grad():
                old_log_prob = self.old_policy.distribution(inputs).log_prob(actions)
        advantage = batch["advantages"]
        if config.normalize_advantage and config.advantage_scope == "minibatch":
            advantage = standardise(advantage)
        distribution, value = self.policy.evaluate(inputs)
        losses = ppo_losses(
            log_prob=distribution.log_prob(actions),
            old_log_prob=old_log_prob,
            entropy=distribution.entropy(),
            advantage=advantage,
            value=value,
            old_value=batch["values"],
            target=batch["targets"],
            clip_range=clip_range,
            clip_range_vf=config.clip_range_vf,
        )
        loss = config.vf_coef * losses.value
        if with_actor:
            loss = loss + losses.policy - config.ent_coef * losses.entropy
        self.optimiser.gradients.zero_()
        loss.backward()
        return torch.stack(losses).detach()

    def _update(self, inputs: Tensors, with_actor: bool) -> Tensor:
        losses = self.compute_gradients(inputs["rows"], inputs["clip_range"], with_actor, inputs.get("crop_noise"))
        norm, actor_rate = self.optimiser.clip(self.config.max_grad_norm), inputs["actor_rate"]
        self.optimiser.step([actor_rate, actor_rate if with_actor else None, inputs["critic_rate"]])
        return torch.cat([losses, norm[None]])

    def train_epoch(self, epoch: Epoch) -> np.ndarray:
        """Returns a row for each minibatch: its `Losses`, then the gradient's norm."""
        schedules = scalars(clip_range=epoch.clip_range, actor_rate=epoch.actor_rate, critic_rate=epoch.critic_rate)
        stats, size = [], self.config.batch_size
        for index, with_actor in enumerate(epoch.with_actor.tolist()):
            rows = epoch.order[index * size : (index + 1) * size]
            crops = {} if epoch.crop_noise is None else {"crop_noise": epoch.crop_noise[rows]}
            stats.append(self.graphed(schedules | crops | {"rows": rows}, with_actor))
        return torch.stack(stats).cpu().numpy().astype(np.float64)
