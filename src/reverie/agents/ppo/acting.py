"""How PPO acts while it trains."""

import math

import numpy as np
import torch

from reverie.agents.actor import Actor, Decision
from reverie.agents.ppo.networks import ActorCritic
from reverie.agents.setup import Setup
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.core.state import keys
from reverie.nn.distributions import draw_noise
from reverie.nn.encoders import Tensors, to_tensors

# In nats beyond the entropy. The ratio of a still less likely action could overflow within one update.
_LARGEST_SURPRISE = 10.0
_NOISE_ROWS = 2048  # drawn at once, as a draw for each step would cost as much as acting does


class PPOActor(Actor):
    """Samples the policy, and notes each raw action, its log-probability and the critic's output."""

    stored_keys = keys("noise", "noise_used")
    policy: ActorCritic

    def __init__(self, policy: ActorCritic, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.noise = np.zeros((math.ceil(_NOISE_ROWS / setup.num_envs), setup.num_envs, setup.actions.size), np.float32)
        self.noise_used = len(self.noise)

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`."""
        noise = inputs.pop("noise")
        distribution, value = self.policy.evaluate(self.policy.prepare(inputs))
        raw = distribution.sample(noise)
        found = {"action": distribution.squash(raw), "raw": raw, "log_prob": distribution.log_prob(raw), "value": value}
        is_adaptive = self.policy.config.lr_schedule == "adaptive"
        return found | ({"distribution": distribution.parameters()} if is_adaptive else {})

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`."""
        if self.noise_used == len(self.noise):
            self.noise[:] = draw_noise(self.generator, self.setup.actions, *self.noise.shape[:2])
            self.noise_used = 0
        found = self.choose({**inputs, "noise": self.noise[self.noise_used]})
        self.noise_used += 1
        # On a device this would be one more wait. There, the next observation's check or the update's notices.
        if not (self.setup.keeps_tensors or math.isfinite(sum(found["log_prob"].tolist()))):
            raise diverged("the policy's output")
        return Decision(inputs, found["action"], found)

    @torch.no_grad()
    def override(self, decision: Decision, actions: np.ndarray) -> None:
        """Learned from as if the policy had drawn them. One that it all but rules out trains only the critic."""
        policy = self.policy
        distribution = policy.distribution(policy.prepare(to_tensors(decision.inputs, policy.device)))
        raw = distribution.unsquash(torch.from_numpy(actions).to(policy.device))
        log_prob = distribution.log_prob(raw).maximum(-distribution.entropy() - _LARGEST_SURPRISE)
        decision.action = actions
        decision.notes = decision.notes | {"raw": raw.cpu().numpy(), "log_prob": log_prob.cpu().numpy()}
