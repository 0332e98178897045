"""What the stock agents share: an actor, named losses, and the parts that they are handed."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.actor import Actor, Decision
from reverie.agents.descent import Descent, Named, parameters_in
from reverie.agents.metrics import MetricMeans
from reverie.agents.parts.protocol import Parts, RewardModel
from reverie.agents.policy import PolicyModule, make_policy
from reverie.agents.protocol import Agent
from reverie.agents.setup import Setup
from reverie.config.fields import Config
from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.state import keys
from reverie.core.transition import Transition
from reverie.nn.layers import structure_of
from reverie.nn.pixels import PixelRanges


@dataclass(kw_only=True)
class Batch:
    """What `loss` is given. A scalar that it puts in `metrics` is averaged into the log, under that name."""

    metrics: dict[str, Tensor] = field(default_factory=dict)


class StockAgent(Agent):
    """`act` and `observe` join two halves that a runner may drive apart: the `actor`, and `store` with `update`."""

    stored_keys = keys(
        "policy", "actor", "parts", "generator", "metrics", "updates", "pixel_ranges", optimiser="descend"
    )
    transient: ClassVar[tuple[str, ...]] = ("optimiser", "decision", "own_networks", "built_policy")
    takes_idle_rows = True
    config_class: ClassVar[type[Config]]
    policy_class: ClassVar[type[PolicyModule]]
    config: Any
    actor: Actor
    optimiser: torch.optim.Optimizer | list[torch.optim.Optimizer]  # a subclass may replace it
    descend: Descent  # takes its steps
    decision: Decision  # the latest

    def __init__(self, config: Any, setup: Setup, stream: str) -> None:
        self.config = config
        self.setup = setup
        seed = derive_seed(setup.seed, "weights")
        self.policy = make_policy(self.policy_class, config, setup.observations, setup.actions, seed).to(setup.device)
        setup.mix_precision(self.policy)
        self.built_policy = structure_of(self.policy)
        self.generator = setup.generator(stream)
        self.metrics = MetricMeans()
        self.parts = Parts()
        self.pixel_ranges = PixelRanges(setup.observations.images)
        self.updates = 0
        self.own_networks: tuple[str, ...] = ()  # the attributes in which a subclass keeps weights

    def reward_models(self) -> dict[str, RewardModel]:
        """A subclass's own, by name. They change the rewards that are learned from, after those of the config."""
        return {}

    def finish_building(self, parts: Parts) -> None:
        """Called once a subclass's `__init__` has returned."""
        name = type(self).__name__
        if changed := {part for part, *_ in structure_of(self.policy) ^ self.built_policy}:
            raise InputError(
                f"{name} changes policy{'.' * bool(min(changed))}{min(changed)} after it was built, so a saved policy "
                f"would differ from the trained one. Do that in a subclass of {self.policy_class.__name__}, and name "
                "it as policy_class."
            )
        self.parts = parts
        parts.add(self.reward_models(), self)
        self.metric_names = (*self.metric_names, *parts.metric_names)
        self.own_networks = self._find_own_networks()
        for descent in self.descents().values():
            descent.users_optimisers = self._users_optimisers()
            descent.adopt(self.group_for)

    def _users_optimisers(self) -> list[torch.optim.Optimizer]:
        """Those that a subclass keeps beside the agent's, and steps itself."""
        ours = {optimiser for descent in self.descents().values() for optimiser in descent.optimisers}
        return [each for each in vars(self).values() if isinstance(each, torch.optim.Optimizer) and each not in ours]

    def group_for(self, parameter: Tensor) -> str:
        """The name of the optimiser's group that takes a parameter which a subclass adds."""
        return ""

    def trained_parameters(self) -> Named:
        """The policy's, and those of the networks that a subclass keeps."""
        return dict(self.policy.named_parameters()) | self.own_parameters()

    def _find_own_networks(self) -> tuple[str, ...]:
        """Those that the subclass keeps for an optimiser of its own are left to that one."""
        declared = {name for base in type(self).__mro__ for name in vars(base).get("stored_keys", {}).values()}
        taken = set(parameters_in(self._users_optimisers()))
        names = []
        for name, value in vars(self).items():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            if any(isinstance(each, nn.Module | nn.Parameter) for each in held):
                raise InputError(
                    f"{type(self).__name__}.{name} holds networks in a plain {type(value).__name__}, where they would "
                    "not be trained. Use nn.ModuleList or nn.ModuleDict."
                )
            if isinstance(value, nn.Module | nn.Parameter) and name not in declared:
                if isinstance(value, nn.Module):
                    value.to(self.setup.device)
                if taken.isdisjoint(_parameters_of(name, value).values()):
                    names.append(name)
        return tuple(names)

    def descents(self) -> dict[str, Descent]:
        """Those that train the policy, by the keys that a checkpoint has for them."""
        return {"optimiser": self.descend}

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """Of the networks that a subclass keeps as attributes. Any loss that depends on them trains them."""
        found: dict[str, nn.Parameter] = {}
        for name in self.own_networks:
            found |= _parameters_of(f"agent.{name}", getattr(self, name))
        known = set(self.policy.parameters()) if found else set()
        return {name: each for each, name in {each: name for name, each in found.items()}.items() if each not in known}

    def total(self, terms: Mapping[str, Tensor], batch: Batch, logged_already: tuple[str, ...]) -> Tensor:
        """The sum of a loss's terms. Each that is new goes into the log as `loss_NAME`."""
        if not (isinstance(terms, Mapping) and terms):
            raise InputError(f"A loss must return a dict of named terms, as in {{'mine': tensor}}, not {terms!r:.40}.")
        scalars = {name: self._scalar(f"The loss term '{name}'", term) for name, term in terms.items()}
        batch.metrics |= {f"loss_{name}": term for name, term in scalars.items() if name not in logged_already}
        batch.metrics = {name: self._scalar(f"The metric '{name}'", value) for name, value in batch.metrics.items()}
        first, *others = scalars.values()
        return sum(others, first)

    def _scalar(self, what: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.ones((), device=self.setup.device) * value
        if value.numel() != 1:
            raise InputError(f"{what} must be one number, but has shape {tuple(value.shape)}. Take its mean.")
        return value.reshape(()) if value.ndim else value

    def fit_pixels(self, observations: Mapping[str, Any], *copies: nn.Module) -> None:
        """Stretches faint pictures to the range that they use, in the policy and in these copies of its networks."""
        self.pixel_ranges.fit(observations, (self.policy, *copies), self.setup.ranks.stack)

    def require_batch_memory(self, rows: int, floats: int, name: str = "batch_size") -> None:
        """Refuses a batch that cannot fit. Each row has its frames as floats, and at least so many activations."""
        frames = self.policy.frame_stack * sum(math.prod(shape) for shape, _ in self.setup.observations.arrays.values())
        require_memory(f"A batch of {rows:,} rows", 4 * rows * (2 * frames + floats), f"Lower {name}.")

    def warm_up(self) -> None:
        """See `Agent`."""
        self.setup.backend.warm_up()

    def act(self, observations: Observations) -> np.ndarray:
        """See `Agent`."""
        self.decision = self.actor.act(observations)
        return self.decision.action

    def override(self, actions: np.ndarray) -> None:
        """See `Agent`. A row that is as the actor chose it keeps its notes."""
        decision = self.decision
        is_kept = (decision.action == actions).all(1)
        chosen = dict(decision.notes)
        self.actor.override(decision, actions)
        for name, note in decision.notes.items():
            if is_kept.any() and name in chosen and np.shape(chosen[name])[:1] == is_kept.shape:
                decision.notes[name] = np.where(is_kept.reshape(-1, *[1] * (note.ndim - 1)), chosen[name], note)

    def observe(self, transition: Transition) -> None:
        """See `Agent`."""
        self.actor.observe(transition, self.decision)
        self.store(transition, self.decision)

    @abstractmethod
    def store(self, transition: Transition, decision: Decision) -> None:
        """Keeps one step of every environment, for `update` to learn from."""

    def take_metrics(self) -> dict[str, float]:
        """See `Agent`."""
        return self.metrics.take() | self.parts.take_metrics()


def _parameters_of(name: str, holder: nn.Module | nn.Parameter) -> dict[str, nn.Parameter]:
    return dict(holder.named_parameters(name)) if isinstance(holder, nn.Module) else {name: holder}
