"""Many environments at once, stepped into preallocated arrays and reset with seeds of their own."""

import weakref
from collections.abc import Iterable
from typing import Self

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError, RunError
from reverie.core.limits import require_memory
from reverie.core.observations import ObservationLayout, Observations, rows_of
from reverie.core.seeds import derive_seed
from reverie.core.state import State, StateMismatch
from reverie.core.transition import Transition
from reverie.envs.checked import CheckedEnv, Misbehaviour, counts_as_success
from reverie.envs.episode import Env, Episode, bring_back, log_capacity
from reverie.envs.source import EnvSource
from reverie.envs.workers import Worker

# Evaluation must not reset an environment that training is stepping, whichever pool holds it.
_in_use: weakref.WeakValueDictionary[int, CheckedEnv] = weakref.WeakValueDictionary()


class EnvFault(RunError):
    """An environment misbehaved. Holds what is needed to replay the episode up to the fault."""

    def __init__(self, index: int, cause: str, episode: Episode, action_size: int) -> None:
        super().__init__(f"Environment {index} failed at step {episode.length} of its episode: {cause}.")
        self.index = index
        self.cause = cause
        self.episode = episode
        self.actions = episode.actions(action_size)


class EnvPool:
    """Steps several environments together. Call `step`, use its transition, then call `reset_finished`."""

    def __init__(
        self,
        source: EnvSource,
        count: int,
        *,
        workers: int = 0,
        seed: int = 0,
        life_loss_ends: bool = False,
        first: int = 0,
    ) -> None:
        """`first` is the number of its first environment among those of all ranks."""
        self.source = source
        self.count = count
        self.first = first
        self._seed = seed
        self._life_loss_ends = life_loss_ends
        self.envs: list[Env] = []
        self._workers: list[Worker] = []
        try:
            self._make_envs(min(workers, count))
            self.info = self.envs[0].info
            self.observation_layout = ObservationLayout(self.info.observation_space)
            self.action_layout = ActionLayout(self.info.action_space)
            require_memory("Holding the observations", 2 * count * self.observation_layout.nbytes, "Lower num_envs.")
        except BaseException:
            self.close()
            raise
        self._native = {n: env for n, env in enumerate(self.envs) if isinstance(env, CheckedEnv) and env.native}
        self._log_capacity = log_capacity(self.action_layout.size)
        self.episodes = [Episode(0) for _ in range(count)]
        self._episodes_begun = [0] * count
        self.finished: list[int] = []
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
        )

    def _make_envs(self, workers: int) -> None:
        if workers:
            for share in np.array_split(np.arange(self.count), workers):
                self._workers.append(Worker(self.source, len(share)))
            for worker in self._workers:
                for env in worker.envs:
                    env.wait_until_made()
                    self.envs.append(env)
            return
        for _ in range(self.count):
            local = CheckedEnv(self.source)
            if local.identity in _in_use:
                raise InputError(
                    f"{self.source.name} returned the same environment twice. Make a new one at each call, "
                    "or set num_envs to 1 and eval_every to 0."
                )
            self.envs.append(local)
            _in_use[local.identity] = local

    def reset(self, index: int, seed: int | None = None) -> None:
        """Starts an episode, by default with the next seed of that environment's own stream."""
        if seed is None:
            seed = derive_seed(self._seed, "episode", self.first + index, self._episodes_begun[index])
        self._episodes_begun[index] += 1
        self.episodes[index] = Episode(seed)
        try:
            self.envs[index].reset(seed, self._rows[index])
        except Misbehaviour as error:
            raise self._fault(index, error) from error

    def reset_finished(self) -> None:
        """Starts a new episode in each environment whose episode ended at the last step."""
        for index in self.finished:
            self.reset(index)

    def step(self, actions: np.ndarray, only: Iterable[int] | None = None) -> Transition:
        """Steps every environment, or `only` some; the other rows of the result then mean nothing."""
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
            self.finished = []
        transition.action = actions
        transition.observation, transition.next_observation = self.observations, transition.observation
        self.observations = transition.next_observation
        self._rows, self._spare_rows = self._spare_rows, self._rows
        for index in range(self.count) if only is None else only:
            episode = self.episodes[index]
            action = actions[index]
            episode.length += 1
            if episode.length <= self._log_capacity:
                episode.log += action.tobytes()
            try:
                reward, terminated, truncated, life_lost, success = self.envs[index].step(action, self._rows[index])
            except Misbehaviour as error:
                raise self._fault(index, error) from error
            transition.reward[index] = reward
            episode.total_reward += reward
            if success is not None:
                episode.success = episode.success or success
            if terminated or truncated:
                self.finished.append(index)
                if counts_as_success(episode.success, terminated, reward):
                    transition.succeeded += (index,)
            if terminated or (life_lost and self._life_loss_ends):
                transition.terminated[index] = True
                transition.any_ended = True
            elif truncated:
                transition.truncated[index] = True
                transition.any_ended = True
        return transition

    def _submit(self, actions: np.ndarray, chosen: set[int]) -> None:
        first = 0
        for worker in self._workers:
            members = enumerate(worker.envs, first)
            worker.send([env.submit_step(actions[index]) for index, env in members if index in chosen])
            first += len(worker.envs)

    def _fault(self, index: int, error: Misbehaviour) -> EnvFault:
        return EnvFault(index, str(error), self.episodes[index], self.action_layout.size)

    def get_state(self) -> State:
        """What `restore` needs to bring every environment back to this point."""
        saved = []
        for index, (env, episode) in enumerate(zip(self.envs, self.episodes, strict=True)):
            try:
                snapshot = env.snapshot()
            except Misbehaviour as error:
                raise self._fault(index, error) from error
            saved.append(
                {
                    "episodes_begun": self._episodes_begun[index],
                    "seed": episode.seed,
                    "length": episode.length,
                    "total_reward": float(episode.total_reward),
                    "success": episode.success,
                    "actions": episode.actions(self.action_layout.size),
                    "snapshot": snapshot,
                }
            )
        return {"observations": self.observations, "envs": saved}

    def restore(self, state: State, *, replay: bool) -> list[int]:
        """Restores a saved state, and returns the indices of the environments that could not be brought back.

        Those hold their saved observation until they are reset. Without `replay`, that is all of them.
        """
        observations: Observations = state["observations"]
        shapes = [{key: array.shape for key, array in batch.items()} for batch in (observations, self.observations)]
        if shapes[0] != shapes[1]:
            raise StateMismatch(f"observations were saved as {shapes[0]}, but are now {shapes[1]}")
        for key, array in observations.items():
            self.observations[key][...] = array
        lost = []
        for index, saved in enumerate(state["envs"]):
            self._episodes_begun[index] = saved["episodes_begun"]
            log = bytearray(saved["actions"].tobytes())
            episode = Episode(saved["seed"], saved["length"], saved["total_reward"], saved["success"], log)
            self.episodes[index] = episode
            env = self.envs[index]
            row = self._rows[index]
            if not (replay and bring_back(env, episode, saved["snapshot"], row, self.action_layout.size)):
                lost.append(index)
        return lost

    def close(self) -> None:
        """Closes the environments and ends the workers."""
        for part in self._workers or self.envs:
            part.close()
        for env in self.envs:
            if isinstance(env, CheckedEnv):
                _in_use.pop(env.identity, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
