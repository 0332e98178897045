"""The base class of every agent that is built from blocks. A subclass writes `choose` and `learn`."""

import copy
import dataclasses
import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor, nn

from reverie.agents.components.acting import Acting
from reverie.agents.components.batch import Batch, LossBatch, Minibatches
from reverie.agents.components.command_limits import (
    FAR_OUTSIDE,
    excess_of,
    fit_commands,
    needs_cloning,
    widen_own_range,
)
from reverie.agents.components.component import Clock, Component, Step
from reverie.agents.components.descent import Descent, Optimisers
from reverie.agents.components.metrics import MetricMeans
from reverie.agents.components.networks import Networks
from reverie.agents.components.noise import Noise
from reverie.agents.components.rewards import RewardModel, Rewards
from reverie.agents.components.traces import Traces, sum_of_terms
from reverie.agents.inheritance import inherit
from reverie.agents.policy import PolicyModule, make_policy
from reverie.agents.protocol import Agent
from reverie.agents.setup import Setup
from reverie.compiler.inputs import Outputs
from reverie.config.fields import Config
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.observations import Observations
from reverie.core.seeds import derive_seed
from reverie.core.state import State, keys
from reverie.core.transition import Transition
from reverie.maths.schedules import schedule_factor
from reverie.nn.encoders import Tensors

Network = TypeVar("Network", bound=nn.Module)


def _takes_demonstrations(component: Component) -> bool:
    return type(component).take_demonstrations is not Component.take_demonstrations


class Algorithm(Agent):
    """Builds `policy_class` from a `config_class`, and passes each event of a run on to its components."""

    # The networks come before the acting, whose carried state depends on the policy's commands.
    stored_keys = keys("policy", "_networks", "acting", "generator", "metrics", "steps", "updates", "reward_pipeline")
    transient: ClassVar[tuple[str, ...]] = (
        *("optimiser", "components", "latest_step", "acting_networks"),
        *("_storing", "_steering", "_clock", "_traces", "_first_config", "_counted_steps"),
    )
    takes_idle_rows = True

    config_class: ClassVar[type[Config]] = Config
    policy_class: ClassVar[type[PolicyModule]]
    defaults: ClassVar[Mapping[str, Any]] = {}  # of a run's settings too, as in {"num_envs": 1}
    optimiser_names: ClassVar[tuple[str, ...]] = ("optimiser",)  # they also train what it keeps beside its policy
    logged_terms: ClassVar[tuple[str, ...]] = ()  # of its losses; the others are logged as `loss_NAME`
    config: Any
    optimiser: Optimisers
    latest_step: Step

    def __init__(self, config: Any, setup: Setup) -> None:
        self.config = config
        self.setup = setup
        seed = derive_seed(setup.seed, "weights")
        self.policy = make_policy(self.policy_class, config, setup.observations, setup.actions, seed)
        if setup.parent:
            inherit(self.policy, setup.parent, setup)
        setup.mix_precision(self.policy.to(setup.device))
        self.generator = setup.generator("learning")
        self.metrics = MetricMeans()
        self._counted_steps = self.steps = 0
        self.updates = 0
        self.components: list[Component] = []
        self.acting = Acting(self)
        self._first_config = copy.copy(config)
        self._networks = Networks(self)
        self.reward_pipeline = Rewards(self)
        self._traces = Traces(self)

    def finish_building(self) -> None:
        """Called once a subclass's `__init__` has returned."""
        for component in self.components:
            component.finish_building()
        self.acting_networks = [self.policy, *self._networks.own_modules]  # in `eval()` mode while it chooses
        self._clock = next((each for each in reversed(self.components) if isinstance(each, Clock)), None)
        self._storing = [each for each in self.components if type(each).store is not Component.store]
        steering = [each for each in reversed(self.components) if type(each)._steer is not Component._steer]
        self._steering = [] if self.setup.drives_a_machine else steering  # also where a simulator's run goes on there
        self.metric_names = (*self.metric_names, *(name for each in self.components for name in each.metric_names))
        if not self.setup.has_demos and self.setup.is_new:
            self._fit_commands([])

    def set_state(self, state: State) -> None:
        """The reverse of `get_state`."""
        super().set_state(state)
        self._counted_steps = self.steps

    # What a subclass writes

    @abstractmethod
    def choose(self, observation: Tensors, noise: Noise) -> Tensor | tuple[Tensor, Tensors]:
        """An exploring action for each environment, and perhaps notes to store with it. It is traced."""

    @abstractmethod
    def learn(self) -> None:
        """One update."""

    def learn_offline(self) -> None:
        """One update from the demonstrations alone."""
        self.learn()

    def choose_at_random(self, drawn: np.ndarray) -> np.ndarray:
        """The warm-up's actions, from those that were drawn uniformly."""
        return drawn

    def notes_for(self, observation: Tensors, action: Tensor) -> Tensors:
        """The notes that are to differ from those of `choose`, where this action was executed instead."""
        return {}

    def reward_models(self) -> dict[str, RewardModel]:
        """A subclass's own, by name. They change the rewards that are learned from, after those of the config."""
        return {}

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Those that its optimisers may train, by the names under which their state is stored."""
        return dict(self.policy.named_parameters())

    def group_for(self, parameter: Tensor) -> str:
        """The name of the optimiser's group that takes a parameter which a subclass adds."""
        return ""

    def start_learning(self) -> None:
        """Called when the warm-up is over."""
        for component in self.components:
            component.start_learning()

    # What it calls

    def traced(
        self,
        method: Callable[..., Tensors | None],
        batch: Batch | Minibatches,
        *switches: Hashable,
        eager: bool = False,
    ) -> Outputs:
        """Runs `method(batch, *switches)` on the run's back end. Its scalars are logged, and its results returned."""
        self._networks.follow_optimisers()
        return self._traces.run(method, batch, switches, eager=eager)

    def minimise(
        self,
        terms: Mapping[str, Tensor],
        batch: Batch | LossBatch,
        optimiser: Optimisers | None = None,
        *,
        max_norm: float = 0,
        without: Collection[Tensor] = (),
        factor: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One step on the sum of a loss's named terms. Returns that sum, and its gradient's norm before clipping.

        The parameters `without` get no gradient. `factor` multiplies the learning rate, in place of its schedule.
        """
        loss = self.total(terms, batch)
        scheduled = batch.rate_factor if batch.is_traced else self.rate_factor()
        norm = self.descent(optimiser)(loss, scheduled if factor is None else factor, max_norm, without)
        self.require_finite(norm, batch)
        return loss, norm

    def total(self, terms: Mapping[str, Tensor], batch: Batch | LossBatch) -> Tensor:
        """The sum of a loss's terms, which are logged. If it is not finite, the run stops."""
        return sum_of_terms(terms, batch, self.logged_terms, self.setup.device)

    def require_finite(self, number: Tensor, batch: Batch | LossBatch) -> None:
        """Stops the run after this update, if that scalar is not."""
        self._traces.require_finite(number, batch)

    def descent(self, optimiser: Optimisers | None = None) -> Descent:
        """The parts of a step, for an update that needs them apart. By default it is of `self.optimiser`."""
        return self._networks.descent(optimiser)

    def frozen_copy(self, network: Network) -> Network:
        """A target network: in `eval()` mode, and without gradients."""
        return copy.deepcopy(network).requires_grad_(False).eval()

    def fit_pixels(self, observations: Mapping[str, Any]) -> None:
        """Stretches faint pictures to the range that they use, in all its networks. Its memories call this."""
        self._networks.fit_pixels(observations)

    def require_batch_memory(self, rows: int, floats: int, name: str = "batch_size") -> None:
        """Refuses a batch that cannot fit. Each row has its frames as floats, and at least so many activations."""
        frames = self.policy.frame_stack * sum(math.prod(shape) for shape, _ in self.setup.observations.arrays.values())
        require_memory(f"A batch of {rows:,} rows", 4 * rows * (2 * frames + floats), f"Lower {name}.")

    @property
    def progress(self) -> float:
        """The share of the run that schedules go by."""
        return self._clock.progress if self._clock else self.setup.share_of_run(self.steps)

    def rate_factor(self, setting: str = "learning_rate") -> float:
        """What `lr_schedule`, and any change to that setting during the run, make of an optimiser's own rate."""
        first = getattr(self._first_config, setting, None)
        return self.scheduled_share() * (getattr(self.config, setting) / first if first else 1)

    def scheduled_share(self) -> float:
        """The share of each learning rate that `lr_schedule` leaves now."""
        return schedule_factor(getattr(self.config, "lr_schedule", "constant"), self.progress)

    def logged_rate(self, factor: float) -> float:
        """The rate that the first group of `self.optimiser` gets at this factor, for the log."""
        return float(self.descent().optimisers[0].param_groups[0]["lr"]) * factor

    # What a run calls

    def learn_from(self, demonstrations: Sequence[Demonstration]) -> None:
        """They shape the policy's commands, and then go to the components, with the policy's own actions."""
        if type(self).learn_from is Algorithm.learn_from and not any(map(_takes_demonstrations, self.components)):
            raise InputError(
                f"{type(self).__name__} has no use for demos, as none of its components takes them. Leave them out, "
                "give it a Replay, or override learn_from."
            )
        self._fit_commands(demonstrations)
        if self.setup.parent and demonstrations:
            self._widen_to(demonstrations)
        episodes = [
            dataclasses.replace(
                episode, actions=self._own_actions_in(episode), rewards=self.reward_pipeline.clipped(episode.rewards)
            )
            for episode in demonstrations
        ]
        for component in self.components:
            component.take_demonstrations(episodes)
        self.reward_pipeline.begin()

    def _own_actions_in(self, episode: Demonstration) -> np.ndarray:
        return self.acting.own_actions(episode.actions, {key: each[:-1] for key, each in episode.observations.items()})

    def _widen_to(self, demonstrations: Sequence[Demonstration]) -> None:
        """A wider range changes what an inherited policy's outputs mean, so it must learn again before it acts."""
        commands = self.policy.commands
        excess = excess_of(commands, np.concatenate(list(map(self._own_actions_in, demonstrations))))
        setting = "bc_epochs" if hasattr(self.config, "bc_epochs") else "pretrain_updates"
        if getattr(self.config, setting, 0) and excess.any():
            self.policy.follow_range(*widen_own_range(commands, self.setup.actions, excess))
        elif np.abs(excess).max() > FAR_OUTSIDE:
            raise needs_cloning(setting)

    def _fit_commands(self, demonstrations: Sequence[Demonstration]) -> None:
        setup = self.setup
        narrows = getattr(self.config, "scale_actions_to_demos", False)
        layouts = (setup.observations, setup.actions)
        fit_commands(
            self.policy.commands, *layouts, demonstrations, setup.commands, is_new=not setup.parent, narrows=narrows
        )
        self.acting.carried.follow_policy()

    @property
    def needs_demo_rewards(self) -> bool:  # type: ignore[override]
        """Only its components can tell."""
        return any(each.needs_demo_rewards for each in self.components)

    @property
    def reads_next_masks(self) -> bool:  # type: ignore[override]
        """Only its components can tell."""
        return any(each.reads_next_masks for each in self.components)

    @property
    def needs_pretraining(self) -> bool:
        """Whether any component does."""
        return any(each.needs_pretraining for each in self.components)

    @property
    def pretraining_epochs(self) -> int:
        """Of all components."""
        return sum(each.pretraining_epochs for each in self.components)

    def settings_for_updates(self, updates: int) -> dict[str, Any]:
        """Of all components."""
        return {name: value for each in self.components for name, value in each.settings_for_updates(updates).items()}

    def take_moments(self, optimisers: State, names: Collection[str]) -> None:
        """For each optimiser of `optimiser_names`."""
        self._networks.take_moments(optimisers, names)

    def pretrain(self) -> dict[str, float]:
        """One epoch, of the first component that needs any."""
        return next(each for each in self.components if each.needs_pretraining).pretrain()

    def change_setting(self, name: str, value: Any) -> None:
        """In its policy's config too, if a subclass has replaced its own."""
        super().change_setting(name, value)
        object.__setattr__(self.config, name, value)

    def warm_up(self) -> None:
        """The components' kernels."""
        for component in self.components:
            component.warm_up()

    def rehearse_acting(self) -> None:
        """On blank observations."""
        self.acting.rehearse()

    def act(self, observations: Observations) -> np.ndarray:
        """The commands for what `choose` picks."""
        self.latest_step = step = self.acting.act(observations)
        for component in self._steering:
            component._steer(step, observations)
        return step.command

    def take_aid(self, env: int) -> bool:
        """Whether any component says so."""
        return sum(each._take_aid(env) for each in self._steering) > 0  # each must be asked

    def override(self, actions: np.ndarray) -> None:
        """Amends the latest step."""
        self.acting.override(self.latest_step, actions)

    def step_in_flight(self) -> State:
        """The latest step."""
        step = self.latest_step
        return {"inputs": dict(step.inputs), "command": step.command, "notes": dict(step.notes)}

    def resume_step(self, saved: State) -> np.ndarray:
        """The reverse of `step_in_flight`."""
        inputs, command, notes = saved["inputs"], saved["command"], saved["notes"]
        self.latest_step = Step(inputs, command, self.acting.own_actions(command, inputs), notes, is_random=not notes)
        self.acting.carried.inputs = inputs
        return command

    def observe(self, transition: Transition) -> None:
        """Completes the latest step, and stores it."""
        self.acting.observe(self.latest_step, transition)
        self.store(self.latest_step)

    def store(self, step: Step) -> None:
        """Hands one step of every environment to the components."""
        self._count_steps(self.setup.num_envs - step.transition.uncounted)
        for component in self._storing:
            component.store(step)

    def _store_stretch(self, steps: Step) -> None:
        """Likewise, for several steps at once."""
        self._count_steps(steps.transition.reward.size)
        for component in self._storing:
            component.store_stretch(steps)

    def _count_steps(self, count: int) -> None:
        if self.steps != self._counted_steps:
            raise InputError(f"{type(self).__name__} sets self.steps, which the agent counts itself. Rename yours.")
        self._counted_steps = self.steps = self.steps + count

    def update(self) -> None:
        """Runs after every step, and learns as often as is due."""
        for _ in range(self._clock.take_due_updates(self.most_updates) if self._clock else 1):
            self.make_update(self.learn)

    def _steps_until_update_must_run(self) -> int:
        """Of each environment. A stretch may make the updates in between."""
        return sys.maxsize

    def make_update(self, learn: Callable[[], None]) -> None:
        """Calls `learn` or `learn_offline`, and counts that."""
        learn()
        self.updates += 1
        for component in self.components:
            component.after_update()

    @property
    def owed_updates(self) -> int:
        """Its clock's."""
        return self._clock.owed_updates if self._clock else 0

    def abandon(self, env: int, observations: Observations) -> None:
        """Tells the components, and clears that row of the carried state."""
        for component in self.components:
            component.abandon(env, observations)
        self.acting.carried.restart(env)

    def take_metrics(self) -> dict[str, float]:
        """The means of what was logged, and the components' own columns."""
        return self.metrics.take() | {
            name: value for each in self.components for name, value in each.take_metrics().items()
        }
