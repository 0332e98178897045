"""SAC's acting: a draw from the policy."""

import numpy as np
import torch

from reverie.agents.actor import Actor, Decision
from reverie.agents.sac.networks import SACPolicy, squashed_sample
from reverie.agents.setup import Setup
from reverie.backends.inputs import prefixed, under
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.nn.encoders import Tensors


class SACActor(Actor):
    """Uniform in the warm-up."""

    policy: SACPolicy

    def __init__(self, policy: SACPolicy, setup: Setup) -> None:
        super().__init__(policy, setup)
        self.is_warming_up = True

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`."""
        outputs = self.policy.actor(self.policy.features(under("now", inputs)))
        return {"stored": squashed_sample(outputs, inputs["noise"])[0]}

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`."""
        if self.is_warming_up:
            actions = self.setup.actions.random(self.generator, self.setup.num_envs)
        else:
            noise = self.generator.standard_normal((self.setup.num_envs, self.setup.actions.size), np.float32)
            actions = self.choose(prefixed("now", inputs) | {"noise": noise})["stored"]
            if not np.isfinite(actions).all():
                raise diverged("an action")
        return Decision(inputs, actions, {"stored": actions})

    def override(self, decision: Decision, actions: np.ndarray) -> None:
        """See `Actor`."""
        decision.action = actions
        decision.notes = {"stored": actions}
