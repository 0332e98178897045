"""`ReferencePath` on the CPU through the compiled kernels, for MLPs and stacks of plain convolutions."""

import functools

import numpy as np
from torch import Tensor

from reverie.agents.compiled import adam_arrays, add_linear
from reverie.agents.compiled_encoder import NO_DELTAS, CompiledEncoder, encoder_obstacle
from reverie.agents.rainbow.networks import QPolicy, Stream
from reverie.agents.rainbow.reference import UPDATE_METRICS, Draws
from reverie.core.observations import Observations
from reverie.kernels import adam, mlp, noisy, q_learning
from reverie.memory.replay import Batch
from reverie.nn.custom import CustomEncoder
from reverie.nn.flat import FlatAdam
from reverie.nn.noisy import NoisyLinear


def obstacle(policy: QPolicy) -> str:
    if isinstance(policy.network.encoder, CustomEncoder):
        return "the encoder is your own"
    return "D2RL has no kernel" if policy.config.d2rl else encoder_obstacle(policy.network.encoder)


class FastPath:
    def __init__(self, policy: QPolicy, target_weights: Tensor, optimiser: FlatAdam, num_envs: int) -> None:
        self.config, self.optimiser, network = policy.config, optimiser, policy.network
        assert not isinstance(network.encoder, CustomEncoder)
        self.adam, self.target_weights = adam_arrays(optimiser), target_weights.numpy()
        rows = max(self.config.batch_size, num_envs)
        self.encoder = CompiledEncoder(network.encoder, policy.normalizer, optimiser, rows)

        table = mlp.LayerTable()
        features = _add_stream(table, optimiser, network.trunk, mlp.NETWORK_INPUT)
        advantage = _add_stream(table, optimiser, network.advantage, features)
        value = _add_stream(table, optimiser, network.value, features) if network.value else q_learning.NO_LAYER
        self.layers = table.array()
        noisy_layers = [layer for layer in network.modules() if isinstance(layer, NoisyLinear) and layer.is_noisy]
        self.noisy_table = np.array([_noisy_row(optimiser, layer) for layer in noisy_layers], np.int64)
        self.perturbed = np.zeros_like(self.adam.weights)

        self.outputs, self.deltas = (np.zeros(rows * table.width, np.float32) for _ in range(2))
        # Three slots: the online network at s, the target at s', and the online network at s'.
        self.probabilities = list(np.zeros((3, rows, network.options, network.atoms), np.float32))
        self.q = list(np.zeros((3, rows, network.options), np.float32))
        shared = (self.layers, advantage, value, policy.support.numpy(), self.outputs)
        self._q_values = functools.partial(q_learning.q_values, *shared)
        self._loss_gradient = functools.partial(
            q_learning.loss_gradient,
            *shared,
            self.deltas,
            self.probabilities[0],
            self.q[0],
            self.probabilities[1],
            self.q[1],
            self.q[2 if self.config.double else 1],
            self.config.priority_loss == "kl",
        )

    def _forward(self, weights: np.ndarray, noise: np.ndarray, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Evaluates the loaded batch into `slot`. Returns the linear layers' input and their weights."""
        features = self.encoder.features(weights)
        if self.config.noisy:
            noisy.perturb(weights, self.noisy_table, noise, self.perturbed)
            weights = self.perturbed
        self._q_values(weights, features, self.probabilities[slot], self.q[slot])
        return features, weights

    def q_values(self, observations: Observations, noise: np.ndarray) -> np.ndarray:
        self.encoder.load(observations)
        features, _ = self._forward(self.adam.weights, noise, 0)
        return self.q[0][: len(features)]

    def compute_gradients(self, batch: Batch, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        weights, gradients, noise = self.adam.weights, self.adam.gradients, draws.noise
        self.encoder.load(batch.next_observations)
        self._forward(self.target_weights, noise[2], 1)
        if self.config.double:
            self._forward(weights, noise[1], 2)
        self.encoder.load(batch.observations)
        features, used = self._forward(weights, noise[0], 0)
        priorities, stats = np.empty(len(features)), np.empty(len(UPDATE_METRICS))
        self._loss_gradient(
            batch.actions, batch.returns, batch.discounts, batch.weights, draws.prior, draws.beta, priorities, stats
        )
        feature_deltas = np.empty_like(features) if self.encoder.images else NO_DELTAS
        mlp.backward(used, self.layers, features, self.outputs, self.deltas, gradients, feature_deltas)
        if self.config.noisy:
            noisy.sigma_gradients(gradients, self.noisy_table, noise[0])
        if self.encoder.images:
            self.encoder.backward(weights, feature_deltas, gradients)
        return priorities, stats

    def warm_up_step(self) -> None:
        adam.clip_and_step(*self.adam._replace(bounds=self.adam.bounds[:1]), 0.0, 0.0)  # no groups

    def learn(self, batch: Batch, draws: Draws, learning_rate: float) -> tuple[np.ndarray, np.ndarray]:
        priorities, stats = self.compute_gradients(batch, draws)
        self.optimiser.ranks.average(self.optimiser.gradients)
        stats[-1] = adam.clip_and_step(*self.adam, self.config.max_grad_norm, learning_rate)
        return priorities, stats


def _add_stream(table: mlp.LayerTable, optimiser: FlatAdam, stream: Stream, source: int) -> int:
    for layer in stream.hidden:
        source = add_linear(table, optimiser, layer, source, "relu")
    return source if stream.output is None else add_linear(table, optimiser, stream.output, source, "linear")


def _noisy_row(optimiser: FlatAdam, layer: NoisyLinear) -> list[int]:
    offsets = [optimiser.offset(part) for part in (layer.weight, layer.bias, layer.weight_sigma, layer.bias_sigma)]
    return [*offsets, layer.in_features, layer.out_features, layer.noise_start]
