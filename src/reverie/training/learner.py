"""An agent that is driven one step at a time, by a loop that the user owns."""

import contextlib
import os
import types
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from reverie.agents.base import Algorithm
from reverie.agents.components.carried import CarriedState
from reverie.agents.registry import AgentLike
from reverie.core.actions import BadAction
from reverie.core.console import Console
from reverie.core.entry import command
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.spaces import Space, space_from_json
from reverie.core.state import State
from reverie.core.transition import Transition
from reverie.data.write import DatasetWriter, Recording, copy_parts, require_writable
from reverie.envs.checked import Misbehaviour, as_flag, as_reward
from reverie.envs.info import counts_as_success, entry_at
from reverie.envs.source import NO_ENV
from reverie.envs.spaces import describe_env
from reverie.inference.policy import Inspection, inspect
from reverie.inference.reading import Reader
from reverie.inference.recording import write_whole
from reverie.nn.modes import evaluating
from reverie.robot.background import BackgroundLearning
from reverie.robot.jumps import Jumped, JumpGuard
from reverie.robot.split_agent import require_splittable
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.folder import RunFolder
from reverie.storage.plan import Plan, plan_learner
from reverie.training.learner_progress import LearnerProgress
from reverie.training.session import Session, noting_stale_traces


def _mask_of(observations: Observations) -> np.ndarray | None:
    return observations[MASK][0] if MASK in observations else None


class Learner:
    """An agent that learns from your own loop, made by `reverie.online`. Call `act`, then `observe`, each step."""

    def __init__(self, plan: Plan, observation_space: Space, action_space: Space, saved: State | None = None) -> None:
        self._session = Session.without_env(plan, observation_space, action_space, Console(quiet=True), saved)
        self._layout, self._actions = self._session.agent.setup.observations, self._session.agent.setup.actions
        self._plan, self._agent, self._arithmetic = self._session.plan, self._session.agent, self._session.arithmetic
        self._current = self._layout.zeros(1)
        self._progress = LearnerProgress(plan, CarriedState(self._agent.policy, 1), self._layout.zeros(1))
        self._pending: np.ndarray | None = None  # the action row that waits for its outcome
        self._guard = JumpGuard(self._agent.policy, self._layout, self._actions)
        self._stores: dict[Path, CheckpointStore] = {}
        self._writer: DatasetWriter | None = None
        self._recording: Recording | None = None  # the episode so far
        self._background: BackgroundLearning | None = None
        if plan.run.real_time:
            require_splittable(self._agent)
        with self._arithmetic:
            self._agent.warm_up()
            self._agent.setup.backend.warm_up()  # its loop may be a machine's

    @classmethod
    def _start(cls, agent: AgentLike, observation_space: Any, action_space: Any, given: Mapping[str, Any]) -> "Learner":
        info = describe_env(types.SimpleNamespace(observation_space=observation_space, action_space=action_space))
        learner = cls(plan_learner(agent, info, given), info.observation_space, info.action_space)
        with learner._calling():
            learner._session.give_head_start()
            learner._progress.memory.follow_policy()
            while learner._agent.needs_pretraining:
                learner._agent.pretrain()
        learner._start_background()
        return learner

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """For a call of the agent. While its thread learns in real time, the global generators stay the caller's."""
        surroundings = contextlib.nullcontext() if self._background else self._agent.setup.surroundings.entered()
        with self._arithmetic, surroundings, noting_stale_traces(*map(RunFolder, self._stores)):
            yield

    def _start_background(self) -> None:
        if self._plan.run.real_time and not self._background:
            self._background = BackgroundLearning(self._agent, self._plan.run.threads or 1)
            self._end_background = weakref.finalize(self, self._background.close)

    def _steady(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, the agent holds every step so far, and no other thread changes it."""
        return self._background.paused() if self._background else contextlib.nullcontext()

    def close(self) -> None:
        """In real time, stores the steps that wait, and ends the learner's thread. The next `act` starts it again."""
        self._pending = None
        if background := self._background:
            self._background = None
            self._end_background()
            background.take_metrics()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def steps(self) -> int:
        """How many steps it has learned from."""
        return self._progress.steps

    @property
    def frozen(self) -> bool:
        """Whether `freeze` has turned learning off."""
        return self._progress.is_frozen

    def episode_seed(self) -> int:
        """The seed with which `train` would start the next episode."""
        return derive_seed(self._plan.run.seed, "episode", 0, self._progress.episodes_begun)

    def act(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The action to take for one observation, of those that any mask allows. Report its outcome with `observe`."""
        return self._act(observation, action_mask, is_sent=True)

    def _act(self, observation: Any, action_mask: Any, *, is_sent: bool) -> Any:
        self._require_no_pending_action("act")
        self._current = Reader(self._layout, "act()").one(observation, action_mask)
        progress = self._progress
        if not progress.is_frozen:
            self._start_background()
        if self._writer and not progress.in_episode:
            self._recording = Recording(copy_parts(self._layout.space, observation), _mask_of(self._current))
        policy = self._agent.policy
        if progress.is_frozen or progress.memory.arrays:
            progress.memory.push(self._current)
        with self._arithmetic if progress.is_frozen else self._calling():
            if progress.is_frozen:
                with torch.no_grad(), evaluating(policy):
                    self._pending = progress.memory.command(None if progress.is_greedy else progress.generator)
            else:
                if progress.in_episode and isinstance(self._agent, Algorithm):
                    # A freeze ends the agent's episode, but not the machine's.
                    carried = self._background.split.carried if self._background else self._agent.acting.carried
                    carried.go_on_from(progress.memory)
                self._pending = (self._background.split if self._background else self._agent).act(self._current)
        try:
            if is_sent:
                self._guard.check(self._pending, self._current)
        except Jumped as jump:
            self._pending = None
            raise InputError(f"act() cannot use this: {jump}") from None
        if self._background:
            self._background.note_action(begins_episode=not progress.in_episode)
        progress.episodes_begun += not progress.in_episode
        progress.in_episode = True
        return self._actions.decode(self._pending[0])

    def observe(
        self,
        reward: float,
        next_observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        action: Any = None,
        is_correction: bool = False,
        success: bool | None = None,
        action_mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """Takes the outcome of the last `act`. Returns diagnostics if an update ran, and otherwise an empty dict.

        `action` is the one that was executed, if that was another. If it `is_correction`, CQN, SAC and flow take it for
        a demonstration. `success`, at an episode's end, is for CQN's imitation of its own successes; by default it is
        whether a termination was rewarded. `action_mask` is that of `next_observation`, which Rainbow needs unless the
        episode has terminated. `info` is the step's, for an agent that has `info_keys`.
        """
        progress = self._progress
        agent = self._agent
        if self._pending is None:
            raise InputError("observe() needs an action to belong to. Call act(observation) first, or use feed().")
        try:
            reward = as_reward(reward)
            terminated = as_flag("terminated", terminated)
            truncated = as_flag("truncated", truncated) and not terminated
        except Misbehaviour as error:
            raise InputError(
                f"observe() cannot use this: {error}. It takes (reward, next_observation, terminated, truncated)."
            ) from None
        if is_correction and action is None:
            raise InputError("is_correction needs the operator's action. Give it as action=.")
        executed = None if action is None else self._encode(action, is_lenient=is_correction)
        if executed is not None and self._layout.mask and self._layout.mask.forbids(self._current[MASK], executed)[0]:
            raise InputError(f"action is {action!r}, which the mask that act() was given forbids.")
        numbers = self._numbers_in(info or {})
        needs_mask = agent.reads_next_masks and not (terminated or progress.is_frozen)
        reader = Reader(self._layout, "observe()", needs_mask=needs_mask)
        progress.latest = reader.one(next_observation, action_mask, is_final=terminated or truncated)
        rows = self._pending.copy()
        self._guard.record(rows, rows if executed is None else executed)
        self._pending = None
        ended = terminated or truncated
        if executed is not None and not np.array_equal(executed, self._encode(self._actions.decode(rows[0]))):
            rows = executed
        progress.memory.record(rows)
        if self._recording:
            taken = copy_parts(self._actions.space, self._actions.decode(rows[0]))
            reached = copy_parts(self._layout.space, next_observation)
            self._recording.add(taken, reward, reached, _mask_of(progress.latest), terminated)
        succeeded = (0,) if ended and counts_as_success(success, terminated, reward) else ()
        outcome = (np.array([reward]), progress.latest, np.array([terminated]), np.array([truncated]), ended, succeeded)
        transition = Transition(self._current, rows, *outcome, corrected=(0,) if is_correction else (), info=numbers)
        try:
            return {} if progress.is_frozen else self._learn(transition, rows is executed)
        finally:
            if ended:
                self._end_episode()

    def feed(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool = False,
        truncated: bool = False,
        *,
        action_mask: Any = None,
        next_action_mask: Any = None,
        info: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """Learns from a step that something else chose, with no `act` before it. Returns what `observe` does.

        If `observation` is not where the last step ended, that step's episode counts as cut short.
        """
        self._require_no_pending_action("feed")
        self._encode(action)
        start = Reader(self._layout, "feed()").one(observation, action_mask)
        if not all(np.array_equal(start[key], self._progress.latest[key]) for key in self._layout.seen):
            self.reset()
        was_in_episode = self._progress.in_episode
        self._act(observation, action_mask, is_sent=False)
        try:
            outcome = (reward, next_observation, terminated, truncated)
            return self.observe(*outcome, action=action, action_mask=next_action_mask, info=info)
        except InputError:
            self._pending = None
            self._progress.in_episode = was_in_episode
            raise

    def _numbers_in(self, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
        try:
            return {
                key: np.full(1, as_reward(entry_at(info, key)), np.float32)
                for key in self._agent.info_keys * (not self.frozen)
            }
        except Misbehaviour:
            raise InputError(
                f"observe() needs info=, with a finite number for {', '.join(self._agent.info_keys)}."
            ) from None

    def _learn(self, transition: Transition, is_overridden: bool) -> dict[str, float]:
        progress = self._progress
        agent = self._agent
        if self._background:
            with self._calling():
                metrics = self._background.take_metrics()
            self._background.observe(transition, is_overridden=is_overridden)
        else:
            updates = agent.updates
            with self._calling():
                if is_overridden:
                    agent.override(transition.action)
                agent.observe(transition)
                agent.update()
            metrics = agent.take_metrics() if agent.updates > updates else None
        progress.steps += 1
        return {} if metrics is None else {"step": progress.steps} | metrics

    def reset(self) -> None:
        """Abandons the episode, which counts as a truncation. An action that has no outcome yet is forgotten."""
        self._cut_short()
        self._end_episode()

    def _cut_short(self) -> None:
        if self._progress.in_episode and self._background:
            self._background.split.abandon(self._progress.latest)
        elif self._progress.in_episode and not self.frozen:
            with self._calling():
                self._agent.abandon(0, self._progress.latest)
        self._pending = None

    def _end_episode(self) -> None:
        self._progress.in_episode = False
        self._progress.memory.restart(0)
        self._guard.restart()
        episode, self._recording = self._recording, None
        if self._writer and episode and episode.rewards:
            write_whole(self._writer, episode)

    def record(self, out: str | os.PathLike[str] | None, *, append: bool = False) -> None:
        """Writes each later episode to a Minari dataset as it ends, with the executed actions. None stops that.

        Call it between episodes. With `append`, `out` may hold an earlier recording.
        """
        if self._progress.in_episode:
            raise InputError("record() cannot come in the middle of an episode. End the episode, or call reset().")
        if out is None:
            self._writer = None
            return
        folder = Path(out).expanduser()
        require_writable(folder, append=append)
        self._writer = DatasetWriter(folder, self._layout.space, self._actions.space, f"{self._plan.kind.label} online")

    def freeze(self, *, greedy: bool = True) -> None:
        """Stops learning. It then acts without exploring, or with `greedy=False` samples its policy."""
        self._require_no_pending_action("freeze")
        self._cut_short()
        self.close()
        self._progress.is_frozen = True
        self._progress.is_greedy = greedy

    def unfreeze(self) -> None:
        """Goes back to exploring and learning after `freeze`."""
        self._require_no_pending_action("unfreeze")
        self._progress.is_frozen = False
        self._start_background()

    def inspect(self, observation: Any, *, action_mask: Any = None) -> Inspection:
        """Looks at one observation, or at each of a batch, as if it came next. Changes nothing."""
        steady = self._background.split.steady_policy() if self._background else None
        with steady or contextlib.nullcontext(self._agent.policy) as policy:
            return inspect(policy, self._progress.memory.arrays, observation, action_mask)

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Saves the whole learner, and returns the folder. `reverie.load` reads its policy.

        `out` is a new folder, or one that this learner was saved to or loaded from.
        """
        self._require_no_pending_action("save")
        folder = RunFolder(out)
        if (key := folder.path.resolve()) not in self._stores:
            folder.require_empty()
        with self._steady(), folder.locked():
            with self._calling():
                state = self._session.get_state(with_spaces=True) | {"progress": self._progress.get_state()}
            store = self._stores.setdefault(key, CheckpointStore(key / folder.checkpoints.name))
            self._session.write_plan(folder, self.steps)
            store.save(self.steps, state, number=max(self.steps, store.newest() + 1))
            self._session.save_policy(folder, self.steps)
            folder.note(backend=self._session.backend)
        return folder.path

    @classmethod
    @command
    def load(cls, path: str | os.PathLike[str], *, steps: int | None = None, device: str | None = None) -> "Learner":
        """Loads a learner exactly as it was saved. `steps` is a new length for its schedules."""
        folder = RunFolder(path)
        plan = folder.read_plan()
        if plan.env_name != NO_ENV:
            raise InputError(f"{folder.path} was not written by a learner's save(). Use reverie.resume.")
        folder.require_unedited(plan)
        key = folder.path.resolve()
        store = CheckpointStore(key / folder.checkpoints.name)
        if (state := store.load_latest(Console().warn)) is None:
            raise InputError(f"{folder.checkpoints} holds no checkpoint. Restore that folder from a copy.")
        plan = plan.with_run(steps=plan.run.steps if steps is None else steps, device=device or plan.run.device)
        observation_space, action_space = map(space_from_json, state["spaces"])
        learner = cls(plan, observation_space, action_space, state)
        with learner._session.restoring(state, store, folder) as restored:
            learner._progress.memory.follow_policy()
            learner._progress.set_state(restored["progress"])
        learner._stores[key] = store
        if not learner.frozen:
            learner._start_background()
        return learner

    def _require_no_pending_action(self, call: str) -> None:
        if self._pending is not None:
            raise InputError(
                f"{call}() cannot come between act() and observe(). "
                "Call observe() with the last action's outcome, or reset() to abandon the episode."
            )

    def _encode(self, action: Any, *, is_lenient: bool = False) -> np.ndarray:
        try:
            return self._actions.encode_one(action, is_lenient=is_lenient)
        except BadAction as error:
            raise InputError(f"action {error}.") from error
