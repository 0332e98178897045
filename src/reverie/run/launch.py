"""Starts and resumes runs: builds the environments and the agent, and hands them to the loop."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.agents.base import Agent
from reverie.core.errors import InputError, suggest
from reverie.core.state import State
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvLike, EnvSource, find_env
from reverie.nn.team import Team
from reverie.run.building import build_agent, give_head_start
from reverie.run.config import RESUME_FIELDS
from reverie.run.console import Console
from reverie.run.folder import RunFolder
from reverie.run.hooks import Callbacks, import_wandb
from reverie.run.loop import Trainer
from reverie.run.plan import Plan, plan_new_run
from reverie.run.process import fixed_arithmetic
from reverie.run.ranks import all_or_none, join_team
from reverie.storage.checkpoints import CheckpointStore

_SHARED_FOLDER_SECONDS = 60  # a network file system may be this slow to show another machine's new file


@dataclass(frozen=True)
class Run:
    """A run that has ended. It can be passed wherever a run folder is expected."""

    path: Path
    steps: int
    episode_return: float | None  # as in the last row of metrics.csv
    finished: bool = True  # False if the time limit or a callback stopped it first

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def start_run(
    agent_name: str | None,
    env: EnvLike | None,
    config: Path | None,
    given: Mapping[str, Any],
    console: Console,
    callbacks: Callbacks,
) -> Run:
    started = time.monotonic()
    plan, source, out = plan_new_run(agent_name, env, config, given)
    team = _join(plan, console)
    with contextlib.ExitStack() as stack:
        # Everything is built before the folder is, so that bad input leaves nothing behind.
        with all_or_none(team):
            if out is not None:
                RunFolder(out).require_empty()
            plan, agent, pool = stack.enter_context(_built(plan, source, console, team))
        give_head_start(plan, agent, console)
        with all_or_none(team):
            if not team.rank:
                folder = RunFolder.unused(plan) if out is None else RunFolder(out)
                stack.enter_context(folder.locked())
                folder.require_empty()
                folder.write_plan(plan, agent.setup.device, team.size)
                out = os.fspath(folder.path)
        folder = RunFolder(team.gather(out)[0] or "")
        with all_or_none(team):
            _wait_until_visible(folder)
        return _train(Trainer(plan, agent, pool, folder, console, callbacks, started))


def resume_run(
    folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], console: Console, callbacks: Callbacks
) -> Run:
    started = time.monotonic()
    for name in changes:
        if name not in RESUME_FIELDS:
            raise InputError(f"resume cannot change '{name}'.{suggest(name, RESUME_FIELDS)}")
    saved = folder.read_plan()
    team = _join(saved.with_run(**changes), console)
    with contextlib.ExitStack() as stack:
        with all_or_none(team):
            if not team.rank:
                stack.enter_context(folder.locked())
            _require_world_size(folder, team)
            source = find_env(saved.env_name if env is None else env, saved.run.env_args)
            plan = dataclasses.replace(saved, env_name=source.name).with_run(**changes)
            plan, agent, pool = stack.enter_context(_built(plan, source, console, team))
        trainer = Trainer(plan, agent, pool, folder, console, callbacks, started)
        state = _load_common_checkpoint(trainer.store, team, console)
        if state is None and folder.policy.exists():
            raise InputError(
                f"{folder.checkpoints} holds no checkpoint, so this run cannot go on. Nothing was changed. "
                f"Restore that folder from a copy, or train again with --config {folder.config}"
            )
        step = state["tally"]["step"] if state else 0
        if plan.run.steps <= step - plan.run.num_envs * team.size:
            raise InputError(f"steps is the run's new total, so it must be at least {step}, got {plan.run.steps}.")
        console.say(f"Resuming from step {step}")
        if state:
            trainer.restore(state)
            trainer.store.drop_after(trainer.store.loaded)
        else:
            give_head_start(plan, agent, console)
        del state
        if not team.rank:
            folder.write_plan(plan, agent.setup.device, team.size)
        return _train(trainer)


def _join(plan: Plan, console: Console) -> Team:
    if plan.run.wandb:
        import_wandb()
    team = join_team(plan.run.rank_timeout)
    console.quiet = console.quiet or team.rank > 0
    return team


def _wait_until_visible(folder: RunFolder) -> None:
    deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
    while not folder.record.exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"{folder.path} cannot be seen from this machine. Put out on a file system that all share."
            )
        time.sleep(0.2)


def _require_world_size(folder: RunFolder, team: Team) -> None:
    size = folder.world_size()
    if size is not None and size != team.size:
        raise InputError(
            f"{folder.path} has world size {size}, and can go on only with the same, not {team.size}. "
            f"Run: {folder.resume_command(size)}"
        )


def _load_common_checkpoint(store: CheckpointStore, team: Team, console: Console) -> State | None:
    """The newest one that every rank has whole: a kill may have come between two ranks' writes."""
    newest = None
    while True:
        with all_or_none(team):
            state = store.load_latest(console.warn, newest)
        numbers = team.gather(store.loaded)
        newest = min(numbers)
        if newest == max(numbers):
            return state


@contextlib.contextmanager
def _built(plan: Plan, source: EnvSource, console: Console, team: Team) -> Iterator[tuple[Plan, Agent, EnvPool]]:
    run = plan.run
    with EnvPool(
        source,
        run.num_envs,
        workers=run.workers,
        seed=run.seed,
        life_loss_ends=run.life_loss_ends_episode,
        first=team.rank * run.num_envs,
    ) as pool:
        plan, agent = build_agent(plan, pool.observation_layout, pool.action_layout, console, team)
        with fixed_arithmetic(plan.run.threads or 1):
            yield plan, agent, pool


def _train(trainer: Trainer) -> Run:
    plan, agent, pool, tally = trainer.plan, trainer.agent, trainer.pool, trainer.tally
    folder, say, ranks = trainer.folder, trainer.console.say, trainer.team.size
    say(f"Training {plan.kind.name} on {plan.env_name} with preset {plan.preset}, into {folder.path}")
    for line in [*agent.policy.describe(), str(pool.action_layout)]:
        say(f"  {line}")
    for name in pool.info.left_out:
        say(f"  {name} is text, and is left out")
    on_each = f", on each of {ranks} ranks" if ranks > 1 else ""
    say(f"  {agent.path}; device {agent.setup.device}, threads {plan.run.threads}, environments {pool.count}{on_each}")
    trainer.run()
    if trainer.has_reached_its_return():
        say(f"Reached a return of {plan.run.stop_at_return:g}. To train on, resume with --stop-at-return none")
    if trainer.is_finished():
        say(f"Done: {tally.step:,} steps in {tally.wall_time:,.1f} s. The run is in {folder.path}")
    return Run(folder.path, tally.step, tally.episode_return, trainer.is_finished())
