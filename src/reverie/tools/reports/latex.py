"""A comparison's tables as LaTeX, to `\\input` into a paper that loads booktabs."""

import re

from reverie.tools.reports import tables
from reverie.tools.reports.comparison import Comparison
from reverie.tools.reports.style import Style

# Brackets and stars are braced, as after a row's end they would be read as its options.
_ESCAPES = str.maketrans(
    {
        **{letter: f"\\{letter}" for letter in "&%$#_{}"},
        **{letter: f"{{{letter}}}" for letter in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def as_latex(comparison: Comparison, style: Style, *, apart: bool) -> dict[str, str]:
    """The text of each file, by what its name gains: one for all tables, or one for each. The notes are comments."""
    notes = ["Needs \\usepackage{booktabs}.", *map(tables.printable, tables.notes(comparison))]
    comments = "".join(f"% {line}\n" for line in notes)
    labels = {label: _label(label, style) for label in comparison.labels}
    all_rows = {
        "-environments": tables.score_rows(comparison),
        "-settings": tables.group_rows(comparison),
        "-verdicts": tables.difference_rows(comparison),
    }
    tabulars = {ending: _tabular(rows, labels) for ending, rows in all_rows.items() if len(rows) > 1}
    if apart:
        return {ending: comments + tabular for ending, tabular in tabulars.items()}
    return {"": comments + "\n\\bigskip\n\n".join(tabulars.values())}


def _tabular(rows: tables.Rows, labels: dict[str, str]) -> str:
    head, *body = (" & ".join(labels.get(cell) or _escaped(cell) for cell in row) + r" \\" for row in rows)
    columns = "l" + "r" * (len(rows[0]) - 1)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, "\\bottomrule\n\\end{tabular}\n"]
    )


def _label(label: str, style: Style) -> str:
    pieces = style.pieces(tables.printable(label))
    pieces[::2] = [_escaped(text.replace(r"\$", "$") if style.maths else text) for text in pieces[::2]]
    pieces[1::2] = [re.sub(r"(?<!\\)[%#&]", r"\\\g<0>", formula) for formula in pieces[1::2]]
    return "$".join(pieces)


def _escaped(cell: str) -> str:
    return re.sub("-(?=-)", "-{}", tables.printable(cell).translate(_ESCAPES))  # two hyphens would become a dash
