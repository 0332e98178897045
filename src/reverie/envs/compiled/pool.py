"""Many copies of a `CompiledEnv`, as rows of one array that a compiled loop steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from reverie.core.errors import InputError, RunError
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.envs.calls import MethodCall, own_methods
from reverie.envs.checked import CheckedEnv
from reverie.envs.compiled import faults, loop, rows, saving
from reverie.envs.compiled.copies import Copies
from reverie.envs.compiled.native import Batch, Native
from reverie.envs.compiled.restoring import restore_copies
from reverie.envs.compiled.rng import stream_of
from reverie.envs.episode import Episode
from reverie.envs.source import EnvSource
from reverie.envs.spaces import MAX_BATCH
from reverie.envs.vector import EnvFault, EnvHang, VectorEnv
from reverie.envs.watchdog import Stall, Supervision, Watchdog


class CompiledPool(VectorEnv):
    """Steps through `step` and `reset_finished`, or from another kernel through `native`, with the same results."""

    native: Native

    def __init__(
        self,
        source: EnvSource,
        count: int,
        made: CheckedEnv,
        supervision: Supervision,
        *,
        seed: int = 0,
        before_exit: Callable[[Stall], None] | None = None,
    ) -> None:
        """`made` is its first environment."""
        super().__init__(source, count, Watchdog(supervision, before_exit), seed=seed, first=supervision.first)
        self.info = made.info
        self.observation_layout, self.action_layout = made.observation_layout, made.action_layout
        self._action_size = self.action_layout.size
        self._checked = [made]
        self._is_ready = False
        try:
            self._make_copies()
            self._copies = Copies(source, self._checked, self._watching)
            headers = np.zeros((count, rows.HEADER), np.int64)
            headers[:, [rows.SUCCESS, rows.FINAL_SUCCESS, rows.IS_OVER]] = -1, -1, 1
            headers[:, rows.STREAM] = [stream_of(seed, self.first + index) for index in range(count)]
            self._copies.load(headers)
        except BaseException:
            self.close()
            raise
        self.native = native = self._copies.native
        self._is_ready = True
        self._made = self._copies.as_made()
        self._inside = faults.Inside(native, self._copies.envs[0])
        reported = self._copies.exchange.reported
        self._sums = [(sums, reported.index(key)) for key, sums in self.info_sums.items() if key in reported]
        self._call_steps: dict[int, tuple[int, tuple[int, ...]]] = {}  # by row: its episode's number, and the steps
        self._failed: dict[int, Episode] = {}  # those that a survived fault has cut short
        self._is_in_mid_step = False
        self._is_running_natively = False
        self._expects_a_callback = False
        # Two batches take turns, so that what an agent acted on is still there when it observes the step.
        self._batch, self._spare = (Batch(self.observation_layout, count) for _ in range(2))
        self.observations = self._batch.arrays
        self._transition = Transition(
            self._spare.arrays, native.actions, native.reward, self.observations, native.terminated, native.truncated
        )
        self._transition.info = native.info

    def _make_copies(self) -> None:
        if self.count > MAX_BATCH:
            raise InputError(f"num_envs must be at most {MAX_BATCH:,} for a compiled environment, got {self.count}.")
        source = self.source if self.source.spec else dataclasses.replace(self.source, factory=self.source.load())
        for index in range(1, self.count):
            with self._watching(index, "its constructor"):
                self._checked.append(CheckedEnv(source))
        if len({each.identity for each in self._checked}) < self.count:
            raise InputError(f"{self.source.name} returned the same environment twice. Make a new one at each call.")

    def describe(self) -> list[str]:
        """Says that it is compiled."""
        return ["The environment runs compiled."]

    def before_callback(self) -> None:
        """The next step then looks at everything that the callback could have changed."""
        self._expects_a_callback = True

    # Steps

    def _run(self, mode: int) -> int:
        self.watchdog.inside = self._inside
        try:
            return self.native.call(self.native.handles[mode])
        finally:
            self.watchdog.inside = None

    def _prepare(self) -> None:
        if self._inside.stall:  # the call returned just as it was given up on
            self._inside.take_stall()
        if self._expects_a_callback or self._copies.have_changed():
            self._expects_a_callback = False
            self._copies.follow_python()
        for sums, place in self._sums:
            self.native.sums[place] = sums
        self._is_in_mid_step = False

    def _take_sums(self) -> None:
        for sums, place in self._sums:
            total, count = self.native.sums[place].tolist()
            sums[:] = total, int(count)

    def step(self, actions: np.ndarray, only: Iterable[int] | None = None) -> Transition:
        """Steps every row, or `only` some, in one call."""
        native, transition = self.native, self._transition
        self._prepare()
        native.actions[...] = actions
        if transition.any_ended:
            transition.any_ended, transition.succeeded, transition.lost = False, (), None
            self.finished, self._failed = [], {}
        if only is not None:
            self._choose(list(only))
            for flags in (native.terminated, native.truncated, native.succeeded):
                flags.fill(False)
        try:
            status = self._run(loop.STEP)
            while status < 0:
                self._cut_short(status)
                status = self._run(loop.STEP)
        finally:
            if only is not None or self._failed:
                native.is_idle.fill(False)
                native.block[loop.FIRST_ROW] = 0
        self._take_sums()
        self._batch, self._spare = self._spare, self._batch
        self._batch.bytes[...] = native.now.bytes
        transition.observation = self._spare.arrays
        transition.next_observation = self.observations = self._batch.arrays
        transition.action = actions if actions.dtype == np.float32 else actions.astype(np.float32)
        if status or self._failed:
            transition.any_ended = True
            transition.succeeded = tuple(native.succeeded.nonzero()[0].tolist())
            self.finished = (native.terminated | native.truncated).nonzero()[0].tolist()
        return transition

    def _choose(self, indices: Sequence[int]) -> None:
        self.native.is_idle.fill(True)
        self.native.is_idle[indices] = False

    def _cut_short(self, status: int) -> None:
        """Raises the fault, or ends that row's episode at the observation before it, and goes on with the next row."""
        native, transition = self.native, self._transition
        index = int(native.block[loop.ROW])
        fault = self._fault_of(status)
        if not self.survive(fault):
            self._undo_step()
            raise fault
        fault.episode.has_failed = True
        self._failed[index] = fault.episode
        for key, array in native.next_observations.items():
            array[index] = native.observations[key][index]
        for values in (native.reward, native.terminated, native.succeeded, *native.info.values()):
            values[index] = 0
        native.truncated[index] = native.is_idle[index] = native.cells[index, rows.IS_OVER] = True
        transition.lost = np.zeros(self.count, bool) if transition.lost is None else transition.lost
        transition.lost[index] = True
        native.block[loop.FIRST_ROW] = index + 1

    def _undo_step(self) -> None:
        self.native.rows[...] = self.native.backup
        self._is_in_mid_step = True

    def reset_all(self, seeds: Sequence[int] | None = None) -> None:
        """Starts an episode in every row, or with `seeds` in the first so many."""
        self._prepare()
        count = self.count if seeds is None else len(seeds)
        self.native.cells[:count, rows.IS_OVER] = 1
        self.native.seeds[:count] = -1 if seeds is None else seeds
        self._choose(range(count))
        try:
            self.reset_lost()
        finally:
            self.native.seeds.fill(-1)
            self.native.is_idle.fill(False)

    def reset_lost(self) -> None:
        """Starts an episode in each row that has none."""
        native = self.native
        while (status := self._run(loop.RESET)) < 0:
            index = int(native.block[loop.ROW])
            fault = self._fault_of(status)
            native.cells[index, rows.IS_OVER] = 1
            if not self.survive(fault):
                native.rows[index] = native.before_reset
                native.cells[index, rows.IS_OVER] = 1
                raise fault
        self._batch.bytes[...] = native.now.bytes
        self._failed = {}

    def reset_finished(self) -> None:
        """Starts an episode in each row whose last has ended."""
        if self.finished:
            self.reset_lost()

    def episode(self, index: int) -> Episode:
        """A copy of that row's open episode, or until `reset_finished` of the one that has just ended."""
        if not self._is_ready:
            return Episode(0)
        if index in self._failed:
            return self._failed[index]
        header = self.native.cells[index, : rows.HEADER]
        episode = saving.episode_from(header.tolist(), header.view(np.float64).item(rows.TOTAL))
        episode.log = bytearray(self.native.log[index, : episode.length].tobytes())
        episode.call_steps = self._steps_of_calls(index)
        return episode

    def _steps_of_calls(self, index: int) -> tuple[int, ...]:
        number, steps = self._call_steps.get(index, (0, ()))
        return steps if steps and number == self.native.cells[index, rows.BEGUN] else ()

    # Steps that another kernel takes

    @contextlib.contextmanager
    def running_natively(self) -> Iterator[None]:
        """For around a kernel that calls `native.function`, so that a call that hangs is reported, and can be ended."""
        self._prepare()
        self.watchdog.inside, self._is_running_natively = self._inside, True
        try:
            yield
        finally:
            self.watchdog.inside, self._is_running_natively = None, False

    def after_native(self, status: int) -> list[Episode]:
        """The episodes that have ended, by step and then row, without their actions. `status` is the last call's.

        After a fault it puts every row back to before that step, and raises. The fault's `ended` has the episodes.
        """
        native = self.native
        records = native.ended[: native.block[loop.ENDED_COUNT]]
        ended = list(map(saving.episode_from, records.tolist(), records.view(np.float64)[:, rows.TOTAL].tolist()))
        native.block[loop.ENDED_COUNT] = 0
        self._take_sums()
        self._batch.bytes[...] = native.now.bytes
        self.finished = []
        if status < 0:
            fault = self._fault_of(status)
            fault.ended = ended
            self._undo_step()
            raise fault
        return ended

    def _fault_of(self, status: int) -> EnvFault:
        native, copies = self.native, self._copies
        index = int(native.block[loop.ROW])
        native.block[loop.ROW] = -1
        episode = self.episode(index)

        def again() -> None:
            out = self.observation_layout.zeros()
            if native.block[loop.IS_RESETTING]:
                copies.unload(index, native.before_reset).reset(episode.seed, out)
            else:
                copies.unload(index, native.backup[index]).step(native.actions[index], out)

        stall = self._inside.take_stall()
        if stall and status == loop.RAISED and (raised := faults.raised_natively(native))[0] is InterruptedError:
            stall = Stall(index, f"{stall.cause}, in the loop{raised[2]}", stall.signal, stall.timeout)
            hang = EnvHang(stall, episode, self._action_size)
            hang.calls = self.calls
            return hang
        if status != loop.RAISED:
            return self._fault(index, faults.about_values(status, native, copies.exchange, self.observation_layout))
        try:
            with self.watchdog.watching(index, "step()"):
                problem = faults.about_exception(native, again)
        except Stall:
            problem = faults.about_exception(native, lambda: None)
        return self._fault(index, problem)

    # The plain objects

    def call(self, call: MethodCall) -> list[Any]:
        """Calls the method in plain Python, for each row. What it changes is then in the rows, or compiled again."""
        headers = self._copies.unload_all()
        answers = []
        for index, checked in enumerate(self._checked):
            with self._watching(index, f"{call.name}()"):
                answers.append(checked.call(call))
        self._copies.load(headers)
        self.calls.append(call)
        for index, (number, length) in enumerate(headers[:, [rows.BEGUN, rows.LENGTH]].tolist()):
            self._call_steps[index] = number, (*self._steps_of_calls(index), length)
        return answers

    def first_object(self) -> CheckedEnv:
        """The plain environment behind the first row. Stepping it leaves the row as it is."""
        return self._checked[0]

    def attributes(self, index: int) -> dict[str, Any]:
        """A copy of the state in that row."""
        return self._copies.layout.values(self.native.rows[index])

    def is_stale(self) -> bool:
        """Whether Python has changed a constant of the compiled code. The next step then compiles it again."""
        return self._copies.have_changed()

    def constants(self) -> list[dict[str, str]]:
        """Only for the first copy."""
        changed = self._made.changed(saving.columns_of(self._copies.layout, self.native.rows))
        title = type(self._copies.envs[0]).__name__
        return [{f"{title}.{name}": found for name, found in self._made.digests.items() if name not in changed}]

    def mask_convention(self) -> str:
        """Where the environment offers an action mask, or nothing."""
        return self._checked[0].mask_convention()

    def info_keys(self) -> list[str]:
        """Those that the class reports."""
        return list(dict.fromkeys(self._copies.offered))

    def own_methods(self) -> list[str]:
        """The class's public methods, but for those that every such class has."""
        return own_methods(self._checked[0].env)

    # Checkpoints

    def get_state(self) -> State:
        """A copy of the rows."""
        native, copies = self.native, self._copies
        call_steps = [list(self._steps_of_calls(index)) for index in range(self.count)]
        return {
            "observations": {key: array.copy() for key, array in native.observations.items()},
            saving.KEY: saving.state_of(copies.envs, copies.layout, native.rows, self._made, native.log, call_steps),
            "calls": [list(call) for call in self.calls],
        }

    def state_before_hang(self, index: int) -> State:
        """That of the last whole step. `is_in_mid_step` says that the agent had already chosen its next actions."""
        if self._is_running_natively or self.watchdog.inside:
            raise RunError("The steps since the last checkpoint are lost, but that checkpoint is intact.")
        return self.get_state() | ({"is_in_mid_step": True} if self._is_in_mid_step else {})

    def restore(
        self, state: State, *, replay: bool, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[int]:
        """It also takes the state of a run that was in plain Python so far."""
        native = self.native
        self._require_fit(state, saving.KEY if saving.KEY in state else "envs")
        self.calls = [MethodCall(*call) for call in state["calls"]]
        episodes, lost = restore_copies(self._copies, state, self._watching, on_progress, replay=replay)
        for key, array in state["observations"].items():
            native.observations[key][...] = self.observations[key][...] = array
        for index, episode in enumerate(episodes):
            actions = episode.actions(self._action_size)[: native.log.shape[1]]
            native.log[index, : len(actions)] = actions
            self._call_steps[index] = int(native.cells[index, rows.BEGUN]), episode.call_steps
        return lost

    def close(self) -> None:
        """Closes the plain objects."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._generators.close)
            stack.callback(self.watchdog.close)
            if self._is_ready:
                self._inside.take_stall()
            for index, checked in enumerate(self._checked):
                with contextlib.suppress(Stall), self.watchdog.watching(index, "close()"):
                    checked.close()
