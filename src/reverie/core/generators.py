"""The process-wide random generators of Python, NumPy and PyTorch, which environments and agents may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

States = dict[str, Any]

# Every copy is constructed from this seed, so that training, evaluation and recording all meet the same task.
CONSTRUCTION_SEED = 0
WATCHED_CALLS = 8


def _torch_generator() -> Any:
    """PyTorch's CPU generator, or None. A worker loads PyTorch only if its environment does."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _read() -> States:
    """NumPy's part is the bit generator itself: handing that over is much quicker than copying its state."""
    states: States = {"python": random.getstate(), "numpy": np.random.mtrand.get_bit_generator()}
    if generator := _torch_generator():
        states["torch"] = generator.get_state()
    return states


def _write(states: States) -> None:
    random.setstate(states["python"])
    np.random.mtrand.set_bit_generator(states["numpy"])
    if "torch" in states:
        _torch_generator().set_state(states["torch"])


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if generator := _torch_generator():
        generator.manual_seed(seed)


def _fingerprint(states: States) -> tuple[Any, ...]:
    numpy = states["numpy"].state["state"]
    torch = states["torch"].numpy().tobytes() if "torch" in states else None
    return states["python"], numpy["pos"], numpy["key"].tobytes(), torch


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators within the block, and then gives the caller's states back."""
    before = _read()
    whole_numpy_state = np.random.get_state(legacy=False)  # with the spare normal draw, which a handover drops
    _seed(seed)
    try:
        yield
    finally:
        _write(before)
        np.random.set_state(whole_numpy_state)


def _as_saved(states: States) -> States:
    version, words, spare = states["python"]
    saved = {"python": [version, np.array(words, np.uint32), spare], "numpy": states["numpy"].state}
    if "torch" in states:
        saved["torch"] = states["torch"].numpy()
    return saved


def _take_saved(states: States, saved: States) -> None:
    version, words, spare = saved["python"]
    states["python"] = (version, tuple(words.tolist()), spare)
    states["numpy"].state = saved["numpy"]
    if "torch" in saved and _torch_generator():
        states["torch"] = sys.modules["torch"].from_numpy(saved["torch"].copy())


def _spare_normal() -> float | None:
    """NumPy's global generator draws normal numbers in pairs, and a handover drops the second."""
    state: Any = np.random.get_state(legacy=False)
    return float(state["gauss"]) if state["has_gauss"] else None


class GeneratorStates:
    """A second state of each global generator, which `swap` exchanges with the one that it has."""

    def __init__(self, seed: int) -> None:
        self._states: States = {"python": random.getstate(), "numpy": np.random.MT19937(0)}
        self._spare: float | None = None
        self.swap()
        _seed(seed)
        self.swap()

    def swap(self) -> None:
        """A second call takes the first back."""
        spare, outer = _spare_normal(), _read()
        _write(self._states)
        if self._spare is not None:
            np.random.set_state(np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": self._spare})  # type: ignore[operator]
        self._states, self._spare = outer, spare

    def get_state(self, *, is_swapped_in: bool) -> States:
        """The second states, as a checkpoint stores them."""
        if is_swapped_in:
            return _as_saved(_read()) | {"spare": _spare_normal()}
        return _as_saved(self._states) | {"spare": self._spare}

    def set_state(self, saved: States) -> None:
        """Takes back what `get_state` gave, while they are not swapped in."""
        _take_saved(self._states, saved)
        self._spare = saved["spare"]


class OwnGenerators:
    """One environment's own states of the global generators, which are swapped in for each of its calls.

    Each episode's seed seeds them, so its draws do not depend on other environments, on workers or on evaluation.
    A swap costs more than a small environment's step, so it is given up for one whose first calls draw nothing.
    """

    def __init__(self) -> None:
        self.are_needed = True
        self._are_drawn_from = False
        self._calls = 0
        self._states: States = {"python": random.getstate(), "numpy": np.random.MT19937(0)}
        self._untouched: tuple[Any, ...] = ()

    @contextlib.contextmanager
    def swapped_in(self, seed: int | None = None) -> Iterator[None]:
        """Within the block the global generators are this environment's, started afresh if `seed` is given."""
        outer = _read()
        _write(self._states)
        if seed is not None:
            self._look_for_draws()
            _seed(seed)
            self._untouched = () if self._are_drawn_from else _fingerprint(_read())
        try:
            yield
        finally:
            self._states = _read()
            _write(outer)
            self._calls += 1
            if self._calls == WATCHED_CALLS:
                self._look_for_draws()
                self.are_needed = self._are_drawn_from

    def _look_for_draws(self) -> None:
        if self._untouched and self.are_needed and not self._are_drawn_from:
            self._are_drawn_from = _fingerprint(self._states) != self._untouched

    def get_state(self) -> States | None:
        """The states as a checkpoint stores them, or None if the environment has not drawn from them."""
        self._look_for_draws()
        if not self._are_drawn_from:
            return None
        return _as_saved(self._states)

    def set_state(self, saved: States | None) -> None:
        """Takes back what `get_state` gave."""
        if not saved:
            return
        _take_saved(self._states, saved)
        self._are_drawn_from = True
        self.are_needed = True
