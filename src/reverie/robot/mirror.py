"""A copy of a policy for another thread to act on, which follows the original's weights and attributes."""

import copy
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.base import Algorithm
from reverie.agents.policy import PolicyModule
from reverie.config.fields import Config

_BY_VALUE = (int, float, str, bytes, type(None), np.generic)
_BY_IDENTITY = (nn.Module, type, types.FunctionType, types.ModuleType)
_OF_ONE_HALF = ("policy", "acting_networks", "latest_step", "most_updates")
_DEEPEST = 4  # objects within objects, of one attribute
Change = tuple[dict[str, Any], str, Any]  # where a copy goes, its name, and that copy


class PolicyMirror:
    """`find_changes` is slow, and only reads. Call `apply` with its result while no thread acts on the copy."""

    def __init__(self, source: PolicyModule) -> None:
        self.source = source
        # From the id of each of the source's objects to its copy, as `deepcopy` keeps them.
        self._twins: dict[int, Any] = {id(each): each for each in (source.observation_layout, source.action_layout)}
        self._shared = set(self._twins)
        self._tensors: dict[int, Tensor] = {}
        self._layers: list[nn.Module] = []  # held, so that no other object gets their ids
        self._prints = self._survey()
        self._copy_new_tensors()
        self.policy: PolicyModule = copy.deepcopy(source, self._twins).eval()

    def _survey(self) -> dict[tuple[int, str], Any]:
        self._tensors = {}
        self._layers = list(self.source.modules())
        return {
            (id(layer), name): [] if isinstance(value, dict | set) and not value else self._print_of(value)
            for layer in self._layers
            for name, value in vars(layer).items()
            if name not in ("training", "machine")
        }

    def _print_of(self, value: Any, depth: int = 0) -> Any:
        """Equal for as long as an attribute is the same, but for the values in its tensors."""
        if isinstance(value, _BY_VALUE):
            return repr(value)
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value
            return id(value), value.shape
        if isinstance(value, np.ndarray):
            return value.shape, value.tobytes()
        if isinstance(value, _BY_IDENTITY) or id(value) in self._shared or depth > _DEEPEST:
            return id(value)
        if isinstance(value, dict):
            return [(key, self._print_of(item, depth + 1)) for key, item in value.items()]
        if hasattr(value, "__len__") and hasattr(value, "__iter__"):
            return [self._print_of(item, depth + 1) for item in value]
        return id(value), self._print_of(getattr(value, "__dict__", None), depth + 1)

    def find_changes(self) -> list[Change]:
        """Each attribute that has changed since the last call."""
        before, earlier = self._prints, [*self._tensors.values(), *self._layers]
        self._prints = self._survey()
        if self._prints == before:
            return []
        self._twins = {key: self._twins[key] for key in (*self._shared, *map(id, earlier)) if key in self._twins}
        self._copy_new_tensors()
        layers = {id(layer): layer for layer in self._layers if id(layer) in self._twins}
        changed = [key for key, now in self._prints.items() if key[0] in layers and before.get(key) != now]
        values = copy.deepcopy([vars(layers[layer])[name] for layer, name in changed], self._twins)
        return [(vars(self._twins[layer]), name, value) for (layer, name), value in zip(changed, values, strict=True)]

    def _copy_new_tensors(self) -> None:
        """`deepcopy` refuses one that has a graph, such as an activation that a layer has kept."""
        for key, tensor in self._tensors.items():
            if key in self._twins and self._twins[key].shape != tensor.shape:
                del self._twins[key]
            if key not in self._twins and not tensor.is_leaf:
                self._twins[key] = tensor.detach().clone()

    @torch.no_grad()
    def apply(self, changes: list[Change]) -> None:
        """Makes those changes, and copies every tensor."""
        for attributes, name, value in changes:
            if isinstance(value, Config):  # in place, as an actor's parts hold it too
                attributes[name].__dict__.update(vars(value))
            else:
                attributes[name] = value
        if changes:
            self.policy.eval()
        torch._foreach_copy_([self._twins[key] for key in self._tensors], list(self._tensors.values()))


class Twin:
    """An agent like the original, whose `choose` finds another policy. Both share their other attributes."""

    def __init__(self, original: Algorithm, policy: PolicyModule) -> None:
        self._original = vars(original)
        self.agent = copy.copy(original)
        self._own = vars(self.agent)
        self._own |= {"policy": policy, "acting_networks": [policy]}
        self._shared = {name: value for name, value in self._own.items() if name not in _OF_ONE_HALF}

    def is_behind(self) -> bool:
        """Whether either has set an attribute since the last `exchange`."""
        return any(self._set_in(each) for each in (self._own, self._original))

    def _set_in(self, attributes: dict[str, Any]) -> dict[str, Any]:
        missing = object()
        return {
            name: value
            for name, value in list(attributes.items())
            if name not in _OF_ONE_HALF and self._shared.get(name, missing) is not value
        }

    def exchange(self) -> None:
        """Gives each what the other has set. Call it while the twin does not act."""
        changes = self._set_in(self._own) | self._set_in(self._original)
        for attributes in (self._shared, self._own, self._original):
            attributes |= changes
