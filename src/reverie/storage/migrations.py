"""Brings a checkpoint or a policy of an earlier format up to today's. `tests/fixtures` holds a run of each format."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reverie.agents.base import Algorithm
from reverie.agents.policy import PolicyModule
from reverie.agents.protocol import Agent
from reverie.core.state import State, StateMismatch
from reverie.storage import format_1, format_4
from reverie.storage.files import FORMAT_VERSION

_TALLY_FLAGS = ("final_success_rate", "unaided_success_rate", "correction_share")


def migrated(state: State, version: int, agent_name: str, agent: Agent) -> State:
    """A whole checkpoint, in today's format. `agent` is new, and built from the run's config."""
    for start in range(version, FORMAT_VERSION):
        try:
            state = _MIGRATIONS[start](state, agent_name, agent)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise StateMismatch(f"it is of format {start}, and differs in {error}") from error
    return state


def migrated_policy(header: State, weights: dict[str, np.ndarray], policy: PolicyModule) -> tuple[State, State]:
    """A policy file's header and weights, in today's format. `policy` is new, and built from that header."""
    if header["format_version"] < 2:
        weights = format_1.with_pixel_scales(weights, policy)
    if header["format_version"] < 5:
        is_of_demos = header["step"] == 0
        weights, commands = format_4.policy_and_commands(weights, policy, is_of_demos=is_of_demos)
        header = header | {"commands": commands, "attributes": {}, "machine": {}}
    return header, weights


def optimisers_of(saved: State, version: int, agent_name: str, agent: Any) -> State:
    """The states of an agent's optimisers, by their names, from that agent's state in any format."""
    saved = format_1.optimisers(saved, agent_name, agent) if version == 1 else saved
    return format_4.optimisers(saved, agent) if version < 5 else saved["_networks"]["optimisers"]


def _from_1(state: State, agent_name: str, agent: Any) -> State:
    """Format 2 has moments by parameter name, an actor apart from the learner, and the extras among `parts`."""
    if "tally" in state:
        state = state | {"tally": {"pretraining_epochs": 0} | state["tally"]}
    return state | {"agent": format_1.agent_state(state["agent"], agent_name, agent)}


def _from_2(state: State, agent_name: str, agent: Any) -> State:
    """Format 3 has what batched environments, logged info and curricula need. All start blank."""
    if "tally" in state:
        envs = [saved | {"call_steps": []} for saved in state["envs"]["envs"]]
        state = state | {"tally": state["tally"] | {"info_sums": {}}, "changes": []}
        state["envs"] = state["envs"] | {"envs": envs, "calls": []}
    return state


def _from_3(state: State, agent_name: str, agent: Any) -> State:
    """Format 4 has what corrections, faults and success at the last step need."""
    if "tally" not in state:
        return state
    # The last reports of open and unlogged episodes were not kept, so any success stands in for them.
    old, state = state["tally"], dict(state)
    successes = old["unlogged"]["successes"]
    unlogged = old["unlogged"] | {"final_successes": successes, "unaided_successes": successes, "corrections": 0}
    state["tally"] = old | dict.fromkeys(_TALLY_FLAGS) | {"unlogged": unlogged, "faults": 0}
    if "envs" in state["envs"]:
        envs = [saved | {"final_success": saved["success"], "corrections": 0} for saved in state["envs"]["envs"]]
        state["envs"] = state["envs"] | {"envs": envs}
    return state


def _from_4(state: State, agent_name: str, agent: Any) -> State:
    """Format 5 has components, `torch.optim` optimisers and the global generators. An offline run has a tally."""
    state = {"held_out": None} | state | {"surroundings": agent.setup.surroundings.get_state(), "machine": {}}
    is_offline = "epochs" in state
    if is_offline:
        state |= {"tally": format_4.tally_after(state["epochs"]), "changes": [], "envs": {}}
    if isinstance(agent, Algorithm):
        state["agent"] = format_4.agent_state(state["agent"], agent, is_of_demos=is_offline)
        rates = [each["to"] for each in state.get("changes", ()) if each.get("setting") == "learning_rate"]
        if rates and "step_sizes" in state["agent"]:
            state["agent"]["step_sizes"]["adapted_from"] = rates[-1]
        if state.get("decision"):
            state["decision"] = format_4.step_in_flight(state["decision"], agent)
    return state


# Each gives the next format.
_MIGRATIONS: dict[int, Callable[[State, str, Any], State]] = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4}
