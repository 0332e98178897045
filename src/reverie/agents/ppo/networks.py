"""PPO's actor and critic."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import PolicyModule
from reverie.agents.ppo.config import PPOConfig
from reverie.core.actions import ActionLayout
from reverie.core.observations import VECTOR, ObservationLayout
from reverie.nn.augmentation import centre_crop, random_crop
from reverie.nn.cnns import initialise_centre_taps
from reverie.nn.custom import CustomEncoder
from reverie.nn.distributions import ActionDistribution, ActionHead, draw_noise
from reverie.nn.encoders import Encoder, Tensors
from reverie.nn.layers import MLP, initialise_orthogonally
from reverie.nn.normalizers import ObservationNormalizer, ValueScale


class Torso(nn.Module):
    """An encoder, then hidden layers."""

    def __init__(self, config: PPOConfig, layout: ObservationLayout) -> None:
        super().__init__()
        self.encoder = (
            CustomEncoder(config.encoder, layout, stack=config.frame_stack, crop=config.crop_size)
            if config.encoder
            else Encoder(
                layout,
                config.image_encoder,
                stack=config.frame_stack,
                crop=config.crop_size,
                features=config.image_features,
            )
        )
        self.mlp = MLP(self.encoder.size, config.hidden_sizes, config.activation)
        initialise_orthogonally(self, math.sqrt(2))
        if config.image_encoder == "robot" and not config.encoder:
            initialise_centre_taps(self)

    def forward(self, inputs: Tensors) -> Tensor:
        """The last hidden layer, from prepared inputs."""
        return self.mlp(self.encoder(inputs))


class ActorCritic(PolicyModule):
    """PPO's policy. Without `shared_network`, the critic has a `critic_torso` of its own."""

    config: PPOConfig

    def __init__(self, config: PPOConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        self.normalizer = ObservationNormalizer(
            observations.vector_size * config.frame_stack, enabled=config.normalize_observations
        )
        # Until returns have been seen their scale is unknown, and every value reads as 0.
        self.value_scale = ValueScale(unit=0.0 if config.normalize_values or config.normalize_rewards else 1.0)
        self.torso = Torso(config, observations)
        self.critic_torso = None if config.shared_network else Torso(config, observations)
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

    def parameter_groups(self) -> dict[str, dict[str, nn.Parameter]]:
        """The actor's, the critic's, and the shared ones, which include any that a subclass adds."""
        owners = {"actor_head": "actor", "critic_head": "critic", "critic_torso": "critic"}
        owners["torso"] = "shared" if self.critic_torso is None else "actor"
        groups: dict[str, dict[str, nn.Parameter]] = {"shared": {}, "actor": {}, "critic": {}}
        for name, parameter in self.named_parameters():
            groups[owners.get(name.partition(".")[0], "shared")][name] = parameter
        return groups

    def prepare(self, observations: Tensors, crop_noise: Tensor | None = None) -> Tensors:
        """Normalises the vector and crops images: where `crop_noise` [batch, images, 2] says, else centred."""
        inputs, size = dict(observations), self.config.crop_size
        if VECTOR in inputs:
            inputs[VECTOR] = self.normalizer(inputs[VECTOR])
        for index, image in enumerate(self.observation_layout.images if size else ()):
            if crop_noise is None:
                inputs[image.key] = centre_crop(inputs[image.key], size)
            else:
                inputs[image.key] = random_crop(inputs[image.key], size, crop_noise[:, index])
        return inputs

    def distribution(self, inputs: Tensors) -> ActionDistribution:
        """The actor's, from prepared inputs."""
        return self.actor_head(self.torso(inputs))

    def critic_output(self, inputs: Tensors) -> Tensor:
        """From prepared inputs. `value_scale` turns it into units of return."""
        return self.critic_head((self.torso if self.critic_torso is None else self.critic_torso)(inputs)).squeeze(1)

    def evaluate(self, inputs: Tensors) -> tuple[ActionDistribution, Tensor]:
        """Both of the above, with one pass through a shared torso."""
        hidden = self.torso(inputs)
        critic_hidden = hidden if self.critic_torso is None else self.critic_torso(inputs)
        return self.actor_head(hidden), self.critic_head(critic_hidden).squeeze(1)

    def forward(self, observations: Tensors) -> Tensor:
        """See `PolicyModule`."""
        distribution = self.distribution(self.prepare(observations))
        return distribution.squash(distribution.mode())

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """See `PolicyModule`."""
        distribution = self.distribution(self.prepare(observations))
        noise = torch.from_numpy(draw_noise(generator, self.action_layout, len(distribution.mean)))
        return distribution.squash(distribution.sample(noise.to(self.device)))

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """See `PolicyModule`."""
        inputs = self.prepare(observations)
        hidden = self.torso(inputs)
        found = {"value": self.value_scale(self.critic_output(inputs)), "hidden": hidden}
        if self.action_layout.choices:
            found["probabilities"] = self.actor_head(hidden).log_probs.exp().squeeze(1)
        return found

    def describe(self) -> list[str]:
        """See `PolicyModule`."""
        return self.torso.encoder.describe()
