"""An optimiser whose state is checkpointed by its parameters' names, and which its owner may replace."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reverie.agents.components.descent import listed, parameters_in
from reverie.core.errors import InputError
from reverie.core.state import State, Stateful, StateMismatch, described, load_optimiser, rebuilt

Named = dict[str, nn.Parameter]
OWN = "agent."  # begins the names of the parameters that the agent keeps beside its policy


class KeptOptimiser(Stateful):
    """Follows whichever optimiser, or list of them, its owner has as `attribute`."""

    def __init__(self, owner: Any, attribute: str, parameters: Callable[[], Named]) -> None:
        """`parameters` gives all that it may train."""
        self.owner = owner
        self.attribute = attribute
        self.parameters = parameters
        self.known = parameters()
        self._kinds = {type(each).__name__: type(each) for each in self.optimisers}  # that a resume can make again
        self._first = list(self.optimisers)
        self._adopted: list[Optimizer] = []
        self._was_replaced = False  # before the run was resumed

    @property
    def optimisers(self) -> Sequence[Optimizer]:
        """One or more."""
        return listed(getattr(self.owner, self.attribute), self.attribute)

    def is_new(self) -> bool:
        """Whether its owner has replaced it since `adopt`."""
        held = getattr(self.owner, self.attribute)
        return ([*held] if isinstance(held, list | tuple) else [held]) != self._adopted

    def adopt(self, taken: Collection[Tensor], group_for: Callable[[Tensor], str]) -> None:
        """Gives it the agent's own parameters that are not `taken`, each to the named group."""
        for optimiser in self.optimisers:
            name = type(optimiser).__name__
            if type(optimiser) not in (self._kinds.get(name), getattr(torch.optim, name, None)):
                raise InputError(
                    f"{self.attribute} was replaced by a {name} during training, which a resumed run "
                    "could not make again. Use one from torch.optim, or make it in __init__."
                )
        last, held = self.optimisers[-1], {*parameters_in(self.optimisers), *taken}
        for name, parameter in self.known.items():
            if name.startswith(OWN) and parameter not in held:
                groups = [group for group in last.param_groups if group.get("name") == group_for(parameter)]
                (groups or last.param_groups)[0]["params"].append(parameter)
        self._adopted = list(self.optimisers)

    def follow_replaced_layers(self) -> None:
        """A new layer takes the place of the one that it replaced, and its state starts afresh."""
        for name, parameter in self.parameters().items():
            old = self.known.get(name)
            if old is parameter:
                continue
            if old is None or old.shape != parameter.shape:
                raise InputError(
                    f"The parameter {name} was added or reshaped during training, so a checkpoint could not bring it "
                    "back. Make it in __init__."
                )
            self.known[name] = parameter
            for optimiser in self.optimisers:
                optimiser.state.pop(old, None)
                for held in (group["params"] for group in optimiser.param_groups):
                    held[:] = [parameter if each is old else each for each in held]

    def _names(self, optimiser: Optimizer) -> list[str]:
        """Of its parameters, in the order in which `state_dict` numbers them."""
        names = {parameter: name for name, parameter in self.known.items()}
        return [names.get(each, f"#{index}") for index, each in enumerate(parameters_in([optimiser]))]

    def get_state(self) -> State:
        """For each optimiser, its kind, its groups, and each parameter's state by that parameter's name."""
        self.follow_replaced_layers()
        saved = []
        for optimiser in self.optimisers:
            names, whole = self._names(optimiser), optimiser.state_dict()
            groups = [
                group | {"params": [names[index] for index in group["params"]]} for group in whole["param_groups"]
            ]
            state = {names[index]: described(own, names[index]) for index, own in sorted(whole["state"].items())}
            saved.append({"kind": type(optimiser).__name__, "groups": described(groups, "groups"), "state": state})
        return {"optimisers": saved, "was_replaced": self._was_replaced or list(self.optimisers) != self._first}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`. One that was replaced during the run is replaced again."""
        saved = [each | {"groups": rebuilt(each["groups"])} for each in state["optimisers"]]
        self._was_replaced = state["was_replaced"]
        if _outline(state) != _outline(self.get_state()):
            if not self._was_replaced:
                raise StateMismatch(f"{self.attribute} was {_summary(state)}, and is now {_summary(self.get_state())}")
            made = [self._made(each) for each in saved]
            setattr(self.owner, self.attribute, made if len(made) > 1 else made[0])
            self._adopted = made
        for optimiser, each in zip(self.optimisers, saved, strict=True):
            self._load(optimiser, each["state"], each["groups"])

    def _made(self, saved: State) -> Optimizer:
        kind = self._kinds.get(saved["kind"], getattr(torch.optim, saved["kind"], None))
        is_optimiser = isinstance(kind, type) and issubclass(kind, Optimizer)
        if not (is_optimiser and all(name in self.known for group in saved["groups"] for name in group["params"])):
            raise StateMismatch(f"{self.attribute} was a {saved['kind']}, which cannot be made again")
        groups = [{"params": [self.known[name] for name in group["params"]]} for group in saved["groups"]]
        return kind(groups, saved["groups"][0]["lr"])

    def take_over(self, state: State, names: Collection[str]) -> None:
        """Like `set_state`, for these parameters alone, and with its own settings."""
        if [type(each).__name__ for each in self.optimisers] != [each["kind"] for each in state["optimisers"]]:
            raise StateMismatch(f"{self.attribute} was {_summary(state)}, and is now {_summary(self.get_state())}")
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            wanted = {name: own for name, own in saved["state"].items() if name in names}
            self._load(optimiser, wanted, [{}] * len(optimiser.param_groups))

    def _load(self, optimiser: Optimizer, by_name: Mapping[str, Any], settings: list[State]) -> None:
        names = self._names(optimiser)
        state = {index: rebuilt(by_name[name]) for index, name in enumerate(names) if name in by_name}
        for index, parameter in enumerate(parameters_in([optimiser])):
            if (moments := state.get(index, {}).get("exp_avg", parameter)).shape != parameter.shape:
                raise StateMismatch(f"{names[index]} was saved with shape {tuple(moments.shape)}")
        pairs = zip(optimiser.state_dict()["param_groups"], settings, strict=True)
        groups = [own | saved | {"params": own["params"]} for own, saved in pairs]
        load_optimiser(optimiser, {"state": state, "param_groups": groups})


def _outline(state: State) -> list[tuple[str, list[list[str]]]]:
    return [(each["kind"], [group["params"] for group in rebuilt(each["groups"])]) for each in state["optimisers"]]


def _summary(state: State) -> str:
    return " and ".join(f"{kind} of {[*map(len, groups)]} tensors" for kind, groups in _outline(state))
