"""What a policy carries from step to step of each environment's episode: a frame stack, or STORM's context."""

from collections.abc import Callable

import numpy as np
import torch

from reverie.agents.policy import PolicyModule
from reverie.backends.backend import Backend
from reverie.backends.inputs import Inputs, Outputs, as_tensors, prefixed, under
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.nn.encoders import Tensors


class CarriedState(Stateful):
    """Call `push` with a step's observations, then `record` with the actions that were taken."""

    stored_keys = keys(tensors="arrays")

    def __init__(self, policy: PolicyModule, count: int, backend: Backend | None = None) -> None:
        self.policy = policy
        self.arrays = {name: tensor.cpu().numpy() for name, tensor in policy.blank_memory(count).items()}
        self.inputs: Observations = {}
        backend = backend if self.arrays and policy.device.type == "cpu" else None
        self._recall = self._runner(self._recalled, backend, "Recalling earlier steps")
        self._remember = self._runner(self._remembered, backend, "Remembering a step")

    def _runner(
        self, function: Callable[[Tensors], Tensors], backend: Backend | None, label: str
    ) -> Callable[[Inputs], Outputs]:
        def eagerly(inputs: Inputs) -> Outputs:
            outputs = function(as_tensors(inputs, self.policy.device))
            return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

        return backend.function(function, label) if backend else eagerly

    @torch.no_grad()
    def _recalled(self, inputs: Tensors) -> Tensors:
        return self.policy.recall(under("now", inputs), under("memory", inputs))

    @torch.no_grad()
    def _remembered(self, inputs: Tensors) -> Tensors:
        return self.policy.remember(under("inputs", inputs), inputs["actions"])

    def peek(self, observations: Observations) -> Observations:
        """The policy's inputs, if these observations came next."""
        if not self.arrays:
            return observations
        inputs = self._recall(prefixed("now", observations) | prefixed("memory", self.arrays))
        return {name: array.copy() for name, array in inputs.items()}

    def push(self, observations: Observations) -> Observations:
        """The policy's inputs for this step."""
        self.inputs = self.peek(observations)
        return self.inputs

    def record(self, actions: np.ndarray) -> None:
        """Moves on past the step that was pushed."""
        if self.arrays:
            for name, array in self._remember(prefixed("inputs", self.inputs) | {"actions": actions}).items():
                self.arrays[name][...] = array

    def restart(self, which: np.ndarray | int) -> None:
        """The next observation of these environments begins an episode."""
        if self.arrays:
            self.arrays["length"][which] = 0
