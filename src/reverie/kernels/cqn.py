"""CQN's action code, heads and losses. Twin of `maths.zoom`, `agents.cqn.networks` and `agents.cqn.loss`.

Outside the search, a row is one level of one sample, with the first level's rows first.
"""

import math

import numpy as np

from reverie.kernels.elementwise import exp, f32
from reverie.kernels.jit import kernel


@kernel
def encode(actions: np.ndarray, levels: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """[batch, dimensions] to the bins, [levels, ...], and the centres along them, [levels + 1, ...]."""
    batch, dimensions = actions.shape
    code = np.empty((levels, batch, dimensions), np.int64)
    centres, cells = np.zeros((levels + 1, batch, dimensions), np.float32), bins**levels
    for n in range(batch):
        for d in range(dimensions):
            cell = int(min(max((actions[n, d] + 1) / 2 * cells, 0), cells - 1))
            for level in range(levels):
                code[level, n, d] = chosen = cell // bins ** (levels - 1 - level) % bins
                centres[level + 1, n, d] = centres[level, n, d] + f32((2 * chosen + 1 - bins) / bins ** (level + 1))
    return code, centres


@kernel
def choose_bins(
    value: np.ndarray,  # [dimensions, atoms, batch]; overwritten
    advantage: np.ndarray,  # [dimensions, bins, atoms, batch]; overwritten
    value_bias: np.ndarray,
    advantage_bias: np.ndarray,
    support: np.ndarray,
    tie_bins: np.ndarray,  # [batch, dimensions]
    chosen: np.ndarray,  # like `tie_bins`, out
) -> bool:
    """One level of the search. Returns whether every Q-value is finite."""
    dimensions, bins, atoms, batch = advantage.shape
    q, largest, total = np.empty((bins, batch), np.float32), np.empty(batch, np.float32), np.empty(batch, np.float32)
    tie, is_finite = min(f32(2.5e-5) * (support[-1] - support[0]), f32(1e-4)), True
    for d in range(dimensions):
        shared, offsets = value[d].reshape(atoms * batch), value_bias[d].copy()
        for k in range(bins):
            own = advantage[d, k].reshape(atoms * batch)
            for i in range(len(own)):
                shared[i] -= own[i] * f32(1 / bins)
            for atom in range(atoms):
                offsets[atom] -= advantage_bias[d, k, atom] * f32(1 / bins)
        for k in range(bins):
            logits, base, mean = advantage[d, k], value[d], q[k]
            for n in range(batch):
                largest[n], total[n], mean[n] = -np.inf, 0, 0
            for atom in range(atoms):
                offset = offsets[atom] + advantage_bias[d, k, atom]
                for n in range(batch):
                    logits[atom, n] = logit = logits[atom, n] + base[atom, n] + offset
                    largest[n] = logit if logit > largest[n] else largest[n]
            for atom in range(atoms):
                place = support[atom]
                for n in range(batch):
                    weight = exp(logits[atom, n] - largest[n])
                    total[n] += weight
                    mean[n] += weight * place
            for n in range(batch):
                mean[n] /= total[n]
        for n in range(batch):
            best = worst = 0
            for k in range(bins):
                best, worst = k if q[k, n] > q[best, n] else best, k if q[k, n] < q[worst, n] else worst
                is_finite &= math.isfinite(q[k, n])
            chosen[n, d] = tie_bins[n, d] if q[best, n] - q[worst, n] < tie else best
    return is_finite


@kernel
def centre(per_bin: np.ndarray, out: np.ndarray) -> None:
    """[dimensions, bins, n], less its mean over bins."""
    dimensions, bins, size = per_bin.shape
    for d in range(dimensions):
        mean = np.zeros(size, np.float32)
        for k in range(bins):
            for i in range(size):
                mean[i] += per_bin[d, k, i] * f32(1 / bins)
        for k in range(bins):
            for i in range(size):
                out[d, k, i] = per_bin[d, k, i] - mean[i]


@kernel
def _members(
    code: np.ndarray, dimension: int, chosen: int, hidden: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> int:
    """Lists the rows that took this bin, copies their `hidden` into `out`, and returns how many they are."""
    count = 0
    for row in range(len(code)):
        if code[row, dimension] == chosen:
            rows[count] = row
            for unit in range(hidden.shape[1]):
                out[count, unit] = hidden[row, unit]
            count += 1
    return count


@kernel
def add_taken(
    hidden: np.ndarray, weights: np.ndarray, biases: np.ndarray, code: np.ndarray, logits: np.ndarray
) -> None:
    """Adds the advantages of `code`'s own bins to `logits`, [rows, dimensions, atoms]."""
    dimensions, bins, atoms, _ = weights.shape
    rows, gathered = np.empty(len(code), np.int64), np.empty_like(hidden)
    product = np.empty((len(code), atoms), np.float32)
    for d in range(dimensions):
        for k in range(bins):
            count = _members(code, d, k, hidden, rows, gathered)
            if count:
                np.dot(gathered[:count], weights[d, k].T, product[:count])
            for member in range(count):
                out = logits[rows[member], d]
                for atom in range(atoms):
                    out[atom] += product[member, atom] + biases[d, k, atom]


@kernel
def taken_backward(
    hidden: np.ndarray,
    weights: np.ndarray,
    code: np.ndarray,
    deltas: np.ndarray,
    weight_gradients: np.ndarray,
    bias_gradients: np.ndarray,
) -> np.ndarray:
    """Given `add_taken`'s `deltas`, overwrites the two gradients and returns that of `hidden`."""
    dimensions, bins, atoms, units = weights.shape
    rows, gathered, hidden_deltas = np.empty(len(code), np.int64), np.empty_like(hidden), np.zeros_like(hidden)
    own = np.empty((len(code), atoms), np.float32)
    for d in range(dimensions):
        for k in range(bins):
            count = _members(code, d, k, hidden, rows, gathered)
            bias_gradients[d, k] = 0
            for member in range(count):
                delta = deltas[rows[member], d]
                for atom in range(atoms):
                    own[member, atom] = delta[atom]
                    bias_gradients[d, k, atom] += delta[atom]
            if count:
                np.dot(own[:count].T, gathered[:count], weight_gradients[d, k])
                np.dot(own[:count], weights[d, k], gathered[:count])
            else:
                weight_gradients[d, k] = 0
            for member in range(count):
                out = hidden_deltas[rows[member]]
                for unit in range(units):
                    out[unit] += gathered[member, unit]
    return hidden_deltas


@kernel
def softmax(logits: np.ndarray) -> np.ndarray:
    """Of [n, atoms]. `logits` is left holding the log-probabilities."""
    count, atoms = logits.shape
    for n in range(count):
        largest = logits[n, 0]
        for atom in range(atoms):
            largest = logits[n, atom] if logits[n, atom] > largest else largest
        for atom in range(atoms):
            logits[n, atom] -= largest
    flat, probabilities = logits.reshape(logits.size), np.empty_like(logits)
    weights = probabilities.reshape(logits.size)
    for i in range(len(flat)):
        weights[i] = exp(flat[i])
    totals = np.dot(probabilities, np.ones(atoms, np.float32))
    for n in range(count):
        scale, log_total = f32(1) / totals[n], np.log(totals[n])
        for atom in range(atoms):
            probabilities[n, atom] *= scale
            logits[n, atom] -= log_total
    return probabilities


@kernel
def project(probabilities: np.ndarray, returns: np.ndarray, discounts: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Twin of `maths.categorical.project`, for [levels, batch, dimensions, atoms]."""
    levels, batch, dimensions, atoms = probabilities.shape
    projected, last = np.zeros_like(probabilities), f32(atoms - 1)
    for n in range(batch):
        for atom in range(atoms):
            place = (returns[n] + discounts[n] * support[atom] - support[0]) / (support[-1] - support[0]) * last
            place = min(place, last) if place > 0 else f32(0)
            lower = min(int(place), atoms - 2)
            upper_share = place - f32(lower)
            for level in range(levels):
                for d in range(dimensions):
                    projected[level, n, d, lower] += probabilities[level, n, d, atom] * (f32(1) - upper_share)
                    projected[level, n, d, lower + 1] += probabilities[level, n, d, atom] * upper_share
    return projected


@kernel
def imitation_gradients(
    probabilities: np.ndarray,  # [n, bins, atoms]; left holding the gradient of its logits
    code: np.ndarray,  # [n]
    support: np.ndarray,
    margin: float,
    dominance_weight: float,
    margin_weight: float,
) -> tuple[float, float]:
    """Returns the means of the dominance and margin losses."""
    count, bins, atoms = probabilities.shape
    cumulative, slopes = np.empty((bins, atoms), np.float32), np.empty((bins, atoms), np.float32)
    q = np.dot(probabilities.reshape(count * bins, atoms), support).reshape(count, bins)
    dominance_step, margin_step = f32(dominance_weight / (count * bins)), f32(margin_weight / (count * bins))
    dominance = shortfalls = 0.0
    for n in range(count):
        table, best = probabilities[n], code[n]
        for k in range(bins):
            total = f32(0)
            for atom in range(atoms):
                total += table[k, atom]
                cumulative[k, atom], slopes[k, atom] = total, 0
        for k in range(bins):
            if k == best:
                continue
            shortfall, excess, pull = f32(margin) - q[n, best] + q[n, k], f32(0), f32(0)
            push = margin_step if shortfall > 0 else f32(0)
            for atom in range(atoms - 1, -1, -1):  # an atom's probability is part of every later cumulative sum
                gap = cumulative[best, atom] - cumulative[k, atom]
                excess += max(gap, f32(0))
                pull += dominance_step * f32(gap > 0)
                slopes[k, atom] = push * support[atom] - pull
                slopes[best, atom] -= slopes[k, atom]
            dominance, shortfalls = dominance + float(excess), shortfalls + max(float(shortfall), 0.0)
        for k in range(bins):
            mean = np.dot(table[k], slopes[k])
            for atom in range(atoms):
                table[k, atom] *= slopes[k, atom] - mean
    return dominance / (count * bins), shortfalls / (count * bins)
