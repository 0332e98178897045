"""Keeps track of an agent's networks and optimisers, and of what a run changes in them besides their weights."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from reverie.agents.components.component import Component
from reverie.agents.components.descent import Descent, Optimisers, parameters_in
from reverie.agents.components.kept_optimiser import OWN, KeptOptimiser, Named
from reverie.core.errors import InputError
from reverie.core.state import State, StateMismatch, declared_keys, described, keys, rebuilt
from reverie.nn.attributes import changed_attributes, note_as_built, set_attributes
from reverie.nn.layers import structure_of
from reverie.nn.pixels import PixelRanges

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm


class Networks(Component):
    """A network that a subclass keeps as an attribute is trained by any loss that depends on it."""

    stored_keys = keys("pixel_ranges", "optimisers")

    def __init__(self, agent: "Algorithm") -> None:
        super().__init__(agent)
        self.pixel_ranges = PixelRanges(agent.setup.observations.images)
        self.optimisers: dict[str, KeptOptimiser] = {}
        self._structure = structure_of(agent.policy)
        self._config = agent.config
        self._all: list[str] = []  # the attributes that hold modules
        self._own: list[str] = []  # those that hold a subclass's own modules or parameters
        self._others: list[Optimizer] = []  # those that are not kept by name

    def finish_building(self) -> None:
        """Refuses networks that would not be saved or trained."""
        agent, name = self.agent, type(self.agent).__name__
        if changed := {part for part, *_ in structure_of(agent.policy) ^ self._structure}:
            raise InputError(
                f"{name} changes policy{'.' * bool(min(changed))}{min(changed)} after it was built, so a saved policy "
                f"would differ from the trained one. Do that in a subclass of {agent.policy_class.__name__}, and name "
                "it as policy_class."
            )
        declared = declared_keys(agent).values()
        for attribute, value in vars(agent).items():
            if any(isinstance(each, nn.Module | nn.Parameter) for each in _items_in(value)):
                raise InputError(
                    f"{name}.{attribute} holds networks in a plain {type(value).__name__}, where they would not be "
                    "trained. Use nn.ModuleList or nn.ModuleDict."
                )
            if isinstance(value, nn.Module):
                self._all.append(attribute)
                note_as_built(value.to(agent.setup.device))
            if isinstance(value, nn.Module | nn.Parameter) and attribute not in declared:
                self._own.append(attribute)
        held = [each for each in agent.optimiser_names if hasattr(agent, each)]
        self.optimisers = {each: KeptOptimiser(agent, each, self.parameters) for each in held}
        self._adopt()

    @property
    def own_modules(self) -> list[nn.Module]:
        """A subclass's."""
        return [getattr(self.agent, name) for name in self._own if name in self._all]

    def parameters(self) -> Named:
        """All that its optimisers may train, by the names under which their state is stored."""
        found = {each: name for name, each in self.agent.named_parameters().items()}
        for attribute in self._own:
            holder, prefix = getattr(self.agent, attribute), OWN + attribute
            for name, each in holder.named_parameters(prefix) if isinstance(holder, nn.Module) else [(prefix, holder)]:
                found.setdefault(each, name)
        return {name: each for each, name in found.items()}

    def _adopt(self) -> None:
        kept = [optimiser for each in self.optimisers.values() for optimiser in each.optimisers]
        values = [each for value in vars(self.agent).values() for each in (value, *_items_in(value))]
        self._others = [
            each for each in dict.fromkeys(v for v in values if isinstance(v, Optimizer)) if each not in kept
        ]
        for each in self.optimisers.values():
            each.adopt(parameters_in(self._others), self.agent.group_for)

    def follow_optimisers(self) -> None:
        """Notices one that the agent has replaced."""
        for each in self.optimisers.values():
            if each.is_new():
                self._adopt()

    def descent(self, optimiser: Optimisers | None) -> Descent:
        """As `Algorithm.descent`."""
        if optimiser is None and "optimiser" not in self.optimisers:
            raise InputError(
                f"{type(self.agent).__name__} has no self.optimiser. Make one in __init__, or name another."
            )
        for each in self.optimisers.values():
            each.follow_replaced_layers()
        # An agent that names its optimiser in each step has no gradient that waits for another.
        others = self._others if self.optimisers else ()
        return Descent(self.agent.optimiser if optimiser is None else optimiser, self.agent.setup.ranks, others)

    def take_moments(self, saved: State, names: Collection[str]) -> None:
        """As `Agent.take_moments`."""
        if not self.optimisers or self.optimisers.keys() != saved.keys():
            raise StateMismatch("it is taken over by the names in optimiser_names, which both agents must have")
        for name, each in self.optimisers.items():
            each.take_over(saved[name], names)

    def fit_pixels(self, observations: Mapping[str, Any]) -> None:
        """As `Algorithm.fit_pixels`."""
        if self.pixel_ranges.images:
            networks = [getattr(self.agent, name) for name in self._all]
            self.pixel_ranges.fit(observations, networks, self.agent.setup.ranks.stack)

    def get_state(self) -> State:
        """With the policy's commands, the layers' changed attributes, and a config that the agent has replaced."""
        agent = self.agent
        self.follow_optimisers()
        attributes = {name: changed_attributes(getattr(agent, name)) for name in self._all}
        changes = {
            "commands": agent.policy.commands.to_dict(),
            "attributes": attributes,
            "config": self._replaced_settings(agent.config),
            "policy_config": self._replaced_settings(agent.policy.config),
        }
        return super().get_state() | {"changes": described(changes, "changes")}

    def _replaced_settings(self, config: Any) -> dict[str, Any] | None:
        """Only those that differ, so that a resume can still be given others."""
        if config is self._config:
            return None
        names = [field.name for field in dataclasses.fields(config)]
        return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(self._config, name)}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        agent, changes = self.agent, rebuilt(state["changes"])
        agent.policy.commands.load(changes["commands"])
        for name in self._all:
            set_attributes(getattr(agent, name), changes["attributes"].get(name, {}))
        for owner, key in ((agent, "config"), (agent.policy, "policy_config")):
            if changes.get(key) is not None:
                owner.config = dataclasses.replace(self._config, **changes[key])
        super().set_state({key: state[key] for key in state if key != "changes"})


def _items_in(value: Any) -> Iterator[Any]:
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield item
        yield from _items_in(item)
