"""Discounted sums along time, for T steps of B environments at once."""

import numpy as np
import torch
from torch import Tensor

from reverie.maths.jit import kernel


@kernel
def linear_scan(
    term: np.ndarray,  # [T, B]
    decay: np.ndarray,  # [T, B]
    initial: np.ndarray,  # [B]
) -> np.ndarray:  # [T, B]
    """y[t] = term[t] + decay[t] y[t-1], with y[-1] = initial."""
    result = np.empty_like(term)
    for column in range(term.shape[1]):
        previous = initial[column]
        for t in range(len(term)):
            previous = term[t, column] + decay[t, column] * previous
            result[t, column] = previous
    return result


def gae(
    reward: np.ndarray,  # [T, B]
    value: np.ndarray,  # [T, B]
    next_value: np.ndarray,  # [T, B]
    terminated: np.ndarray,  # [T, B] bool
    truncated: np.ndarray,  # [T, B] bool
    *,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:  # [T, B]
    """Generalised advantage estimates.

        δ[t] = r[t] + γ V(s'[t]) - V(s[t])
        A[t] = δ[t] + γ λ A[t+1]

    s'[t] is the state that step t reached, before any reset. Either kind of episode end cuts
    the sum; only termination also zeroes V(s').

    Schulman et al. (2016), arXiv:1506.02438, eq. 16.
    """
    td_error = reward + gamma * np.where(terminated, 0.0, next_value) - value
    decay = gamma * gae_lambda * ~(terminated | truncated)
    return linear_scan(td_error[::-1].copy(), decay[::-1].copy(), np.zeros(reward.shape[1]))[::-1]


def explained_variance(prediction: np.ndarray, target: np.ndarray) -> float:
    """1 - Var(target - prediction) / Var(target), or 0 where the target is constant."""
    variance = target.var()
    return float(1 - (target - prediction).var() / variance) if variance > 0 else 0.0


def lambda_returns(
    reward: Tensor,  # [T, ...]
    discount: Tensor,  # [T, ...]: γ times the chance that the episode goes on after step t
    value: Tensor,  # [T + 1, ...]
    mix: float,
) -> Tensor:  # [T, ...]
    """G[t] = r[t] + discount[t] ((1 - λ) V[t+1] + λ G[t+1]), with G[T] = V[T] and λ = `mix`."""
    immediate, carried = reward + discount * (1 - mix) * value[1:], discount * mix
    returns = [value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(torch.addcmul(immediate[t], carried[t], returns[-1]))
    return torch.stack(returns[:0:-1])
