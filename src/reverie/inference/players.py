"""What chooses the actions in an evaluation: a trained policy, or a function of the user's own."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from reverie.agents.components.carried import CarriedState
from reverie.agents.policy import PolicyModule
from reverie.core.actions import BadAction
from reverie.core.conversion import Conversion
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.envs.checked import CheckedEnv
from reverie.envs.vector import VectorEnv


class Player(Protocol):
    """Acts in every environment of one pool."""

    def restart(self) -> None:
        """Every environment has begun an episode."""

    def act(self) -> np.ndarray:
        """The action rows for the pool's present observations."""

    def record(self, executed: np.ndarray) -> None:
        """These rows were executed."""


class PolicyPlayer:
    """Samples with `generator`, and without one is greedy."""

    def __init__(self, policy: PolicyModule, pool: VectorEnv, generator: np.random.Generator | None) -> None:
        self.policy = policy
        self.pool = pool
        self.generator = generator
        self.memory = CarriedState(policy, pool.count)
        self.layout = policy.commands.layout_for(policy.action_layout)
        self.conversion = Conversion.between(policy.action_layout, pool.action_layout)

    def restart(self) -> None:
        """Clears the carried state."""
        self.memory.restart(slice(None))

    def act(self) -> np.ndarray:
        """Within the policy's own bounds, in the pool's units."""
        with torch.inference_mode():
            self.memory.push(self.pool.observations)
            rows = self.memory.command(self.generator)
        return self.conversion.apply(self.layout.clipped(rows))

    def record(self, executed: np.ndarray) -> None:
        """Moves the carried state on."""
        self.memory.record(self.conversion.undo(executed))


def takes_mask(function: Callable[..., Any]) -> bool:
    """Whether a user's function has a parameter called `action_mask`."""
    try:
        return MASK in inspect.signature(function).parameters
    except ValueError:  # a built-in one may have no signature
        return False


class FunctionPlayer:
    """Gives a function the raw observations of one environment, and calls its `reset` method if it has one."""

    def __init__(self, function: Callable[..., Any], pool: VectorEnv) -> None:
        env = getattr(pool, "envs", [None])[0]
        if not isinstance(env, CheckedEnv):
            raise InputError(f"A function is given one observation at a time, but {pool.source.name} is a batch.")
        self.function = function
        self.takes_mask = takes_mask(function)
        self.env = env
        self.pool = pool

    def restart(self) -> None:
        """Calls the function's `reset`, if it has one."""
        getattr(self.function, "reset", lambda: None)()

    def act(self) -> np.ndarray:
        """Refuses an action that the environment would not take."""
        layout = self.pool.observation_layout.mask
        mask = {MASK: layout.flat(self.pool.observations[MASK][0])} if layout else {}
        action = self.function(self.env.observation, **(mask if self.takes_mask else {}))
        try:
            row = self.pool.action_layout.encode_one(action)
        except BadAction as error:
            raise InputError(f"The function's action {error}.") from error
        if layout and layout.forbids(self.pool.observations[MASK], row)[0]:
            raise InputError(f"The function's action, {action!r:.60}, is one that the mask forbids.")
        return row

    def record(self, executed: np.ndarray) -> None:
        """A function keeps its own memory."""
