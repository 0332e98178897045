"""The three ways in which environments offer an action mask. Where one has several, the first of these counts."""

from typing import Any

from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import has_mask
from reverie.core.spaces import Space

METHOD = "action_masks"
IN_OBSERVATION = f"observation['{MASK}']"
BY_METHOD = f"{METHOD}()"
IN_INFO = f"info['{MASK}']"


def mask_convention(observation_space: Space, has_method: bool, latest_info: Any) -> str:
    """Where the mask is, or nothing if none is offered. An info is known only once there has been a reset."""
    if has_mask(observation_space):
        return IN_OBSERVATION
    if has_method:
        return BY_METHOD
    return IN_INFO if isinstance(latest_info, dict) and MASK in latest_info else ""


def no_mask(name: str) -> InputError:
    """The error for an environment that is asked for a mask, and has none."""
    return InputError(
        f"action_mask is on, but {name} offers none. Give it {IN_OBSERVATION}, a method {BY_METHOD}, or {IN_INFO} "
        "from reset() and step()."
    )
