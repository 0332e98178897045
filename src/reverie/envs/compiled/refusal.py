"""Says, by its file and line, which of the user's code cannot be compiled, and why."""

import linecache
import re
import traceback
from typing import Any

from reverie.core.errors import InputError

RNG_ADVICE = "rng has random(), uniform(low, high), normal(loc, scale) and integers(low, high), each for one number"
ONLY_STATE_CHANGES = "only numbers and NumPy arrays that the constructor puts on self can be changed"
PLAIN_ADVICE = "train with --no-compiled, which runs it in plain Python, and the agent in slower, eager PyTorch"
_LONGEST_REASON = 240
_ADVICE = {
    r"\brng\b": RNG_ADVICE,
    r"readonly|read-only|setitem\(\w*Tuple|immutable": ONLY_STATE_CHANGES,
    r"attribute '(append|extend|pop|insert|remove|clear|add)' of type \w*Tuple": (
        "a list cannot be state, so use a NumPy array of a fixed size, and a count"
    ),
    r"build_map|DictType": "keep values in attributes, and name those for the info in info_keys",
    r"yield": "put the generator in square brackets, or write a loop",
}


class Refusal(BaseException):
    """It is no `Exception`, so that numba does not catch it and try something else."""

    def __init__(self, reason: str, file: str = "", line: int = 0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.file = file
        self.line = line
        self.names: tuple[str, ...] = ()  # those that the function uses

    @classmethod
    def at(cls, place: Any, reason: str) -> "Refusal":
        """For a place in numba's form of a function."""
        return cls(reason, place.filename, place.line)

    @classmethod
    def of(cls, error: Exception, function: Any) -> "Refusal":
        """From what numba raised while it compiled this function."""
        code = function.__code__
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        # An error within numba itself has no place, but a frame of its traceback was at one of the statements.
        statements: Any = (frame.f_locals.get("inst") for frame, _ in traceback.walk_tb(error.__traceback__))
        place = getattr(error, "loc", None) or next((each.loc for each in statements if hasattr(each, "loc")), None)
        named = re.search(rf'{re.escape(code.co_filename.rpartition("/")[2])}(?:", line | \()(\d+)', text)
        is_here = place is not None and place.filename == code.co_filename and place.line
        line = place.line if place and is_here else int(named[1]) if named else code.co_firstlineno
        return cls(_reason(text) or "numba does not support this", code.co_filename, line)

    def as_error(self, name: str) -> InputError:
        """The error for the user."""
        text = linecache.getline(self.file, self.line).strip()
        where = f" {self.file}, line {self.line}:" if self.line else ""
        shown = f"\n    {text}" if text else ""
        return InputError(
            f"{name} cannot be compiled:{where} {self.reason.rstrip('.')}.{shown}\nChange that. Or {PLAIN_ADVICE}."
        )


def _reason(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in ")]
    reason = lines[0] if lines and not lines[0].startswith("During:") else ""
    if reason.startswith("No implementation of function") and len(lines) > 1:
        reason = f"numba has no {lines[1].removeprefix('>>> ')}"
    if method := re.search(r"'(\w+)'\) for ([^\n]*)\)\nDuring", text) if reason.startswith("- Resolution") else None:
        reason = f"{method[2]} has no {method[1]}() for these arguments"
    elif reason.startswith("- Resolution"):
        reason = "numba has no such method for these arguments"
    reason = re.sub(r"Literal\[(\w+)\]\(([^()]*)\)", r"\2", reason.partition(" Raised from")[0])[:_LONGEST_REASON]
    advice = next((advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)), "")
    return f"{reason.rstrip('.')}; {advice}" if advice else reason
