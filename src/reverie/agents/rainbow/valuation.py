"""Has a policy value its options by its agent's `q_values`, also once it is loaded without that agent."""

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
    values = agent.q_values(outputs)
    try:
        if torch.allclose(policy.option_values(outputs), values, equal_nan=True):
            return
        # The policy has found the class's attribute of that name, or its own config.
        names = [name for name in type(agent).q_values.__code__.co_names if name in vars(agent) and name != "policy"]
    except AttributeError as error:
        names = [error.name]
    raise InputError(
        f"{type(agent).__name__}.q_values depends on {' or '.join(f'self.{name}' for name in names) or 'the agent'}, "
        "which a saved policy would lack. Make that a setting, or move it and q_values into a policy_class of your own."
    )
