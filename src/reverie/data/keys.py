"""Finds which of an episode's columns hold each part of an observation, of an action, and of a step's outcome."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from reverie.core.errors import InputError, suggest
from reverie.core.spaces import Group, Leaf, Path, Space, leaves
from reverie.data.stored import Misfit, Name, StoredEpisode, read_numbers, stored_name

# What the formats call each of our names, in order of preference.
ROOTS = {"observation": ("observations", "observation", "obs"), "action": ("actions", "action")}
NEXT_ROOTS = ("next_observations", "next_observation", "next_obs")
OUTCOMES = {
    "reward": ("rewards", "reward", "next.reward"),
    "terminated": (
        "terminations",
        "terminated",
        "terminateds",
        "terminals",
        "terminal",
        "is_terminal",
        "next.terminated",
    ),
    "truncated": ("truncations", "truncated", "truncateds", "timeouts", "timeout", "next.truncated"),
    "done": ("dones", "done", "is_last", "next.done"),
    "success": ("successes", "success", "is_success", "next.success"),
}
# The ways to say where episodes that lie end to end meet.
BOUNDARIES = {
    "episode_ends": ("episode_ends",),
    "episode_starts": ("episode_starts", "is_first"),
    "episode_lengths": ("episode_lengths", "traj_lengths"),
    "episode_index": ("episode_index", "episode_id", "episode"),
}
MARKS = {name: ours for ours, names in (OUTCOMES | BOUNDARIES).items() for name in names}
_NO_OBSERVATIONS = {*ROOTS["action"], *(name for names in OUTCOMES.values() for name in names)}


def dotted(*parts: Any) -> str:
    """A name as users write it."""
    return ".".join(map(str, parts))


def root_of(name: str) -> str:
    """The first part of a column's name."""
    return re.split(r"[./]", name)[0]


class Keys:
    """The user's `demo_keys`, checked against the spaces, over the usual names."""

    def __init__(self, given: Mapping[str, Any], observation_space: Space, action_space: Space) -> None:
        self.spaces = {"observation": observation_space, "action": action_space}
        meanings = {dotted(*path): dotted("observation", *path) for path, _ in leaves(observation_space) if path}
        meanings |= MARKS
        for role, space in self.spaces.items():
            meanings |= {dotted(root, *path): dotted(role, *path) for root in ROOTS[role] for path, _ in leaves(space)}
        self.mapped: dict[str, list[str]] = {}
        for ours, theirs in given.items():
            if ours not in meanings:
                hint = suggest(ours, dict.fromkeys(meanings.values()))
                raise InputError(f"demo_keys names '{ours}' before the =, but the environment has no such part.{hint}")
            self.mapped[meanings[ours]] = listed(theirs)
        self._unused = dict.fromkeys(self.mapped, "")  # each with the reason

    def require_all_used(self) -> None:
        """A mapping may pass over a source that has other names, but some source must have taken it."""
        for ours, reason in self._unused.items():
            raise InputError(f"demo_keys gives a column for {ours}, but {reason or 'episodes are stored apart.'}")

    def outcome(self, episode: StoredEpisode, ours: str) -> Name | None:
        """The column of a key of `OUTCOMES` or `BOUNDARIES`, if there is one."""
        if mapped := self._mapped(episode, ours):
            if len(mapped) > 1:
                raise InputError(f"demo_keys joins several columns for {ours}, which takes one.")
            return mapped[0]
        return _first(episode, *(OUTCOMES | BOUNDARIES)[ours])

    def part(self, episode: StoredEpisode, role: str, path: Path, leaf: Leaf) -> list[Name]:
        """The columns that hold a leaf of the observation or of the action, side by side."""
        ours = dotted(role, *path)
        if mapped := self._mapped(episode, ours):
            return mapped
        if found := self._by_name(episode, role, path) or (None if path else _lone(episode, role, leaf)):
            return [found]
        if self._unused.get(ours):
            raise Misfit(f"demo_keys gives a column for {ours}, but {self._unused[ours].rstrip('.')}")
        parts = [dotted(*name) for name in columns_under(episode, role)]
        if len(parts) > 1 and not path:
            raise Misfit(
                f"the {role} is stored in parts, but the environment's is one array. Name those that make it up, in "
                f"its order: --demo-key {role}={','.join(parts[:30])}"
            )
        raise missing(episode, ours)

    def _mapped(self, episode: StoredEpisode, ours: str) -> list[Name]:
        found = []
        for theirs in self.mapped.get(ours, ()):
            if not (name := column_called(episode, theirs)):
                if ours in self._unused:
                    hint = suggest(theirs, (dotted(*name) for name in episode.columns))
                    self._unused[ours] = f"the demonstrations have no '{theirs}'.{hint}"
                return []
            found.append(name)
        self._unused.pop(ours, None)
        return found

    def _by_name(self, episode: StoredEpisode, role: str, path: Path) -> Name | None:
        escaped = stored_path(self.spaces[role], path)
        for root in ROOTS[role]:
            if (root, *escaped) in episode.columns:
                return (root, *escaped)
        spelled = [dotted(root, *path) for root in ROOTS[role]]
        if role == "observation" and path:
            spelled.append(dotted("observation.images", *path))
            # Without its root, a key such as "action" would find the answer and not an observation.
            spelled += [] if dotted(*path) in _NO_OBSERVATIONS else [dotted(*path)]
        return _first(episode, *spelled)


def listed(theirs: Any) -> list[str]:
    """The columns that one value of `demo_keys` joins."""
    names = theirs if isinstance(theirs, list | tuple) else re.split(r"[,+]", str(theirs))
    return [str(name).strip() for name in names]


def column_called(episode: StoredEpisode, theirs: str) -> Name | None:
    """The column that a user means, with or without its root."""
    rooted = (dotted(root, theirs) for roots in ROOTS.values() for root in roots)
    return _first(episode, theirs, *rooted, re.sub(r"^(data|meta)[./]", "", theirs))


def columns_under(episode: StoredEpisode, role: str) -> list[Name]:
    """Those whose names begin with one that formats give the observation, or the action."""
    return [name for name in episode.columns if root_of(name[0]) in ROOTS[role]]


def missing(episode: StoredEpisode, ours: str) -> Misfit:
    """The error for a part that no column is found for."""
    names = [dotted(*name) for name in episode.columns if name[0] != "infos"]
    return Misfit(f"{ours} is missing from {', '.join(names[:30])}. Name its column: --demo-key {ours}=COLUMN")


def stored_path(space: Space, path: Path) -> Name:
    """A leaf's path as Minari spells it."""
    if not path:
        return ()
    assert isinstance(space, Group)
    return stored_name(space, path[0]), *stored_path(space.parts[path[0]], path[1:])


def following(episode: StoredEpisode, name: Name) -> Name | None:
    """The column that holds what each step led to, for formats that store both ends of a step."""
    whole = dotted(*name)
    root = root_of(whole)
    usual = [each + whole.removeprefix(root) for each in NEXT_ROOTS] if root in ROOTS["observation"] else []
    return _first(episode, *usual, f"next_{whole}", f"next.{whole}")


def with_slices(episode: StoredEpisode, keys: Mapping[str, Any]) -> StoredEpisode:
    """Adds the columns that `demo_keys` take out of others, such as `state[:2]`."""
    columns = dict(episode.columns)
    labels = dict(episode.labels)
    for theirs in (each for value in keys.values() for each in listed(value)):
        found = re.fullmatch(r"(.+)\[(-?\d+)?:(-?\d+)?\]", theirs)
        if not (found and (name := column_called(episode, found[1]))):
            continue
        span = slice(*(int(end) if end else None for end in found.groups()[1:]))
        for new, old in {theirs: name, f"next_{theirs}": following(episode, name)}.items():
            if old:
                columns[(new,)] = read_numbers(episode.columns[old], dotted(*old), None)[:, span]
        if name in labels:
            labels[(theirs,)] = labels[name][span]
    return dataclasses.replace(episode, columns=columns, labels=labels)


def _first(episode: StoredEpisode, *spellings: str) -> Name | None:
    names = {dotted(*name).replace("/", "."): name for name in episode.columns}
    return next((names[plain] for each in spellings if (plain := each.replace("/", ".")) in names), None)


def _lone(episode: StoredEpisode, role: str, leaf: Leaf) -> Name | None:
    """Some formats name every column, so a space with no keys takes the only column that can be it."""
    named = columns_under(episode, role)
    if role == "action":  # to take one of its parts would drop the others
        return named[0] if len(named) == 1 else None
    alike = [name for name in named if sorted(episode.columns[name].shape[1:]) == sorted(leaf.shape)]
    pictures = [name for name in named if len(episode.columns[name].shape) == len(leaf.shape) + 1 > 2]
    return next((names[0] for names in (named, alike, pictures) if len(names) == 1), None)
