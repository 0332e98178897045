"""A policy's greedy commands from the tape, for environments that are so quick that the policy would take the time."""

import numpy as np
import torch

from reverie.agents.policy import PolicyModule
from reverie.compiler.array_function import ArrayFunction
from reverie.compiler.function import TAPE
from reverie.envs.vector import VectorEnv
from reverie.inference.players import PolicyPlayer
from reverie.nn.encoders import Tensors


class GreedyTape:
    """Keep it from one evaluation to the next, so that the policy is traced once."""

    def __init__(self, policy: PolicyModule) -> None:
        self.policy = policy
        # What keeps it off the tape keeps acting off too, and that has been said.
        self.function = ArrayFunction(self._command, "Evaluating", TAPE, lambda _: None, policy.device)

    @torch.no_grad()
    def _command(self, inputs: Tensors) -> Tensors:
        return {"command": self.policy.command(inputs)}

    def suits(self, pool: VectorEnv) -> bool:
        """Whether the environments are compiled, and the policy acts step by step on the CPU."""
        has_no_plan = type(self.policy).decide is PolicyModule.decide
        return pool.native is not None and self.policy.device.type == "cpu" and has_no_plan


class TapePlayer(PolicyPlayer):
    """A greedy `PolicyPlayer`."""

    def __init__(self, tape: GreedyTape, pool: VectorEnv) -> None:
        super().__init__(tape.policy, pool, None)
        self._function = tape.function

    def act(self) -> np.ndarray:
        """Within the policy's own bounds, in the pool's units."""
        rows = self._function(self.memory.push(self.pool.observations))["command"]
        return self.conversion.apply(self.layout.clipped(rows))
