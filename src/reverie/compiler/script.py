"""Joins programs of the tape with copies and other compiled code, so that one call of a kernel plays many."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from reverie.compiler.program import Program
from reverie.compiler.tape.kernels.script import TASK_WORDS, Task, play_script
from reverie.compiler.tape.program import Tape
from reverie.core.errors import RunError
from reverie.maths.bound import Call


def draws_of(program: Program) -> list[tuple[Callable[[], object], np.ndarray]] | None:
    """Each random draw, with where it lands, if a call needs no other Python. They can be made ahead of the calls."""
    return program.player.draws if isinstance(program.player, Tape) and program.needs_no_python else None


class Tasks:
    """What one line of a script does, in order. It keeps its arrays alive, which must be contiguous."""

    def __init__(self) -> None:
        self._failed = np.zeros((), np.int64)  # the instruction of its latest play that did, or else 0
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
        """Copies the line's row."""
        self._copy(target, rows, False, True)

    def put_row(self, rows: np.ndarray, source: np.ndarray) -> None:
        """Copies to the line's row."""
        self._copy(rows, source, True, False)

    def play(self, program: Program, drawn: Sequence[np.ndarray] = ()) -> None:
        """On whatever its slots hold. For each of `draws_of`, it takes the line's row of what was `drawn` ahead."""
        assert isinstance(program.player, Tape)
        self._held.append(program)
        *earlier, last = program.player.spans
        for span, (_, place), rows in zip(earlier, draws_of(program) or (), drawn, strict=True):
            self._add(Task.PLAY, *span, self._address(self._failed))
            self.take_row(place, rows)
        self._add(Task.PLAY, *last, self._address(self._failed))

    def require_finite(self, number: np.ndarray) -> None:
        """Ends the script within this line, unless that number is."""
        if number.dtype.kind == "f":
            self._add(Task.REQUIRE_FINITE, self._address(number), number.itemsize)

    def failure_in(self, program: Program) -> RunError | None:
        """The error of the one program that they play, if its latest play failed."""
        assert isinstance(program.player, Tape)
        return program.player.failure(int(self._failed)) if self._failed else None

    def require_unmoved(self, table: np.ndarray) -> None:
        """Ends the script within this line, unless each address in the first column holds the word in the second."""
        self._add(Task.REQUIRE_UNMOVED, start := self._address(table), start + table.nbytes)

    def end_unless_zero(self, number: np.ndarray) -> None:
        """Ends the script after this line, unless that float32 is 0."""
        assert number.dtype == np.float32
        self._add(Task.END_UNLESS_ZERO, self._address(number))

    def call(self, call: Call) -> np.ndarray:
        """Returns where its answer is kept. A negative one ends the script at once, a positive one after the line."""
        answer = np.zeros((), np.int64)
        self._held.append(call)
        self._add(Task.CALL, call.function, call.argument, self._address(answer))
        return answer

    def clear_rows(self, array: np.ndarray, flags: np.ndarray) -> None:
        """Zeroes each row whose flag is set."""
        assert flags.shape == array.shape[:1] and flags.dtype == bool
        self._add(Task.CLEAR_ROWS, self._address(array), array[0, ...].nbytes, len(array), self._address(flags))

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """Where they lie. Add no more after this."""
        start = self._address(table := np.array(self._tasks, np.int64))
        return start, start + table.nbytes


class Script:
    """`play(first, last)` does those lines, and returns how far it got."""

    def __init__(self, lines: Sequence[tuple[Tasks, int]]) -> None:
        """Each line is some tasks, and a row of their arrays."""
        self.lines = lines
        self._table = np.array([(*tasks.span, row) for tasks, row in lines], np.int64)
        self.play: Callable[[int, int], int] = functools.partial(play_script, self._table.ctypes.data)
