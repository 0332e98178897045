"""Checks a stored episode against the environment, and converts it to the form that agents see."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reverie.core.actions import ActionLayout, BadAction, clipped_if_near, is_discrete
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.limits import require_memory
from reverie.core.machine import Machine
from reverie.core.masks import MASK, BadMask, MaskLayout
from reverie.core.observations import VECTOR, BadObservation, ObservationLayout
from reverie.core.spaces import Leaf, Path, leaves, map_leaves, path_name
from reverie.core.units import Columns, Ranges
from reverie.data.endings import find_ending
from reverie.data.images import read_images
from reverie.data.joint_names import JointNames
from reverie.data.keys import OUTCOMES, Keys, column_called, dotted, following, stored_path
from reverie.data.split import visit_each
from reverie.data.stored import Misfit, Name, NoStep, StoredEpisode, Unreadable, read_numbers, require_rows

_FOR_REWARDS = (
    "this agent learns from rewards. If every episode is a success, pass --demo-rewards final; if they are in another "
    "column, --demo-key reward=COLUMN"
)


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """How demonstrations are to be read."""

    keys: dict[str, Any] = field(default_factory=dict)  # as `demo_keys`
    pays_at_the_end: bool = False
    needs_rewards: bool = True
    clips_actions: bool = False
    machine: Machine = field(default_factory=Machine)  # with any names that the policy already has for its joints
    adapt: Callable[[Leaf, Any], Any] = lambda leaf, column: column  # the family's, for a column of observations


class Fitter:
    """Converts episodes one by one, and gathers what the user should hear of them all."""

    def __init__(self, observations: ObservationLayout, actions: ActionLayout, wishes: Wishes) -> None:
        self.observations = observations
        self.actions = actions
        self.wishes = wishes
        self.keys = Keys(wishes.keys, observations.space, actions.space)
        self.action_names = JointNames(actions.size, wishes.machine.action_names)
        self.reading_names = JointNames(observations.vector_size, wishes.machine.reading_names)
        self.notes: set[str] = set()
        self._warnings: set[str] = set()
        self._demonstrations: list[Demonstration] = []
        self._frames = 0
        self._without_steps = 0
        self._clipped = 0
        self._left_out = 0
        self._unclipped: list[np.ndarray] = []  # action rows in the user's units, if all are clipped

    def warnings(self) -> list[str]:
        """About the episodes so far."""
        found = sorted(self._warnings)
        if self._clipped:
            values = "1 action value" if self._clipped == 1 else f"{self._clipped:,} action values"
            found.append(f"Clipped {values} of the demonstrations that lay past the bounds.")
        if self._without_steps:
            found.append(
                f"Left out {self._without_steps:,} episodes of one step, as the observation after it is not stored."
            )
        if self._left_out:
            found.append(
                f"Left out {self._left_out:,} steps that follow an episode's end flag. If they are further episodes, "
                "store each apart."
            )
        return found

    def add(self, stored: StoredEpisode) -> None:
        """Converts an episode, or each of those that it holds end to end."""
        action = self.keys.part(stored, "action", *next(leaves(self.actions.space)))[0]
        parts = leaves(self.observations.space)
        observed = [name for path, leaf in parts for name in self.keys.part(stored, "observation", path, leaf)]
        self._take_names(stored)
        self._without_steps += visit_each(stored, self.keys, action, observed, self._keep)

    def finish(self) -> list[Demonstration]:
        """All that were added, after the checks that need them all."""
        self.keys.require_all_used()
        if self.wishes.needs_rewards and not any(each.rewards.any() for each in self._demonstrations):
            raise InputError(f"The demonstrations' rewards are all zero, and {_FOR_REWARDS}")
        if self.observations.vectors:
            vectors = [each.observations[VECTOR] for each in self._demonstrations]
            _require_same_units(vectors, Columns.of_vector(self.observations))
        if self._unclipped:
            _require_same_units(self._unclipped, Columns.of_actions(self.actions))
        return self._demonstrations

    def _take_names(self, stored: StoredEpisode) -> None:
        if not stored.labels:
            return
        for path, leaf in leaves(self.actions.space):
            start = self.actions.starts[path]
            self.action_names.add(stored, self.keys.part(stored, "action", path, leaf), slice(start, start + leaf.size))
        for part in self.observations.vectors:
            self.reading_names.add(stored, self.keys.part(stored, "observation", part.path, part.leaf), part.span)

    def _keep(self, episode: StoredEpisode) -> None:
        self._demonstrations.append(self._convert(episode))
        self._frames += len(self._demonstrations[-1].rewards) + 1
        require_memory("Holding the demonstrations", 3 * self._frames * self.observations.nbytes, "Use fewer episodes.")

    def _convert(self, episode: StoredEpisode) -> Demonstration:
        """The steps up to the episode's end."""
        parts = {path: self._read(episode, "action", path, leaf) for path, leaf in leaves(self.actions.space)}
        count = len(next(iter(parts.values())))
        if not count:
            raise NoStep
        for path, rows in parts.items():
            require_rows(rows, path_name("actions", path), count, f"there are {count} actions")
        outcomes = self._outcomes(episode, count)
        rewards = outcomes.pop("reward").astype(np.float64)
        steps, terminated, left_out = find_ending({name: rows != 0 for name, rows in outcomes.items()}, rewards)
        self._left_out += left_out
        if self.wishes.pays_at_the_end:
            terminated = terminated or not episode.is_cut_short
            rewards = (np.arange(count) == steps - 1) * float(terminated)
        seen = self._observations(episode, count)
        if min(map(len, seen.values())) == steps:
            # Without the observation that it led to, the last step is of use only if nothing follows it.
            if terminated:
                seen = {path: np.concatenate([rows, rows[-1:]]) for path, rows in seen.items()}
            elif not (steps := steps - 1):
                raise NoStep
        actions = self._action_rows({path: rows[:steps] for path, rows in parts.items()})
        observations = self._observation_rows(seen, steps + 1)
        if self.observations.mask:
            observations[MASK] = self._masks(episode, seen, actions, self.observations.mask)
        return Demonstration(observations, actions, rewards[:steps], terminated)

    def _outcomes(self, episode: StoredEpisode, count: int) -> dict[str, np.ndarray]:
        """The rewards, and those flags that are stored. A flag with no rows is about the last step."""
        found = {}
        for ours in OUTCOMES:
            if name := self.keys.outcome(episode, ours):
                column = episode.columns[name]
                if ours != "reward" and column.shape == () and not isinstance(column, Unreadable):
                    column = (np.arange(count) == count - 1) * column[()]
                found[ours] = read_numbers(column, dotted(*name), ())
                require_rows(found[ours], dotted(*name), count, f"there are {count} actions")
        if "reward" not in found and self.wishes.needs_rewards and not self.wishes.pays_at_the_end:
            raise Misfit(f"rewards is missing, and {_FOR_REWARDS}")
        if episode.is_cut_short:  # so that a reward on its last step is not taken for a success
            found.setdefault("done", np.zeros(count))
        return {"reward": np.zeros(count)} | found

    def _observations(self, episode: StoredEpisode, count: int) -> dict[Path, np.ndarray]:
        """Each leaf's rows: one for each step, and one more if that is stored."""
        found = {}
        for path, leaf in leaves(self.observations.space):
            names = self.keys.part(episode, "observation", path, leaf)
            rows = self._joined(episode, names, "observation", path, leaf)
            after = [each for name in names if (each := following(episode, name))]
            if len(rows) != count or episode.has_last_observation:
                require_rows(rows, dotted(*names[0]), count + 1, f"{count} actions need {count + 1}")
            elif len(after) == len(names):
                reached = self._joined(episode, after, "observation", path, leaf)
                require_rows(reached, dotted(*after[0]), count, f"there are {count} actions")
                rows = np.concatenate([rows, reached[-1:]])
            self._note_bounds(rows, path, leaf)
            found[path] = rows
        return found

    def _read(self, episode: StoredEpisode, role: str, path: Path, leaf: Leaf) -> np.ndarray:
        return self._joined(episode, self.keys.part(episode, role, path, leaf), role, path, leaf)

    def _joined(self, episode: StoredEpisode, names: list[Name], role: str, path: Path, leaf: Leaf) -> np.ndarray:
        label = ",".join(dotted(*name) for name in names)
        if len(names) > 1:
            parts = [read_numbers(episode.columns[name], dotted(*name), None) for name in names]
            for name, rows in zip(names, parts, strict=True):
                require_rows(rows, dotted(*name), len(parts[0]), f"{dotted(*names[0])} has {len(parts[0])}")
            return read_numbers(np.concatenate(parts, axis=1), label, leaf.shape)
        column = episode.columns[names[0]]
        if role == "observation":
            column = self.wishes.adapt(leaf, column)
            if image := next((image for image in self.observations.images if image.path == path), None):
                return read_images(column, label, image, self.notes.add, self._warnings.add)
        return read_numbers(column, label, leaf.shape)

    def _note_bounds(self, rows: np.ndarray, path: Path, leaf: Leaf) -> None:
        """Real environments overstep their bounds, so that is no error unless nearly all values do."""
        lowest, highest = rows.min(0).astype(np.float64), rows.max(0).astype(np.float64)
        if (lowest + 1e-6 * np.abs(lowest) < leaf.low).any() or (highest - 1e-6 * np.abs(highest) > leaf.high).any():
            self._warnings.add(
                f"The demonstrations' {path_name('observations', path)} leave the environment's bounds. "
                "Check that the units are the same."
            )

    def _action_rows(self, parts: dict[Path, np.ndarray]) -> np.ndarray:
        fix = ""
        if self.wishes.clips_actions:
            in_order = sorted(parts, key=self.actions.starts.__getitem__)
            self._unclipped.append(np.hstack([parts[path].reshape(len(parts[path]), -1) for path in in_order]))
        for path, leaf in leaves(self.actions.space):
            values = parts[path].astype(np.float64)
            inside = values if is_discrete(leaf) else values.clip(leaf.low, leaf.high)
            parts[path] = inside if self.wishes.clips_actions else clipped_if_near(values, leaf)
            self._clipped += int((np.abs(values - parts[path]) > 1e-6 * np.abs(values)).sum())
            if (parts[path] != inside).any():
                fix = ". Check the units, or if the simulator clips its actions, pass --clip-demo-actions"
        try:
            return self.actions.encode(parts)
        except BadAction as error:
            raise Misfit(f"{error}{fix}") from None

    def _observation_rows(self, seen: dict[Path, np.ndarray], count: int) -> dict[str, np.ndarray]:
        layout = self.observations
        observations = layout.zeros(count)
        try:
            layout.write_any(map_leaves(layout.space, lambda path: seen[path][:count]), observations, (count,))
        except BadObservation as error:
            raise Misfit(f"at step {error.row}, {error}") from None
        return observations

    def _masks(
        self, episode: StoredEpisode, seen: dict[Path, np.ndarray], actions: np.ndarray, layout: MaskLayout
    ) -> np.ndarray:
        """One for each observation. An episode that has none allows everything."""
        count = len(actions) + 1
        if (given := self._stored_masks(episode, seen, count, layout)) is None:
            self._warnings.add(
                "The demonstrations have no action masks, so all actions count as allowed. Record with --action-mask."
            )
            return np.ones((count, layout.size), bool)
        try:
            masks = layout.read_batch(given, count, np.arange(count) == count - 1)
        except BadMask as error:
            raise Misfit(f"at step {error.row}, {error}") from None
        if (is_forbidden := layout.forbids(masks[:-1], actions)).any():
            raise Misfit(f"at step {is_forbidden.argmax()}, the action is one that its mask forbids")
        return masks

    def _stored_masks(
        self, episode: StoredEpisode, seen: dict[Path, np.ndarray], count: int, layout: MaskLayout
    ) -> Any:
        """In a form that an environment could give them in, or None."""

        def in_infos(path: Path) -> np.ndarray | None:
            if not (name := column_called(episode, dotted("infos", MASK, *stored_path(self.actions.space, path)))):
                return None
            rows = read_numbers(episode.columns[name], dotted(*name), None)[:count]
            require_rows(rows, dotted(*name), count, f"{count - 1} actions need {count}")
            return rows

        if layout.is_in_observation:
            return map_leaves(self.observations.space, lambda path: seen[path][:count])[MASK]
        if (flat := in_infos(())) is not None:
            return layout.flat(flat) if episode.has_sorted_masks and flat.shape[1] == layout.size else flat
        nested = {path: in_infos(path) for path, _ in leaves(self.actions.space)}
        return map_leaves(self.actions.space, nested.get) if any(rows is not None for rows in nested.values()) else None


def _require_same_units(episodes: list[np.ndarray], columns: Columns) -> None:
    count = sum(map(len, episodes))
    mean = sum((rows.sum(0, np.float64) for rows in episodes), np.zeros(1)) / count
    used = Ranges.around(mean, sum((np.square(rows - mean).sum(0) for rows in episodes), np.zeros(1)) / count)
    for column in np.flatnonzero(columns.overstepped_by(used)).tolist():
        raise InputError(
            f"The demonstrations have {columns.name(column)} around {used.shown(column)}, but its bounds are "
            f"{columns.bounds.shown(column)}. The units seem to differ. Convert one side, or if they are the same, "
            "give the space its true bounds."
        )
