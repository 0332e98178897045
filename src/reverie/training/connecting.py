"""Opens a run's environments, and builds its session for them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from reverie.agents.protocol import Agent
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.pairing import Pairing
from reverie.core.state import State
from reverie.core.user_code import UNNAMED, is_same_code
from reverie.distributed.ranks import Ranks
from reverie.envs.batched.adapter import BatchedEnv
from reverie.envs.first import FirstEnv
from reverie.envs.goals import goals_of
from reverie.envs.opening import open_envs
from reverie.envs.source import EnvSource, find_env
from reverie.envs.vector import VectorEnv
from reverie.inference.evaluation import require_sampling
from reverie.inference.fitting import require_fit, spaces_of
from reverie.nn.raw import DeviceCodec
from reverie.robot.split_agent import require_splittable
from reverie.robot.units import require_same_units
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.hardware import settings_of_one_machine
from reverie.storage.plan import Plan
from reverie.storage.policy_file import load_policy
from reverie.storage.sources import evaluation_source
from reverie.training.inheriting import pairing_for
from reverie.training.session import Session


@contextlib.contextmanager
def connected(
    plan: Plan,
    source: EnvSource,
    console: Console,
    ranks: Ranks,
    *,
    saved: State | None,
    first_env: FirstEnv | None = None,
    asked: Mapping[str, Any] | None = None,
) -> Iterator[tuple[Session, VectorEnv]]:
    """`saved` is the checkpoint that the session is to be restored from, and `asked` what its resume was given."""
    run = plan.run
    source = dataclasses.replace(source, info_keys=_info_keys(plan), pairing=pairing_for(run, saved))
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
        if saved and plan.run.hardware and not plan.run.control_period:  # a simulator had no need to keep it
            plan = plan.with_run(control_period=saved.get("machine", {}).get("control_period"))
        if names := ", ".join(pool.info.statistics_keepers):
            plan = plan.with_run(eval_every=0)
            console.warn(
                f"The running statistics of {names} start afresh, and are no part of the policy. The run goes on, "
                "but is not evaluated. For true returns and a policy to deploy, train a new run without that."
            )
        goals = stack.enter_context(goals_of(pool)) if getattr(plan.agent, "hindsight", False) else None
        layouts = (pool.observation_layout, pool.action_layout)
        session = Session(
            plan, *layouts, console, is_new=saved is None, ranks=ranks, env_device=pool.info.device, goals=goals
        )
        _fit_batch(session.agent, pool)
        with session.arithmetic:
            yield session, pool


def _info_keys(plan: Plan) -> tuple[str, ...]:
    keys = plan.kind.agent_class().info_keys
    if isinstance(keys, str) or not all(isinstance(key, str) for key in keys):
        raise InputError(f"info_keys must be a tuple of names, as in ('cost',), not {keys!r:.40}.")
    return tuple(keys)


def _require_one_machine(run: RunConfig, ranks: Ranks) -> None:
    if run.controls_one_machine and (count := run.num_envs * ranks.size) > 1:
        raise InputError(
            f"hardware, real_time and control_period are for one environment, but this run has {count}. "
            "Train a new run in one process, with --init-from for its policy."
        )


def _fit_batch(agent: Agent, pool: VectorEnv) -> None:
    """Has a batched environment answer in the form that this agent takes."""
    if not isinstance(pool, BatchedEnv):
        return
    if pool.has_idle_rows and not agent.takes_idle_rows:
        raise InputError(
            f"{pool.source.name} spends a step on each reset, and {type(agent).__name__} would learn from it. Use the "
            "autoreset mode SAME_STEP or DISABLED, or leave out transition.idle and set takes_idle_rows."
        )
    pool.counts_idle_rows = agent.setup.ranks.size > 1
    if agent.setup.keeps_tensors:
        pool.codec = DeviceCodec(pool.observation_layout, pool.action_layout, agent.setup.device)


def evaluated_source(session: Session, pool: VectorEnv | None) -> EnvSource | None:
    """What the run is evaluated on, if it is. Refuses what would need a second copy of something that has none."""
    run = session.plan.run
    layout = session.agent.policy.observation_layout
    if run.sample:
        require_sampling(session.agent.policy)
    if pool is None:
        if run.eval_every and not run.eval_env:
            raise InputError("An offline run can only be evaluated on an eval_env. Name one, or leave out eval_every.")
        pairing = Pairing.of(layout, {} if run.init_from else run.observation_keys)
        return (
            dataclasses.replace(evaluation_source(find_env(run.eval_env), run), pairing=pairing)
            if run.eval_env
            else None
        )
    if not run.eval_every:
        return None
    source = dataclasses.replace(evaluation_source(pool.source, run), info_keys=(), pairing=Pairing.of(layout))
    if pool.source.is_object and source.name == pool.source.name:
        raise InputError(
            "Evaluation needs an environment of its own, and an object cannot be made again. Give another as "
            "eval_env, or set eval_every to 0."
        )
    if run.hardware and (not run.eval_env or _is_made_by_the_same_code(source, pool)):
        raise InputError(
            "Evaluation would open a second connection to the hardware. Name a simulator as eval_env. If the same "
            "code makes both, whatever its arguments, write a second function that makes only the simulator."
        )
    return source


def _is_made_by_the_same_code(source: EnvSource, pool: VectorEnv) -> bool:
    """Nothing is opened to find out."""
    name = pool.source.name
    if name == source.name or (not name.startswith(UNNAMED) and ".py:" in name and is_same_code(name, source.name)):
        return True
    opened = getattr(getattr(pool, "envs", [None])[0], "env", None)
    return _maker_of(source) in (_maker_of(pool.source), type(getattr(opened, "unwrapped", opened)))


def _maker_of(source: EnvSource) -> Any:
    maker = source.name if source.family else source.load()
    while isinstance(maker, functools.partial):
        maker = maker.func
    return maker


def require_units_as_before(folder: RunFolder, pool: VectorEnv) -> None:
    """For a resume, whose environment may have changed. Only the policy file has the bounds that it had."""
    try:
        policy = load_policy(folder.policy)
    except InputError:  # a resume is what writes it again
        return
    layouts = (pool.observation_layout, pool.action_layout)
    if spaces_of(*layouts) == spaces_of(policy.observation_layout, policy.action_layout):  # or the restore refuses
        require_same_units(policy, *layouts, pool.source.name, is_data=False)


def try_out(session: Session, pool: VectorEnv | None) -> None:
    """Finds now what would otherwise stop a run later."""
    run = session.plan.run
    evaluated = evaluated_source(session, pool)
    if run.real_time:
        require_splittable(session.agent)
    # It may be in the info, which only a reset shows.
    if pool and run.action_mask and not (pool.mask_convention() or run.hardware):
        pool.reset_lost()
    if evaluated and run.evaluates_elsewhere:
        with open_envs(evaluated, 1, workers=run.workers) as copy:
            if copy.is_hardware:
                raise InputError(
                    f"eval_env, {evaluated.name}, is hardware, which only `evaluate` moves. Name a simulator."
                )
            require_fit(session.agent.policy, copy.observation_layout, copy.action_layout, evaluated.name)
