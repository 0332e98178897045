"""What a policy remembers of each environment's episode, kept between its steps."""

import numpy as np
import torch

from reverie.agents.protocol import PolicyModule
from reverie.core.observations import Observations
from reverie.core.state import Stateful
from reverie.nn.encoders import Tensors, to_tensors


class PolicyMemory(Stateful):
    """Call `push` with a step's observations, then `record` with the actions that were taken."""

    transient = ("policy", "device", "inputs")

    def __init__(self, policy: PolicyModule, count: int) -> None:
        self.policy, self.device = policy, policy.device
        self.tensors = policy.blank_memory(count)
        self.inputs: Tensors = {}

    def push(self, observations: Observations) -> Tensors:
        self.inputs = self.policy.recall(to_tensors(observations, self.device), self.tensors)
        return self.inputs

    def record(self, actions: np.ndarray) -> None:
        if self.tensors:
            self.tensors = self.policy.remember(self.inputs, torch.from_numpy(actions).to(self.device))

    def restart(self, which: np.ndarray | int) -> None:
        """The next observation of these environments begins an episode."""
        if self.tensors:
            kept = np.ones(len(self.tensors["length"]), np.int64)
            kept[which] = 0
            self.tensors["length"] = self.tensors["length"] * torch.from_numpy(kept).to(self.device)
