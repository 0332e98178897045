"""A batched environment as a `VectorEnv`. Its way of ending and restarting episodes is interpreted here alone."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from reverie.core.arrays import copy_of, to_host
from reverie.core.codec import Codec, HostCodec
from reverie.core.errors import InputError
from reverie.core.masks import MASK, BadMask
from reverie.core.observations import BadObservation, Observations, part_at
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.envs import masks
from reverie.envs.batched import columns
from reverie.envs.batched.simulator import Simulator
from reverie.envs.calls import MethodCall, own_methods
from reverie.envs.checked import Misbehaviour
from reverie.envs.episode import Episode
from reverie.envs.info import CORRECTION, IS_CORRECTED
from reverie.envs.vector import EnvFault, VectorEnv
from reverie.envs.watchdog import Stall, Supervision, Watchdog

_RESTARTS = {
    AutoresetMode.NEXT_STEP: "at the next step",
    AutoresetMode.SAME_STEP: "in the step that ends them",
    AutoresetMode.DISABLED: "by a reset of their rows",
}
_NO_FINAL_OBSERVATION = (
    "The environment resets a row without giving its final observation. At a time-out, PPO bootstraps from the "
    "observation before it, and the other agents leave that step out. To give it, set info['final_obs']; Isaac Lab "
    "does with compute_final_obs, and mjlab needs auto_reset off."
)
_NO_FINAL_MASK = (
    "The environment resets a row before its last action mask can be read. Agents that learn from replay leave the "
    "step of each time-out out. To keep it, put the mask in the observation or the info."
)
_NO_CORRECTIONS = (
    "The environment's info speaks of an operator's corrections, but those of a batch are not read, so the agent "
    "learns from its own actions. Give a single environment."
)


class BatchedEnv(VectorEnv):
    """Whatever it hands out is a copy, as a simulator may overwrite its own buffers. A restore starts new episodes."""

    def __init__(
        self,
        simulator: Simulator,
        supervision: Supervision,
        *,
        seed: int,
        before_exit: Callable[[Stall], None] | None = None,
    ) -> None:
        count = simulator.info.count
        watchdog = Watchdog(supervision, before_exit)
        super().__init__(simulator.source, count, watchdog, seed=seed, first=supervision.first)
        self.simulator = simulator
        self.info = simulator.info
        self.observation_layout = simulator.observation_layout
        self.action_layout = simulator.action_layout
        self.codec: Codec = HostCodec(self.observation_layout, self.action_layout)
        self.has_idle_rows = simulator.mode is AutoresetMode.NEXT_STEP
        self.counts_idle_rows = False  # as steps. Ranks must, or they would fall out of step with each other
        self.observations = {}
        self.latest_info: dict[str, Any] = {}
        self._returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self._successes = np.full(count, np.nan)  # until the episode reports one
        self._final_successes = np.full(count, np.nan)  # its latest report
        self._idle: np.ndarray | None = None  # the rows that the next step only resets
        self._is_running = False
        self._cautions: dict[str, bool] = {}  # with whether each has been handed out

    def reset_all(self, seeds: Sequence[int] | None = None) -> None:
        """See `VectorEnv`."""
        with self._watching(0, "reset()"):
            raw, self.latest_info = self.simulator.reset(seeds or [self._take_seed(row) for row in range(self.count)])
            if self.source.action_mask and not self.mask_convention():
                raise masks.no_mask(self.source.name)
            self.observations = self._read(raw, self.latest_info)
        self._start_episodes(np.arange(self.count))
        self._idle = None
        self._is_running = True

    def reset_lost(self) -> None:
        """See `VectorEnv`."""
        if self._is_running:
            return
        if self.calls:  # a method may need episodes to act on
            self.reset_all()
            for call in self.calls:
                with self._watching(0, f"{call.name}()"):
                    self.simulator.call(call)
        self.reset_all()

    def _take_seed(self, row: int) -> int:
        seed = self._next_seed(row)
        self._episodes_begun[row] += 1
        return seed

    def _start_episodes(self, rows: np.ndarray) -> None:
        self._returns[rows] = 0
        self._lengths[rows] = 0
        self._successes[rows] = np.nan
        self._final_successes[rows] = np.nan
        self.finished = []

    def step(self, actions: np.ndarray, only: Iterable[int] | None = None) -> Transition:
        """See `VectorEnv`."""
        idle = self._idle
        self._lengths += 1 if idle is None else ~idle
        with self._watching(0, "step()"):
            raw, *outcome, info = self.simulator.step(self.codec.actions(actions))
            reward = columns.rewards_of(outcome[0], self.count)
            terminated = columns.flags_of("terminated", outcome[1], self.count)
            truncated = columns.flags_of("truncated", outcome[2], self.count) & ~terminated
            if idle is not None:
                reward[idle] = terminated[idle] = truncated[idle] = 0
            ended = terminated | truncated
            is_rewarded = terminated & (reward > 0)  # running out of time is no success, even where it terminates
            if self.simulator.has_finite_horizon:
                terminated = ended
                truncated = np.zeros_like(ended)
            has_reset = self.simulator.mode is AutoresetMode.SAME_STEP
            reached = self._read(raw, info, is_final=False if has_reset else ended)
            transition = Transition(self.observations, actions, reward, reached, terminated, truncated, idle=idle)
            self.finished = np.flatnonzero(ended).tolist()
            if self.finished and has_reset:
                self._recover_final_observations(transition, info)
        transition.any_ended = bool(self.finished)
        transition.uncounted = 0 if idle is None or self.counts_idle_rows else int(np.count_nonzero(idle))
        self.observations = reached
        self.latest_info = info
        self._idle = ended if self.finished and self.has_idle_rows else None
        self._count(transition, info, ended, is_rewarded)
        return transition

    def _read(
        self, raw: Any, info: dict[str, Any], rows: np.ndarray | None = None, is_final: np.ndarray | bool = False
    ) -> Observations:
        """The observations of all rows or of some, with their masks."""
        count = self.count if rows is None else len(rows)
        with _blaming(rows):
            observations = self.codec.observations(raw if rows is None else columns.some_rows(raw, rows), count)
            if layout := self.observation_layout.mask:
                given = self._given_masks(raw, info)
                given = given if rows is None else columns.some_rows(given, rows)
                observations[MASK] = self.codec.adopt(layout.read_batch(given, count, is_final))
        return observations

    def _given_masks(self, raw: Any, info: dict[str, Any]) -> Any:
        convention = self.mask_convention()
        if convention == masks.IN_OBSERVATION:
            return part_at(raw, (MASK,))
        if self.simulator.ask_for_masks:
            return self.simulator.guarded(masks.METHOD, self.simulator.ask_for_masks)
        if MASK not in info:
            raise Misbehaviour(f"{masks.IN_INFO} is missing")
        return info[MASK]

    def _recover_final_observations(self, transition: Transition, info: dict[str, Any]) -> None:
        """The rows that ended show their next episode's first observation, which must never be bootstrapped from."""
        layout = self.observation_layout
        rows = np.array(self.finished)
        with _blaming(rows):
            raw = columns.final_observations(info, layout.space, rows, self.count)
            if raw is None:
                final = {key: array[rows] for key, array in transition.observation.items()}
                problem = _NO_FINAL_OBSERVATION
            else:
                final = self.codec.observations(raw, len(rows))
                problem = ""
            if layout.mask and raw is not None:
                given = self._final_masks(raw, info, rows)
                problem = _NO_FINAL_MASK if given is None else ""
                given = np.ones((len(rows), layout.mask.size), bool) if given is None else given
                final[MASK] = self.codec.adopt(layout.mask.read_batch(given, len(rows), True))
        transition.next_observation = {key: copy_of(array) for key, array in transition.next_observation.items()}
        for key, array in final.items():
            transition.next_observation[key][rows] = array
        if problem and transition.truncated.any():
            transition.lost = transition.truncated
            self._cautions.setdefault(problem, False)

    def _final_masks(self, raw: Any, info: dict[str, Any], rows: np.ndarray) -> Any:
        convention = self.mask_convention()
        if convention == masks.IN_OBSERVATION:
            return part_at(raw, (MASK,))
        final_info = info.get(columns.FINAL_INFO)
        if convention == masks.IN_INFO and isinstance(final_info, dict) and MASK in final_info:
            return columns.some_rows(final_info[MASK], rows)
        return None

    def _count(self, transition: Transition, info: dict[str, Any], ended: np.ndarray, is_rewarded: np.ndarray) -> None:
        """Adds the step to the episodes' totals and to the logged sums."""
        self._returns += transition.reward
        is_step = True if transition.idle is None else ~transition.idle
        if info and (successes := columns.successes_in(info, ended)) is not None:
            np.fmax(self._successes, np.abs(np.sign(successes)), out=self._successes, where=is_step)
            np.copyto(self._final_successes, np.abs(successes), where=is_step & ~np.isnan(successes))
        if CORRECTION in info or IS_CORRECTED in info:
            self._cautions.setdefault(_NO_CORRECTIONS, False)
        for key in self.source.info_keys:
            values = columns.numbers_in(info, key, ended)
            if not np.isfinite(np.where(is_step, np.nan if values is None else values, 0)).all():
                raise InputError(f"The agent needs a finite number for every row in each step's info['{key}'].")
            transition.info[key] = np.where(is_step, 0 if values is None else values, np.zeros(self.count)).astype(
                np.float32
            )
        for key, sums in self.info_sums.items():
            if (values := columns.numbers_in(info, key, ended)) is not None:
                values = values[is_step & ~np.isnan(values)]
                sums[0] += float(values.sum())
                sums[1] += len(values)
        if self.finished:
            succeeded = ended & np.where(np.isnan(self._successes), is_rewarded, self._successes > 0)
            transition.succeeded = tuple(np.flatnonzero(succeeded).tolist())

    def episode(self, index: int) -> Episode:
        """See `VectorEnv`. It has no seed and no actions."""
        success = self._successes.item(index)
        reported = None if success != success else success > 0
        final = None if reported is None else self._final_successes.item(index) > 0
        return Episode(0, self._lengths.item(index), self._returns.item(index), reported, final_success=final)

    def reset_finished(self) -> None:
        """See `VectorEnv`."""
        if not self.finished:
            return
        rows = np.array(self.finished)
        if self.simulator.mode is AutoresetMode.DISABLED:
            with self._watching(0, "reset()"):
                fresh = self._read(*self.simulator.reset_rows(rows, self._take_seed), rows)
            for key, array in fresh.items():
                self.observations[key][rows] = array
        self._start_episodes(rows)

    def call(self, call: MethodCall) -> list[Any]:
        """See `VectorEnv`."""
        with self._watching(0, f"{call.name}()"):
            answers = self.simulator.call(call)
        self.calls.append(call)
        return answers

    def mask_convention(self) -> str:
        """See `VectorEnv`."""
        has_method = self.simulator.ask_for_masks is not None
        return masks.mask_convention(self.info.observation_space, has_method, self.latest_info)

    def info_keys(self) -> list[str]:
        """See `VectorEnv`."""
        return list(columns.numeric_columns(self.latest_info, self.count))

    def own_methods(self) -> list[str]:
        """See `VectorEnv`."""
        return own_methods(self.simulator.env)

    def describe(self) -> list[str]:
        """See `VectorEnv`."""
        kind = "arrays" if self.simulator.device is None else f"tensors on {self.simulator.device}"
        return [f"a batch of {self.count:,}, in {kind}, whose episodes restart {_RESTARTS[self.simulator.mode]}"]

    def cautions(self) -> list[str]:
        """See `VectorEnv`."""
        new = [caution for caution, is_told in self._cautions.items() if not is_told]
        self._cautions = dict.fromkeys(self._cautions, True)
        return new

    def _fault(self, index: int, error: Misbehaviour | Stall) -> EnvFault:
        fault = super()._fault(error.row if isinstance(error, Misbehaviour) else index, error)
        fault.calls = None
        return fault

    def get_state(self) -> State:
        """The observations, at which the agent cuts its episodes short, and what keeps the next seeds new."""
        return {
            "observations": {key: to_host(array) for key, array in self.observations.items()},
            "episodes_begun": np.array(self._episodes_begun),
            "calls": [list(call) for call in self.calls],
        }

    def state_before_hang(self, index: int) -> State:
        """See `VectorEnv`."""
        return self.get_state()

    def restore(
        self, state: State, *, replay: bool, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[int]:
        """See `VectorEnv`."""
        self._require_fit(state, "episodes_begun")
        self.observations = {key: self.codec.adopt(array.copy()) for key, array in state["observations"].items()}
        self._episodes_begun = state["episodes_begun"].tolist()
        self.calls = [MethodCall(*call) for call in state["calls"]]
        self._is_running = False
        return list(range(self.count))

    def close(self) -> None:
        """See `VectorEnv`."""
        watchdog = self.watchdog
        with (
            self._generators,
            contextlib.closing(watchdog),
            contextlib.suppress(Stall),
            watchdog.watching(0, "close()"),
        ):
            self.simulator.close()


@contextlib.contextmanager
def _blaming(rows: np.ndarray | None) -> Iterator[None]:
    """Turns what is wrong with an observation or a mask into a `Misbehaviour` of the environment in its row."""
    try:
        yield
    except (BadObservation, BadMask) as error:
        raise Misbehaviour(str(error), error.row if rows is None else int(rows[error.row])) from None
