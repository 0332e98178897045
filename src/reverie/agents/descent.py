"""A step of gradient descent, with any `torch.optim` optimiser: `backward`, the ranks' average, clipping and `step`."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reverie.compiler.tracing.gradients import nodes_behind
from reverie.core.errors import InputError, describe
from reverie.core.state import State, Stateful, StateMismatch, described, load_optimiser, rebuilt
from reverie.distributed.ranks import Ranks

Named = dict[str, nn.Parameter]


def parameters_in(optimisers: Iterable[Optimizer]) -> list[Tensor]:
    """Those of all their groups."""
    return [each for optimiser in optimisers for group in optimiser.param_groups for each in group["params"]]


class Descent(Stateful):
    """Steps whichever optimiser, or list of them, its owner has as `attribute`, and checkpoints it.

    `parameters` gives those that it may train, by the names under which their state is stored. A step's `rate` scales
    each group's own learning rate by `rate / base_rate`, so schedules also work on an optimiser of the user's.
    """

    def __init__(
        self, owner: Any, attribute: str, parameters: Callable[[], Named], base_rate: float, ranks: Ranks
    ) -> None:
        self.owner = owner
        self.attribute = attribute
        self.parameters = parameters
        self.base_rate = base_rate
        self.ranks = ranks
        self.known = parameters()
        self.users_optimisers: list[Optimizer] = []  # their gradients are filled too, and the rest is left to them

    @property
    def optimisers(self) -> Sequence[Optimizer]:
        """One or more."""
        held = getattr(self.owner, self.attribute)
        optimisers = held if isinstance(held, list | tuple) else [held]
        if not (optimisers and all(isinstance(each, Optimizer) for each in optimisers)):
            raise InputError(f"{self.attribute} must be a torch.optim optimiser or a list of them, not {held!r:.40}.")
        return optimisers

    def adopt(self, group_for: Callable[[Tensor], str]) -> None:
        """Once its owner is built: gives the optimiser the parameters that were added, each to the named group."""
        optimiser, held = self.optimisers[-1], set(parameters_in(self.optimisers))
        for name, parameter in self.parameters().items():
            if name.startswith("agent.") and parameter not in held:
                groups = [group for group in optimiser.param_groups if group.get("name") == group_for(parameter)]
                (groups or optimiser.param_groups)[0]["params"].append(parameter)
        self._follow_replacements(may_grow=True)

    def _follow_replacements(self, *, may_grow: bool = False) -> None:
        """A new layer takes the place of the one that it replaced, and its state starts afresh."""
        for name, parameter in self.parameters().items():
            old = self.known.get(name)
            if old is parameter:
                continue
            if not may_grow and (old is None or old.shape != parameter.shape):
                raise InputError(
                    f"The parameter {name} was added or reshaped during training, so a checkpoint could not bring it "
                    "back. Make it in __init__."
                )
            self.known[name] = parameter
            for optimiser in self.optimisers if old is not None else ():
                optimiser.state.pop(old, None)
                for held in (group["params"] for group in optimiser.param_groups):
                    held[:] = [parameter if each is old else each for each in held]

    def rate_of(self, rate: float) -> float:
        """The learning rate that the first group gets at this `rate`."""
        return float(self.optimisers[0].param_groups[0]["lr"]) * rate / self.base_rate

    def __call__(self, loss: Tensor, rate: Tensor, max_norm: float = 0, without: Collection[Tensor] = ()) -> Tensor:
        """One whole step, for all but those `without`. Returns the gradient's norm before clipping."""
        trained = self.backward(loss, without)
        norm = self.clip(trained, max_norm)
        self.step(trained, rate)
        return norm

    def backward(self, loss: Tensor, without: Collection[Tensor] = ()) -> list[Tensor]:
        """Fills `.grad` afresh, and averages it over the ranks. Returns the parameters that the loss depends on."""
        self._follow_replacements()
        spared = set(without)
        own = [parameter for parameter in parameters_in(self.optimisers) if parameter not in spared]
        for parameter in own:
            parameter.grad = None
        if not loss.requires_grad:
            return []
        if not spared:
            loss.backward()
        elif inputs := [node.variable for node in nodes_behind([loss]) if _is_leaf_outside(node, spared)]:
            loss.backward(inputs=inputs)
        filled = dict.fromkeys([*own, *parameters_in(self.users_optimisers)])
        self.ranks.average(*[each.grad for each in filled if each.grad is not None])
        return [parameter for parameter in own if parameter.grad is not None]

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor:
        """Scales their gradients to a joint norm of at most `max_norm`, unless that is 0. Returns the norm before."""
        if not parameters:
            return torch.zeros((), device=next(iter(self.known.values())).device)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])  # type: ignore[misc]
        if max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def step(self, parameters: Sequence[Tensor], rate: Tensor) -> None:
        """The optimiser's step, for these parameters alone."""
        factor, wanted = rate.item() / self.base_rate, set(parameters)
        for optimiser in self.optimisers if parameters else ():
            with _only(optimiser, wanted), _rates_times(optimiser, factor):
                optimiser.step()

    def reset(self) -> None:
        """Forgets every step so far."""
        for optimiser in self.optimisers:
            optimiser.state.clear()

    def histories_of(self, parameter: Tensor) -> list[Tensor]:
        """The optimiser's tensors that have the parameter's shape, for a caller that rearranges it."""
        kept = [each for optimiser in self.optimisers for each in optimiser.state.get(parameter, {}).values()]
        return [each for each in kept if isinstance(each, Tensor) and each.shape == parameter.shape]

    # Checkpoints

    def _names(self, optimiser: Optimizer) -> list[str]:
        """Of its parameters, in the order in which `state_dict` numbers them."""
        self._follow_replacements()
        names = {parameter: name for name, parameter in self.known.items()}
        return [names.get(each, f"#{index}") for index, each in enumerate(parameters_in([optimiser]))]

    def get_state(self) -> State:
        """For each optimiser, its kind, its groups' settings, and each parameter's state by that parameter's name."""
        saved = []
        for optimiser in self.optimisers:
            names, whole = self._names(optimiser), optimiser.state_dict()
            groups = [{key: each for key, each in group.items() if key != "params"} for group in whole["param_groups"]]
            state = {names[index]: described(own, names[index]) for index, own in sorted(whole["state"].items())}
            saved.append({"kind": type(optimiser).__name__, "groups": described(groups, "groups"), "state": state})
        return {"optimisers": saved}

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        for optimiser, saved in self._paired(state):
            if unknown := saved["state"].keys() - set(self._names(optimiser)):
                raise StateMismatch(f"the optimiser's parameters differ in {sorted(unknown)}")
            self._load(optimiser, saved["state"], rebuilt(saved["groups"]))

    def take_over(self, state: State, names: Collection[str]) -> None:
        """Like `set_state`, for these parameters alone, and with its own settings."""
        for optimiser, saved in self._paired(state):
            self._load(optimiser, {name: own for name, own in saved["state"].items() if name in names}, None)

    def _paired(self, state: State) -> Iterable[tuple[Optimizer, State]]:
        kinds = [type(optimiser).__name__ for optimiser in self.optimisers]
        if kinds != (saved := [each["kind"] for each in state["optimisers"]]):
            raise StateMismatch(f"the optimiser was {' and '.join(saved)}, and is now {' and '.join(kinds)}")
        return zip(self.optimisers, state["optimisers"], strict=True)

    def _load(self, optimiser: Optimizer, by_name: Mapping[str, Any], settings: list[State] | None) -> None:
        groups = optimiser.state_dict()["param_groups"]
        names = self._names(optimiser)
        state = {index: rebuilt(by_name[name]) for index, name in enumerate(names) if name in by_name}
        for index, parameter in enumerate(parameters_in([optimiser])):
            if (moments := state.get(index, {}).get("exp_avg", parameter)).shape != parameter.shape:
                raise StateMismatch(f"{names[index]} was saved with shape {tuple(moments.shape)}")
        try:
            groups = [own | saved for own, saved in zip(groups, settings or groups, strict=True)]
            load_optimiser(optimiser, {"state": state, "param_groups": groups})
        except ValueError as error:
            raise StateMismatch(f"the optimiser's groups differ ({describe(error)})") from error


def _is_leaf_outside(node: Any, spared: set[Tensor]) -> bool:
    return hasattr(node, "variable") and node.variable not in spared


@contextlib.contextmanager
def _only(optimiser: Optimizer, wanted: set[Tensor]) -> Iterator[None]:
    """Within the block, its groups hold only the wanted parameters. The others keep their gradients."""
    whole = [group["params"] for group in optimiser.param_groups]
    for group, held in zip(optimiser.param_groups, whole, strict=True):
        group["params"] = [each for each in held if each in wanted]
    try:
        yield
    finally:
        for group, held in zip(optimiser.param_groups, whole, strict=True):
            group["params"] = held


@contextlib.contextmanager
def _rates_times(optimiser: Optimizer, factor: float) -> Iterator[None]:
    """Only within the block, so that each group's own rate stays the user's, or their scheduler's."""
    rates = [group["lr"] for group in optimiser.param_groups]
    for group, rate in zip(optimiser.param_groups, rates, strict=True):
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in zip(optimiser.param_groups, rates, strict=True):
            group["lr"] = rate
