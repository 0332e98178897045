"""Hands a new policy the networks and the commands of the one that its run starts from."""

import numpy as np

from reverie.agents.components.commands import UNLIMITED
from reverie.agents.policy import PolicyModule
from reverie.agents.setup import Setup
from reverie.core.conversion import Conversion
from reverie.core.errors import InputError, describe
from reverie.nn.attributes import changed_attributes, set_attributes


def inherit(policy: PolicyModule, parent: PolicyModule, setup: Setup) -> None:
    """A part that only the new policy has starts fresh."""
    if not (setup.keeps_critic or policy.critic_parts):
        raise InputError("This agent has no critic that it could start without. Leave out --no-init-critic.")
    fresh = () if setup.keeps_critic else policy.critic_parts
    weights = {name: each for name, each in parent.state_dict().items() if _part_of(name) not in fresh}
    own, theirs = ({*map(_part_of, names)} for names in (policy.state_dict(), weights))
    kept = {name: each for name, each in policy.state_dict().items() if _part_of(name) not in theirs}
    try:
        policy.load_state_dict({name: each for name, each in weights.items() if _part_of(name) in own} | kept)
        if type(policy) is type(parent):
            changed = changed_attributes(parent, with_modes=False)
            set_attributes(policy, {path: value for path, value in changed.items() if _part_of(path) not in fresh})
    except RuntimeError as error:
        raise InputError(
            f"The {type(parent).__name__} to start from does not fit this agent's {type(policy).__name__} "
            f"({describe(error)}). Start from a run with the same networks."
        ) from error
    if left := sorted(theirs - own):
        setup.warn(f"{type(policy).__name__} has no {', '.join(left)}, so the run starts without that part.")
    _take_commands(policy, parent, setup)
    policy.describe_machine(action_names=parent.machine.action_names, reading_names=parent.machine.reading_names)


def _part_of(name: str) -> str:
    return name.partition(".")[0]


def _take_commands(policy: PolicyModule, parent: PolicyModule, setup: Setup) -> None:
    commands, layout = policy.commands, parent.action_layout
    commands.load(parent.commands.to_dict() | {"has_data_bounds": False})
    conversion = Conversion.between(layout, policy.action_layout)
    if (layout.bounded != policy.action_layout.bounded).any() and getattr(policy.config, "distribution", "") == "tanh":
        raise InputError(
            "A policy that squashes its actions needs bounds on the same ones as before. Add those bounds."
        )
    if not conversion.changes_nothing and (commands.is_limited or setup.commands.may_move_a_machine):
        # Its old bounds have held its commands so far.
        bound = np.concatenate([np.full(len(layout.choices), UNLIMITED), np.where(layout.bounded, 1, UNLIMITED)])
        now = commands.arrays()
        commands.set(low=np.maximum(now["low"], -bound), high=np.minimum(now["high"], bound), is_limited=True)
    commands.convert(conversion)
