"""`networks.Critic` on arrays that share its weights. Activations are [units, rows], for `kernels.layer_norm`."""

import math

import numpy as np
from torch import Tensor, nn

from reverie.agents.cqn.networks import Critic, Stream
from reverie.kernels import cqn, layer_norm
from reverie.maths.zoom import zoom_in


def _array(parameter: Tensor) -> np.ndarray:
    return parameter.detach().numpy()


def _gradient(parameter: Tensor) -> np.ndarray:
    """The target critic has none."""
    return _array(parameter.new_zeros(0) if parameter.grad is None else parameter.grad)


class _Layer:
    """A linear layer, a norm and an activation. `backward` answers the latest `forward`."""

    def __init__(self, linear: nn.Module, norm: nn.Module, activation: nn.Module) -> None:
        parameters = (*linear.parameters(), *norm.parameters())
        self.weight, self.gain, self.shift = map(_array, parameters)
        self.weight_gradient, *self.norm_gradients = map(_gradient, parameters)
        self.is_tanh = isinstance(activation, nn.Tanh)

    def activate(self, products: np.ndarray) -> np.ndarray:
        self.standardised = products
        outputs, self.scale = layer_norm.forward(products, self.gain, self.shift, self.is_tanh)
        return outputs

    def deactivate(self, deltas: np.ndarray) -> None:
        """Turns the activations' gradient into the products', in place."""
        norm = (self.standardised, self.scale, self.gain, self.shift, self.is_tanh)
        layer_norm.backward(deltas, *norm, *self.norm_gradients)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        self.inputs = inputs
        return self.activate(self.weight @ inputs)

    def backward(self, deltas: np.ndarray) -> np.ndarray:
        self.deactivate(deltas)
        np.matmul(deltas, self.inputs.T, out=self.weight_gradient)
        return self.weight.T @ deltas


class _Stream:
    """The entry layer reads the features, which all levels share, apart from the centres and the level's code."""

    def __init__(self, stream: Stream, shape: tuple[int, ...]) -> None:
        (projection,), body = stream.projections, list(stream.body)
        self.projection = _Layer(*projection.children())
        self.entry, *self.body = (_Layer(*body[start : start + 3]) for start in range(0, len(body), 3))
        self.weight, self.bias = map(_array, stream.head.parameters())
        self.weight_gradient, self.bias_gradient = map(_gradient, stream.head.parameters())
        self.shape = shape  # of the head's outputs

    def read(self, states: np.ndarray) -> None:
        self.features = self.projection.forward(states)
        self.shared = self.entry.weight[:, : len(self.features)] @ self.features

    def hidden(self, places: np.ndarray) -> np.ndarray:
        """[units, levels × batch], for the latest `read` and the result of `CompiledCritic._places`."""
        self.places, products = places, self.entry.weight[:, len(self.features) :] @ places
        products.reshape(len(products), -1, self.shared.shape[1])[:] += self.shared[:, None]
        hidden = self.entry.activate(products)
        for layer in self.body:
            hidden = layer.forward(hidden)
        return hidden

    def backward(self, deltas: np.ndarray) -> None:
        entry, (size, batch) = self.entry, self.features.shape
        for layer in reversed(self.body):
            deltas = layer.backward(deltas)
        entry.deactivate(deltas)
        shared = deltas.reshape(len(deltas), -1, batch).sum(1)
        entry.weight_gradient[:, :size] = shared @ self.features.T
        entry.weight_gradient[:, size:] = deltas @ self.places.T
        self.projection.backward(entry.weight[:, :size].T @ shared)


class CompiledCritic:
    def __init__(self, critic: Critic) -> None:
        self.levels, self.bins = critic.levels, critic.bins
        self.value = _Stream(critic.value, (critic.dimensions, critic.atoms))
        self.advantage = _Stream(critic.advantage, (critic.dimensions, critic.bins, critic.atoms))
        self.streams = (self.value, self.advantage)
        # The advantage head less its mean over bins, with the value's bias among its own.
        self.weights = np.zeros((*self.advantage.shape, self.advantage.weight.shape[1]), np.float32)
        self.biases = np.zeros(self.advantage.shape, np.float32)

    def _centre(self, per_bin: np.ndarray, out: np.ndarray) -> None:
        shape = (*self.advantage.shape[:2], -1)
        cqn.centre(per_bin.reshape(shape), out.reshape(shape))

    def _places(self, centres: np.ndarray, first_level: int) -> np.ndarray:
        """[levels, batch, dimensions] as columns, each followed by its level's code."""
        levels, batch, dimensions = centres.shape
        places = np.zeros((dimensions + self.levels, levels, batch), np.float32)
        places[:dimensions] = centres.transpose(2, 0, 1)
        for level in range(levels):
            places[dimensions + first_level + level, level] = 1
        return places.reshape(len(places), -1)

    def search(self, states: np.ndarray, support: np.ndarray, tie_bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The greedy bins, and the centres along them: NaN if a Q-value is not finite."""
        for stream in self.streams:
            stream.read(states)
        value_bias, advantage_bias = (stream.bias.reshape(stream.shape) for stream in self.streams)
        code, centres = np.empty_like(tie_bins), np.zeros((self.levels + 1, *tie_bins.shape[1:]), np.float32)
        for level in range(self.levels):
            places = self._places(centres[level, None], level)
            value, advantage = (
                (stream.weight @ stream.hidden(places)).reshape(*stream.shape, -1) for stream in self.streams
            )
            is_finite = cqn.choose_bins(
                value, advantage, value_bias, advantage_bias, support, tie_bins[level], code[level]
            )
            centres[level + 1] = zoom_in(centres[level], code[level], level, self.bins) if is_finite else math.nan
        return code, centres

    def taken(self, states: np.ndarray, code: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """The logits of `code`'s own bins, [levels × batch, dimensions, atoms]."""
        value, advantage = self.streams
        for stream in self.streams:
            stream.read(states)
        places, self.code = self._places(centres[:-1], 0), code.reshape(-1, code.shape[-1])
        self.value_hidden, self.hidden = value.hidden(places), np.ascontiguousarray(advantage.hidden(places).T)
        self._centre(advantage.weight, self.weights)
        self._centre(advantage.bias, self.biases)
        self.biases += value.bias.reshape(value.shape)[:, None]
        logits = (self.value_hidden.T @ value.weight.T).reshape(-1, *value.shape)
        cqn.add_taken(self.hidden, self.weights, self.biases, self.code, logits)
        return logits

    def every_bin(self, rows: np.ndarray) -> np.ndarray:
        """For some rows of the latest `taken`: [rows, dimensions, bins, atoms]."""
        value, advantage = self.streams
        logits = (self.hidden[rows] @ self.weights.reshape(advantage.weight.shape).T).reshape(-1, *advantage.shape)
        logits += (self.value_hidden.T[rows] @ value.weight.T).reshape(-1, *value.shape)[:, :, None]
        logits += self.biases
        return logits

    def backward(self, deltas: np.ndarray, rows: np.ndarray, bin_deltas: np.ndarray | None) -> None:
        """Overwrites all gradients, given those of `taken`'s result and, if there was one, of `every_bin`'s."""
        value, advantage = self.streams
        weights, biases = np.empty_like(self.weights), np.empty_like(self.biases)
        hidden_deltas = cqn.taken_backward(self.hidden, self.weights, self.code, deltas, weights, biases)
        if bin_deltas is not None:
            flat = bin_deltas.reshape(len(rows), -1)
            hidden_deltas[rows] += flat @ self.weights.reshape(advantage.weight.shape)
            weights += (flat.T @ self.hidden[rows]).reshape(weights.shape)
            biases += bin_deltas.sum(0)
            deltas[rows] += bin_deltas.sum(2)
        value.bias_gradient[:] = biases.sum(1).ravel()
        self._centre(weights, advantage.weight_gradient)
        self._centre(biases, advantage.bias_gradient)
        flat = deltas.reshape(len(deltas), -1)
        np.matmul(flat.T, self.value_hidden.T, out=value.weight_gradient)
        value.backward(value.weight.T @ flat.T)
        advantage.backward(np.ascontiguousarray(hidden_deltas.T))
