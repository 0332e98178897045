"""Has the policy of a subclass value its options by that subclass's `q_values`, also once it is loaded without its agent."""

from typing import Any

import torch
from torch import Tensor

from reverie.agents.rainbow.networks import QPolicy
from reverie.core.errors import InputError


def valuing_as(agent_class: Any) -> type[QPolicy]:
    """A subclass of the agent's `policy_class`."""
    policy_class = agent_class.policy_class
    if not (isinstance(policy_class, type) and issubclass(policy_class, QPolicy)):
        return policy_class  # the registry says what is wrong with it

    def option_values(policy: QPolicy, outputs: Tensor) -> Tensor:
        agent = object.__new__(agent_class)
        vars(agent).update(policy=policy, config=policy.config)
        return agent.q_values(outputs)

    return type(policy_class.__name__, (policy_class,), {"option_values": option_values})


@torch.no_grad()
def require_one_valuation(agent: Any) -> None:
    """A loaded policy has the agent's class and its config, but none of its other attributes."""
    policy, network = agent.policy, agent.policy.network
    if type(policy).option_values is QPolicy.option_values:
        return
    outputs = torch.arange(2 * network.options * network.atoms, device=policy.device).sin().view(2, network.options, -1)
    try:
        if torch.allclose(policy.option_values(outputs), agent.q_values(outputs), equal_nan=True):
            return
    except AttributeError:
        pass
    raise InputError(
        f"{type(agent).__name__}.q_values depends on an attribute of the agent, which a saved policy would lack. Make "
        "that a setting, or move q_values and the attribute into a policy_class of your own."
    )
