"""Reads the policy, and perhaps the optimiser, of the run that `init_from` names."""

from pathlib import Path

from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.core.actions import ActionLayout
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.core.pairing import Pairing, Part
from reverie.core.state import State, StateMismatch
from reverie.data.survey import declares_actions
from reverie.inference.fitting import require_fit
from reverie.storage.checkpoints import CheckpointStore
from reverie.storage.config import RunConfig
from reverie.storage.folder import RunFolder
from reverie.storage.migrations import optimisers_of
from reverie.storage.plan import Plan
from reverie.storage.policy_file import load_policy


def load_parent(
    run: RunConfig, observations: ObservationLayout, actions: ActionLayout, *, is_offline: bool
) -> PolicyModule:
    """Refuses one that does not fit these spaces."""
    parent = load_policy(Path(run.init_from))
    is_data = is_offline and not declares_actions(run.demos, run.demo_keys)
    require_fit(parent, observations, actions, "this run's data" if is_offline else "this run", is_data=is_data)
    return parent


def announce_parent(plan: Plan, agent: Agent, console: Console) -> None:
    """Says what the run starts from."""
    is_fresh = {"critic": not agent.setup.keeps_critic, "optimiser": not plan.run.init_optimiser}
    without = " and ".join(part for part in is_fresh if is_fresh[part])
    console.say(f"Starting from the policy in {plan.run.init_from}" + f", with a new {without}" * bool(without))


def take_moments(plan: Plan, agent: Agent, console: Console) -> None:
    """With `init_optimiser`, the inherited parameters' state, from the checkpoint beside the policy."""
    if not plan.run.init_optimiser:
        return
    path, setup = Path(plan.run.init_from), agent.setup
    folder = RunFolder(path.parent)
    store = CheckpointStore(folder.checkpoints)
    state = store.load_latest(console.warn) if path == folder.policy else None
    if state is None:
        raise InputError(
            f"init_optimiser needs the checkpoint that {path} came from. "
            "Give init_from a run folder that has its checkpoints, or leave out --init-optimiser."
        )
    assert setup.parent
    fresh = () if setup.keeps_critic else agent.policy.critic_parts
    names = {name for name, _ in setup.parent.named_parameters() if name.partition(".")[0] not in fresh}
    try:
        agent.take_moments(optimisers_of(state["agent"], store.loaded_version, plan.kind.base.name, agent), names)
    except StateMismatch as error:
        raise InputError(
            f"The optimiser in {folder.checkpoints} does not fit this run: {error}. Leave out --init-optimiser."
        ) from error


def pairing_for(run: RunConfig, saved: State | None) -> Pairing | None:
    """The order of the observation's parts, from the checkpoint that a run resumes or the policy it starts from."""
    if saved:
        parts = saved.get("observation_parts", ())
        return Pairing(tuple(Part(*part) for part in parts)) if len(parts) > 1 else None
    return (
        Pairing.of(load_policy(Path(run.init_from)).observation_layout, run.observation_keys) if run.init_from else None
    )
