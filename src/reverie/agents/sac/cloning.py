"""What makes SAC's actor a good clone from a few episodes, and keeps it one until its critics know better."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.batch import Batch
from reverie.agents.components.component import Component
from reverie.agents.components.plans import PlannedBatch
from reverie.agents.sac.networks import Network, SACPolicy
from reverie.core.arrays import to_host
from reverie.core.state import keys

if TYPE_CHECKING:
    from reverie.agents.sac.algorithm import SAC

_LOG_STD = -2.5  # with which a clone begins to explore
_ENOUGH = 1000  # demonstrated steps for the actor, or telling rewards for the critics
_FIRMEST_HOLD = 20
_BENT_ROWS = 32
_QUIET_GAIN = 0.05


class CloningWeights(Component):
    """Gives a batch the columns of `straightness` and `steady_clone`, in a run that has demonstrations."""

    stored_keys = keys("earlier_steps")

    def __init__(self, agent: "SAC") -> None:
        super().__init__(agent)
        self.earlier_steps = agent.setup.parent_steps * agent.setup.keeps_critic  # that the critics have learned from
        if agent.config.straightness and not (agent.config.learning_starts or agent.setup.parent):
            _start_flat(agent.policy)

    def add_to(self, rows: Batch) -> None:
        """Like any prior, straightness counts for less as the data grows."""
        agent, config, demos = self.agent, self.agent.config, self.agent.replay.demos
        if demos and config.straightness and config.normalize_observations:
            rows.straightness = np.float32(config.straightness * _ENOUGH / max(demos.tree[1], _ENOUGH))
        if demos and config.steady_clone:
            returns = to_host(rows.returns)
            # Its parent has had no more rewards than it gets now, whatever the demonstrations get.
            inherited = telling_rewards(returns[to_host(rows.demonstrated) == 0], self.earlier_steps)
            rows.hold = np.float32(hold(inherited + telling_rewards(returns, agent.steps * agent.setup.ranks.size)))

    def _plan_add_to(self, rows: PlannedBatch) -> None:
        """No stretch has demonstrations."""


@torch.no_grad()
def _start_flat(policy: SACPolicy) -> None:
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
    """E |tanh'(μ(s)) (μ(s + ε) + μ(s - ε) - 2 μ(s))|² for standard normal ε, times any `straightness` of the rows.

    A few episodes pin a network down only along their own paths. This has it go on from them in a straight line.
    """
    if (weight := rows.get("straightness")) is None:
        return None
    some = features.detach()[:: max(len(features) // _BENT_ROWS, 1)]
    step = torch.randn_like(some)
    means = policy.actor(torch.cat([some + step, some - step, some]))[:, : policy.action_layout.size]
    ahead, behind, here = means.chunk(3)
    slope = 1 - here.detach().tanh().square()  # or it would pull actions away from their bounds
    return weight * (slope * (ahead + behind - 2 * here)).square().sum(1).mean()


def telling_rewards(returns: np.ndarray, steps: int) -> float:
    """How many of so many steps have paid something other than the usual, judged from one batch's returns."""
    return steps * float(np.mean(returns != np.median(returns))) if len(returns) else 0.0


def hold(telling: float) -> float:
    """The factor of `bc_weight` after so many `telling_rewards`. With few, the critics' slopes are mostly noise."""
    return max(_ENOUGH / max(telling, _ENOUGH / _FIRMEST_HOLD), 1.0)
