"""Saves a run in progress as a checkpoint, and restores it from one."""

import time
from typing import NamedTuple

import numpy as np

from reverie.core.console import Console
from reverie.core.state import State
from reverie.distributed.joining import all_or_none
from reverie.distributed.ranks import Ranks
from reverie.envs.vector import VectorEnv
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.config import CHECKPOINT_SECONDS
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.training.collectors.collector import Collector
from reverie.training.curriculum import Changes
from reverie.training.schedule import Schedule
from reverie.training.session import Session


class Latest(NamedTuple):
    """A rank's store, and what it has loaded."""

    store: CheckpointStore
    state: State | None


def load_latest(folder: RunFolder, ranks: Ranks, console: Console) -> Latest:
    """The newest checkpoint that every rank has whole. A kill may have come between two ranks' writes."""
    store = CheckpointStore(folder.checkpoints_of(ranks.rank))
    newest = None
    while True:
        with all_or_none(ranks):
            state = store.load_latest(console.warn, newest)
        numbers = ranks.gather(store.loaded)
        newest = min(numbers)
        if newest == max(numbers):
            return Latest(store, state)


class Checkpointer:
    """Checkpoints one rank's tally, agent and environments. The first rank also writes the latest policy."""

    def __init__(self, session: Session, collector: Collector, changes: Changes, folder: RunFolder) -> None:
        self._session = session
        self._collector = collector
        self._agent = session.agent
        self._tally = collector.tally
        self._changes = changes
        self._folder = folder
        self._ranks = self._agent.setup.ranks
        self._store = CheckpointStore(folder.checkpoints_of(self._ranks.rank))
        self._saved_at = time.monotonic()
        self._finished_envs: State | None = None
        self._in_flight: State | None = None  # the step that a hang interrupted
        self.saved_step: int | None = None
        self.saved_epochs = 0
        self.log_marks: dict[str, int] = {}  # how far the logs had got at the restored checkpoint

    def is_old(self) -> bool:
        """Whether the default time between checkpoints has passed since the last one."""
        return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def save(self, logs: Logs | None, *, failed: int | None = None) -> None:
        """Writes a checkpoint, unless a weight or a trace is unsound. Every rank must call it at the same step.

        `failed` is the environment whose call did not end well. The checkpoint is then of the last whole step.
        """
        tally, session = self._tally, self._session
        state = {"tally": tally.get_state(), **session.get_state(with_spaces=session.is_offline)}
        state["envs"] = self._finished_envs or self._collector.env_state(failed)
        state |= {"changes": self._changes.history, "logs": logs.sync() if logs else {}}
        if state["envs"].get("is_in_mid_step"):
            state["decision"] = self._in_flight or self._agent.step_in_flight() or {}
        self._store.folder = self._folder.checkpoints_of(self._ranks.rank)
        self._store.save(tally.step, state, number=tally.step + tally.pretraining_epochs)
        self._ranks.gather(None)  # it is whole only once every rank has written its part
        self.saved_step, self.saved_epochs = tally.step, tally.pretraining_epochs
        self.save_latest_policy()
        if not self._ranks.rank:
            self._folder.note(backend=session.backend, curriculum=self._changes.history)
        self._saved_at = time.monotonic()

    def save_latest_policy(self) -> None:
        """Writes the run's policy file, on the first rank."""
        if not self._ranks.rank:
            self._session.save_policy(self._folder, self._tally.step)

    def take_actions_in_flight(self) -> np.ndarray | None:
        """Once after a resume from a hang in a step: the actions that the agent had chosen, and now waits on."""
        saved, self._in_flight = self._in_flight, None
        return self._agent.resume_step(saved) if saved else None

    def restore(self, latest: Latest, schedule: Schedule, pool: VectorEnv | None) -> None:
        """Puts the tally, the agent and the environments in the loaded state, and drops later checkpoints."""
        assert latest.state
        self._store = latest.store
        with self._session.restoring(latest.state, self._store, self._folder) as state:
            self._tally.set_state(state["tally"])
            self._tally.follow_first_rank(self._ranks)
            self._changes.restore(state["changes"])
            self._in_flight = state.get("decision")
            if pool:
                self._restore_envs(pool, state["envs"], is_finished=schedule.is_finished())
        self.saved_step, self.saved_epochs = self._tally.step, self._tally.pretraining_epochs
        self.log_marks = state["logs"]
        self._store.drop_after(self._store.loaded)

    def _restore_envs(self, pool: VectorEnv, saved: State, *, is_finished: bool) -> None:
        replays = self._session.plan.run.restore_env == "replay"
        can_go_on = self._in_flight != {} and not is_finished
        lost = pool.restore(saved, replay=replays and can_go_on, on_progress=self._show_replay)
        if is_finished:  # it leaves its environments alone, and their saved state with them
            self._finished_envs = saved
            return
        if reason := self._why_not_exact(pool, lost, replays=replays):
            self._session.console.warn(f"{reason}, so this resume is not exact.")
        if lost:
            self._in_flight = None
        with self._session.entered():
            for index in lost:
                self._agent.abandon(index, pool.observations)

    def _show_replay(self, done: int, total: int) -> None:
        if done < total:
            self._session.console.now_and_then(f"Replaying the open episodes: {done:,}/{total:,} steps", seconds=2)

    def _why_not_exact(self, pool: VectorEnv, lost: list[int], *, replays: bool) -> str:
        if self._in_flight == {}:
            return (
                "An environment hung between this agent's act() and observe(). Every environment starts a new episode"
            )
        if not (replays and lost):
            return ""
        if pool.info.count:
            return "A batched environment starts new episodes"
        return (
            f"Environments {[pool.first + index for index in lost]} could not be restored: their seed and actions do "
            "not determine the episode, or it outgrew the action log. They start new episodes"
        )
