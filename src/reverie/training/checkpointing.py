"""Saves a training run's state as a checkpoint, and restores it from one."""

import time

import numpy as np

from reverie.core.console import Console
from reverie.core.state import State
from reverie.distributed.joining import all_or_none
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.config import CHECKPOINT_SECONDS
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.storage.migrations import migrated
from reverie.storage.plan import Plan
from reverie.storage.policy_file import save_policy
from reverie.training.building import agent_state, backend_of, refusing_misfits, require_sound, restore_agent
from reverie.training.collectors.fast import Collector
from reverie.training.curriculum import Changes
from reverie.training.in_flight import capture_decision, restore_decision
from reverie.training.schedule import Schedule


class Checkpointer:
    """Checkpoints one rank's tally, agent and environments. The first rank also writes the latest policy."""

    def __init__(
        self,
        plan: Plan,
        collector: Collector,
        changes: Changes,
        folder: RunFolder,
        console: Console,
    ) -> None:
        self._plan = plan
        self._collector = collector
        self._agent = collector.agent
        self._pool = collector.pool
        self._tally = collector.tally
        self._changes = changes
        self._folder = folder
        self._console = console
        self._ranks = self._agent.setup.ranks
        self._store = CheckpointStore(folder.checkpoints_of(self._ranks.rank))
        self._saved_at = time.monotonic()
        self._finished_envs: State | None = None
        self._decision: State | None = None  # of the step that a hang interrupted
        self.saved_step: int | None = None
        self.log_marks: dict[str, int] = {}  # how far the logs had got at the restored checkpoint

    def is_old(self) -> bool:
        """Whether the default time between checkpoints has passed since the last one."""
        return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def save(self, logs: Logs | None, *, failed: int | None = None) -> None:
        """Writes a checkpoint, unless a weight or a trace is unsound. Every rank must call it at the same step.

        `failed` is the environment whose call did not end well. The checkpoint is then of the last whole step.
        """
        tally = self._tally
        require_sound(self._agent)
        envs = self._finished_envs or self._collector.env_state(failed)
        state = {
            "tally": tally.get_state(),
            **agent_state(self._agent),
            "envs": envs,
            "changes": self._changes.history,
            "logs": logs.sync() if logs else {},
        }
        if envs.get("is_in_mid_step"):
            state["decision"] = self._decision or capture_decision(self._agent) or {}

        def write() -> None:
            self._store.folder = self._folder.checkpoints_of(self._ranks.rank)
            self._store.save(tally.step, state, number=tally.step + tally.pretraining_epochs)

        self._folder.write_wherever_it_is(write)
        self._ranks.gather(None)  # it is whole only once every rank has written its part
        self.saved_step = tally.step
        self.save_latest_policy()
        if not self._ranks.rank:
            facts = {"backend": backend_of(self._agent), "curriculum": self._changes.history}
            self._folder.write_wherever_it_is(lambda: self._folder.note(**facts))
        self._saved_at = time.monotonic()

    def save_latest_policy(self) -> None:
        """Writes the run's policy file, on the first rank."""
        if not self._ranks.rank:
            self._folder.write_wherever_it_is(
                lambda: save_policy(self._folder.policy, self._plan.kind, self._agent.policy, self._tally.step)
            )

    def take_actions_in_flight(self) -> np.ndarray | None:
        """Once after a resume from a hang in a step: the actions that the agent had chosen, and now waits on."""
        decision = self._decision
        self._decision = None
        return restore_decision(self._agent, decision) if decision else None

    def load(self) -> State | None:
        """The newest checkpoint that every rank has whole, or None. A kill may have come between two ranks' writes."""
        newest = None
        while True:
            with all_or_none(self._ranks):
                state = self._store.load_latest(self._console.warn, newest)
            numbers = self._ranks.gather(self._store.loaded)
            newest = min(numbers)
            if newest == max(numbers):
                return state

    def restore(self, state: State, schedule: Schedule) -> None:
        """Puts the tally, the agent and the environments in the state that `load` gave, and drops later checkpoints."""
        pool = self._pool
        replays = self._plan.run.restore_env == "replay"
        with refusing_misfits(self._folder):
            state = migrated(state, self._store.loaded_version, self._plan.kind.name, self._agent)
            self._tally.set_state(state["tally"])
            self._tally.follow_first_rank(self._ranks)
            self._changes.restore(state["changes"])
            restore_agent(self._agent, state, self._folder)
            can_go_on = state.get("decision") != {} and not schedule.is_finished()
            lost = pool.restore(state["envs"], replay=replays and can_go_on, on_progress=self._show_replay)
        self.saved_step = self._tally.step
        self.log_marks = state["logs"]
        self._decision = state.get("decision")
        if schedule.is_finished():  # it leaves its environments alone, and their saved state with them
            self._finished_envs = state["envs"]
        else:
            self._give_up(lost, warn=replays)
        self._store.drop_after(self._store.loaded)

    def _show_replay(self, done: int, total: int) -> None:
        if done < total:
            self._console.now_and_then(f"Replaying the open episodes: {done:,}/{total:,} steps", seconds=2)

    def _give_up(self, lost: list[int], *, warn: bool) -> None:
        """Cuts short the episodes that did not come back."""
        pool = self._pool
        if self._decision == {}:
            self._console.warn(
                "An environment hung between this agent's act() and observe(). Every environment starts a new "
                "episode, so this resume is not exact."
            )
            warn = False
        elif pool.info.count and warn:
            self._console.warn("A batched environment starts new episodes, so this resume is not exact.")
            warn = False
        if lost:
            self._decision = None
        for index in lost:
            self._agent.abandon(index, pool.observations)
        if lost and warn:
            self._console.warn(
                f"Environments {[pool.first + index for index in lost]} could not be restored: their seed and "
                "actions do not determine the episode, or it outgrew the action log. They start new episodes, so "
                "this resume is not exact."
            )
