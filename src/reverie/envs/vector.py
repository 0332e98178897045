"""What a runner needs of many environments: our own pool of them, or one that is already a batch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.errors import RunError
from reverie.core.generators import seeded_globals
from reverie.core.observations import ObservationLayout, Observations
from reverie.core.seeds import derive_seed
from reverie.core.state import State, StateMismatch
from reverie.core.transition import Transition
from reverie.envs.calls import MethodCall
from reverie.envs.checked import Misbehaviour
from reverie.envs.compiled.rng import episode_seed, stream_of
from reverie.envs.episode import Episode
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.envs.watchdog import Stall, Watchdog

if TYPE_CHECKING:
    from reverie.envs.compiled.native import Native


class EnvFault(RunError):
    """An environment misbehaved. Holds what is needed to replay the episode up to the fault."""

    def __init__(self, index: int, cause: str, episode: Episode, action_size: int) -> None:
        super().__init__(f"Environment {index} failed at step {episode.length} of its episode: {cause}.")
        self.index = index
        self.cause = cause
        self.episode = episode
        self.actions = episode.actions(action_size)
        self.calls: list[MethodCall] | None = []  # a curriculum's so far; None if the episode cannot be replayed
        self.is_of_hardware = False
        self.is_halt = False
        self.ended: list[Episode] = []  # those that a kernel's earlier steps had ended, and that nobody has counted


class EnvHang(EnvFault):
    """A call to an environment was ended by the step timeout, or by `signal` if that is not 0."""

    def __init__(self, stall: Stall, episode: Episode, action_size: int) -> None:
        super().__init__(stall.index, stall.cause, episode, action_size)
        self.signal = stall.signal
        self.timeout = stall.timeout


class VectorEnv(ABC):
    """Call `reset_all`. Then, for each step, call `step`, use its transition, and call `reset_finished`."""

    info: EnvInfo
    observation_layout: ObservationLayout
    action_layout: ActionLayout
    observations: Observations  # those to act on next
    native: "Native | None" = None  # what a kernel steps them through, if they are compiled

    def __init__(self, source: EnvSource, count: int, watchdog: Watchdog, *, seed: int, first: int) -> None:
        """`first` is the number of its first environment among those of all ranks."""
        self.source = source
        self.count = count
        self.watchdog = watchdog
        self.first = first
        self.finished: list[int] = []  # the environments whose episodes ended at the last step
        self.calls: list[MethodCall] = []  # every one that `call` has made
        self.info_sums = {key: [0.0, 0] for key in source.logged_keys}  # each key's total, and its count
        self.survive: Callable[[EnvFault], bool] = lambda fault: False  # whether a pool is to go on after that one
        self._seed = seed
        self._action_size = 1  # until the spaces are known
        self._episodes_begun = [0] * count
        self._generators = contextlib.ExitStack()

    @property
    def is_hardware(self) -> bool:
        """Whether the user or the environment says that it is a real machine."""
        return self.source.is_hardware or self.info.is_hardware

    @abstractmethod
    def reset_all(self, seeds: Sequence[int] | None = None) -> None:
        """Starts an episode in every environment, or with `seeds` in at least the first so many."""

    @abstractmethod
    def step(self, actions: np.ndarray, only: Iterable[int] | None = None) -> Transition:
        """Steps every environment, or at least `only` some; the other rows of the result then mean nothing."""

    @abstractmethod
    def episode(self, index: int) -> Episode:
        """That environment's open episode, or until `reset_finished` the one that has just ended."""

    @abstractmethod
    def reset_finished(self) -> None:
        """Sees to it that each of the `finished` environments starts a new episode."""

    @abstractmethod
    def call(self, call: MethodCall) -> list[Any]:
        """Calls a method of the environments, and returns their answers. A restore makes the call again."""

    @abstractmethod
    def mask_convention(self) -> str:
        """Where the environment offers an action mask, as far as is known, or nothing."""

    @abstractmethod
    def get_state(self) -> State:
        """What `restore` needs to bring every environment back to this point."""

    @abstractmethod
    def state_before_hang(self, index: int) -> State:
        """The state after the last whole step, when that environment hung. No environment is called."""

    def state_at(self, observations: Observations) -> State:
        """For a run whose episodes are never brought back, and which last saw these. No environment is called."""
        return self.get_state()

    @abstractmethod
    def restore(
        self, state: State, *, replay: bool, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[int]:
        """Restores a saved state, and returns the indices of the environments that could not be brought back.

        Those hold their saved observation until `reset_lost`. `on_progress` is given counts of steps.
        """

    @abstractmethod
    def reset_lost(self) -> None:
        """Starts an episode wherever there is none: before the first step, and after `restore`."""

    @abstractmethod
    def close(self) -> None:
        """Closes the environments."""

    @abstractmethod
    def info_keys(self) -> list[str]:
        """The keys under which the latest info has numbers. A pool's first environment must be in this process."""

    @abstractmethod
    def own_methods(self) -> list[str]:
        """Those that `call` could call, as far as they can be seen from this process."""

    def can_sense(self) -> bool:
        """Whether its first environment can give a fresh observation without a step."""
        return False

    def sense(self, *, is_between_steps: bool = False) -> None:
        """Makes that the observation to act on, and the one that the latest step reached."""
        raise NotImplementedError

    def count_fault(self, problem: str) -> None:
        """For trouble between two steps of its first environment. Raises it as a fault, unless that is survived."""
        if not self.survive(fault := self._fault(0, Misbehaviour(problem))):
            raise fault

    def describe(self) -> list[str]:
        """What there is to say of how it runs."""
        return []

    def constants(self) -> list[dict[str, str]]:
        """For each of the first few environments, a digest of the numeric attributes that no call has changed."""
        return [{}]

    def diverged_variables(self) -> list[str]:
        """The variables of the environment's code that have one value here and another in a worker."""
        return []

    def cautions(self) -> list[str]:
        """What has come to light, since the last call, that the user should know."""
        return []

    def before_callback(self) -> None:  # noqa: B027
        """Tells it that the user's code is about to run, and may change an environment's variables."""

    def _next_seed(self, index: int) -> int:
        if self.info.is_compilable:  # as its compiled loop does
            return episode_seed(stream_of(self._seed, self.first + index), self._episodes_begun[index])
        return derive_seed(self._seed, "episode", self.first + index, self._episodes_begun[index])

    def _require_fit(self, state: State, own_key: str) -> None:
        if own_key not in state:
            raise StateMismatch("only one of the environment and the one that was saved is a batch")
        then = {key: array.shape for key, array in state["observations"].items()}
        now = {key: (self.count, *shape) for key, (shape, _) in self.observation_layout.arrays.items()}
        if then != now:
            raise StateMismatch(f"observations were saved as {then}, but are now {now}")

    @contextlib.contextmanager
    def _watching(self, index: int, doing: str) -> Iterator[None]:
        """Watches one call to an environment, and reports its trouble as an `EnvFault`."""
        try:
            with self.watchdog.watching(index, doing):
                yield
        except (Misbehaviour, Stall) as error:
            raise self._fault(index, error) from error

    def _fault(self, index: int, error: Misbehaviour | Stall) -> EnvFault:
        stall = error if isinstance(error, Stall) else self.watchdog.stall()
        self.watchdog.index = None
        episode = self.episode(index)
        size = self._action_size
        fault = EnvHang(stall, episode, size) if stall else EnvFault(index, str(error), episode, size)
        fault.__cause__ = error
        fault.calls = self.calls
        fault.is_halt = getattr(error, "is_halt", False)
        fault.is_of_hardware = hasattr(self, "info") and self.is_hardware
        return fault

    def __enter__(self) -> Self:
        """Within the block the global generators are seeded too, for an environment that draws only now and then."""
        self._generators.enter_context(seeded_globals(derive_seed(self._seed, "globals", self.first)))
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
