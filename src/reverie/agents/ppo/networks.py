"""PPO's actor and critic."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.rollout import HAS_BEGUN
from reverie.agents.policy import NormalisingPolicy
from reverie.agents.ppo.config import PPOConfig
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.core.spaces import Path, path_name, paths_under
from reverie.nn.augmentation import centre_crop, random_crop
from reverie.nn.cnns import initialise_centre_taps
from reverie.nn.custom import make_encoder
from reverie.nn.distributions import ActionDistribution, ActionHead, draw_noise
from reverie.nn.encoders import Tensors
from reverie.nn.layers import MLP, initialise_orthogonally
from reverie.nn.normalizers import ValueScale
from reverie.nn.recurrent import CELLS, Cell

ACTOR_STATE = "state"
CRITIC_STATE = "critic_state"
AFTER = "after_"  # before a state's name, it is the state that this step's observation leads to


class Torso(nn.Module):
    """An encoder, then a recurrent cell if the config has one, then hidden layers."""

    def __init__(self, config: PPOConfig, layout: ObservationLayout, state_name: str = ACTOR_STATE) -> None:
        super().__init__()
        self.state_name = state_name
        self.encoder = make_encoder(
            config, layout, config.image_encoder, crop=config.crop_size, features=config.image_features
        )
        is_recurrent = config.recurrent != "none"
        inputs = config.recurrent_size if is_recurrent else self.encoder.size
        self.mlp = MLP(inputs, config.hidden_sizes, config.activation, layer_norm=config.layer_norm)
        initialise_orthogonally(self, math.sqrt(2))
        if config.image_encoder == "robot" and not config.encoder:
            initialise_centre_taps(self)
        self.cell: Cell | None = None
        if is_recurrent:
            self.cell = CELLS[config.recurrent](self.encoder.size, config.recurrent_size, config.steps_in_a_sequence)

    def forward(self, inputs: Tensors) -> Tensor:
        """The last hidden layer, from prepared inputs: single steps as `recall` gave them, or sequences."""
        if self.cell is None:
            return self.mlp(self.encoder(inputs))
        if AFTER + self.state_name in inputs:
            return self.mlp(self.cell.output(inputs[AFTER + self.state_name]))
        return self.unroll(inputs)[0]

    def unroll(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """Also the last state. The rows are [steps × sequences], with one state that enters each sequence."""
        assert self.cell
        outputs, state = self.cell(self.encoder(inputs), inputs[self.state_name], inputs[HAS_BEGUN])
        return self.mlp(outputs), state


class ActorCritic(NormalisingPolicy):
    """PPO's policy. Without `shared_network`, the critic has a `critic_torso` of its own."""

    config: PPOConfig
    actor_columns: Tensor
    critic_memory = (CRITIC_STATE,)
    critic_parts = ("critic_torso", "critic_head", "value_scale")

    def __init__(self, config: PPOConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        # Until returns have been seen their scale is unknown, and every value reads as 0.
        self.value_scale = ValueScale(unit=0.0 if config.normalize_values or config.normalize_rewards else 1.0)
        if config.critic_keys:
            self._hide_from_actor(paths_under(observations.space, config.critic_keys, "critic_keys"))
        self.torso = Torso(config, observations.without(self.critic_paths))
        self.critic_torso = None if config.shared_network else Torso(config, observations, CRITIC_STATE)
        self.actor_head = ActionHead(
            self.torso.mlp.size,
            actions,
            squash=config.distribution == "tanh",
            state_dependent_std=config.state_dependent_std,
            log_std_init=config.log_std_init,
        )
        self.critic_head = nn.Linear(self.torso.mlp.size, 1)
        initialise_orthogonally(self.actor_head, 0.01)
        initialise_orthogonally(self.critic_head, 1.0)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _hide_from_actor(self, paths: frozenset[Path]) -> None:
        layout = self.observation_layout
        if layout.mask and any(path[0] == MASK for path in paths):
            raise InputError(f"critic_keys names {MASK}, which the actor needs. Leave it out.")
        if not layout.without(paths).seen:
            raise InputError("critic_keys leaves the actor nothing to see. Leave out at least one key.")
        self.critic_paths = paths
        is_seen = torch.ones(self.frame_stack, layout.vector_size, dtype=torch.bool)
        for part in layout.vectors:
            is_seen[:, part.span] = part.path not in paths
        self.register_buffer("actor_columns", is_seen.flatten().nonzero()[:, 0], persistent=False)

    def finish_building(self) -> None:
        """Refuses a subclass that has replaced a torso with a recurrent cell."""
        torsos = (self.torso, self.critic_torso or self.torso)
        if self.config.recurrent != "none" and not all(isinstance(torso, Torso) for torso in torsos):
            raise InputError(
                f"{type(self).__name__} replaces the torso that holds the recurrent cell. "
                "Replace only its encoder or its mlp, or leave out recurrent."
            )

    def _torsos_with_cells(self) -> dict[str, Any]:
        torsos = {ACTOR_STATE: self.torso, CRITIC_STATE: self.critic_torso}
        return {name: torso for name, torso in torsos.items() if torso and self.config.recurrent != "none"}

    def blank_memory(self, count: int) -> Tensors:
        """The frames of a stack, and each recurrent cell's state."""
        memory = super().blank_memory(count)
        for name, torso in self._torsos_with_cells().items():
            memory[name] = torch.zeros(count, torso.cell.state_size, device=self.device)
            memory["length"] = torch.zeros(count, dtype=torch.int64, device=self.device)
        return memory

    def recall(self, observations: Tensors, memory: Tensors) -> Tensors:
        """A recurrent cell takes its step here, so that acting and remembering share it."""
        inputs = super().recall(observations, memory)
        if self.config.recurrent == "none":
            return inputs
        prepared = self.prepare(inputs)
        has_begun = memory["length"] > 0
        inputs = inputs | {HAS_BEGUN: has_begun}
        for name, torso in self._torsos_with_cells().items():
            if name in memory:
                features = torso.encoder(self.actor_inputs(prepared) if name == ACTOR_STATE else prepared)
                inputs[name] = torch.where(has_begun[:, None], memory[name], 0)
                inputs[AFTER + name] = torso.cell.advance(features, inputs[name])
        return inputs

    def remember(self, inputs: Tensors, actions: Tensor) -> Tensors:
        """With the states that `recall` has worked out."""
        states = {name: inputs[AFTER + name] for name in (ACTOR_STATE, CRITIC_STATE) if AFTER + name in inputs}
        return super().remember(inputs, actions) | states

    def stored_inputs(self) -> dict[str, np.ndarray]:
        """With the states that enter a step."""
        inputs = super().stored_inputs()
        for name, torso in self._torsos_with_cells().items():
            inputs |= {name: np.zeros(torso.cell.state_size, np.float32), HAS_BEGUN: np.zeros((), bool)}
        return inputs

    def parameter_groups(self) -> dict[str, dict[str, nn.Parameter]]:
        """The actor's, the critic's, and the shared ones, which include any that a subclass adds."""
        owners = {"actor_head": "actor", "critic_head": "critic", "critic_torso": "critic"}
        owners["torso"] = "shared" if self.critic_torso is None else "actor"
        groups: dict[str, dict[str, nn.Parameter]] = {"shared": {}, "actor": {}, "critic": {}}
        for name, parameter in self.named_parameters():
            groups[owners.get(name.partition(".")[0], "shared")][name] = parameter
        return groups

    @property
    def rescores_crops(self) -> bool:
        """Whether an update crops at random, and then needs the old policy's opinion of that crop."""
        return bool(self.config.crop_size and self.config.rescore_crops and self.observation_layout.images)

    def prepare(self, observations: Tensors, *, at_random: bool = False) -> Tensors:
        """Normalises the vector, and crops images: at their centres, or for learning `at_random`."""
        inputs, size = dict(super().prepare(observations)), self.config.crop_size
        for key in (image.key for image in self.observation_layout.images if size):
            if at_random:
                inputs[key] = random_crop(inputs[key], size, torch.rand(len(inputs[key]), 2, device=self.device))
            else:
                inputs[key] = centre_crop(inputs[key], size)
        return inputs

    def actor_inputs(self, inputs: Tensors) -> Tensors:
        """Prepared inputs, without what only the critic sees."""
        if not self.critic_paths:
            return inputs
        hidden = [image.key for image in self.observation_layout.images if image.path in self.critic_paths]
        seen = {key: tensor for key, tensor in inputs.items() if key not in (VECTOR, *hidden)}
        return seen | ({VECTOR: inputs[VECTOR].index_select(1, self.actor_columns)} if len(self.actor_columns) else {})

    def distribution_from(self, hidden: Tensor, inputs: Tensors) -> ActionDistribution:
        """The actor's distribution, from its last hidden layer and any mask among the inputs."""
        return self.actor_head(hidden, inputs[MASK]) if MASK in inputs else self.actor_head(hidden)

    def distribution(self, inputs: Tensors) -> ActionDistribution:
        """The actor's, from prepared inputs."""
        return self.distribution_from(self.torso(self.actor_inputs(inputs)), inputs)

    def critic_output(self, inputs: Tensors) -> Tensor:
        """From prepared inputs. `value_scale` turns it into units of return."""
        return self.critic_head((self.torso if self.critic_torso is None else self.critic_torso)(inputs)).squeeze(1)

    def evaluate(self, inputs: Tensors) -> tuple[ActionDistribution, Tensor]:
        """Both of the above, with one pass through a shared torso."""
        hidden = self.torso(self.actor_inputs(inputs))
        critic_hidden = hidden if self.critic_torso is None else self.critic_torso(inputs)
        return self.distribution_from(hidden, inputs), self.critic_head(critic_hidden).squeeze(1)

    def forward(self, observations: Tensors) -> Tensor:
        """The distribution's mode."""
        distribution = self.distribution(self.prepare(observations))
        return distribution.squash(distribution.mode())

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """A draw from the distribution."""
        distribution = self.distribution(self.prepare(observations))
        noise = torch.from_numpy(draw_noise(generator, self.action_layout, len(distribution.mean)))
        return distribution.squash(distribution.sample(noise.to(self.device)))

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """The value is in units of return, and the hidden layer is the actor's."""
        inputs = self.prepare(observations)
        hidden = self.torso(self.actor_inputs(inputs))
        found = {"value": self.value_scale(self.critic_output(inputs)), "hidden": hidden}
        if self.action_layout.choices:
            found["probabilities"] = self.distribution_from(hidden, inputs).log_probs.exp().squeeze(1)
        return found

    def describe(self) -> list[str]:
        """The encoders, the keys that only the critic sees, and any recurrent cell."""
        config = self.config
        lines = self.torso.encoder.describe()
        lines += [
            f"{path_name('observation', path)} is for the critic alone" for path in sorted(self.critic_paths, key=str)
        ]
        if config.recurrent != "none":
            cell = f"{config.recurrent.upper()} of {config.recurrent_size}"
            lines.append(f"then {cell}, whose gradients reach back {config.steps_in_a_sequence} steps")
        return lines
