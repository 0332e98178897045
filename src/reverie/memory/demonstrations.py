"""Demonstrated steps as a fixed set of (stacked observation, action) rows."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.masks import MASK
from reverie.core.observations import Observations
from reverie.core.state import Page, State, Stateful, StateMismatch
from reverie.memory.replay import PAGE_BYTES

_Arrays = dict[str, np.ndarray]


class DemonstratedSteps(Stateful):
    """Each frame is held once. A checkpoint writes them once, in pages of whole episodes."""

    def __init__(self, stack: int) -> None:
        self.stack = stack
        self.arrays: _Arrays = {}
        self.page_ends: list[int] = []
        self.rows = np.zeros(0, np.int64)  # those that are in use

    def fill(
        self,
        episodes: Sequence[Demonstration],
        *,
        every: int,
        window: tuple[float, float],
        generator: np.random.Generator,
    ) -> None:
        """Shuffles the episodes, and uses every `every`-th step, from a random offset, of each one's `window`."""
        pages: list[list[_Arrays]] = []
        room = 0
        for index in generator.permutation(len(episodes)):
            episode = episodes[index]
            ages = np.arange(len(episode.actions))
            used = ages[round(window[0] * len(ages)) : round(window[1] * len(ages))]
            used = used[generator.integers(max(min(every, len(used)), 1)) :: every]
            arrays = {key: frames[:-1] for key, frames in episode.observations.items()}
            if room <= 0:
                pages.append([])
                room = PAGE_BYTES
            pages[-1].append(arrays | {"actions": episode.actions, "ages": ages, "is_used": np.isin(ages, used)})
            room -= sum(array.nbytes for array in pages[-1][-1].values())
        self._hold([_joined(page) for page in pages])
        if not len(self.rows):
            raise InputError("demo_start and demo_end leave no step of the demonstrations. Widen that window.")

    def _hold(self, pages: list[_Arrays]) -> None:
        self.page_ends = list(itertools.accumulate(len(page["ages"]) if page else 0 for page in pages))
        self.arrays = _joined([page for page in pages if page])
        self.rows = np.flatnonzero(self.arrays["is_used"])

    def take(self, rows: np.ndarray) -> tuple[Observations, np.ndarray]:
        """Those rows' stacked observations, and their actions."""
        arrays = self.arrays
        frames = rows[:, None] - np.minimum(np.arange(self.stack - 1, -1, -1), arrays["ages"][rows, None])
        observations = {
            key: array[rows] if key == MASK else array[frames].reshape(len(rows), -1, *array.shape[2:])
            for key, array in arrays.items()
            if key not in ("actions", "ages", "is_used")
        }
        return observations, arrays["actions"][rows]

    def lanes(self, rows: np.ndarray, count: int, generator: np.random.Generator | None) -> np.ndarray:
        """The whole episodes that hold these rows, end to end in up to `count` lanes: [steps, lanes], padded with -1.

        With a generator, the episodes are shuffled.
        """
        ages = self.arrays["ages"]
        ends = np.append(np.flatnonzero(ages == 0)[1:], len(ages))
        starts = np.unique(rows - ages[rows])
        lanes: list[list[int]] = [[] for _ in range(min(count, len(starts)))]
        for start in generator.permutation(starts) if generator else starts:
            min(lanes, key=len).extend(range(start, ends[np.searchsorted(ends, start, "right")]))
        return np.array(list(itertools.zip_longest(*lanes, fillvalue=-1)))

    def _page(self, start: int, stop: int) -> _Arrays:
        return {name: array[start:stop] for name, array in self.arrays.items()}

    def get_state(self) -> State:
        """Pages that never change."""
        spans = itertools.pairwise([0, *self.page_ends])
        return {"pages": [Page(0, functools.partial(self._page, *span)) for span in spans]}

    def set_state(self, state: State) -> None:
        """A damaged page's episodes are left out."""
        pages = [page.read() for page in state["pages"]]
        if not any(page and page["is_used"].any() for page in pages):
            raise StateMismatch("its demonstrations are damaged")
        self._hold(pages)


def _joined(parts: list[_Arrays]) -> _Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
