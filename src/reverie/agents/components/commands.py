"""How a policy's own actions become commands, and the limits that those keep to. All is in the units of action rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.core.actions import ActionLayout
from reverie.core.conversion import Conversion
from reverie.core.observations import VECTOR
from reverie.nn.encoders import Tensors

UNLIMITED = 1e30
TINY = 1e-6  # half the own range of an action that the demonstrations never move
COMMAND = "command"  # in the carried state: the one before
HAS_COMMAND = "has_command"  # among the inputs: false at an episode's first step
_AT_FIRST = {
    "own_low": -1.0,  # what the policy's -1 and 1 stand for: a command, or where it is relative, its change
    "own_high": 1.0,
    "low": -UNLIMITED,
    "high": UNLIMITED,
    "max_change": UNLIMITED,  # from the pose, or without one from the command before
    "first_low": -UNLIMITED,  # of an episode's first command, where there is no pose
    "first_high": UNLIMITED,
    "has_pose": False,  # the command is a target for a number in the observation
    "pose_column": -1,  # that number's place in the vector, from its end, as the newest frame comes last
    "pose_gain": 0.0,
    "pose_offset": 0.0,
}
_SWITCHES = ("is_relative", "is_limited", "is_change_given", "has_data_bounds")


class Commands(nn.Module):
    """Each buffer has a number for each column of an action row. At first, an action is its own command."""

    transient = (*_SWITCHES, "changes_nothing", "uses_pose", "remembers", "is_sealed")  # `to_dict` saves it
    own_low: Tensor
    own_high: Tensor
    low: Tensor
    high: Tensor
    max_change: Tensor
    first_low: Tensor
    first_high: Tensor
    has_pose: Tensor
    pose_column: Tensor
    pose_gain: Tensor
    pose_offset: Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        for name, value in _AT_FIRST.items():
            self.register_buffer(name, torch.full((layout.size,), value), persistent=False)
        self.is_relative = False  # where there is a pose, the policy's action is a difference from it
        self.is_limited = False  # the limits are kept to, and not only known
        self.is_change_given = False  # by the user, so demonstrations leave it alone
        self.has_data_bounds = False  # the action space is only the range of a dataset, and no machine's
        self.is_sealed = False
        self.changes_nothing = True
        self.uses_pose = False
        self.remembers = False  # the command before

    def set(self, **values: Any) -> None:
        """Changes buffers in place, and switches."""
        for name, value in values.items():
            if name in _SWITCHES:
                setattr(self, name, bool(value))
            else:
                self.get_buffer(name).copy_(torch.as_tensor(value))
        is_stretched = bool((self.own_low != -1).any() or (self.own_high != 1).any())
        # A correction can make any limit on the change bind, and the carried state cannot grow in mid-episode.
        may_bind = self.max_change < UNLIMITED / 2
        if self.is_sealed:
            is_start_narrower = (self.first_low > self.low) | (self.first_high < self.high)
            may_bind &= (self.max_change < self.high - self.low) | is_start_narrower
        self.changes_nothing = not (is_stretched or self.is_relative or self.is_limited)
        self.uses_pose = bool(self.has_pose.any()) and (self.is_relative or self.is_limited)
        self.remembers = self.is_limited and bool((may_bind & ~self.has_pose).any())

    def seal(self, is_sealed: bool = True) -> None:
        """For a policy whose limits stay, and whose own commands are executed. One that cannot bind needs no memory."""
        self.is_sealed = is_sealed
        self.set()

    @property
    def knows_a_range(self) -> bool:
        """Whether demonstrations have shown one."""
        return bool((self.high < UNLIMITED / 2).any())

    def keep_to_known_limits(self) -> None:
        """For a policy that comes to move a machine."""
        self.set(is_limited=self.is_limited or self.knows_a_range)

    @contextlib.contextmanager
    def on_a_machine(self) -> Iterator[None]:
        """Only within the block, it keeps to its known limits, and an operator may take over."""
        was_limited, was_sealed = self.is_limited, self.is_sealed
        self.keep_to_known_limits()
        self.seal(False)
        try:
            yield
        finally:
            self.is_limited = was_limited
            self.seal(was_sealed)

    def layout_for(self, layout: ActionLayout) -> ActionLayout:
        """The one that decodes its commands. A dataset's range must not pull one away from a pose outside it."""
        if not (self.has_data_bounds and self.is_limited):
            return layout
        return ActionLayout(layout.space, unclipped=self.has_pose.cpu().numpy())

    def arrays(self) -> dict[str, np.ndarray]:
        """A copy of each buffer."""
        return {name: self.get_buffer(name).cpu().numpy().copy() for name in _AT_FIRST}

    def to_dict(self) -> dict[str, Any]:
        """For `set`, as JSON holds it. What is as at first is left out."""
        changed = {
            name: array.tolist()
            for name, array in self.arrays().items()
            if (array != np.array(_AT_FIRST[name], array.dtype)).any()
        }
        return changed | {name: True for name in _SWITCHES if getattr(self, name)}

    def load(self, saved: dict[str, Any]) -> None:
        """The reverse of `to_dict`."""
        self.set(**(_AT_FIRST | dict.fromkeys(_SWITCHES, False) | saved))

    def convert(self, conversion: Conversion) -> None:
        """Keeps every command the same in the user's units, for a space with other bounds."""
        old = self.arrays()
        own_offset = np.where(old["has_pose"] & self.is_relative, 0, conversion.offset)
        new = {name: old[name] * conversion.gain + own_offset for name in ("own_low", "own_high")}
        new |= {name: conversion.apply(old[name]) for name in ("low", "high", "first_low", "first_high")}
        new["max_change"] = old["max_change"] * conversion.gain
        new = {name: np.where(np.abs(old[name]) < UNLIMITED / 2, array, old[name]) for name, array in new.items()}
        pose_offset = conversion.apply(old["pose_offset"]) * old["has_pose"]
        self.set(**new, pose_gain=old["pose_gain"] * conversion.gain, pose_offset=pose_offset)

    def pose(self, inputs: Tensors) -> Tensor:
        """[batch, action size]: the command that would hold the machine still, and 0 where there is no pose."""
        vector = inputs[VECTOR].flatten(1)
        seen = vector.index_select(1, self.pose_column + vector.shape[1])
        return torch.addcmul(self.pose_offset, seen, self.pose_gain)

    def of(self, actions: Tensor, inputs: Tensors) -> Tensor:
        """The commands for the policy's own actions, at the policy's `inputs`."""
        return actions if self.changes_nothing else self.limited(self.unlimited(actions, inputs), inputs)

    def unlimited(self, actions: Tensor, inputs: Tensors) -> Tensor:
        """The same, before the limits."""
        commands = torch.addcmul(self.own_high + self.own_low, actions, self.own_high - self.own_low) / 2
        return commands + self.pose(inputs) if self.is_relative else commands

    def limited(self, commands: Tensor, inputs: Tensors) -> Tensor:
        """The limit on the change comes last, so a machine that is outside the range returns to it slowly."""
        if not self.is_limited:
            return commands
        commands = commands.clamp(self.low, self.high)
        if self.remembers:
            has_one = inputs[HAS_COMMAND][:, None]
            low = torch.where(has_one, inputs[COMMAND] - self.max_change, self.first_low)
            high = torch.where(has_one, inputs[COMMAND] + self.max_change, self.first_high)
            commands = torch.where(self.has_pose, commands, commands.clamp(low, high))
        if self.uses_pose:
            pose = self.pose(inputs)
            commands = torch.where(
                self.has_pose, commands.clamp(pose - self.max_change, pose + self.max_change), commands
            )
        return commands

    def own(self, commands: Tensor, inputs: Tensors) -> Tensor:
        """The reverse of `unlimited`."""
        if self.changes_nothing:
            return commands
        spanned = commands - self.pose(inputs) if self.is_relative else commands
        return (2 * spanned - (self.own_high + self.own_low)) / (self.own_high - self.own_low)

    def within_own_range(self, actions: Tensor) -> Tensor:
        """Own actions, held to the range where it has one."""
        return torch.where((self.own_low != -1) | (self.own_high != 1), actions.clamp(-1, 1), actions)

    def noise_scale(self) -> Tensor:
        """[action size]: the share of the policy's own range that one step may cover, for sizing exploration."""
        reach = (2 * self.max_change.clamp(min=TINY) / (self.own_high - self.own_low)).clamp(1e-3, 1.0)
        return reach if self.is_limited else torch.ones_like(reach)
