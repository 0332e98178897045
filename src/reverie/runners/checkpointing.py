"""Saves a training run's state as a checkpoint, and restores it from one."""

import time

from reverie.agents.protocol import Agent
from reverie.core.console import Console
from reverie.core.errors import diverged
from reverie.core.state import State
from reverie.envs.pool import EnvPool
from reverie.runners.building import backend_of, refusing_misfits
from reverie.runners.ranks import all_or_none
from reverie.runners.schedule import Schedule
from reverie.runners.tally import Tally
from reverie.runs.checkpoints import CheckpointStore
from reverie.runs.config import CHECKPOINT_SECONDS
from reverie.runs.folder import RunFolder
from reverie.runs.logs import Logs
from reverie.runs.migrations import migrated
from reverie.runs.plan import Plan
from reverie.runs.policy_file import save_policy


class Checkpointer:
    """Checkpoints one rank's tally, agent and environments. The first rank also writes the latest policy."""

    def __init__(
        self, plan: Plan, agent: Agent, pool: EnvPool, tally: Tally, folder: RunFolder, console: Console
    ) -> None:
        self._plan = plan
        self._agent = agent
        self._pool = pool
        self._tally = tally
        self._folder = folder
        self._console = console
        self._ranks = agent.setup.ranks
        self._store = CheckpointStore(folder.checkpoints_of(self._ranks.rank))
        self._saved_at = time.monotonic()
        self._finished_envs: State | None = None
        self.saved_step: int | None = None
        self.log_marks: dict[str, int] = {}  # how far the logs had got at the restored checkpoint
        self.envs_to_reset = list(range(pool.count))  # those that no checkpoint has brought back

    def is_old(self) -> bool:
        """Whether the default time between checkpoints has passed since the last one."""
        return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS

    def save(self, logs: Logs | None) -> None:
        """Writes a checkpoint, unless a weight is not finite. Every rank must call it at the same step."""
        tally = self._tally
        if not all(weight.isfinite().all() for weight in self._agent.policy.parameters()):
            raise diverged("a weight")
        state = {
            "tally": tally.get_state(),
            "agent": self._agent.get_state(),
            "envs": self._finished_envs or self._pool.get_state(),
            "logs": logs.sync() if logs else {},
        }
        self._store.save(tally.step, state, number=tally.step + tally.pretraining_epochs)
        self._ranks.gather(None)  # it is whole only once every rank has written its part
        self.saved_step = tally.step
        self.save_latest_policy()
        if not self._ranks.rank:
            self._folder.record_backend(backend_of(self._agent))
        self._saved_at = time.monotonic()

    def save_latest_policy(self) -> None:
        """Writes the run's policy file, on the first rank."""
        if not self._ranks.rank:
            save_policy(self._folder.policy, self._plan.kind, self._agent.policy, self._tally.step)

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
            self._agent.set_state(state["agent"])
            lost = pool.restore(state["envs"], replay=replays and not schedule.is_finished())
        self.saved_step = self._tally.step
        self.log_marks = state["logs"]
        if schedule.is_finished():  # it leaves its environments alone, and their saved state with them
            self._finished_envs = state["envs"]
            lost = []
        self.envs_to_reset = lost
        for index in lost:
            self._agent.abandon(index, pool.observations)
        if lost and replays:
            self._console.warn(
                f"Environments {[pool.first + index for index in lost]} could not be restored: their seed and "
                "actions do not determine the episode, or it outgrew the action log. They start new episodes, so "
                "this resume is not exact."
            )
        self._store.drop_after(self._store.loaded)
