"""What makes SAC's actor a good clone from a few episodes, and keeps it one until its critics know better."""

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.batch import Batch
from reverie.agents.sac.networks import Network, SACPolicy

_LOG_STD = -2.5  # with which a clone begins to explore
_ENOUGH = 1000  # demonstrated steps for the actor, or telling rewards for the critics
_FIRMEST_HOLD = 20
_BENT_ROWS = 32
_QUIET_GAIN = 0.05


@torch.no_grad()
def start_flat(policy: SACPolicy) -> None:
    """Makes a new actor's outputs next to constant. Unit weights cannot be small, so its last gains are."""
    actor, size = policy.actor, policy.action_layout.size
    if not (isinstance(actor, Network) and isinstance(actor.head, nn.Linear)):  # a subclass has built its own
        return
    if (gain := getattr(actor.norms[-1], "weight", None)) is not None:
        gain.mul_(_QUIET_GAIN)
    actor.head.bias[:size] = 0
    actor.head.bias[size:] = _LOG_STD


def spread_error(policy: SACPolicy, log_std: Tensor) -> Tensor:
    """E (ln σ + 2.5)², or the distance to a smaller σ where the command limits ask for one."""
    return (log_std - policy.commands.noise_scale().log().clamp(max=_LOG_STD)).square().mean()


def bend(policy: SACPolicy, features: Tensor, rows: Batch) -> Tensor | None:
    """E |μ(s + ε) + μ(s - ε) - 2 μ(s)|² for standard normal ε, times the rows' `straightness`, if they have one.

    A few episodes pin a network down only along their own paths. This has it go on from them in a straight line.
    """
    if (weight := rows.get("straightness")) is None:
        return None
    some = features.detach()[:: max(len(features) // _BENT_ROWS, 1)]
    step = torch.randn_like(some)
    means = policy.actor(torch.cat([some + step, some - step, some]))[:, : policy.action_layout.size]
    ahead, behind, here = means.chunk(3)
    return weight * (ahead + behind - 2 * here).square().sum(1).mean()


def share_of_straightness(demonstrated_steps: float) -> float:
    """Like any prior, it counts for less as the data grows."""
    return _ENOUGH / max(demonstrated_steps, _ENOUGH)


def hold(returns: np.ndarray, steps: int) -> float:
    """The factor of `bc_weight` after so many steps, judged from one batch's returns.

    Only a reward that differs from the usual one tells the critics anything. With few, their slopes are mostly noise.
    """
    telling = steps * float(np.mean(returns != np.median(returns)))
    return max(_ENOUGH / max(telling, _ENOUGH / _FIRMEST_HOLD), 1.0)
