"""Finds a policy's range of actions and its command limits, from demonstrations, corrections and the user's flags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from reverie.agents.components.commands import TINY, UNLIMITED, Commands
from reverie.agents.components.servos import find_servos
from reverie.core.actions import ActionLayout, is_discrete
from reverie.core.conversion import scaling_of
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError, suggest
from reverie.core.observations import VECTOR, ObservationLayout, VectorPart
from reverie.core.spaces import Path, leaves, path_name

CHANGE_MARGIN = 1.5
RANGE_WIDENING = 0.2
NO_POSE = "none"
OWN_ROUNDING = 1e-3  # by which an own action may pass its range
FAR_OUTSIDE = 3  # an own action that lies a whole width beyond its range
_NARROWEST_RANGE = 0.1  # of a widened range, for a dimension that the demonstrations hardly move
_NEAR = 0.5  # a pose lies within this share of the commands' spread from them
_MOST_COMPARED_STEPS = 5000
_LEAST_PAIRED = 0.1  # of the steps. Among shuffled ones, a few follow each other by chance
_NEARER = 0.99
_MOST_LISTED = 8
_ROUNDING = 1e-5


@dataclass(frozen=True)
class CommandSettings:
    """What the run asks of its policy's commands."""

    relative_to: str = ""
    max_change: tuple[float, ...] = ()  # in the user's units
    may_move_a_machine: bool = False  # so limits that come from demonstrations are kept to


@dataclass(frozen=True)
class _Spaces:
    observations: ObservationLayout
    actions: ActionLayout

    @property
    def is_continuous(self) -> np.ndarray:
        return np.arange(self.actions.size) >= len(self.actions.choices)


def fit_commands(
    commands: Commands,
    observations: ObservationLayout,
    actions: ActionLayout,
    episodes: Sequence[Demonstration],
    settings: CommandSettings,
    *,
    is_new: bool,
    narrows: bool = False,
) -> None:
    """For a policy that `is_new`, it also sets what its actions stand for: if it `narrows`, the demos' range."""
    spaces = _Spaces(observations, actions)
    if not actions.continuous_size:
        if settings.max_change or settings.relative_to not in ("", NO_POSE):
            raise InputError("relative_to and max_change are for continuous actions. Leave them out.")
        return
    if settings.relative_to or (episodes and not commands.has_pose.any()):
        _set_pose(commands, spaces, episodes, settings.relative_to)
    if episodes:
        _take_in(commands, spaces, episodes)
    if settings.max_change:
        commands.set(max_change=_given_change(spaces, settings.max_change), is_change_given=True)
    now = commands.arrays()
    knows_its_change = (now["max_change"] < UNLIMITED / 2).any()
    if settings.relative_to not in ("", NO_POSE) and not knows_its_change:
        raise InputError("relative_to needs to know how far a command may lie from it. Add --demos or --max-change.")
    has_limits = knows_its_change or (now["high"] < UNLIMITED / 2).any()
    commands.set(is_limited=commands.is_limited or settings.max_change or (settings.may_move_a_machine and has_limits))
    if is_new and has_limits:
        _set_own_range(commands, spaces, narrows=narrows)


def _set_own_range(commands: Commands, spaces: _Spaces, *, narrows: bool) -> None:
    now = commands.arrays()
    is_known = now["high"] < UNLIMITED / 2
    low, high = np.where(is_known, now["low"], -1), np.where(is_known, now["high"], 1)
    if narrows and not commands.is_limited:
        low, high = low - RANGE_WIDENING * np.abs(low), high + RANGE_WIDENING * np.abs(high)
        slack = np.maximum(_NARROWEST_RANGE - (high - low), 0) / 2
        bound = bounds_of(spaces.actions)
        low, high = np.maximum(low - slack, -bound), np.minimum(high + slack, bound)
    if not (narrows or commands.is_limited):
        is_known[:] = False
    slack = np.where(high - low < 2 * TINY, TINY, 0)
    reach = np.maximum(now["max_change"], TINY)
    low = np.where(now["has_pose"], -reach, np.where(is_known, low - slack, -1))
    high = np.where(now["has_pose"], reach, np.where(is_known, high + slack, 1))
    commands.set(own_low=low, own_high=high, is_relative=now["has_pose"].any())


def bounds_of(actions: ActionLayout) -> np.ndarray:
    """For each column of an action row: 1, or infinity for a choice or an unbounded action."""
    return np.concatenate([np.full(len(actions.choices), np.inf), np.where(actions.bounded, 1, np.inf)])


def _given_change(spaces: _Spaces, given: tuple[float, ...]) -> np.ndarray:
    size = spaces.actions.continuous_size
    if len(given) not in (1, size):
        raise InputError(
            f"max_change needs one number, or one for each of the {size} continuous actions, not {len(given)}."
        )
    change = np.full(spaces.actions.size, UNLIMITED)
    columns = spaces.actions.declared_columns
    change[columns] = np.array(given) / scaling_of(spaces.actions)[1][columns]
    return change


def _take_in(commands: Commands, spaces: _Spaces, episodes: Sequence[Demonstration]) -> None:
    """Limits that the policy already has are only widened, and a change that the user gave stays."""
    old = commands.arrays()
    rows = np.concatenate([episode.actions for episode in episodes])
    firsts = np.stack([episode.actions[0] for episode in episodes])
    change = _largest_change(commands, episodes)
    found = {"low": rows.min(0), "high": rows.max(0), "max_change": change}
    found["first_low"] = np.maximum(firsts.min(0) - change, found["low"])
    found["first_high"] = np.minimum(firsts.max(0) + change, found["high"])
    for name, new in found.items():
        wider = np.minimum if name.endswith("low") else np.maximum
        merged = np.where(np.abs(old[name]) < UNLIMITED / 2, wider(old[name], new), new)
        is_taken = spaces.is_continuous
        if name not in ("low", "high"):
            is_taken &= change < UNLIMITED / 2
        if not (name == "max_change" and commands.is_change_given):
            commands.set(**{name: np.where(is_taken, merged, old[name])})


def _largest_change(commands: Commands, episodes: Sequence[Demonstration]) -> np.ndarray:
    """With its margin. Without a pose, only steps that follow each other show one."""
    largest = CHANGE_MARGIN * np.concatenate([_changes(commands, episode) for episode in episodes]).max(0)
    steps = sum(len(episode.actions) for episode in episodes)
    is_shown = commands.arrays()["has_pose"] | (steps - len(episodes) >= _LEAST_PAIRED * steps)
    return np.where(is_shown, largest, UNLIMITED)


def _changes(commands: Commands, episode: Demonstration) -> np.ndarray:
    before = np.concatenate([episode.actions[:1], episode.actions[:-1]])
    has_pose = commands.arrays()["has_pose"]
    if has_pose.any():
        vectors = torch.as_tensor(episode.observations[VECTOR][:-1], device=commands.low.device)
        before = np.where(has_pose, commands.pose({VECTOR: vectors}).cpu().numpy(), before)
    return np.abs(episode.actions - before)


def widen_limits(commands: Commands, corrected: np.ndarray, before: np.ndarray) -> bool:
    """So that the policy may give these commands too, but a change that the user gave stays. True if any widens.

    `before` are the poses, or the commands before them.
    """
    old = commands.arrays()
    change = 0 if commands.is_change_given else np.abs(corrected - before).max(0)
    commands.set(
        low=np.minimum(old["low"], corrected.min(0)),
        high=np.maximum(old["high"], corrected.max(0)),
        max_change=np.maximum(old["max_change"], change),
    )
    return any(
        (np.abs(new - old[name]) > _ROUNDING).any()
        for name, new in commands.arrays().items()
        if name in ("low", "high", "max_change")
    )


def widen_own_range(commands: Commands, layout: ActionLayout, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """So that it holds these own actions. Returns the gain and the offset that carry an own action over."""
    old = commands.arrays()
    centre, half = (old["own_high"] + old["own_low"]) / 2, (old["own_high"] - old["own_low"]) / 2
    bound = bounds_of(layout) * np.where(old["has_pose"] & commands.is_relative, 2, 1)
    lowest, highest = (centre + half * (1 + RANGE_WIDENING) * each for each in (actions.min(0), actions.max(0)))
    is_continuous = np.arange(layout.size) >= len(layout.choices)
    low = np.where(is_continuous & (actions.min(0) < -1), np.maximum(lowest, -bound), old["own_low"])
    high = np.where(is_continuous & (actions.max(0) > 1), np.minimum(highest, bound), old["own_high"])
    commands.set(own_low=low, own_high=high)
    return 2 * half / (high - low), (2 * centre - (high + low)) / (high - low)


def excess_of(commands: Commands, actions: np.ndarray) -> np.ndarray:
    """Own actions that a wider range would let it give, and 0 for the others: those that pass no range of its own.

    A change that the user has ruled out counts only as far as it is allowed.
    """
    now = commands.arrays()
    centre, half = (now["own_high"] + now["own_low"]) / 2, (now["own_high"] - now["own_low"]) / 2
    reach = np.where(now["has_pose"] & commands.is_relative, now["max_change"].astype(float), np.inf)
    allowed = actions.clip((-reach - centre) / half, (reach - centre) / half)
    has_range = (now["own_low"] != -1) | (now["own_high"] != 1)
    return np.where(has_range & (np.abs(allowed) > 1 + OWN_ROUNDING), allowed, 0)


def needs_cloning(setting: str) -> InputError:
    """For demonstrations that an inherited policy cannot follow on its present scale."""
    return InputError(
        "The demonstrations move far beyond those that the policy of init_from learned from, so its actions need "
        f"another scale. Give --{setting.replace('_', '-')} N to have it learn them before it acts, or leave them out."
    )


def _set_pose(commands: Commands, spaces: _Spaces, episodes: Sequence[Demonstration], key: str) -> None:
    size = spaces.actions.size
    columns = np.full(size, -1) if key == NO_POSE else _pose_columns(spaces, episodes, key)
    has_pose = columns >= 0
    from_the_end = np.where(has_pose, columns - spaces.observations.vector_size, -1)
    old = commands.arrays()
    if (has_pose == old["has_pose"]).all() and (from_the_end == old["pose_column"]).all():
        return
    if commands.is_relative:
        raise InputError(
            f"relative_to is {key}, but the policy that the run starts from acts relative to "
            f"{_pose_name(commands, spaces.observations, spaces.actions)}. Leave it out."
        )
    centre, scale = scaling_of(spaces.actions)
    commands.set(
        has_pose=has_pose,
        pose_column=from_the_end,
        pose_gain=has_pose / scale,
        pose_offset=has_pose * -centre / scale,
    )
    if episodes and not commands.is_change_given:  # it was measured from something else
        commands.set(max_change=UNLIMITED)


def _pose_columns(spaces: _Spaces, episodes: Sequence[Demonstration], key: str) -> np.ndarray:
    """For each column of an action row, the place in the vector that it is a target for, or -1."""
    layout, size = spaces.observations, spaces.actions.continuous_size
    parts = [part for part in layout.vectors if part.one_hot_starts is None]
    if key and key != "observation":
        names = [".".join(map(str, part.path)) for part in parts]
        parts = [part for part, name in zip(parts, names, strict=True) if f"{name}.".startswith(f"{key}.")]
        if not parts:
            hint = suggest(key, [name for name in names if name] or ["observation"])
            raise InputError(f"relative_to names '{key}', but the observation has no such part of real numbers.{hint}")
    candidates = np.array([column for part in parts for column in range(part.span.start, part.span.stop)], int)
    columns = np.full(spaces.actions.size, -1)
    if key and len(candidates) == size and (named := _named_columns(spaces.actions, parts)) is not None:
        columns = named
        if episodes:
            _require_no_contradiction(spaces, episodes, columns[-size:], key)
    elif episodes and len(candidates):
        columns[-size:] = _followers(spaces, episodes, candidates)
    if key and (columns < 0).all():
        raise InputError(
            f"relative_to is {key}, which has {len(candidates)} numbers for {size} continuous actions, and no "
            "demonstration shows which of them follow the commands. Name one array with a number for each action."
        )
    return columns if key or 2 * np.count_nonzero(columns >= 0) >= size else np.full_like(columns, -1)


def _named_columns(actions: ActionLayout, parts: list[VectorPart]) -> np.ndarray | None:
    """Parts meet the actions of their names, or else in the actions' declared order. None if that is a guess."""
    columns = np.full(actions.size, -1)
    spans = {(part.path[-1:], part.leaf.size): part.span for part in parts}
    wanted = {path: (path[-1:], leaf.size) for path, leaf in leaves(actions.space) if not is_discrete(leaf)}
    if len(spans) == len(parts) == len(wanted) and spans.keys() == set(wanted.values()):
        for path, (name, size) in wanted.items():
            columns[actions.starts[path] :][:size] = spans[name, size].start + np.arange(size)
        return columns
    declared = actions.declared_columns
    if len(parts) > 1 and declared != sorted(declared):  # an observation's own order is not known
        return None
    columns[declared] = [column for part in parts for column in range(part.span.start, part.span.stop)]
    return columns


def _require_no_contradiction(spaces: _Spaces, episodes: Sequence[Demonstration], named: np.ndarray, key: str) -> None:
    """One joint may sag, or press on an object. But no other may fit far better, and most must be near or follow."""
    strays = 0
    for own, (gap, gap_after, spread, is_servo) in enumerate(_gaps(spaces, episodes, named)):
        if is_servo[own]:
            continue
        strays += gap[own] > spread and gap_after[own] >= _NEARER * gap[own]
        if (_follows(gap, gap_after, spread) & (2 * gap < gap[own])).any() and gap[own] >= _NEAR * spread:
            raise InputError(
                f"relative_to is {key}, but in the demonstrations its numbers follow the actions in another order. "
                "Leave it out, and they are paired by the data."
            )
    if 2 * strays > len(named):
        raise InputError(
            f"relative_to is {key}, but in the demonstrations that neither lies near the actions nor moves towards "
            "them. Name the part that they are targets for, in the same units, or leave it out."
        )


def _follows(gap: np.ndarray, gap_after: np.ndarray, spread: float) -> np.ndarray:
    """A pose lies near its command, and is nearer after the step. A goal may be near too, but does not follow."""
    return (gap < _NEAR * spread) & (gap_after < _NEARER * gap)


def _gaps(
    spaces: _Spaces, episodes: Sequence[Demonstration], candidates: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, float, np.ndarray]]:
    """For each continuous action: the candidates' distances before and after the step, its spread, and its servos."""
    centre, scale = scaling_of(spaces.actions)
    by_episode = [(episode.actions * scale + centre)[:, spaces.is_continuous] for episode in episodes]
    servos = find_servos(by_episode, [episode.observations[VECTOR][:, candidates] for episode in episodes])
    targets = np.concatenate(by_episode)
    kept = slice(None, None, len(targets) // _MOST_COMPARED_STEPS + 1)
    now, after = (
        np.concatenate([episode.observations[VECTOR][span] for episode in episodes])[kept][:, candidates]
        for span in (slice(-1), slice(1, None))
    )
    for target, is_servo in zip(targets[kept].T, servos, strict=True):
        gap, gap_after = (np.sqrt(np.square(target[:, None] - seen).mean(0)) for seen in (now, after))
        yield gap, gap_after, float(target.std()), is_servo


def _followers(spaces: _Spaces, episodes: Sequence[Demonstration], candidates: np.ndarray) -> list[int]:
    """For each continuous action, the candidate that follows it best, or -1."""
    found: list[int] = []
    for gap, gap_after, spread, is_servo in _gaps(spaces, episodes, candidates):
        follows = (_follows(gap, gap_after, spread) | is_servo) & ~np.isin(candidates, found)
        # An echo of the command follows it too, but does not show where the machine is.
        is_echo = gap_after < 1e-4 * gap
        best = min(np.flatnonzero(follows), key=lambda index: (is_echo[index], gap[index]), default=None)
        found.append(-1 if best is None else int(candidates[best]))
    return found


def _pose_name(commands: Commands, layout: ObservationLayout, actions: ActionLayout) -> str:
    now = commands.arrays()
    columns = [
        now["pose_column"][each] + layout.vector_size for each in actions.declared_columns if now["has_pose"][each]
    ]
    names = []
    for part in layout.vectors:
        within = [int(column) - part.span.start for column in columns if part.span.start <= column < part.span.stop]
        if within:
            is_whole = within == list(range(part.leaf.size))
            names.append(path_name("observation", part.path) + ("" if is_whole else str(within)))
    return " and ".join(names)


def limits_in_units(commands: Commands, actions: ActionLayout) -> dict[str, list[float | None]]:
    """`low`, `high` and `max_change` for each continuous action, in the user's order and units. None is no limit."""
    now, (centre, scale) = commands.arrays(), scaling_of(actions)
    found = {}
    for name in ("low", "high", "max_change"):
        values = now[name] * scale + (0 if name == "max_change" else centre)
        listed = [
            float(value) if abs(row) < UNLIMITED / 2 else None for row, value in zip(now[name], values, strict=True)
        ]
        found[name] = [listed[column] for column in actions.declared_columns]
    return found


def describe_commands(commands: Commands, observations: ObservationLayout, actions: ActionLayout) -> list[str]:
    """Lines for a run's first message."""
    pose = _pose_name(commands, observations, actions)
    lines = [f"actions are targets for {pose}, and are learned as differences from it"] * commands.is_relative
    if commands.is_limited:
        limits = {name: _named(values, actions) for name, values in limits_in_units(commands, actions).items()}
        before = (
            "the command before"
            if not pose
            else pose
            if commands.has_pose[len(actions.choices) :].all()
            else f"{pose}, or the command before"
        )
        if (commands.high < UNLIMITED / 2).any():
            lines.append(f"commands stay between {limits['low']} and {limits['high']}")
        if (commands.max_change < UNLIMITED / 2).any():
            lines.append(f"commands stay within {limits['max_change']} of {before}")
        if loose := _without_pose(commands, actions):
            lines.append(
                f"there is no pose for {loose}, so an episode's first command is not held near the machine. "
                "If that is a position target, name its reading with --relative-to"
            )
    return lines


def _without_pose(commands: Commands, actions: ActionLayout) -> str:
    has_pose, names = commands.arrays()["has_pose"], []
    for path, leaf in actions.declared_parts:
        if within := np.flatnonzero(~has_pose[actions.starts[path] :][: leaf.size]).tolist():
            names.append(path_name("action", path) + ("" if len(within) == leaf.size else str(within)))
    return " and ".join(names)


def _named(values: list[float | None], actions: ActionLayout) -> str:
    """With the keys of an action that has them."""
    rest = iter(values)
    parts: dict[Path, str] = {
        path: _listed([next(rest) for _ in range(leaf.size)]) for path, leaf in actions.declared_parts
    }
    if () in parts:
        return parts[()]
    return "{" + ", ".join(f"{'.'.join(map(str, path))}: {listed}" for path, listed in parts.items()) + "}"


def _listed(values: list[float | None]) -> str:
    shown = ["any" if value is None else f"{value:.3g}" for value in values[:_MOST_LISTED]]
    return shown[0] if len(values) == 1 else f"[{', '.join(shown)}{', ...' * (len(values) > _MOST_LISTED)}]"
