"""Whether a policy fits an environment's spaces."""

from reverie.agents.policy import PolicyModule
from reverie.core.actions import ActionLayout
from reverie.core.errors import InputError
from reverie.core.observations import ObservationLayout
from reverie.robot.units import require_same_units


def spaces_of(observations: ObservationLayout, actions: ActionLayout) -> str:
    """The spaces as text, for comparing them and for messages."""
    shapes = {key: shape for key, (shape, _) in observations.seen.items()}
    return f"observations {shapes} and {actions}"


def require_fit(
    policy: PolicyModule, observations: ObservationLayout, actions: ActionLayout, name: str, *, is_data: bool = False
) -> None:
    """Refuses spaces that are not the policy's. `name` says whose they are: an environment's, unless it `is_data`."""
    trained, given = spaces_of(policy.observation_layout, policy.action_layout), spaces_of(observations, actions)
    if trained != given:
        raise InputError(f"The policy was trained on {trained}, but {name} has {given}. Give both the same spaces.")
    for old, new in zip(policy.observation_layout.images, observations.images, strict=True):
        if old.bounds != new.bounds:
            raise InputError(
                f"The policy learned from pixels within {old.bounds}, but those of {name} lie within {new.bounds}, so "
                "they would look too dark or too bright. Give both the same scale, as with a wrapper."
            )
    require_same_units(policy, observations, actions, name, is_data=is_data)
