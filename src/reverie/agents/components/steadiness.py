"""Decides whether an agent's steps can be taken in stretches, with nothing lost that its code would have seen."""

from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.chunk_policy import ChunkPolicy
from reverie.agents.components.acting import Acting
from reverie.agents.components.carried import CarriedState
from reverie.agents.components.component import Component
from reverie.agents.components.normaliser_fit import NormaliserFit
from reverie.agents.components.planning import can_plan, has_twin
from reverie.agents.components.rewards import PENALTY, RewardModel, Rewards
from reverie.agents.components.rollout import Rollout
from reverie.agents.components.traces import Traces
from reverie.agents.components.update_clock import UpdateClock
from reverie.compiler.program import Program
from reverie.compiler.script import draws_of
from reverie.compiler.tracing.places import MISSING
from reverie.core.user_code import overrides

# The methods that a stretch stands in for: at each step, and at each update that it holds.
_OF_STEPS: dict[type, tuple[str, ...]] = {
    Algorithm: ("act", "observe", "store"),
    Acting: ("act", "observe"),
    CarriedState: ("push", "record", "restart"),
    RewardModel: ("rewards",),
    Rollout: ("take_due_updates",),
    UpdateClock: ("take_due_updates",),
}
_OF_UPDATES: dict[type, tuple[str, ...]] = {
    Algorithm: ("make_update", "traced", "rate_factor"),
    Component: ("after_update",),
    Traces: ("after_update",),
}
_STOCK = {vars(kind)[name] for table in (_OF_STEPS, _OF_UPDATES) for kind, names in table.items() for name in names}


def _are_stock(owners: list[Any], table: dict[type, tuple[str, ...]]) -> bool:
    """Neither overridden nor patched."""
    methods = [
        getattr(each, name) for each in owners for kind in table if isinstance(each, kind) for name in table[kind]
    ]
    return all(getattr(method, "__func__", None) in _STOCK for method in methods)


def can_take_stretches(agent: Algorithm, *, is_native: bool) -> bool:
    """Whether no code of its own, or of a component's, has to run between two steps.

    In `is_native` environments, a kernel takes the steps, and it may also store them and make the updates.
    """
    owners = [agent, agent.acting, agent.acting.carried, agent._clock, *agent.reward_pipeline.models.values()]
    is_plain = _are_stock(owners, _OF_STEPS) and not isinstance(agent.policy, ChunkPolicy)
    is_plain = is_plain and has_twin(agent, "update", "_steps_until_update_must_run")
    if not (is_plain and all(has_twin(each, "store", "store_stretch") for each in agent._storing)):
        return False
    in_the_kernel = [each for each in agent._storing if type(each)._calls_to_store is not Component._calls_to_store]
    if not isinstance(agent._clock, UpdateClock):
        return isinstance(agent._clock, Rollout) and not in_the_kernel
    if agent.reward_pipeline.clips or not all("_calls_to_store" in vars(type(each)) for each in in_the_kernel):
        return False
    # A component that comes before those could change what they store.
    earlier = agent._storing[: agent._storing.index(in_the_kernel[-1])] if in_the_kernel else []
    if not all(type(each) in (Rewards, NormaliserFit) or each in in_the_kernel for each in earlier):
        return False
    # A user's schedule might go by what the updates find.
    goes_by_counts = getattr(agent.scheduled_share, "__globals__", {}).get("__name__", "").startswith("reverie.")
    is_plain = _are_stock([agent, *agent.components], _OF_UPDATES)
    is_plain = is_plain and not overrides(agent, Algorithm, "progress", "owed_updates")
    return is_native and goes_by_counts and is_plain and can_plan(agent)


def reads_what_comes_late(agent: Algorithm, program: Program) -> bool:
    """Whether it goes by something that a component would have changed at each step."""
    late = {id(vars(each)) for each in agent._storing}
    read = [value for scope in program.guards.scopes if id(scope.owner) in late for value in scope.found.values()]
    return not all(value is agent or value is MISSING for value in read)


def steady_acting(agent: Algorithm, known: list[Program]) -> list[Program]:
    """The programs of `Acting.functions`, if the next steps could be taken by playing them alone, or else none.

    `known` is an earlier answer.
    """
    programs = [function.steady_program() for function in agent.acting.functions()]
    if programs == known and not agent.acting.is_warming_up:
        return known
    steady = [each for each in programs if each and each.is_pure and draws_of(each) == []]
    if len(steady) != (3 if agent.acting.carried.arrays else 1) or agent.acting.is_warming_up:
        return []
    if isinstance(agent._clock, UpdateClock) and (PENALTY in steady[0].results or not agent._clock.has_started):
        return []
    return [] if any(reads_what_comes_late(agent, each) for each in steady) else steady
