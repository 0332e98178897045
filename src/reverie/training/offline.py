"""Runs that learn from data alone. They make no environment."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

from reverie.agents.off_policy import UPDATES_IN_AN_EPOCH
from reverie.agents.parts.imitation_config import ImitationConfig
from reverie.core.actions import ActionLayout
from reverie.core.console import Console
from reverie.core.errors import InputError, suggest
from reverie.core.observations import ObservationLayout
from reverie.core.seeds import derive_generator
from reverie.core.spaces import Space, leaves, path_name, space_from_json, space_to_json
from reverie.core.state import State
from reverie.distributed.process import fixed_arithmetic
from reverie.memory.demonstrations import DemonstratedSteps
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.config import CHECKPOINT_SECONDS, OFFLINE_RESUME_FIELDS
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Logs
from reverie.storage.migrations import migrated
from reverie.storage.plan import Plan
from reverie.storage.policy_file import save_policy
from reverie.training.building import (
    agent_state,
    backend_of,
    build_agent,
    noting_stale_traces,
    read_demos,
    refusing_misfits,
    require_sound,
    restore_agent,
)
from reverie.training.held_out import action_error, hold_out
from reverie.training.inheriting import inherit
from reverie.training.launch import Run
from reverie.training.stopping import Stopper


def start_offline(plan: Plan, spaces: tuple[Space, Space], held_out: float, out: str | None, console: Console) -> Run:
    """Reads the data, makes the run's folder, and learns until the run finishes or is stopped."""
    if out is not None:
        RunFolder(out).require_empty()
    trainer = OfflineTrainer(plan, *spaces, console)
    with fixed_arithmetic(trainer.plan.run.threads or 1):
        with trainer.agent.setup.surroundings.entered():
            trainer.take_in_data(held_out)
        folder = RunFolder.unused(plan) if out is None else RunFolder(out)
        with folder.locked(), folder.pinned():
            folder.require_empty()
            trainer.write_plan(folder)
            folder.note(held_out=held_out)
            return trainer.run(folder, CheckpointStore(folder.checkpoints))


def resume_offline(folder: RunFolder, changes: Mapping[str, Any], console: Console) -> Run:
    """Continues one from its latest checkpoint, which holds its data too."""
    for name in changes:
        if name not in OFFLINE_RESUME_FIELDS:
            raise InputError(
                f"resume cannot change '{name}' of an offline run.{suggest(name, OFFLINE_RESUME_FIELDS)} "
                "To learn more, give the run to offline or train as --init-from."
            )
    with folder.locked(), folder.pinned():
        plan = folder.read_plan()
        folder.require_unedited(plan)
        store = CheckpointStore(folder.checkpoints)
        if (state := store.load_latest(console.warn)) is None:
            raise InputError(f"{folder.checkpoints} holds no checkpoint. Restore it from a copy, or start a new run.")
        observation_space, action_space = map(space_from_json, state["spaces"])
        trainer = OfflineTrainer(plan.with_run(**changes), observation_space, action_space, console)
        with refusing_misfits(folder):
            trainer.restore(migrated(state, store.loaded_version, plan.kind.name, trainer.agent), folder)
        del state
        store.drop_after(store.loaded)
        trainer.write_plan(folder)
        console.say(f"Resuming from epoch {trainer.epochs}")
        with fixed_arithmetic(trainer.plan.run.threads or 1):
            return trainer.run(folder, store)


class OfflineTrainer:
    """Has an agent pretrain, and logs each epoch."""

    def __init__(self, plan: Plan, observation_space: Space, action_space: Space, console: Console) -> None:
        layouts = (ObservationLayout(observation_space), ActionLayout(action_space))
        self.plan, self.agent = build_agent(plan, *layouts, console)
        self.console = console
        self.epochs = 0
        self._held_out: DemonstratedSteps | None = None  # cloning keeps its own
        self._log_marks: dict[str, int] = {}
        self._stopper = Stopper(self.agent.setup.ranks, time.monotonic(), plan.run.time_limit)
        self._saved_at = time.monotonic()

    def take_in_data(self, held_out: float) -> None:
        """For a new run."""
        plan = self.plan
        agent = self.agent
        inherit(plan, agent, self.console)
        episodes = read_demos(plan, agent, self.console)
        if not isinstance(plan.agent, ImitationConfig):
            generator = derive_generator(plan.run.seed, "held out")
            episodes, self._held_out = hold_out(episodes, held_out, agent.policy.frame_stack, generator)
        agent.learn_from(episodes)

    def write_plan(self, folder: RunFolder) -> None:
        """Writes the run's settings."""
        folder.write_plan(self.plan, self.agent.setup.device, 1, backend_of(self.agent))

    def restore(self, state: State, folder: RunFolder) -> None:
        """From a checkpoint."""
        self.epochs = state["epochs"]
        self._log_marks = state["logs"]
        restore_agent(self.agent, state, folder)
        if state["held_out"]:
            self._held_out = DemonstratedSteps(self.agent.policy.frame_stack)
            self._held_out.set_state(state["held_out"])

    @property
    def _total_epochs(self) -> int:
        config: Any = self.plan.agent
        if isinstance(config, ImitationConfig):
            return config.cloning_epochs(has_demos=True)
        return math.ceil(config.pretrain_updates / UPDATES_IN_AN_EPOCH)

    def run(self, folder: RunFolder, store: CheckpointStore) -> Run:
        """Learns until the run finishes or is stopped. Either way it ends with a checkpoint."""
        agent = self.agent
        stopper = self._stopper
        self._describe(folder)
        with (
            contextlib.closing(Logs(folder, (), self._log_marks)) as logs,
            stopper.request.listening(),
            noting_stale_traces(folder),
            agent.setup.surroundings.entered(),
            self.console.progress(self.epochs, self._total_epochs, unit="epoch"),
        ):
            self._save(folder, store, logs)
            agent.warm_up()
            started = time.monotonic()
            while agent.needs_pretraining and not stopper.is_asked():
                row = self._train_epoch()
                logs.add_pretraining(row)
                stopper.has_worked = True
                if self._checkpoint_is_due():
                    self._save(folder, store, logs)
                note = ", ".join(f"{name} {row[name]:.4g}" for name in ("loss", "held_out_loss") if name in row)
                self.console.advance(self.epochs, time.monotonic() - started, note)
            self._save(folder, store, logs)
        if agent.needs_pretraining:
            self.console.say(f"Stopped, with a checkpoint at epoch {self.epochs}. To go on: {folder.resume_command()}")
        else:
            self.console.say(f"Done: {self.epochs:,} epochs. The run is in {folder.path}")
        stopper.pass_on()
        return Run(folder.path, 0, None, not agent.needs_pretraining)

    def _describe(self, folder: RunFolder) -> None:
        say = self.console.say
        setup = self.agent.setup
        say(f"Training {self.plan.kind.label} offline with preset {self.plan.preset}, into {folder.path}")
        for path, leaf in leaves(setup.observations.space):
            say(f"  {path_name('observation', path)}: {leaf}")
        say(f"  {setup.actions}")

    def _train_epoch(self) -> dict[str, float]:
        self.epochs += 1
        row: dict[str, float] = {"epoch": self.epochs}
        row |= self.agent.pretrain()
        if self.agent.updates:
            row["updates"] = self.agent.updates
        if self._held_out:
            row["held_out_loss"] = action_error(self.agent.policy, self._held_out)
        return row

    def _checkpoint_is_due(self) -> bool:
        every = self.plan.run.checkpoint_every
        if every is None:
            return time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS
        return bool(every) and self.epochs % every == 0

    def _save(self, folder: RunFolder, store: CheckpointStore, logs: Logs) -> None:
        agent = self.agent
        require_sound(agent)
        state = {
            "spaces": [space_to_json(layout.space) for layout in (agent.setup.observations, agent.setup.actions)],
            "epochs": self.epochs,
            "held_out": self._held_out.get_state() if self._held_out else None,
            **agent_state(agent),
            "logs": logs.sync(),
        }

        def write() -> None:
            store.folder = folder.checkpoints
            store.save(0, state, number=self.epochs)
            save_policy(folder.policy, self.plan.kind, agent.policy, 0)
            folder.note(backend=backend_of(agent))

        folder.write_wherever_it_is(write)
        self._saved_at = time.monotonic()
