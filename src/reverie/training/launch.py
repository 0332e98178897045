"""Starts and resumes runs, with or without an environment: builds a session, and hands it to the trainer."""

import contextlib
import dataclasses
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.agents.registry import AgentLike
from reverie.core.console import Console
from reverie.core.errors import InputError, suggest
from reverie.core.spaces import Space, space_from_json
from reverie.core.state import State
from reverie.distributed.joining import all_or_none, join_ranks
from reverie.distributed.ranks import ALONE, Ranks
from reverie.envs.first import FirstEnv
from reverie.envs.source import NO_ENV, OFFLINE, EnvLike
from reverie.envs.vector import VectorEnv
from reverie.storage.config import OFFLINE_RESUME_FIELDS, RESUME_FIELDS, STAND_IN_FIELDS
from reverie.storage.folder import RunFolder
from reverie.storage.plan import Plan, plan_new_run
from reverie.storage.sources import training_source, with_code_named
from reverie.training.checkpointing import load_latest
from reverie.training.connecting import connected, evaluated_source, require_units_as_before, try_out
from reverie.training.hooks import Callbacks, import_wandb
from reverie.training.session import Session
from reverie.training.trainer import Trainer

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
    agent: AgentLike | None,
    env: EnvLike | None,
    config: Path | None,
    given: Mapping[str, Any],
    console: Console,
    callbacks: Callbacks,
) -> Run:
    """Plans a new run, makes its folder, and trains until it finishes or is stopped."""
    started = time.monotonic()
    with contextlib.closing(FirstEnv()) as first_env:
        plan, source, out = plan_new_run(agent, env, config, given, first_env=first_env)
        ranks = _join(plan, console)

        def head_start(session: Session, pool: VectorEnv | None) -> None:
            session.give_head_start(pool.info.family if pool else "")

        building = connected(plan, source, console, ranks, saved=None, first_env=first_env)
        return _start(building, head_start, out, ranks, callbacks, started)


def start_offline(
    plan: Plan,
    spaces: tuple[Space, Space],
    console: Console,
    callbacks: Callbacks,
    *,
    updates: int | None,
    held_out: float,
    out: str | None,
) -> Run:
    """Likewise, from data alone."""

    def head_start(session: Session, pool: VectorEnv | None) -> None:
        session.give_head_start(held_out=held_out)
        _set_length(session, updates)

    if callbacks.on_evaluation and not plan.run.eval_env:
        raise InputError("on_evaluation needs an environment to evaluate on. Give eval_env, or use on_metrics.")
    _join(plan, console, alone=True)
    building = _without_env(plan, spaces, console, None)
    return _start(building, head_start, out, ALONE, callbacks, time.monotonic(), held_out=held_out)


def _start(
    building: contextlib.AbstractContextManager[tuple[Session, Any]],
    head_start: Callable[[Session, VectorEnv | None], None],
    out: str | None,
    ranks: Ranks,
    callbacks: Callbacks,
    started: float,
    **facts: Any,
) -> Run:
    with contextlib.ExitStack() as stack:
        # Everything is built before the folder is, so that bad input leaves nothing behind.
        with all_or_none(ranks):
            if out is not None:
                RunFolder(out).require_empty()
            session, pool = stack.enter_context(building)
        head_start(session, pool)
        with all_or_none(ranks):
            try_out(session, pool)  # only now does the policy know its demonstrations' units
        with all_or_none(ranks):
            if not ranks.rank:
                folder = RunFolder.unused(session.plan) if out is None else RunFolder(out)
                stack.enter_context(folder.locked())
                folder.require_empty()
                session.write_plan(folder)
                folder.note(parameters=session.agent.policy.parameter_counts(), **facts)
                out = os.fspath(folder.path)
        out = ranks.gather(out)[0]
        if ranks.rank:
            folder = RunFolder(out or "")
        with all_or_none(ranks):
            _wait_until_visible(folder)
        stack.enter_context(folder.pinned())
        return _train(Trainer(session, pool, evaluated_source(session, pool), folder, callbacks, started))


def resume_run(
    folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], console: Console, callbacks: Callbacks
) -> Run:
    """Continues a run from its latest whole checkpoint, with `changes` to the settings that may change."""
    started = time.monotonic()
    saved = folder.read_plan()
    is_offline = saved.env_name == OFFLINE
    _require_changeable([*changes, *["env"] * (is_offline and env is not None)], is_offline=is_offline)
    if saved.env_name == NO_ENV:
        raise InputError(f"{folder.path} holds a step-by-step learner. To go on, use reverie.Learner.load in Python.")
    changes = with_code_named(changes)
    updates = changes.pop("updates", None)
    plan = saved.resumed_with(changes)
    ranks = _join(plan, console, alone=is_offline)
    with contextlib.ExitStack() as stack:
        with all_or_none(ranks):
            if not ranks.rank:
                stack.enter_context(folder.locked())
            stack.enter_context(folder.pinned())
            _require_world_size(folder, ranks)
            folder.require_unedited(saved, ignoring="" if env is None else "env")
        latest = load_latest(folder, ranks, console)
        if latest.state is None and (is_offline or folder.has_results()):
            raise InputError(
                f"{folder.checkpoints} holds no checkpoint, so this run cannot go on. Nothing was changed. "
                f"Restore that folder from a copy, or train again with --config {shlex.quote(str(folder.config))}"
            )
        step = latest.state["tally"]["step"] if latest.state and not is_offline else 0
        if not is_offline and plan.run.steps <= step - plan.run.num_envs * ranks.size:
            raise InputError(f"steps is the run's new total, so it must be at least {step}, got {plan.run.steps}.")
        with all_or_none(ranks):
            if latest.state and is_offline:
                observation_space, action_space = map(space_from_json, latest.state["spaces"])
                building: Any = _without_env(plan, (observation_space, action_space), console, latest.state)
            else:
                source = training_source(saved.env_name if env is None else env, plan.run)
                source = dataclasses.replace(source, allows_statistics=True)  # an older release's run may have them
                plan = dataclasses.replace(plan, env_name=source.name)
                building = connected(plan, source, console, ranks, saved=latest.state, asked=changes)
            session, pool = stack.enter_context(building)
            if pool and latest.state:
                require_units_as_before(folder, pool)
            if "eval_env" in changes or "eval_env_args" in changes:
                try_out(session, pool)
        trainer = Trainer(session, pool, evaluated_source(session, pool), folder, callbacks, started)
        if latest.state:
            trainer.checkpointer.restore(latest, trainer.schedule, pool)
        else:
            session.give_head_start(pool.info.family)
        del latest
        if is_offline:
            _set_length(session, updates)
        console.say(f"Resuming from {'epoch' if is_offline else 'step'} {trainer.schedule.position}")
        if not ranks.rank:
            session.write_plan(folder, step)
        return _train(trainer)


def _require_changeable(names: list[str], *, is_offline: bool) -> None:
    allowed = OFFLINE_RESUME_FIELDS if is_offline else RESUME_FIELDS + STAND_IN_FIELDS
    for name in (name for name in names if name not in allowed):
        length = f" Its length is set by {'updates' if is_offline else 'steps'}."
        hint = length if name in ("steps", "updates") else suggest(name, allowed)
        raise InputError(f"resume cannot change '{name}'{' of an offline run' * is_offline}.{hint}")


def _set_length(session: Session, updates: int | None) -> None:
    """Of an offline run, which by default is evaluated up to ten times if it has an `eval_env`."""
    if updates:
        session.change_settings(session.agent.settings_for_updates(updates))
    if session.plan.run.eval_every is None:
        every = max(math.ceil(session.agent.pretraining_epochs / 10), 1) if session.plan.run.eval_env else 0
        session.plan = session.plan.with_run(eval_every=every)


@contextlib.contextmanager
def _without_env(
    plan: Plan, spaces: tuple[Space, Space], console: Console, saved: State | None
) -> Iterator[tuple[Session, None]]:
    session = Session.without_env(plan, *spaces, console, saved)
    with session.arithmetic:
        yield session, None


def _join(plan: Plan, console: Console, *, alone: bool = False) -> Ranks:
    if plan.run.wandb:
        import_wandb()
    ranks = ALONE if alone else join_ranks(plan.run.rank_timeout)
    console.quiet = console.quiet or ranks.rank > 0
    return ranks


def _wait_until_visible(folder: RunFolder) -> None:
    deadline = time.monotonic() + _SHARED_FOLDER_SECONDS
    while not folder.record.exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"{folder.path} cannot be seen from this machine. Put out on a file system that all share."
            )
        time.sleep(0.2)


def _require_world_size(folder: RunFolder, ranks: Ranks) -> None:
    size = folder.world_size()
    if size is not None and size != ranks.size:
        raise InputError(
            f"{folder.path} has world size {size}, and can go on only with the same, not {ranks.size}. "
            f"Run: {folder.resume_command(size)}"
        )


def _train(trainer: Trainer) -> Run:
    session, schedule, tally, folder = trainer.session, trainer.schedule, trainer.tally, trainer.folder
    plan, say = session.plan, session.console.say
    where = "offline" if session.is_offline else f"on {plan.env_name}"
    say(f"Training {plan.kind.label} {where} with preset {plan.preset}, into {folder.path}")
    for line in [*session.describe(), *_describe_machinery(session, trainer.pool)]:
        say(f"  {line}")
    trainer.run()
    if schedule.has_reached_its_return():
        say(f"Reached a return of {plan.run.stop_at_return:g}. To train on, resume with --stop-at-return none")
    if schedule.is_finished():
        unit = ("epoch" if session.is_offline else "step") + "s" * (schedule.position != 1)
        say(f"Done: {schedule.position:,} {unit} in {tally.wall_time:,.1f} s. The run is in {folder.path}")
    return Run(folder.path, tally.step, tally.episode_return, schedule.is_finished())


def _describe_machinery(session: Session, pool: VectorEnv | None) -> Iterator[str]:
    run, setup = session.plan.run, session.agent.setup
    machinery = f"{session.backend} back end; device {setup.device}, threads {run.threads}"
    if pool is None:
        yield machinery
        return
    yield from (f"{name} is text, and is left out" for name in pool.info.left_out)
    if run.action_mask and (convention := pool.mask_convention()):
        yield f"masked by {convention}"
    if pool.info.is_compilable:
        yield from pool.describe()
    if pool.info.count:
        yield "The environment is a batch, so a resume will start new episodes, and will not be exact."
    if (pool.source.is_object or pool.info.device) and not (run.eval_every or run.eval_env):
        yield "The run is not evaluated. For that, give it an environment to evaluate on: --eval-env, or eval_env=."
    if run.hardware:
        yield "It is hardware: there is one connection, and no command is replayed."
    if run.real_time:
        yield "It learns beside the control loop, so no two runs are equal bit for bit."
    on_each = f", on each of {setup.ranks.size} ranks" if setup.ranks.size > 1 else ""
    yield f"{machinery}, environments {pool.count}{on_each}"
