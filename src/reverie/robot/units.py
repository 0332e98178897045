"""Refuses a policy that learned in other units than those of the machine, or the data, that it meets."""

import numpy as np

from reverie.agents.components.commands import UNLIMITED
from reverie.agents.policy import PolicyModule
from reverie.core.actions import ActionLayout
from reverie.core.arrays import to_host
from reverie.core.conversion import scaling_of
from reverie.core.errors import InputError
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.units import FAR_APART, UNIT_FACTORS, Columns, Ranges, is_converted, lies_outside
from reverie.nn.normalizers import ObservationNormalizer

_FAR_FOR_A_POSE = 8  # as `FAR_APART`. A speed may be far past what a simulator clips it to, but not a position
_START_SLACK = 0.25  # of a range
_FIX = (
    "The units seem to differ, as millimetres and metres do, or degrees and radians. Convert one side, as with a "
    "wrapper, or if they are the same, "
)


def require_same_units(
    policy: PolicyModule, observations: ObservationLayout, actions: ActionLayout, name: str, *, is_data: bool
) -> None:
    """By the bounds of these spaces, which have the policy's shapes. If it `is_data`, they are a dataset's range."""
    theirs, used = Columns.of_actions(actions), _commanded(policy)
    if is_data:
        wrong = _is_of_another_size(used, theirs)
    else:
        own = Columns.of_actions(policy.action_layout).bounds
        has_pose = policy.commands.arrays()["has_pose"]
        wrong = lies_outside(used, theirs.bounds, 1 / np.where(has_pose, _FAR_FOR_A_POSE, FAR_APART))
        if not policy.commands.has_data_bounds:
            wrong |= theirs.in_most_of_a_part(is_converted(own, theirs.bounds), own.is_bounded)
    _refuse(wrong, used, theirs, name)
    theirs, own = Columns.of_vector(observations), Columns.of_vector(policy.observation_layout).bounds
    _refuse(theirs.in_most_of_a_part(is_converted(own, theirs.bounds), own.is_bounded), own, theirs, name)
    if seen := _seen(policy):
        # It may have learned in an environment that oversteps these very bounds.
        _refuse(theirs.overstepped_by(seen) & np.not_equal(own, theirs.bounds).any(0), seen, theirs, name)


def require_known_start(
    policy: PolicyModule, layout: ObservationLayout, actions: ActionLayout, first: Observations
) -> None:
    """By the pose before the first move, which shows what wide bounds do not.

    A machine may start outside the policy's range. It is refused only far outside, where another unit puts it within.
    """
    now, used = policy.commands.arrays(), _commanded(policy)
    if not (policy.commands.knows_a_range and len(columns := np.flatnonzero(now["has_pose"] & used.is_bounded))):
        return
    places = now["pose_column"][columns] + layout.vector_size
    pose = np.median(np.asarray(to_host(first[VECTOR]))[:, places], 0)
    known = Ranges(used.low[columns], used.high[columns])
    # A joint that the demonstrations hold near zero is no witness by itself.
    is_large = np.abs(pose) > _FAR_FOR_A_POSE * known.size
    is_large &= (2 * is_large.sum() >= len(pose)) | (np.abs(pose) > _FAR_FOR_A_POSE * known.size.max())
    # A machine may be parked near zero, and bounds have already shown that the commands are not too large.
    least = np.abs(np.clip(0, *known)) * ~Columns.of_actions(actions).bounds.is_bounded[columns]
    is_small = np.abs(pose) < least / _FAR_FOR_A_POSE
    slack = _START_SLACK * np.maximum(known.high - known.low, known.size)
    for factor in UNIT_FACTORS:
        for strays, converted in ((is_large, pose / factor), (is_small, pose * factor)):
            fits = np.abs(converted - converted.clip(*known)) <= slack
            if (strays & fits).any() and 2 * fits.sum() >= len(pose):
                index = int((strays & fits).argmax())
                raise InputError(
                    f"{Columns.of_vector(layout).name(places[index])} reads {pose[index]:.4g}, but the policy learned "
                    f"it within {known.shown(index)}. No command was sent. {_FIX}start the machine within that range."
                )


def _commanded(policy: PolicyModule) -> Ranges:
    """The range that its demonstrations have shown, or else its bounds."""
    now, (centre, scale) = policy.commands.arrays(), scaling_of(policy.action_layout)
    bounds = Columns.of_actions(policy.action_layout).bounds
    ends = np.stack([now["low"], now["high"]]).astype(np.float64)
    return Ranges(*np.where(np.abs(ends) < UNLIMITED / 2, centre + scale * ends, bounds))


def _seen(policy: PolicyModule) -> Ranges | None:
    """Where its observations have lain, if it has a normaliser that knows."""
    size = policy.observation_layout.vector_size
    for moments in (each.moments for each in policy.modules() if isinstance(each, ObservationNormalizer)):
        if size and moments.count and len(moments.mean) == size * policy.frame_stack:
            return Ranges.around(moments.mean[-size:].cpu().numpy(), moments.variance[-size:].cpu().numpy())
    return None


def _is_of_another_size(used: Ranges, data: Columns) -> np.ndarray:
    """New data may well lie in another place. A joint that only jitters on either side says nothing."""
    sizes = np.stack([used.size, data.bounds.size])
    counted = used.is_bounded & data.bounds.is_bounded
    counted &= (sizes > np.max(sizes, 1, keepdims=True, where=counted, initial=0) / FAR_APART).all(0)
    return data.in_most_of_a_part(sizes.max(0) > FAR_APART * sizes.min(0), counted)


def _refuse(wrong: np.ndarray, used: Ranges, theirs: Columns, name: str) -> None:
    for column in np.flatnonzero(wrong).tolist():
        raise InputError(
            f"The policy learned {theirs.name(column)} within {used.shown(column)}, but {name} has it within "
            f"{theirs.bounds.shown(column)}. {_FIX}give both the same bounds."
        )
