"""A limit on the change follows the pose's reading, so one bad reading would carry the command with it."""

import numpy as np

from reverie.agents.components.commands import UNLIMITED, Commands
from reverie.agents.policy import PolicyModule
from reverie.core.actions import ActionLayout
from reverie.core.conversion import scaling_of
from reverie.core.errors import RunError
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.spaces import path_name
from reverie.robot.units import require_known_start

MOST_CHANGES = 5
_NEXT_TO_NONE = 1e-4  # of the largest allowed change


class Jumped(RunError):
    """A command lies far from the one before, and has not been sent."""


class JumpGuard:
    """For one machine. Call `check` before each command is sent, and `record` after it."""

    def __init__(self, policy: PolicyModule, observations: ObservationLayout, actions: ActionLayout) -> None:
        """The layouts are the machine's, whose bounds and names need not be the policy's."""
        self._policy = policy
        self._observations = observations
        self._actions = actions
        self._scale = scaling_of(actions)[1]
        self._has_started = False
        self._allowed: np.ndarray | None = None
        self._before: tuple[np.ndarray, np.ndarray] | None = None

    def restart(self) -> None:
        """The next command is an episode's first."""
        self._before = None

    def record(self, chosen: np.ndarray, executed: np.ndarray) -> None:
        """After a correction, the machine may be anywhere on its way from the one to the other."""
        if self._policy.commands.is_limited and self._policy.commands.uses_pose:
            ends = self._actions.clipped(chosen[0]), self._actions.clipped(executed[0])
            self._before = np.minimum(*ends), np.maximum(*ends)

    def check(self, rows: np.ndarray, observations: Observations) -> None:
        """Raises `Jumped` if the command that follows from these observations must not be sent."""
        if not self._has_started:
            require_known_start(self._policy, self._observations, self._actions, observations)
            self._has_started = True
        if self._before is None:
            return
        command = self._actions.clipped(rows[0])
        jump = np.abs(command - command.clip(*self._before)) * self._scale
        # Limits only widen, and to read them may mean a wait for the device.
        if self._allowed is not None and (jump <= MOST_CHANGES * self._allowed).all():
            return
        self._allowed = _allowed_change(self._policy.commands, self._policy.action_layout)
        for column in np.flatnonzero(jump > MOST_CHANGES * self._allowed):
            place = int(self._policy.commands.pose_column[column]) + self._observations.vector_size
            part = next(part for part in self._observations.vectors if part.span.start <= place < part.span.stop)
            raise Jumped(
                f"{path_name('observation', part.path)}[{place - part.span.start}] reads "
                f"{observations[VECTOR][0, place]:.5g}, which puts the command {jump[column]:.3g} from the one before, "
                f"over {MOST_CHANGES} times the allowed change of {self._allowed[column]:.3g}. It was not sent. "
                "Check that sensor, or if the machine does move so fast, raise max_change."
            )


def _allowed_change(commands: Commands, actions: ActionLayout) -> np.ndarray:
    """In the user's units. A joint that may not move takes the largest of the others, as its reading still jitters."""
    now = commands.arrays()
    is_limited = now["max_change"] < UNLIMITED / 2
    change = now["max_change"] * scaling_of(actions)[1]
    largest = change.max(where=is_limited, initial=0) or np.inf
    return np.where(is_limited & now["has_pose"], np.where(change > _NEXT_TO_NONE * largest, change, largest), np.inf)
