"""Several programs of the tape, joined so that one call of a kernel repeats them many times."""

import functools
from collections.abc import Callable

import numpy as np

from reverie.compiler.program import Program
from reverie.compiler.tape.kernels.loop import TASK_WORDS, Task, repeat_tasks
from reverie.compiler.tape.program import Tape


def can_loop(program: Program) -> bool:
    """Whether a call needs no Python, and changes nothing but its results."""
    return program.is_pure and isinstance(program.player, Tape) and program.player.span is not None


class Loop:
    """Add its tasks in order, and then `finish`. It keeps the arrays alive; they must be contiguous."""

    def __init__(self) -> None:
        self.answer = np.zeros((), np.int64)  # of the latest `call`
        self._tasks: list[list[int]] = []
        self._held: list[object] = []

    def _address(self, array: np.ndarray) -> int:
        assert array.flags.c_contiguous
        self._held.append(array)
        return int(array.ctypes.data)

    def _add(self, *words: int) -> None:
        self._tasks.append([*words, *[0] * (TASK_WORDS - len(words))])

    def _copy(self, target: np.ndarray, source: np.ndarray, target_moves: bool, source_moves: bool) -> None:
        to, of = (
            array[0, ...] if moves else array for array, moves in ((target, target_moves), (source, source_moves))
        )
        assert (to.shape, to.dtype) == (of.shape, of.dtype)
        size = to.nbytes
        self._add(
            Task.COPY, self._address(target), self._address(source), size, size * target_moves, size * source_moves
        )

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """Between arrays of one shape and dtype."""
        self._copy(target, source, False, False)

    def take_row(self, target: np.ndarray, rows: np.ndarray) -> None:
        """Copies the row that has the repeat's number."""
        self._copy(target, rows, False, True)

    def put_row(self, rows: np.ndarray, source: np.ndarray) -> None:
        """Copies to the row that has the repeat's number."""
        self._copy(rows, source, True, False)

    def play(self, program: Program) -> None:
        """One that `can_loop`, on whatever its slots hold."""
        assert isinstance(program.player, Tape) and program.player.span
        self._held.append(program)
        self._add(Task.PLAY, *program.player.span)

    def require_finite(self, number: np.ndarray) -> None:
        """Ends the loop within this repeat, unless that float32 is."""
        assert number.dtype == np.float32
        self._add(Task.REQUIRE_FINITE, self._address(number))

    def require_unmoved(self, table: np.ndarray) -> None:
        """Likewise, unless each address in the first column holds the word in the second."""
        self._add(Task.REQUIRE_UNMOVED, start := self._address(table), start + table.nbytes)

    def call(self, function: int, argument: int) -> None:
        """A C function of an int64. A negative answer ends the loop at once, and a positive one after this repeat."""
        self._add(Task.CALL, function, argument, self._address(self.answer))

    def clear_rows(self, array: np.ndarray, flags: np.ndarray) -> None:
        """Zeroes each row whose flag is set."""
        assert flags.shape == array.shape[:1] and flags.dtype == bool
        self._add(Task.CLEAR_ROWS, self._address(array), array[0, ...].nbytes, len(array), self._address(flags))

    def finish(self) -> Callable[[int, int], int]:
        """What makes the repeats from one number up to another, and returns the number that it got to."""
        start = self._address(table := np.array(self._tasks, np.int64))
        run = functools.partial(repeat_tasks, start, start + table.nbytes)
        run.loop = self  # type: ignore[attr-defined]  # which holds all that it points at
        return run
