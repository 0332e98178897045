"""Many environments at once, stepped into preallocated arrays and reset with seeds of their own."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.observations import Observations, rows_of
from reverie.core.seeds import derive_seed
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.envs.calls import MethodCall, own_methods
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.episode import Env, Episode, SavedEnv, log_capacity
from reverie.envs.first import FirstEnv
from reverie.envs.info import Report, counts_as_success, numeric_keys
from reverie.envs.replaying import replay_all
from reverie.envs.shared_state import shared_values
from reverie.envs.snapshot import Snapshot
from reverie.envs.source import EnvSource
from reverie.envs.vector import EnvFault, VectorEnv
from reverie.envs.watchdog import Stall, Supervision, Watchdog
from reverie.envs.workers import Worker

MAX_POOL = 4096
_COMPARED_COPIES = 8
_FLOAT32 = np.dtype(np.float32)

# Evaluation must not reset an environment that training is stepping, whichever pool holds it.
_in_use: weakref.WeakValueDictionary[int, CheckedEnv] = weakref.WeakValueDictionary()


class EnvPool(VectorEnv):
    """Steps several single environments together, here or in workers."""

    def __init__(
        self,
        source: EnvSource,
        count: int,
        *,
        workers: int = 0,
        seed: int = 0,
        life_loss_ends: bool = False,
        life_loss_keeps_memory: bool = False,
        first: int = 0,
        step_timeout: float | None = None,
        role: str = "Environment",
        first_env: FirstEnv | None = None,
        before_exit: Callable[[Stall], None] | None = None,
    ) -> None:
        """`role` names its environments in warnings.

        `before_exit` is called, on another thread, if a call cannot be interrupted and the process has to end.
        """
        if count > MAX_POOL:
            raise InputError(f"num_envs must be at most {MAX_POOL} unless the environment is a batch, got {count}.")
        watchdog = Watchdog(Supervision(step_timeout, role, first), before_exit)
        super().__init__(source, count, watchdog, seed=seed, first=first)
        self._indices = tuple(range(count))
        self._life_loss_ends = life_loss_ends
        self._life_loss_keeps_memory = life_loss_keeps_memory
        self.envs: list[Env] = []
        self._workers: list[Worker] = []
        self.episodes = [Episode(0) for _ in range(count)]
        self._lost = list(range(count))  # those without an episode
        self._behind: set[int] = set()  # those that have yet to be given a restored run's calls
        try:
            made = first_env.take(source, workers > 0) if first_env else None
            if workers:
                self._make_in_workers(min(workers, count), made)
            else:
                self._make_here(made)
            self.info = self.envs[0].info
            self.observation_layout, self.action_layout = self.info.layouts(source.action_mask, source.pairing)
            require_memory("Holding the observations", 2 * count * self.observation_layout.nbytes, "Lower num_envs.")
        except BaseException:
            self.close()
            raise
        self._native = {n: env for n, env in enumerate(self.envs) if isinstance(env, CheckedEnv) and env.native}
        self._log_capacity = log_capacity(self.action_layout.size)
        self._action_size = self.action_layout.size
        self._snapshots: list[Snapshot | None] = [None] * count  # the latest that were saved or restored
        # Two batches take turns as "before" and "after", so that nothing is copied between steps.
        self.observations, spare = (self.observation_layout.zeros(count) for _ in range(2))
        self._rows = rows_of(self.observations, count)
        self._spare_rows = rows_of(spare, count)
        self._transition = Transition(
            observation=spare,
            action=np.zeros((count, self.action_layout.size), np.float32),
            reward=np.zeros(count),
            next_observation=self.observations,
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            info={key: np.zeros(count, np.float32) for key in source.info_keys},
        )

    def _make_in_workers(self, workers: int, made: object) -> None:
        for share in np.array_split(np.arange(self.count), workers):
            worker = made if isinstance(made, Worker) and not self._workers else Worker(self.source)
            self._workers.append(worker)
            self.watchdog.hosts |= dict.fromkeys(share.tolist(), worker)
            worker.grow_to(len(share))
        for worker in self._workers:
            for env in worker.envs:
                with self._watching(len(self.envs), "its constructor"):
                    env.wait_until_made()
                self.envs.append(env)
            worker.envs[0].ask("seed_globals", derive_seed(self._seed, "globals", self.first + len(self.envs)))

    def _make_here(self, made: object) -> None:
        for index in range(self.count):
            with self._watching(index, "its constructor"):
                local = made if isinstance(made, CheckedEnv) and not index else CheckedEnv(self.source)
            if local.identity in _in_use:
                raise InputError(
                    f"{self.source.name} returned the same environment twice. Make a new one at each call, "
                    "or set num_envs to 1 and eval_every to 0."
                )
            self.envs.append(local)
            _in_use[local.identity] = local

    def reset(self, index: int, seed: int | None = None) -> None:
        """Starts an episode, by default with the next seed of that environment's own stream."""
        while fault := self._try_reset(index, self._next_seed(index) if seed is None else seed):
            if not self.survive(fault):
                raise fault
            self._episodes_begun[index] += 1  # that seed may be the cause
        self._episodes_begun[index] += 1

    def _try_reset(self, index: int, seed: int) -> EnvFault | None:
        self.episodes[index] = Episode(seed)
        watchdog = self.watchdog
        watchdog.calls += 1
        watchdog.doing = "reset()"
        try:
            watchdog.index = index
            self.envs[index].reset(seed, self._rows[index])
        except (Misbehaviour, Stall) as error:
            return self._fault(index, error)
        finally:
            watchdog.index = None
        return None

    def reset_all(self, seeds: Sequence[int] | None = None) -> None:
        """See `VectorEnv`."""
        for index, seed in enumerate([None] * self.count if seeds is None else seeds):
            self.reset(index, seed)
        self._lost = []

    def reset_lost(self) -> None:
        """See `VectorEnv`."""
        for index in self._lost:
            if self.calls and index in self._behind:  # a method may need an episode to act on
                self.reset(index)
                for call in self.calls:
                    self._call(index, call)
            self.reset(index)
        self._lost = []

    def reset_finished(self) -> None:
        """See `VectorEnv`."""
        for index in self.finished:
            self.reset(index)

    def step(self, actions: np.ndarray, only: Iterable[int] | None = None) -> Transition:
        """See `VectorEnv`."""
        if actions.dtype is not _FLOAT32:  # workers and the action log take the rows as bytes
            actions = actions.astype(_FLOAT32)
        watchdog = self.watchdog
        watchdog.calls += 1
        watchdog.doing = "step()"
        if self._workers:
            self._submit(actions, set(range(self.count) if only is None else only))
        elif self._native and only is None:
            for index, env in self._native.items():
                env.begin_step(actions[index])
        transition = self._transition
        if transition.any_ended:
            transition.terminated.fill(False)
            transition.truncated.fill(False)
            transition.any_ended = False
            transition.succeeded = ()
            transition.lost = None
            transition.goes_on = None
            self.finished = []
        transition.action = actions
        transition.corrected = ()
        transition.observation, transition.next_observation = self.observations, transition.observation
        self.observations = transition.next_observation
        self._rows, self._spare_rows = self._spare_rows, self._rows
        for index in self._indices if only is None else only:
            episode = self.episodes[index]
            action = actions[index]
            episode.length += 1
            if episode.length <= self._log_capacity:
                episode.log += action.tobytes()
            episode.earlier_reward = episode.total_reward
            try:
                watchdog.index = index
                reward, terminated, truncated, report = self.envs[index].step(action, self._rows[index])
            except (Misbehaviour, Stall) as error:
                self._cut_short(index, self._fault(index, error))
                continue
            finally:
                watchdog.index = None
            transition.reward[index] = reward
            episode.total_reward += reward
            if report:
                self._note(report, index)
            if terminated or truncated:
                self.finished.append(index)
                if counts_as_success(episode.success, terminated, reward):
                    transition.succeeded += (index,)
            if terminated or (report and report.life_lost and self._life_loss_ends):
                transition.terminated[index] = True
                transition.any_ended = True
                if self._life_loss_keeps_memory and not (terminated or truncated):
                    transition.goes_on = (
                        np.zeros(self.count, bool) if transition.goes_on is None else transition.goes_on
                    )
                    transition.goes_on[index] = True
            elif truncated:
                transition.truncated[index] = True
                transition.any_ended = True
        return transition

    def _cut_short(self, index: int, fault: EnvFault) -> None:
        """Raises the fault, or ends that episode at the observation before it."""
        if not self.survive(fault):
            raise fault
        transition = self._transition
        for key, array in self._rows[index].items():
            array[...] = self._spare_rows[index][key]
        transition.lost = np.zeros(self.count, bool) if transition.lost is None else transition.lost
        transition.lost[index] = True
        transition.reward[index] = 0
        for values in transition.info.values():
            values[index] = 0
        transition.truncated[index] = True
        transition.any_ended = True
        self.episodes[index].has_failed = True
        self.finished.append(index)
        self.watchdog.calls += 1  # a stall of that call is over

    def _note(self, report: Report, index: int) -> None:
        episode = self.episodes[index]
        if report.success is not None:
            episode.success = episode.success or report.success
            episode.final_success = report.success
        if report.executed is not None:
            transition = self._transition
            transition.action = transition.action.copy()  # the agent's array stays as it chose it
            transition.action[index] = report.executed
            transition.corrected += (index,)
            episode.corrections += 1
        for key, value in report.logged.items():
            if sums := self.info_sums.get(key):
                sums[0] += value
                sums[1] += 1
            if key in self._transition.info:
                self._transition.info[key][index] = value

    def can_sense(self) -> bool:
        """Refuses a wrapper through which it could not."""
        return self.envs[0].can_sense()

    def sense(self, *, is_between_steps: bool = False) -> None:
        """A fault that is survived cuts the episode short at the latest step, unless that has been handed on."""
        try:
            with self._watching(0, "sense()"):
                self.envs[0].sense(self._rows[0])
        except EnvFault as fault:
            if is_between_steps:
                raise
            self._cut_short(0, fault)

    def _submit(self, actions: np.ndarray, chosen: set[int]) -> None:
        first = 0
        for worker in self._workers:
            members = enumerate(worker.envs, first)
            worker.send([env.step_call(actions[index]) for index, env in members if index in chosen])
            first += len(worker.envs)

    def episode(self, index: int) -> Episode:
        """See `VectorEnv`."""
        return self.episodes[index]

    def call(self, call: MethodCall) -> list[Any]:
        """See `VectorEnv`."""
        answers = [self._call(index, call) for index in self._indices]
        self.calls.append(call)
        for episode in self.episodes:
            episode.call_steps += (episode.length,)
        return answers

    def _call(self, index: int, call: MethodCall) -> Any:
        with self._watching(index, f"{call.name}()"):
            return self.envs[index].call(call)

    def mask_convention(self) -> str:
        """See `VectorEnv`."""
        with self._watching(0, "a snapshot"):
            return self.envs[0].mask_convention()

    def info_keys(self) -> list[str]:
        """See `VectorEnv`."""
        return list(numeric_keys(getattr(self.envs[0], "latest_info", None)))

    def own_methods(self) -> list[str]:
        """See `VectorEnv`."""
        first = self.envs[0]
        return own_methods(first.env) if isinstance(first, CheckedEnv) else []

    def constants(self) -> list[dict[str, str]]:
        """See `VectorEnv`."""
        found = []
        for index, env in enumerate(self.envs[:_COMPARED_COPIES]):
            with self._watching(index, "a snapshot"):
                found.append(env.constants())
        return found

    def diverged_variables(self) -> list[str]:
        """See `VectorEnv`."""
        if not self._workers or self.source.family:
            return []
        with self._watching(0, "a snapshot"):
            theirs = self._workers[0].envs[0].ask("shared_values")
        try:
            ours = shared_values(self.source.load())
        except InputError:  # its file has gone, which is no reason to stop the workers
            return []
        return sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name])

    def get_state(self) -> State:
        """See `VectorEnv`."""
        for index, env in enumerate(self.envs):
            with self._watching(index, "a snapshot"):
                self._snapshots[index] = env.snapshot() | {"calls": len(self.calls)}
        return self._state_of(self.observations, self.episodes)

    def state_before_hang(self, index: int) -> State:
        """See `VectorEnv`. `is_in_mid_step` says that the agent had already chosen its next actions."""
        if self.watchdog.doing == "step()":
            begun = [episode.before_its_last_step(self._action_size) for episode in self.episodes[: index + 1]]
            state = self._state_of(self._transition.observation, begun + self.episodes[index + 1 :])
            state["is_in_mid_step"] = True
        else:
            state = self._state_of(self.observations, self.episodes)
            if self.watchdog.doing == "reset()":
                state["ended"] = [each for each in self.finished if each >= index]
        return state | {"snapshots_are_older": True}

    def state_at(self, observations: Observations) -> State:
        """See `VectorEnv`."""
        self._snapshots = [None] * self.count
        return self._state_of(observations, [Episode(0)] * self.count)

    def _state_of(self, observations: Observations, episodes: list[Episode]) -> State:
        saved = [
            episode.get_state(self._action_size)
            | {"episodes_begun": self._episodes_begun[index], "snapshot": self._snapshots[index]}
            for index, episode in enumerate(episodes)
        ]
        return {"observations": observations, "envs": saved, "calls": [list(call) for call in self.calls]}

    def restore(
        self, state: State, *, replay: bool, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[int]:
        """See `VectorEnv`. Those in the state's `ended` were waiting for a reset anyway, and do not count as lost."""
        self._require_fit(state, "envs")
        for key, array in state["observations"].items():
            self.observations[key][...] = array
        self.calls = [MethodCall(*call) for call in state["calls"]]
        are_older = state.get("snapshots_are_older", False)
        wanted = {}
        for index, saved in enumerate(state["envs"]):
            self._episodes_begun[index] = saved["episodes_begun"]
            self._snapshots[index] = saved["snapshot"]
            self.episodes[index] = episode = Episode.from_state(saved)
            wanted[index] = SavedEnv(episode, self._rows[index], saved["snapshot"], are_older, self.calls)
        restored = replay_all(self.envs, wanted, self._watching, on_progress) if replay else set()
        lost = [index for index in wanted if index not in restored and index not in state.get("ended", ())]
        self._lost = [*lost, *state.get("ended", ())]
        self._behind = set() if replay else set(wanted)
        return lost

    def close(self) -> None:
        """Closes the environments and ends the workers."""
        with contextlib.ExitStack() as stack:  # so that an interruption of one skips no other
            stack.callback(self._generators.close)
            stack.callback(self.watchdog.close)
            for worker in self._workers:
                worker.begin_closing()
                stack.callback(worker.close)
            for index, env in reversed(list(enumerate(self.envs))):
                if isinstance(env, CheckedEnv):
                    stack.callback(self._close_here, index, env)

    def _close_here(self, index: int, env: CheckedEnv) -> None:
        _in_use.pop(env.identity, None)
        with contextlib.suppress(Stall), self.watchdog.watching(index, "close()"):
            env.close()
