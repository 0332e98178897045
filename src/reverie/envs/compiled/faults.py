"""Puts a fault of the compiled loop into words, and lets the watchdog see into that loop."""

import ctypes
import pickle
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reverie.core.errors import Halt
from reverie.core.masks import MASK, BadMask
from reverie.core.observations import BadObservation, ObservationLayout
from reverie.envs.checked import Misbehaviour, as_flag, as_reward, raised_in
from reverie.envs.compiled import exchange, loop, memory
from reverie.envs.compiled.exchange import METHODS, Exchange, raw_observation
from reverie.envs.compiled.native import Native
from reverie.envs.watchdog import Stall

_PACKAGE = str(Path(__file__).parents[2])


class _Raised(ctypes.Structure):
    """The start of numba's record of an exception."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_int32))


class Inside:
    """Where the loop is, for the watchdog's thread."""

    def __init__(self, native: Native, env: Any) -> None:
        self.stall: Stall | None = None
        self._block = native.block
        self._env = env

    def position(self) -> tuple[int | None, int, str]:
        """The row that it is at, or None between steps; a count of its calls; and the method."""
        row, method, calls = self._block[: loop.CALLS + 1].tolist()
        return None if row < 0 else row, calls, METHODS[method]

    def stack(self) -> str:
        """Machine code has no frames to show."""
        name = self.position()[2].removesuffix("()")
        code = getattr(getattr(self._env, name, None), "__code__", None)
        where = f'{name}() of "{code.co_filename}"' if code else name
        return f"  Somewhere in {where}, or in what that calls. Compiled code can name the loop only once it is ended."

    def interrupt(self, stall: Stall) -> None:
        """Has the next turn of any of the environment's loops raise."""
        self.stall = stall
        memory.interruption.value = 1

    def take_stall(self) -> Stall | None:
        """Why it was interrupted, if it was. Loops then run again."""
        stall, self.stall = self.stall, None
        if stall:
            memory.interruption.value = 0
        return stall


def raised_natively(native: Native) -> tuple[type, str, str]:
    """The class of the exception that compiled code has raised, its message, and its place if numba knows that."""
    if not native.block[loop.EXCEPTION]:
        return RuntimeError, "", ""
    record = _Raised.from_address(int(native.block[loop.EXCEPTION]))
    kind, arguments, place = pickle.loads(ctypes.string_at(record.data, record.size))  # a constant of that code
    message = arguments[0] if arguments and isinstance(arguments[0], str) else ""
    is_users = place and not (place[1].startswith(_PACKAGE) or "numba" in Path(place[1]).parts)
    return kind or RuntimeError, message, f" at {place[1]}, line {place[2]}" if is_users else ""


def about_exception(native: Native, again: Callable[[], object]) -> Misbehaviour:
    """`again` makes the same call in plain Python, whose exception has the whole message and the line."""
    method = METHODS[native.block[loop.METHOD]]
    kind, message, place = raised_natively(native)
    on_zero: Any = "raise" if kind is ZeroDivisionError else "ignore"
    error: BaseException | None = None
    try:
        # NumPy's numbers divide by zero with only a warning.
        with np.errstate(all="ignore", divide=on_zero, invalid=on_zero):
            again()
    except Misbehaviour as plain:
        error = plain.__cause__
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [each for each in frames if not each.filename.startswith(_PACKAGE)]
    own = [each for each in own if {"numpy", "gymnasium"}.isdisjoint(Path(each.filename).parts)]
    if own:
        within = "" if method.startswith(own[-1].name) else f", in {own[-1].name}()"
        place = f" at {own[-1].filename}, line {own[-1].lineno}{within}"
    if error is None or isinstance(error, FloatingPointError):
        note = ". NumPy would go on with infinity or NaN here, but compiled code does not" * (error is not None)
        fault = Misbehaviour(f"{method} raised {kind.__name__}{f': {message}' * bool(message)}{place}{note}")
    else:
        fault = raised_in(method, error)
        fault.args = (f"{str(fault).rstrip('.')}{place}",)
        fault.__cause__ = error
    fault.is_halt = fault.is_halt or issubclass(kind, Halt)
    return fault


def about_values(status: int, native: Native, shared: Exchange, layout: ObservationLayout) -> Misbehaviour:
    """Has the checks of plain environments look at what the method gave."""
    numbers = native.buffer.view(np.float64)
    method = METHODS[native.block[loop.METHOD]]
    observation = raw_observation(native.buffer, layout.space, shared.observation)
    try:
        if status == loop.BAD_RESULT:
            as_reward(numbers[exchange.REWARD])
            as_flag("terminated", numbers[exchange.TERMINATED])
        elif status == loop.BAD_OBSERVATION:
            layout.write_any(observation, layout.zeros())
        elif status == loop.BAD_MASK and layout.mask:
            size = int(native.buffer.view(np.int64)[exchange.MASK_SIZE])
            given = numbers[shared.mask_at // numbers.itemsize :][:size] if size == shared.mask_size else np.ones(size)
            layout.mask.read(given if shared.asks_for_mask else observation[MASK])
    except (Misbehaviour, BadObservation, BadMask) as error:
        return Misbehaviour(f"after {method}, {error}")
    values = zip(native.info, numbers[shared.reported_at // numbers.itemsize :], strict=False)
    key = next((key for key, value in values if not np.isfinite(value)), "")
    return Misbehaviour(f"after advance(), the agent needs a finite number in info['{key}'], but this has none")
