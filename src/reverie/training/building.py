"""From a plan to an agent that is ready for its first step."""

import contextlib
import functools
import math
from collections.abc import Iterator

from reverie.agents.building import make_agent
from reverie.agents.protocol import Agent
from reverie.agents.registry import note_trained
from reverie.agents.setup import Setup
from reverie.compiler.function import StaleTrace
from reverie.core.actions import ActionLayout
from reverie.core.console import Console
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, diverged
from reverie.core.goals import Goals
from reverie.core.observations import ObservationLayout
from reverie.core.state import State, StateMismatch
from reverie.data.fit import Fitter, Wishes
from reverie.data.read import read_demonstrations
from reverie.distributed.process import fixed_arithmetic, pick_device, pick_threads, share_a_gpu
from reverie.distributed.ranks import ALONE, Ranks
from reverie.envs.batched.adapter import BatchedEnv
from reverie.envs.families.known import adapter_of_stored
from reverie.envs.source import OFFLINE
from reverie.envs.vector import VectorEnv
from reverie.nn.raw import DeviceCodec
from reverie.storage.folder import RunFolder
from reverie.storage.plan import Plan
from reverie.training.inheriting import inherit


def build_agent(
    plan: Plan,
    observations: ObservationLayout,
    actions: ActionLayout,
    console: Console,
    ranks: Ranks = ALONE,
    env_device: str = "",
    goals: Goals | None = None,
) -> tuple[Plan, Agent]:
    """Constructs the agent. Also returns the plan, with the settings that depend on the agent filled in."""
    run = plan.run
    if not (run.steps or (run.demos and plan.agent.can_pretrain) or plan.env_name == OFFLINE):
        raise InputError("steps must be at least 1, unless ppo is only to clone demos. See also: reverie offline")
    agent_class = plan.kind.agent_class()  # first, so that the limits reach the libraries that it loads
    if run.life_loss_keeps_memory and not agent_class.takes_lost_lives:
        raise InputError("Only rainbow and storm can keep their memory past a lost life. Leave out that setting.")
    device = pick_device(run.device, observations, env_device)
    setup = Setup(
        observations=observations,
        actions=actions,
        num_envs=run.num_envs,
        total_steps=math.ceil(run.steps / ranks.size),
        seed=run.seed,
        device=device,
        allow_compiled=run.compiled,
        precision=run.precision,
        torch_compile=run.torch_compile,
        has_demos=bool(run.demos),
        inherits=bool(run.init_from),
        goals=goals,
        keeps_tensors=agent_class.takes_tensors and share_a_gpu(device, env_device),
        warn=(lambda _: None) if ranks.rank else functools.cache(console.warn),  # each only once
        ranks=ranks,
    )
    with fixed_arithmetic(1):
        agent = make_agent(agent_class, plan.agent, setup)
    note_trained(plan.kind)
    threads = run.threads or pick_threads(observations, is_real_time=run.real_time)
    eval_every = max(run.steps // 10, 10_000) if run.eval_every is None else run.eval_every
    log_every = run.log_every or agent.log_every * ranks.size
    return plan.with_run(threads=threads, log_every=log_every, eval_every=eval_every), agent


def connect(agent: Agent, pool: VectorEnv) -> None:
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


@contextlib.contextmanager
def refusing_misfits(folder: RunFolder) -> Iterator[None]:
    """Reports a saved state that does not fit what it is restored into as bad input."""
    try:
        yield
    except StateMismatch as error:
        raise InputError(
            f"The checkpoint does not fit {folder.config}, its agent and its environment: {error}. "
            "Undo the change to them, or train a new run."
        ) from error


def backend_of(agent: Agent) -> str:
    """The name of the back end that the agent runs on at present."""
    return agent.setup.backend.name


def require_sound(agent: Agent) -> None:
    """For before a checkpoint or a policy is written, so that a wrong one never takes a sound one's place."""
    if not all(weight.isfinite().all() for weight in agent.policy.parameters()):
        raise diverged("a weight")
    with agent.setup.surroundings.entered():
        agent.setup.backend.verify()


@contextlib.contextmanager
def noting_stale_traces(*folders: RunFolder) -> Iterator[None]:
    """So that a resume from these folders runs such a function eagerly."""
    try:
        yield
    except StaleTrace as error:
        for folder in folders:
            folder.note(eager=folder.eager_functions() | error.obstacles)
        raise


def agent_state(agent: Agent) -> State:
    """A checkpoint's entries for the agent."""
    return {"agent": agent.get_state(), "surroundings": agent.setup.surroundings.get_state()}


def restore_agent(agent: Agent, state: State, folder: RunFolder) -> None:
    """The reverse of `agent_state`."""
    agent.set_state(state["agent"])
    agent.setup.surroundings.set_state(state["surroundings"])
    agent.setup.backend.stay_eager(folder.eager_functions())


def give_head_start(plan: Plan, agent: Agent, console: Console, family: str = "") -> None:
    """Hands a new agent the policy and the demonstrations that the plan names. Both become part of its state."""
    with agent.setup.surroundings.entered():
        inherit(plan, agent, console)
        if plan.run.demos:
            agent.learn_from(read_demos(plan, agent, console, family))


def read_demos(plan: Plan, agent: Agent, console: Console, family: str = "") -> list[Demonstration]:
    """The plan's demonstrations, in the form that this agent sees."""
    run = plan.run
    setup = agent.setup
    wishes = Wishes(
        keys=run.demo_keys,
        pays_at_the_end=run.demo_rewards == "final",
        clips_actions=run.clip_demo_actions,
        needs_rewards=agent.needs_demo_rewards,
        adapt=adapter_of_stored(family),
    )
    fitter = Fitter(setup.observations, setup.actions, wishes)
    episodes = read_demonstrations(run.demos, fitter, plan.episodes)
    for note in sorted(fitter.notes):
        console.say(note)
    for warning in fitter.warnings():
        setup.warn(warning)
    steps = sum(len(episode.rewards) for episode in episodes)
    console.say(f"Read {len(episodes):,} demonstrations, {steps:,} steps in all, from {', '.join(run.demos)}")
    return episodes
