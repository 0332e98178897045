"""What an agent's components have in common: the events that they are told of."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from reverie.core.demonstration import Demonstration
from reverie.core.observations import Observations
from reverie.core.state import Stateful
from reverie.core.transition import Transition
from reverie.maths.bound import Call

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm
    from reverie.agents.components.rewards import RewardModel

_NOT_YET: Any = None


@dataclass(slots=True)
class Step:
    """One step of every environment, as an agent stores it. The next step may reuse the arrays."""

    inputs: Observations  # what the policy saw, earlier frames included
    command: np.ndarray  # the action rows that the environments get
    action: np.ndarray  # the same, as the policy's own actions
    notes: dict[str, np.ndarray]  # whatever else `choose` gave
    is_random: bool = False  # it is of the warm-up, so `choose` was not asked
    # Once the step has been taken:
    transition: Transition = _NOT_YET
    memory: Observations = _NOT_YET  # the carried state that it left, before any episode restarted
    reward: np.ndarray = _NOT_YET  # the one to learn from
    task_reward: np.ndarray = _NOT_YET  # the same, without any bonus or penalty


class Component(Stateful):
    """Make one in an agent's `__init__`, and keep it as an attribute. The agent then tells it of each event."""

    transient: ClassVar[tuple[str, ...]] = ("agent",)
    metric_names: tuple[str, ...] = ()
    needs_demo_rewards = False  # else demonstrations without rewards would reach it with zeros
    reads_next_masks = False  # it keeps the mask of a transition's next observation
    has_rollouts = False  # it has the reward models see each whole rollout

    def __init__(self, agent: "Algorithm") -> None:
        self.agent: Any = agent
        agent.components.append(self)

    def reward_models(self) -> dict[str, "RewardModel"]:
        """Those that it brings, by name."""
        return {}

    def finish_building(self) -> None:
        """The agent's `__init__` has returned."""

    def warm_up(self) -> None:
        """Compiles or loads its kernels, so that no step waits for them."""

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Comes before the first step of a new run. The actions are the policy's own."""

    def make_room_for(self, correction: Demonstration) -> bool:
        """A stretch of corrected steps has joined the demonstrations. True if it has rescaled the policy's actions."""
        return False

    @property
    def needs_pretraining(self) -> bool:
        """Whether `pretrain` should be called before the first step."""
        return False

    @property
    def pretraining_epochs(self) -> int:
        """How many calls of `pretrain` it needs in all."""
        return 0

    def settings_for_updates(self, updates: int) -> dict[str, Any]:
        """The settings with which its pretraining comes to about so many updates."""
        return {}

    def pretrain(self) -> dict[str, float]:
        """One epoch of learning from the demonstrations alone. Returns its diagnostics."""
        raise NotImplementedError

    def _steer(self, step: Step, observations: Observations) -> None:
        """Comes between `choose` and the environments, and may call `agent.acting.replace`. Never on a machine.

        The component that was made first has the last word.
        """

    def _take_aid(self, env: int) -> bool:
        """Whether the episode that has just ended there was its work, and so says nothing of the policy."""
        return False

    def store(self, step: Step) -> None:
        """Takes in one step of every environment."""

    def begin_stretch(self) -> int:
        """How many steps of every environment may be taken before it is told of them, which may be none."""
        return sys.maxsize

    def store_stretch(self, steps: Step) -> None:
        """As `store` for each of several steps, whose arrays are [steps, envs, ...]. No row is idle, lost or corrected.

        Steps are taken singly, unless each class that defines `store` defines this too.
        """
        raise NotImplementedError

    def _calls_to_store(self, step: Step) -> list[Call]:
        """The part of `store` that the next update needs, for a kernel to run on these fixed arrays."""
        return []

    def abandon(self, env: int, observations: Observations) -> None:
        """That environment's episode is cut short at its row of `observations`."""

    def start_learning(self) -> None:
        """The warm-up is over, and the first update is about to come."""

    def after_update(self) -> None:
        """The agent's `learn` has returned."""

    def take_metrics(self) -> dict[str, float]:
        """Its columns of the next row of the log."""
        return {}


class Clock(Component):
    """The component that says when its agent learns. An agent without one learns after every step."""

    def take_due_updates(self, most: int | None) -> int:
        """How many updates are to be made now. Of those that can wait, that is at most `most`."""
        raise NotImplementedError

    @property
    def owed_updates(self) -> int:
        """Those that are waiting."""
        return 0

    @property
    def progress(self) -> float:
        """The share of the run that the next update's schedules go by."""
        raise NotImplementedError
