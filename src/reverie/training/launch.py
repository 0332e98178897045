"""Starts and resumes runs: builds the environments and the agent, and hands them to the loop."""

import contextlib
import dataclasses
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reverie.agents.off_policy_config import TransitionConfig
from reverie.agents.protocol import Agent
from reverie.agents.registry import AgentLike
from reverie.core.console import Console
from reverie.core.errors import InputError, suggest
from reverie.distributed.joining import all_or_none, join_ranks
from reverie.distributed.process import fixed_arithmetic
from reverie.distributed.ranks import Ranks
from reverie.envs.first import FirstEnv
from reverie.envs.goals import goals_of
from reverie.envs.opening import open_envs
from reverie.envs.source import EnvLike, EnvSource
from reverie.envs.vector import VectorEnv
from reverie.inference.evaluation import require_fit, require_sampling
from reverie.robot.split_agent import require_splittable
from reverie.storage.config import RESUME_FIELDS, STAND_IN_FIELDS, RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.hardware import settings_of_one_machine
from reverie.storage.plan import Plan, plan_new_run
from reverie.storage.sources import evaluation_source, training_source, with_code_named
from reverie.training.building import backend_of, build_agent, connect, give_head_start
from reverie.training.hooks import Callbacks, import_wandb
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
    requested: AgentLike | None,
    env: EnvLike | None,
    config: Path | None,
    given: Mapping[str, Any],
    console: Console,
    callbacks: Callbacks,
) -> Run:
    """Plans a new run, makes its folder, and trains until it finishes or is stopped."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        first_env = stack.enter_context(contextlib.closing(FirstEnv()))
        plan, source, out = plan_new_run(requested, env, config, given, first_env=first_env)
        ranks = _join(plan, console)
        # Everything is built before the folder is, so that bad input leaves nothing behind.
        with all_or_none(ranks):
            if out is not None:
                RunFolder(out).require_empty()
            plan, agent, pool = stack.enter_context(_built(plan, source, console, ranks, first_env))
            _try_out(plan, agent, pool)
        give_head_start(plan, agent, console, pool.info.family)
        with all_or_none(ranks):
            if not ranks.rank:
                folder = RunFolder.unused(plan) if out is None else RunFolder(out)
                stack.enter_context(folder.locked())
                folder.require_empty()
                folder.write_plan(plan, agent.setup.device, ranks.size, backend_of(agent))
                folder.note(parameters=agent.policy.parameter_counts())
                out = os.fspath(folder.path)
        out = ranks.gather(out)[0]
        if ranks.rank:
            folder = RunFolder(out or "")
        with all_or_none(ranks):
            _wait_until_visible(folder)
        stack.enter_context(folder.pinned())
        return _train(Trainer(plan, agent, pool, folder, console, callbacks, started))


def resume_run(
    folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], console: Console, callbacks: Callbacks
) -> Run:
    """Continues a run from its latest whole checkpoint, with `changes` to the settings that may change."""
    started = time.monotonic()
    for name in changes:
        if name not in RESUME_FIELDS + STAND_IN_FIELDS:
            raise InputError(f"resume cannot change '{name}'.{suggest(name, RESUME_FIELDS)}")
    saved = folder.read_plan()
    changes = with_code_named(changes)
    ranks = _join(saved.with_run(**changes), console)
    with contextlib.ExitStack() as stack:
        with all_or_none(ranks):
            if not ranks.rank:
                stack.enter_context(folder.locked())
            stack.enter_context(folder.pinned())
            _require_world_size(folder, ranks)
            folder.require_unedited(saved, ignoring="" if env is None else "env")
            plan = saved.with_run(**changes)
            source = training_source(saved.env_name if env is None else env, plan.run)
            plan = dataclasses.replace(plan, env_name=source.name)
            plan, agent, pool = stack.enter_context(_built(plan, source, console, ranks, asked=changes))
        folder.follow()
        trainer = Trainer(plan, agent, pool, folder, console, callbacks, started)
        state = trainer.checkpointer.load()
        if state is None and folder.has_results():
            raise InputError(
                f"{folder.checkpoints} holds no checkpoint, so this run cannot go on. Nothing was changed. "
                f"Restore that folder from a copy, or train again with --config {shlex.quote(str(folder.config))}"
            )
        step = state["tally"]["step"] if state else 0
        if plan.run.steps <= step - plan.run.num_envs * ranks.size:
            raise InputError(f"steps is the run's new total, so it must be at least {step}, got {plan.run.steps}.")
        console.say(f"Resuming from step {step}")
        if state:
            trainer.checkpointer.restore(state, trainer.schedule)
        else:
            give_head_start(plan, agent, console, pool.info.family)
        del state
        folder.follow()
        if not ranks.rank:
            folder.write_plan(plan, agent.setup.device, ranks.size, backend_of(agent), step)
        return _train(trainer)


def _join(plan: Plan, console: Console) -> Ranks:
    if plan.run.wandb:
        import_wandb()
    ranks = join_ranks(plan.run.rank_timeout)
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


@contextlib.contextmanager
def _built(
    plan: Plan,
    source: EnvSource,
    console: Console,
    ranks: Ranks,
    first_env: FirstEnv | None = None,
    asked: Mapping[str, Any] | None = None,
) -> Iterator[tuple[Plan, Agent, VectorEnv]]:
    """`asked` are the settings that a resume was given."""
    run = plan.run
    _require_one_machine(run, ranks)
    with (
        contextlib.ExitStack() as stack,
        open_envs(
            source,
            run.num_envs,
            workers=run.workers,
            seed=run.seed,
            life_loss_ends=run.life_loss_ends_episode,
            life_loss_keeps_memory=run.life_loss_keeps_memory,
            first=ranks.rank * run.num_envs,
            step_timeout=run.step_timeout,
            first_env=first_env,
        ) as pool,
    ):
        if pool.count != run.num_envs:
            raise InputError(f"The run has {run.num_envs} environments, but {source.name} is {pool.count}.")
        plan = plan.with_run(**settings_of_one_machine(run.to_dict(), asked or {}, pool.info))
        _require_one_machine(plan.run, ranks)
        wants_goals = isinstance(plan.agent, TransitionConfig) and plan.agent.hindsight
        goals = stack.enter_context(goals_of(pool)) if wants_goals else None
        layouts = (pool.observation_layout, pool.action_layout)
        plan, agent = build_agent(plan, *layouts, console, ranks, pool.info.device, goals)
        connect(agent, pool)
        if plan.run.eval_every and source.is_object and evaluation_source(source, run).name == source.name:
            raise InputError(
                "Evaluation needs an environment of its own, and an object cannot be made again. Give another as "
                "eval_env, or set eval_every to 0."
            )
        if plan.run.hardware and plan.run.eval_every and _is_same_machine(evaluation_source(source, run), source):
            raise InputError("eval_env is the hardware itself, which gets no second connection. Name a simulator.")
        with fixed_arithmetic(plan.run.threads or 1):
            if plan.run.sample:
                require_sampling(agent.policy)
            yield plan, agent, pool


def _is_same_machine(first: EnvSource, second: EnvSource) -> bool:
    return (first.name, first.args) == (second.name, second.args)


def _require_one_machine(run: RunConfig, ranks: Ranks) -> None:
    if run.controls_one_machine and (count := run.num_envs * ranks.size) > 1:
        raise InputError(
            f"hardware, real_time and control_period are for one environment, but this run has {count}. "
            "Train a new run in one process, with --init-from for its policy."
        )


def _try_out(plan: Plan, agent: Agent, pool: VectorEnv) -> None:
    """Finds now what would otherwise stop a new run later."""
    run = plan.run
    if run.real_time:
        require_splittable(agent)
    # It may be in the info, which only a reset shows.
    if run.action_mask and not (pool.mask_convention() or run.hardware):
        pool.reset_lost()
    if run.eval_every and (run.eval_env or run.eval_env_args or run.train_wrappers):
        with open_envs(evaluation_source(pool.source, run), 1, workers=run.workers) as evaluated:
            require_fit(agent.policy, evaluated)


def _train(trainer: Trainer) -> Run:
    plan = trainer.plan
    agent = trainer.agent
    pool = trainer.pool
    tally = trainer.tally
    folder = trainer.folder
    ranks = trainer.ranks.size
    say = trainer.console.say
    say(f"Training {plan.kind.label} on {plan.env_name} with preset {plan.preset}, into {folder.path}")
    for line in [*agent.policy.describe(), str(pool.action_layout)]:
        say(f"  {line}")
    if counts := agent.policy.parameter_counts():
        say(f"  {sum(counts.values()):,} parameters: " + ", ".join(f"{n:,} in {name}" for name, n in counts.items()))
    for name in pool.info.left_out:
        say(f"  {name} is text, and is left out")
    if plan.run.action_mask and (convention := pool.mask_convention()):
        say(f"  masked by {convention}")
    if pool.info.count:
        say("  The environment is a batch, so a resume will start new episodes, and will not be exact.")
    if (pool.source.is_object or pool.info.device) and not (plan.run.eval_every or plan.run.eval_env):
        say("  The run is not evaluated. For that, give it an environment to evaluate on: --eval-env, or eval_env=.")
    if plan.run.hardware:
        say("  It is hardware: there is one connection, and no command is replayed.")
    if plan.run.real_time:
        say("  It learns beside the control loop, so no two runs are equal bit for bit.")
    on_each = f", on each of {ranks} ranks" if ranks > 1 else ""
    machinery = f"{backend_of(agent)} back end; device {agent.setup.device}, threads {plan.run.threads}"
    say(f"  {machinery}, environments {pool.count}{on_each}")
    trainer.run()
    if trainer.schedule.has_reached_its_return():
        say(f"Reached a return of {plan.run.stop_at_return:g}. To train on, resume with --stop-at-return none")
    if trainer.schedule.is_finished():
        say(f"Done: {tally.step:,} steps in {tally.wall_time:,.1f} s. The run is in {folder.path}")
    return Run(folder.path, tally.step, tally.episode_return, trainer.schedule.is_finished())
