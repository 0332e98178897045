"""An optimiser whose state is checkpointed by its parameters' names, and which its owner may replace."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reverie.agents.components.descent import listed, parameters_in
from reverie.core.errors import InputError
from reverie.core.state import State, Stateful, StateMismatch, described, load_optimiser, rebuilt
from reverie.nn.optimisers import AdamW

Named = dict[str, nn.Parameter]
Outline = list[tuple[str, list[list[str]]]]  # each optimiser's kind, and the names in each of its groups
OWN = "agent."  # begins the names of the parameters that the agent keeps beside its policy


class KeptOptimiser(Stateful):
    """Follows whichever optimiser, or list of them, its owner has as `attribute`."""

    def __init__(self, owner: Any, attribute: str, parameters: Callable[[], Named]) -> None:
        """`parameters` gives all that it may train."""
        self.owner = owner
        self.attribute = attribute
        self.parameters = parameters
        self.known = parameters()
        self._first = list(self.optimisers)
        self._first_outline = self._outline()
        self._adopted: list[tuple[Optimizer, int]] = []  # with the number of its groups
        self._was_replaced = False  # before the run was resumed

    @property
    def optimisers(self) -> Sequence[Optimizer]:
        """One or more."""
        return listed(getattr(self.owner, self.attribute), self.attribute)

    def is_new(self) -> bool:
        """Whether its owner has replaced it, or given it another group, since `adopt`."""
        held = getattr(self.owner, self.attribute)
        if isinstance(held, Optimizer):
            return [(held, len(held.param_groups))] != self._adopted
        return self._with_group_counts() != self._adopted

    def _with_group_counts(self) -> list[tuple[Optimizer, int]]:
        return [(each, len(each.param_groups)) for each in self.optimisers]

    def adopt(self, taken: Collection[Tensor], group_for: Callable[[Tensor], str]) -> None:
        """Gives it the agent's own parameters that are not `taken`, each to the named group."""
        last, held = self.optimisers[-1], {*parameters_in(self.optimisers), *taken}
        for name, parameter in self.known.items():
            if name.startswith(OWN) and parameter not in held:
                groups = [group for group in last.param_groups if group.get("name") == group_for(parameter)]
                (groups or last.param_groups)[0]["params"].append(parameter)
        if self._adopted:
            self._require_resumable()
        else:
            self._first_outline = self._outline()
        self._adopted = self._with_group_counts()

    def _require_resumable(self) -> None:
        """A resumed run has the first optimisers, those of `torch.optim`, and the parameters that have names."""
        self.follow_replaced_layers()
        unused = [type(each) for each in self._first]
        for kind in map(type, self.optimisers):
            if kind in unused:
                unused.remove(kind)
            elif kind not in (AdamW, getattr(torch.optim, kind.__name__, None)):
                raise InputError(
                    f"{self.attribute} was replaced by a {kind.__name__} during training, which a resumed run "
                    "could not make again. Use one from torch.optim, or make it in __init__."
                )
        if self._outline() != self._first_outline and not {*parameters_in(self.optimisers)} <= {*self.known.values()}:
            raise InputError(
                f"{self.attribute} was changed during training, and has a tensor that a resumed run could not find. "
                "Make that an nn.Parameter of the agent, in __init__."
            )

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
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.known.items()}
        return [names.get(each, f"#{index}") for index, each in enumerate(parameters_in([optimiser]))]

    def _outline(self) -> Outline:
        found = []
        for optimiser in self.optimisers:
            names = iter(self._names(optimiser))
            groups = [[next(names) for _ in group["params"]] for group in optimiser.param_groups]
            found.append((type(optimiser).__name__, groups))
        return found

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
        has_changed = list(self.optimisers) != self._first or self._outline() != self._first_outline
        return {"optimisers": saved, "was_replaced": self._was_replaced or has_changed}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`. One that was replaced during the run is replaced again."""
        self._was_replaced = state["was_replaced"]
        if (outline := _outline_in(state)) != self._outline():
            if not self._was_replaced:
                raise self._mismatch(outline)
            self._remake(outline)
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            self._load(optimiser, saved["state"], rebuilt(saved["groups"]))

    def _remake(self, outline: Outline) -> None:
        """One that it has is given the saved groups, so a class of the user's own need not be constructed."""
        before, made = list(self.optimisers), []
        for kind, names in outline:
            alike = next((each for each in before if type(each).__name__ == kind and each not in made), None)
            stock: Any = getattr(torch.optim, kind, None)
            is_stock = isinstance(stock, type) and issubclass(stock, Optimizer)
            if not ((alike or is_stock) and all(name in self.known for group in names for name in group)):
                raise StateMismatch(f"{self.attribute} was a {kind}, which cannot be made again")
            groups = [{"params": [self.known[name] for name in group]} for group in names]
            if alike:
                alike.param_groups = [alike.defaults | group for group in groups]
            made.append(alike or stock(groups))
        setattr(self.owner, self.attribute, made if len(made) > 1 else made[0])
        self._adopted = self._with_group_counts()
        # Whoever replaces an optimiser gives its scheduler the new one.
        successors = dict(zip([each for each in before if each not in made], made, strict=False))
        for each in vars(self.owner).values():
            if isinstance(each, torch.optim.lr_scheduler.LRScheduler):
                each.optimizer = successors.get(each.optimizer, each.optimizer)

    def take_over(self, state: State, names: Collection[str]) -> None:
        """Like `set_state`, for these parameters alone, and with its own settings."""
        if [type(each).__name__ for each in self.optimisers] != [each["kind"] for each in state["optimisers"]]:
            raise self._mismatch(_outline_in(state))
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            wanted = {name: own for name, own in saved["state"].items() if name in names}
            self._load(optimiser, wanted, [{}] * len(optimiser.param_groups))

    def _mismatch(self, saved: Outline) -> StateMismatch:
        return StateMismatch(f"{self.attribute} was {_summary(saved)}, and is now {_summary(self._outline())}")

    def _load(self, optimiser: Optimizer, by_name: Mapping[str, Any], settings: list[State]) -> None:
        names = self._names(optimiser)
        state = {index: rebuilt(by_name[name]) for index, name in enumerate(names) if name in by_name}
        for index, parameter in enumerate(parameters_in([optimiser])):
            if (moments := state.get(index, {}).get("exp_avg", parameter)).shape != parameter.shape:
                raise StateMismatch(f"{names[index]} was saved with shape {tuple(moments.shape)}")
        pairs = zip(optimiser.state_dict()["param_groups"], settings, strict=True)
        groups = [own | saved | {"params": own["params"]} for own, saved in pairs]
        load_optimiser(optimiser, {"state": state, "param_groups": groups})


def _outline_in(state: State) -> Outline:
    return [(each["kind"], [group["params"] for group in rebuilt(each["groups"])]) for each in state["optimisers"]]


def _summary(outline: Outline) -> str:
    return " and ".join(f"{kind} of {[*map(len, groups)]} tensors" for kind, groups in outline)
