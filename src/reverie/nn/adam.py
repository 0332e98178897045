"""Adam (Kingma and Ba, 2015), with decoupled weight decay and gradient clipping, as steps that a back end can trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.operations import operation
from reverie.core.state import State, Stateful, StateMismatch

BETAS = (0.9, 0.999)
ALL = "all"
Groups = Mapping[str, Mapping[str, nn.Parameter]]  # each group's parameters, by name


class Moments(NamedTuple):
    """One parameter's history. They lie in memory as it does."""

    first: Tensor
    second: Tensor
    step: Tensor


@operation()
def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of all their elements together."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))


@operation(writes=(0, 2, 3, 4))
def adam_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    firsts: Sequence[Tensor],
    seconds: Sequence[Tensor],
    steps: Sequence[Tensor],
    rate: Tensor,
    factor: Tensor,
    settings: tuple[float, float, float, float],
) -> None:
    """One step of AdamW, on the gradients times `factor`. `settings` are β1, β2, epsilon and the weight decay."""
    beta1, beta2, eps, decay = settings
    torch._foreach_add_(list(steps), 1)
    scaled = list(torch._foreach_mul(list(gradients), factor))
    lists: tuple[list[Tensor], ...] = (list(weights), scaled, list(firsts), list(seconds), [], list(steps))
    options = {"beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps, "amsgrad": False, "maximize": False}
    torch._fused_adamw_(*lists, lr=rate, **options)  # type: ignore[call-overload]


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    axes = zip(parameter.shape, parameter.stride(), gradient.stride(), strict=True)
    if all(size == 1 or own == given for size, own, given in axes):
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _clip_factor(norm: Tensor, limit: float) -> Tensor:
    return (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)


class Adam(Stateful):
    """`groups` is asked at each step, so a layer that is frozen or replaced later is followed.

    `average` shares gradients between ranks, in place. `decay` is the weight decay of each group that has one.
    """

    def __init__(
        self,
        groups: Callable[[], Groups],
        *,
        eps: float,
        average: Callable[..., None],
        decay: Mapping[str, float] | None = None,
    ) -> None:
        self.groups = groups
        self.eps = eps
        self.average = average
        self.decay = dict(decay or {})
        self.moments: dict[str, Moments] = {}
        self.make_room()

    def make_room(self) -> None:
        """Gives moments to the parameters that have none yet."""
        parameters = {name: parameter for group in self.groups().values() for name, parameter in group.items()}
        nbytes = 4 * sum(parameter.nbytes for parameter in parameters.values())
        require_memory("The network and its optimiser", nbytes, "Use smaller hidden_sizes.")
        for name, parameter in parameters.items():
            if name not in self.moments:
                step = torch.zeros((), device=parameter.device)
                self.moments[name] = Moments(torch.zeros_like(parameter), torch.zeros_like(parameter), step)

    def reset(self) -> None:
        """Forgets every step so far."""
        for moments in self.moments.values():
            for history in moments:
                history.zero_()

    def histories_of(self, parameter: Tensor) -> list[Tensor]:
        """Its first and second moments, for a caller that rearranges it; none if it is not trained."""
        names = [name for group in self.groups().values() for name, each in group.items() if each is parameter]
        return [history for name in names for history in self.moments[name][:2]]

    def descend(
        self,
        loss: Tensor,
        rates: Tensor | Mapping[str, Tensor],
        max_norm: float = 0,
        clipped_apart: Mapping[str, float] | None = None,
    ) -> Tensor:
        """One step for each group in `rates`, or for all at one rate. Returns the gradient's norm before clipping.

        `clipped_apart` has the limit of each group that is clipped by its own norm; `max_norm` is for all the others
        together. A parameter that the loss does not depend on is left alone.
        """
        groups = self.groups()
        rates = dict.fromkeys(groups, rates) if isinstance(rates, Tensor) else rates
        gradients = self._gradients(loss, {name: each for group in rates for name, each in groups[group].items()})
        if not gradients:
            return loss.new_zeros(())
        with torch.no_grad():
            self.average(*gradients.values())
            norm = total_norm(list(gradients.values()))
            apart = clipped_apart or {}
            joint = [
                gradient for name, gradient in gradients.items() if not any(name in groups[group] for group in apart)
            ]
            joint_factor = _clip_factor(total_norm(joint) if apart and joint else norm, max_norm)
            for group, rate in rates.items():
                if names := [name for name in groups[group] if name in gradients]:
                    weights = [groups[group][name] for name in names]
                    firsts, seconds, steps = zip(*map(self._moments_of, names, weights), strict=True)
                    own = [gradients[name] for name in names]
                    factor = _clip_factor(total_norm(own), apart[group]) if group in apart else joint_factor
                    settings = (*BETAS, self.eps, self.decay.get(group, 0.0))
                    adam_step(weights, own, firsts, seconds, steps, rate, factor, settings)
        return norm

    @staticmethod
    def _gradients(loss: Tensor, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
        trained = {name: each for name, each in parameters.items() if each.requires_grad and each.numel()}
        if not (trained and loss.requires_grad):
            return {}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        pairs = zip(trained.items(), found, strict=True)
        return {name: _laid_out_like(each, gradient) for (name, each), gradient in pairs if gradient is not None}

    def _moments_of(self, name: str, parameter: Tensor) -> Moments:
        moments = self.moments.get(name)
        if moments is None or (moments.first.shape, moments.first.stride()) != (parameter.shape, parameter.stride()):
            raise InputError(
                f"The parameter {name} was added or reshaped during training, so a checkpoint could not bring it "
                "back. Make it in __init__."
            )
        return moments

    def get_state(self) -> State:
        """Each parameter's moments, by its name."""
        return {
            name: {field: history.cpu().numpy() for field, history in moments._asdict().items()}
            for name, moments in self.moments.items()
        }

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        if state.keys() != self.moments.keys():
            raise StateMismatch(f"the optimiser's parameters differ in {sorted(state.keys() ^ self.moments.keys())}")
        self.take_over(state)

    def take_over(self, state: State) -> None:
        """Like `set_state`, for those of its parameters that the state has."""
        for name in self.moments.keys() & state.keys():
            for field, history in self.moments[name]._asdict().items():
                if state[name][field].shape != history.shape:
                    raise StateMismatch(f"{name} was saved with shape {state[name][field].shape}")
                history.copy_(torch.tensor(state[name][field]))


def one_group(module: nn.Module) -> Callable[[], Groups]:
    """All of a module's parameters, for `Adam`."""
    return lambda: {ALL: dict(module.named_parameters())}


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network's weights that share of the way to its source's."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)
