"""Decides whether an agent's steps can be taken in stretches, with nothing lost that its code would have seen."""

from typing import Any

from reverie.agents.base import Algorithm
from reverie.agents.components.acting import Acting
from reverie.agents.components.carried import CarriedState
from reverie.agents.components.component import Clock
from reverie.agents.components.rewards import RewardModel, Rewards
from reverie.agents.components.rollout import Rollout
from reverie.compiler.loop import can_loop
from reverie.compiler.program import Program

# The methods that run at each step, and that a stretch stands in for.
_SKIPPED: dict[type, tuple[str, ...]] = {
    Algorithm: ("act", "observe", "store", "update"),
    Acting: ("act", "observe"),
    CarriedState: ("push", "record", "restart"),
    Rewards: ("store",),
    RewardModel: ("rewards",),
    Rollout: ("store", "take_due_updates"),
}
_STOCK = {vars(kind)[name] for kind, names in _SKIPPED.items() for name in names}  # before anyone patches them


def _is_stock(owner: Any, name: str) -> bool:
    return getattr(getattr(owner, name), "__func__", None) in _STOCK


def _comes_with(owner: Any, name: str, twin: str) -> bool:
    """Whether the method is the stock one, or its own class has a twin for stretches."""
    defining = next(kind for kind in type(owner).__mro__ if name in vars(kind))
    is_own = defining not in _SKIPPED and twin in vars(defining) and name not in vars(owner)
    return is_own or _is_stock(owner, name)


def hooks_each_step(agent: Algorithm) -> bool:
    """Whether any code of its own, or of a component's, is to run between two steps of a stretch."""
    plain = [(agent, Algorithm), (agent.acting, Acting), (agent.acting.carried, CarriedState)]
    plain += [(model, RewardModel) for model in agent.reward_pipeline.models.values()]  # type: ignore[misc]
    clocks = [each for each in agent.components if isinstance(each, Clock)]
    return not (
        all(_is_stock(owner, name) for owner, kind in plain for name in _SKIPPED[kind])
        and all(_comes_with(each, "store", "store_stretch") for each in agent.storing)
        and any(clocks)
        and _comes_with(clocks[-1], "take_due_updates", "steps_until_due")
    )


def steady_acting(agent: Algorithm) -> list[Program]:
    """The programs of `Acting.functions`, if the next steps could be taken by playing them alone, or else none."""
    programs = [function.steady_program() for function in agent.acting.functions()]
    steady = [each for each in programs if each and can_loop(each)]
    is_whole = len(steady) == (3 if agent.acting.carried.arrays else 1)
    if not is_whole or agent.acting.is_warming_up:
        return []
    # What a stretch has yet to store, or to count, must not be what acting goes by.
    late = {id(vars(each)) for each in agent.storing}
    return [] if any(id(scope.owner) in late for each in steady for scope in each.guards.scopes) else steady
