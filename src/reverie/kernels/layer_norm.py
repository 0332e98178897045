"""Twin of a `LayerNorm` followed by `Tanh` or `SiLU`.

Arrays are [units, rows], so that a sum over units runs across many rows at once, in a fixed order.
"""

import numpy as np

from reverie.kernels.elementwise import exp, f32, tanh
from reverie.kernels.jit import kernel

_EPS = f32(1e-5)


@kernel
def forward(values: np.ndarray, gain: np.ndarray, shift: np.ndarray, is_tanh: bool) -> tuple[np.ndarray, np.ndarray]:
    """Standardises `values` in place. Returns the activations, and each row's 1 / std."""
    units, rows = values.shape
    mean, scale, out = np.zeros(rows, np.float32), np.zeros(rows, np.float32), np.empty_like(values)
    for unit in range(units):
        for n in range(rows):
            mean[n] += values[unit, n]
    for unit in range(units):
        for n in range(rows):
            values[unit, n] -= mean[n] * f32(1 / units)
            scale[n] += values[unit, n] * values[unit, n]
    for n in range(rows):
        scale[n] = f32(1) / np.sqrt(scale[n] * f32(1 / units) + _EPS)
    for unit in range(units):
        for n in range(rows):
            values[unit, n] *= scale[n]
            out[unit, n] = values[unit, n] * gain[unit] + shift[unit]
    flat = out.reshape(out.size)
    if is_tanh:
        for i in range(len(flat)):
            flat[i] = tanh(flat[i])
    else:
        for i in range(len(flat)):
            flat[i] /= f32(1) + exp(-flat[i])
    return out, scale


@kernel
def backward(
    deltas: np.ndarray,
    standardised: np.ndarray,
    scale: np.ndarray,
    gain: np.ndarray,
    shift: np.ndarray,
    is_tanh: bool,
    gain_gradient: np.ndarray,
    shift_gradient: np.ndarray,
) -> None:
    """Turns `deltas` from the activations' gradient into the input's, and overwrites the two gradients."""
    units, rows = deltas.shape
    total, along, ones = np.zeros(rows, np.float32), np.zeros(rows, np.float32), np.ones(rows, np.float32)
    for unit in range(units):
        delta, values, factor, offset = deltas[unit], standardised[unit], gain[unit], shift[unit]
        if is_tanh:
            for n in range(rows):
                out = tanh(values[n] * factor + offset)
                delta[n] *= f32(1) - out * out
        else:
            for n in range(rows):
                x = values[n] * factor + offset
                sigmoid = f32(1) / (f32(1) + exp(-x))
                delta[n] *= sigmoid * (f32(1) + x * (f32(1) - sigmoid))
        gain_gradient[unit], shift_gradient[unit] = np.dot(delta, values), np.dot(delta, ones)
        for n in range(rows):
            delta[n] *= factor
            total[n] += delta[n]
            along[n] += delta[n] * values[n]
    for unit in range(units):
        for n in range(rows):
            deltas[unit, n] = (
                deltas[unit, n] - (total[n] + along[n] * standardised[unit, n]) * f32(1 / units)
            ) * scale[n]
