"""Rainbow's Q-network, and the policy that is greedy on it."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.policy import NormalisingPolicy
from reverie.agents.rainbow.config import RainbowConfig
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import ObservationLayout
from reverie.nn.custom import make_encoder
from reverie.nn.encoders import Tensors
from reverie.nn.noisy import NoisyLinear, noise_factors, share_out_noise

MAX_OPTIONS = 4096
D2RL_LAYERS = 4


class Stream(nn.Module):
    """ReLU layers, then a linear one unless `outputs` is 0. If `dense`, later ReLU layers see the input too."""

    def __init__(
        self, inputs: int, sizes: Sequence[int], outputs: int, sigma: float | None, dense: bool, normed: bool = False
    ) -> None:
        super().__init__()
        self.dense, self.size = dense, inputs
        self.hidden = nn.ModuleList()
        for size in sizes:
            self.hidden.append(NoisyLinear(self.size + (inputs if dense and self.hidden else 0), size, sigma))
            self.size = size
        self.norms = nn.ModuleList(nn.LayerNorm(size) for size in sizes if normed)
        self.output = NoisyLinear(self.size, outputs, sigma) if outputs else None

    def last_hidden(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """The last ReLU layer's activations."""
        hidden = features
        for index, layer in enumerate(self.hidden):
            hidden = layer(torch.cat([hidden, features], dim=1) if self.dense and index else hidden, noise)
            hidden = (self.norms[index](hidden) if self.norms else hidden).relu()
        return hidden

    def forward(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """Without `noise`, noisy layers use their mean weights."""
        hidden = self.last_hidden(features, noise)
        return hidden if self.output is None else self.output(hidden, noise)


class QNetwork(nn.Module):
    """Everything that has a target copy. Without `noise`, noisy layers use their mean weights."""

    def __init__(self, config: RainbowConfig, layout: ObservationLayout, options: int) -> None:
        super().__init__()
        self.options, self.atoms = options, config.n_atoms if config.distributional else 1
        sigma = config.noisy_sigma if config.noisy else None
        impala = {"width": config.impala_width, "largest_side": config.impala_pooling}
        cnn_options = impala if config.image_encoder == "impala" else {}
        self.encoder = make_encoder(config, layout, config.image_encoder, cnn_options=cnn_options)
        stream = functools.partial(Stream, sigma=sigma, dense=config.d2rl, normed=config.layer_norm)
        self.trunk = stream(self.encoder.size, config.hidden_sizes, 0, dense=False)
        sizes = (config.d2rl_width,) * D2RL_LAYERS if config.d2rl else config.stream_sizes
        self.advantage = stream(self.trunk.size, sizes, options * self.atoms)
        self.value = stream(self.trunk.size, sizes, self.atoms) if config.dueling else None
        self.noise_size = 0  # see `QPolicy.finish_building`

    def logit_layers(self) -> list[nn.Module | None]:
        """The last layer of each stream."""
        return [getattr(stream, "output", None) for stream in (self.advantage, self.value) if stream is not None]

    def forward(self, inputs: Tensors, noise: Tensor | None = None) -> Tensor:
        """[batch, options, atoms]: logits, or with a single atom the Q-values themselves."""
        features = self.trunk(self.encoder(inputs), noise)
        advantage = self.advantage(features, noise).unflatten(1, (self.options, self.atoms))
        if self.value is None:
            return advantage
        return advantage + (self.value(features, noise)[:, None] - advantage.mean(1, keepdim=True))


def among(allowed: Tensor | None, q_values: Tensor) -> Tensor:
    """With minus infinity for the options that are not `allowed`, whose values are never trained."""
    return q_values if allowed is None else torch.where(allowed, q_values, -torch.inf)


class QPolicy(NormalisingPolicy):
    """An option is one combination of the action's discrete choices."""

    config: RainbowConfig
    support: Tensor
    option_rows: Tensor
    option_columns: Tensor

    def __init__(self, config: RainbowConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__(config, observations, actions)
        if actions.continuous_size:
            raise InputError(
                f"rainbow needs discrete actions, but this environment has continuous ones ({actions}). Use sac or ppo."
            )
        if math.prod(actions.choices) > MAX_OPTIONS:
            raise InputError(
                f"rainbow values every combination of choices, and {actions} has more than {MAX_OPTIONS:,}. Use ppo."
            )
        self.register_buffer("support", torch.linspace(-1, 1, config.n_atoms))
        rows = torch.tensor(list(itertools.product(*map(range, actions.choices))), dtype=torch.float32)
        self.register_buffer("option_rows", rows, persistent=False)
        starts = torch.tensor([0, *actions.choices[:-1]]).cumsum(0)
        self.register_buffer("option_columns", rows.long() + starts, persistent=False)  # of each option, in a mask
        self.network = QNetwork(config, observations, len(rows))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def finish_building(self) -> None:
        """Gives every noisy layer its share of the noise, a subclass's too."""
        self.network.noise_size = share_out_noise(self.network)

    def q_values(self, outputs: Tensor) -> Tensor:
        """[batch, options], from the network's outputs."""
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs.softmax(-1) @ self.support

    def option_values(self, outputs: Tensor) -> Tensor:
        """The `q_values` that it acts by: its own, or those of an agent that overrides them."""
        return self.q_values(outputs)

    @property
    def gives_logits(self) -> bool:
        """Whether its outputs are logits over the support. Under another `q_values` they may be anything."""
        is_stock = (type(self).q_values, type(self).option_values) == (QPolicy.q_values, QPolicy.option_values)
        return self.config.distributional and is_stock

    def allowed(self, observations: Tensors) -> Tensor | None:
        """[batch, options]: those whose every choice the mask allows. None in a run without masks."""
        mask = observations.get(MASK)
        if mask is None or len(self.action_layout.choices) == 1:
            return mask
        return functools.reduce(torch.logical_and, (mask.index_select(1, each) for each in self.option_columns.T))

    def _best_rows(self, observations: Tensors, noise: Tensor | None = None) -> Tensor:
        q_values = self.option_values(self.network(self.prepare(observations), noise))
        return self.option_rows[among(self.allowed(observations), q_values).argmax(1)]

    def forward(self, observations: Tensors) -> Tensor:
        """The best option that is allowed, by the mean weights."""
        return self._best_rows(observations)

    def sample(self, observations: Tensors, generator: np.random.Generator) -> Tensor:
        """With noise on any noisy layers, and ε-greedy at `sample_eps`."""
        size = self.network.noise_size
        if size:
            normal = torch.from_numpy(generator.standard_normal(size, np.float32))
            rows = self._best_rows(observations, noise_factors(normal).to(self.device))
        else:
            rows = self(observations)
        usual_epsilon = 0.0 if size else self.config.exploration_final_eps
        epsilon = usual_epsilon if self.config.sample_eps is None else self.config.sample_eps
        allowed = self.allowed(observations)
        for row in np.flatnonzero(generator.random(len(rows)) < epsilon) if epsilon else ():
            options = self.option_rows if allowed is None else self.option_rows[allowed[row]]
            rows[row] = options[generator.integers(len(options))]
        return rows

    def options_of(self, rows: np.ndarray) -> np.ndarray:
        """[rows, 1]: the index of each action row's option."""
        if rows.shape[1] == 1:
            return rows
        options = np.ravel_multi_index(tuple(rows.T.astype(np.int64)), self.action_layout.choices)
        return options[:, None].astype(np.float32)

    def inspect(self, observations: Tensors) -> dict[str, Tensor]:
        """Options that are not allowed have a Q-value of minus infinity."""
        network, inputs = self.network, self.prepare(observations)
        outputs = network(inputs)
        q_values = among(self.allowed(observations), self.option_values(outputs))
        hidden = network.advantage.last_hidden(network.trunk(network.encoder(inputs), None), None)
        found = {"value": q_values.amax(1), "q_values": q_values, "hidden": hidden}
        if self.gives_logits:
            found |= {"return_probabilities": outputs.softmax(-1), "support": self.support}
        return found

    def describe(self) -> list[str]:
        """The encoder that each key of the observation has."""
        return self.network.encoder.describe()
