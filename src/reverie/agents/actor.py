"""Acting, apart from learning. An actor reads the policy's weights, and touches nothing else that learning has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from reverie.agents.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.compiler.array_function import ArrayFunction
from reverie.core.observations import Observations
from reverie.core.state import Stateful, keys
from reverie.core.transition import Transition
from reverie.nn.encoders import Tensors


@dataclass(slots=True)
class Decision:
    """What an actor did in one step of every environment. Its next step may reuse the arrays."""

    inputs: Observations  # what the policy saw, earlier frames included
    action: np.ndarray  # the rows to execute
    notes: dict[str, np.ndarray]  # whatever else its agent stores, such as log-probabilities
    memory: Observations | None = None  # the carried state that the step left, before any episode restarted


class Actor(Stateful, ABC):
    """Call `act`, then `observe`. Each decision, with its transition, goes to the agent's `store`.

    One that acts on another thread needs a copy of the policy, so that no update changes it in mid-step.
    """

    stored_keys = keys("carried", "generator", "steps", "is_warming_up")

    def __init__(self, policy: PolicyModule, setup: Setup) -> None:
        self.policy = policy
        self.setup = setup
        self.carried = CarriedState(policy, setup.num_envs, setup.backend, keeps_tensors=setup.keeps_tensors)
        self.generator = setup.generator("acting")
        self.steps = 0
        self.is_warming_up = False  # an off-policy agent's actor moves at random until learning starts
        self.choose = setup.backend.function(self.step, "Acting", keeps_tensors=setup.keeps_tensors)
        self.choose.has_fixed_shapes = True  # a row for each environment

    @property
    def progress(self) -> float:
        """The share of the run that it has acted."""
        return self.steps / max(self.setup.total_steps, 1)

    def functions(self) -> list[ArrayFunction]:
        """All that it runs on the back end."""
        return [self.choose, *self.carried.functions]

    @abstractmethod
    def step(self, inputs: Tensors) -> dict[str, Tensor]:
        """The networks' part of `decide`, which `choose` runs on the back end."""

    @abstractmethod
    def decide(self, inputs: Observations) -> Decision:
        """From the policy's inputs, with exploration."""

    def act(self, observations: Observations) -> Decision:
        """For every environment."""
        return self.decide(self.carried.push(observations) if self.carried.arrays else observations)

    def override(self, decision: Decision, actions: np.ndarray) -> None:
        """Amends a decision, as these rows were executed instead."""
        decision.action = actions

    def observe(self, transition: Transition, decision: Decision) -> None:
        """Moves the carried state on."""
        self.steps += self.setup.num_envs - transition.uncounted
        if self.carried.arrays:
            decision.memory = self.carried.record(transition.action)
            if transition.idle is not None:
                self.carried.restart(transition.idle)
            if transition.any_ended:
                self.carried.restart(transition.restarts)
