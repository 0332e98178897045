"""PPO's acting and learning for MLP policies. Twin of `agents.ppo.reference` and `agents.ppo.loss`."""

import math
from typing import NamedTuple

import numpy as np

from reverie.kernels import adam, mlp
from reverie.kernels.jit import inline, kernel

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG_STD_LOW, _LOG_STD_HALF_RANGE = -10.0, 6.0
SHARED, ACTOR, CRITIC = range(3)
POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRADIENT_NORM = range(6)
# `shape` holds these, then the number of options of each choice.
ACTOR_LAYER, CRITIC_LAYER, LOG_STD_START, CHOICES = range(4)
STATE_DEPENDENT = -1


class Batch(NamedTuple):
    inputs: np.ndarray  # normalised
    actions: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    advantages: np.ndarray
    targets: np.ndarray


class Objective(NamedTuple):
    clip_range: float
    clip_range_vf: float
    vf_coef: float
    ent_coef: float
    normalise_advantages: bool


class Network(NamedTuple):
    layers: np.ndarray
    shape: np.ndarray
    log_std_offset: float
    inputs: np.ndarray  # workspaces from here on
    outputs: np.ndarray
    deltas: np.ndarray


@inline
def _log_sum_exp(head: np.ndarray, row: int, start: int, stop: int) -> float:
    largest = head[row, start]
    for column in range(start + 1, stop):
        largest = max(largest, head[row, column])
    total = 0.0
    for column in range(start, stop):
        total += math.exp(head[row, column] - largest)
    return largest + math.log(total)


@inline
def _bounded_log_std(raw: float) -> float:
    return _LOG_STD_LOW + _LOG_STD_HALF_RANGE * (math.tanh(raw) + 1)


@kernel
def act(
    weights: np.ndarray,
    layers: np.ndarray,
    shape: np.ndarray,
    log_std_offset: float,
    squashed: np.ndarray,
    shift: np.ndarray,
    scale: np.ndarray,
    clip: float,
    inputs: np.ndarray,
    outputs: np.ndarray,
    kept_observations: np.ndarray,
    noise: np.ndarray,
    raw_actions: np.ndarray,
    log_probs: np.ndarray,
    values: np.ndarray,
    actions: np.ndarray,
    observations: np.ndarray,
    t: int,
) -> bool:
    """Samples `actions` and fills step `t` of the rollout. Returns whether they are finite.

    The arguments are loose because numba takes several microseconds to unpack a named tuple.
    """
    envs, choices, continuous = len(observations), len(shape) - CHOICES, len(squashed)
    for env in range(envs):
        for feature in range(observations.shape[1]):
            kept_observations[t, env, feature] = observations[env, feature]
    mlp.normalise(observations, shift, scale, clip, inputs)
    mlp.forward(weights, layers, inputs, outputs)
    head = mlp.block(outputs, layers, shape[ACTOR_LAYER], envs)
    value = mlp.block(outputs, layers, shape[CRITIC_LAYER], envs)
    finite = True
    for env in range(envs):
        log_prob, start = 0.0, 0
        for choice in range(choices):
            stop = start + shape[CHOICES + choice]
            normaliser = _log_sum_exp(head, env, start, stop)
            chosen, cumulative = start, math.exp(head[env, start] - normaliser)
            while cumulative <= noise[t, env, choice] and chosen < stop - 1:
                chosen += 1
                cumulative += math.exp(head[env, chosen] - normaliser)
            raw_actions[t, env, choice] = actions[env, choice] = chosen - start
            log_prob += head[env, chosen] - normaliser
            start = stop
        for i in range(continuous):
            if shape[LOG_STD_START] == STATE_DEPENDENT:
                log_std = _bounded_log_std(head[env, start + continuous + i] + log_std_offset)
            else:
                log_std = weights[shape[LOG_STD_START] + i]
            mean, std = head[env, start + i], math.exp(log_std)
            raw = np.float32(mean + std * noise[t, env, choices + i])
            raw_actions[t, env, choices + i] = raw
            actions[env, choices + i] = math.tanh(raw) if squashed[i] else raw
            log_prob -= 0.5 * ((raw - mean) / std) ** 2 + log_std + _HALF_LOG_2PI
        log_probs[t, env], values[t, env] = log_prob, value[env, 0]
        finite = finite and math.isfinite(log_prob)
    return finite


@kernel
def _policy_gradient(
    weights: np.ndarray,
    gradients: np.ndarray,
    network: Network,
    batch: Batch,
    rows: np.ndarray,
    objective: Objective,
    weight: float,
    stats: np.ndarray,
) -> None:
    """Writes the gradient of `weight` × (policy loss - ent_coef × entropy) at the actor's output."""
    shape, size = network.shape, len(rows)
    head = mlp.block(network.outputs, network.layers, shape[ACTOR_LAYER], size)
    delta = mlp.block(network.deltas, network.layers, shape[ACTOR_LAYER], size)
    actions, advantages = batch.actions, batch.advantages
    choices, log_std_start = len(shape) - CHOICES, shape[LOG_STD_START]
    continuous, means = actions.shape[1] - choices, 0
    for choice in range(choices):
        means += shape[CHOICES + choice]

    centre, spread = 0.0, 1.0
    if objective.normalise_advantages and size > 1:
        squares = 0.0
        for row in rows:
            centre += advantages[row] / size
        for row in rows:
            squares += (advantages[row] - centre) ** 2
        spread = math.sqrt(squares / (size - 1)) + 1e-8

    entropies, log_stds, precisions = np.empty(choices), np.empty(continuous), np.empty(continuous)
    if log_std_start != STATE_DEPENDENT:
        for i in range(continuous):
            log_stds[i] = weights[log_std_start + i]
            precisions[i] = math.exp(-log_stds[i])
            gradients[log_std_start + i] = 0
    by_entropy = -weight * objective.ent_coef / size

    for n in range(size):
        row, log_prob, entropy, start = rows[n], 0.0, 0.0, 0
        for choice in range(choices):
            stop = start + shape[CHOICES + choice]
            normaliser = _log_sum_exp(head, n, start, stop)
            entropies[choice] = 0
            for column in range(start, stop):
                head[n, column] -= normaliser
                delta[n, column] = math.exp(head[n, column])
                entropies[choice] -= delta[n, column] * head[n, column]
            log_prob += head[n, start + int(actions[row, choice])]
            entropy += entropies[choice]
            start = stop
        for i in range(continuous):
            if log_std_start == STATE_DEPENDENT:
                log_stds[i] = _bounded_log_std(head[n, means + continuous + i] + network.log_std_offset)
                precisions[i] = math.exp(-log_stds[i])
            z = (actions[row, choices + i] - head[n, means + i]) * precisions[i]
            log_prob -= 0.5 * z * z + log_stds[i] + _HALF_LOG_2PI
            entropy += log_stds[i] + _HALF_LOG_2PI + 0.5

        advantage = (advantages[row] - centre) / spread
        log_ratio = log_prob - batch.log_probs[row]
        ratio = math.exp(log_ratio)
        clipped = min(max(ratio, 1 - objective.clip_range), 1 + objective.clip_range)
        by_log_prob = -weight * ratio * advantage / size if ratio * advantage <= clipped * advantage else 0.0
        stats[POLICY_LOSS] -= min(ratio * advantage, clipped * advantage) / size
        stats[ENTROPY] += entropy / size
        stats[APPROX_KL] += (ratio - 1 - log_ratio) / size
        stats[CLIP_FRACTION] += (abs(ratio - 1) > objective.clip_range) / size

        start = 0
        for choice in range(choices):
            stop = start + shape[CHOICES + choice]
            for column in range(start, stop):
                delta[n, column] *= -by_log_prob - by_entropy * (head[n, column] + entropies[choice])
            delta[n, start + int(actions[row, choice])] += by_log_prob
            start = stop
        for i in range(continuous):
            z = (actions[row, choices + i] - head[n, means + i]) * precisions[i]
            delta[n, means + i] = by_log_prob * z * precisions[i]
            by_log_std = by_log_prob * (z * z - 1) + by_entropy
            if log_std_start == STATE_DEPENDENT:
                tanh = (log_stds[i] - _LOG_STD_LOW) / _LOG_STD_HALF_RANGE - 1
                delta[n, means + continuous + i] = by_log_std * _LOG_STD_HALF_RANGE * (1 - tanh * tanh)
            else:
                gradients[log_std_start + i] += by_log_std


@kernel
def compute_gradients(
    weights: np.ndarray,
    gradients: np.ndarray,
    network: Network,
    batch: Batch,
    rows: np.ndarray,
    objective: Objective,
    with_actor: bool,
    stats: np.ndarray,
) -> None:
    """One minibatch's gradients; its losses and diagnostics are added to `stats`."""
    size, layers = len(rows), network.layers
    inputs, all_inputs = network.inputs[:size], batch.inputs
    for n in range(size):
        for feature in range(inputs.shape[1]):
            inputs[n, feature] = all_inputs[rows[n], feature]
    mlp.forward(weights, layers, inputs, network.outputs)
    _policy_gradient(weights, gradients, network, batch, rows, objective, 1.0 if with_actor else 0.0, stats)

    value = mlp.block(network.outputs, layers, network.shape[CRITIC_LAYER], size)
    delta = mlp.block(network.deltas, layers, network.shape[CRITIC_LAYER], size)
    limit = objective.clip_range_vf
    for n in range(size):
        old, target = batch.values[rows[n]], batch.targets[rows[n]]
        error = float(value[n, 0] - target)
        loss = error * error
        if limit > 0 and abs(value[n, 0] - old) > limit:
            clipped_loss = (old + math.copysign(limit, value[n, 0] - old) - target) ** 2
            if clipped_loss > loss:
                loss, error = clipped_loss, 0.0
        delta[n, 0] = 2 * objective.vf_coef * error / size
        stats[VALUE_LOSS] += loss / size
    mlp.backward(weights, layers, inputs, network.outputs, network.deltas, gradients, inputs[:0])


@kernel
def clip_and_step(
    optimiser: adam.AdamArrays, with_actor: bool, actor_rate: float, critic_rate: float, max_grad_norm: float
) -> float:
    """Returns the gradients' norm."""
    norm, factor = adam.clip_factor(optimiser.gradients, max_grad_norm)
    for group in range(CRITIC + 1):
        if group != ACTOR or with_actor:
            adam.step(optimiser, group, critic_rate if group == CRITIC else actor_rate, factor)
    return norm


@kernel
def train_epoch(
    optimiser: adam.AdamArrays,
    network: Network,
    batch: Batch,
    order: np.ndarray,
    batch_size: int,
    objective: Objective,
    with_actor: np.ndarray,
    actor_rate: float,
    critic_rate: float,
    max_grad_norm: float,
    stats: np.ndarray,
) -> None:
    for index in range(len(stats)):
        rows = order[index * batch_size : (index + 1) * batch_size]
        compute_gradients(
            optimiser.weights,
            optimiser.gradients,
            network,
            batch,
            rows,
            objective,
            with_actor[index],
            stats[index],
        )
        stats[index, GRADIENT_NORM] = clip_and_step(
            optimiser, with_actor[index], actor_rate, critic_rate, max_grad_norm
        )
