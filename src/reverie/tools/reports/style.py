"""How a report is drawn and typeset. None of it changes a score."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from reverie.config.fields import Field, Rule, coerce
from reverie.core.errors import InputError, import_extra

_SMOOTH = Field("smooth", float, 0.0, Rule("", low=0, high=0.5))
_INCHES = Field("figure_size", float, 0.0, Rule("", low=1, high=50))
_DOLLAR = re.compile(r"(?<!\\)\$")


@dataclass(frozen=True)
class Style:
    """The user's choices, checked."""

    maths: bool = False  # in a label, between dollar signs
    size: tuple[float, float] | None = None  # of a figure's file, in inches
    smooth: float = 0.0  # the share of a curve that each of its points averages

    @classmethod
    def of(cls, maths: Any, figure_size: Any, smooth: Any) -> "Style":
        """From the arguments of `report`."""
        size = None
        if figure_size is not None:
            sides = re.split("[xX×]", figure_size) if isinstance(figure_size, str) else figure_size
            if not isinstance(sides, Sequence) or len(sides) != 2:
                raise InputError(f"figure_size is a width and a height in inches, as in 3.5x2.5, got {figure_size!r}.")
            size = (coerce(_INCHES, sides[0]), coerce(_INCHES, sides[1]))
        return cls(coerce(Field("maths", bool, False, Rule("")), maths), size, coerce(_SMOOTH, smooth))

    def pieces(self, label: str) -> list[str]:
        """A label's text and its formulas in turn, starting with text. Dollar signs that make no pairs are text."""
        pieces = _DOLLAR.split(label)
        return pieces if self.maths and len(pieces) % 2 else [label]

    def require_sound(self, labels: Iterable[str]) -> None:
        """Refuses a formula that Matplotlib cannot draw, which also keeps other commands out of LaTeX."""
        for label, formula in [(text, each) for text in labels for each in self.pieces(text)[1::2]]:
            parser = import_extra("matplotlib.mathtext", "report", "Maths in labels").MathTextParser("path")
            try:
                parser.parse(f"${formula}$")
            except (ValueError, RecursionError) as error:
                why = str(error).strip().splitlines()[-1]
                raise InputError(
                    f"The maths in the label '{label}' cannot be drawn ({why}). Correct it, or leave out maths."
                ) from error
