"""Hands a new agent the networks, and perhaps the optimiser, of the run that `init_from` names."""

from pathlib import Path

from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.agents.stock import StockAgent
from reverie.core.console import Console
from reverie.core.errors import InputError, describe
from reverie.core.state import StateMismatch
from reverie.inference.evaluation import spaces_of
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.folder import RunFolder
from reverie.storage.inheritance import keeps_critic
from reverie.storage.migrations import optimisers_of
from reverie.storage.plan import Plan
from reverie.storage.policy_file import load_policy
from reverie.training.cautions import about_other_observations


def inherit(plan: Plan, agent: Agent, console: Console) -> None:
    """Does nothing for a plan without `init_from`."""
    run = plan.run
    if not run.init_from:
        return
    path = Path(run.init_from)
    source = load_policy(path)
    if spaces_of(source) != spaces_of(agent.policy):
        raise InputError(
            f"{path} was trained on {spaces_of(source)}, but this run has {spaces_of(agent.policy)}. "
            "Start from a run with the same spaces."
        )
    for warning in about_other_observations(source.observation_layout, agent.setup.observations):
        agent.setup.warn(warning)
    fresh = () if keeps_critic(plan.agent, run.init_critic) else _lend_critic(agent.policy, source, plan.kind.label)
    try:
        agent.start_from(source)
    except (RuntimeError, AttributeError, StateMismatch) as error:
        if type(source) is type(agent.policy):
            raise
        raise InputError(
            f"The {type(source).__name__} in {path} does not fit this agent's "
            f"{type(agent.policy).__name__} ({describe(error)}). Start from a run with the same networks."
        ) from error
    if run.init_optimiser:
        names = {name for name, _ in source.named_parameters() if name.partition(".")[0] not in fresh}
        _take_moments(plan, agent, path, names, console)
    without = [part for part, is_fresh in {"critic": fresh, "optimiser": not run.init_optimiser}.items() if is_fresh]
    console.say(f"Starting from the policy in {path}" + (f", with a new {' and '.join(without)}" if without else ""))


def _lend_critic(new: PolicyModule, source: PolicyModule, label: str) -> tuple[str, ...]:
    """Puts the new policy's untrained critic into the source, so that the agent can take that over whole."""
    if not new.critic_parts:
        raise InputError(f"{label} acts by its critic, so it cannot start without one. Leave out --no-init-critic.")
    for name in new.critic_parts:
        setattr(source, name, getattr(new, name))
    return new.critic_parts


def _take_moments(plan: Plan, agent: Agent, path: Path, names: set[str], console: Console) -> None:
    """The optimiser's state for the parameters of these names, from the checkpoint beside a run's latest policy."""
    folder = RunFolder(path.parent)
    store = CheckpointStore(folder.checkpoints)
    state = store.load_latest(console.warn) if path == folder.policy else None
    if state is None or not isinstance(agent, StockAgent):
        raise InputError(
            f"init_optimiser needs the checkpoint that {path} came from. "
            "Give init_from a run folder that has its checkpoints, or leave out --init-optimiser."
        )
    try:
        saved = optimisers_of(state["agent"], store.loaded_version, plan.kind.base.name, agent)
        for key, descent in agent.descents().items():
            descent.take_over(saved[key], names)
    except StateMismatch as error:
        raise InputError(
            f"The optimiser in {folder.checkpoints} does not fit this run: {error}. Leave out --init-optimiser."
        ) from error
