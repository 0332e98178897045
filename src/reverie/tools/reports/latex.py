"""A comparison's tables as LaTeX, to `\\input` into a paper that loads booktabs."""

import re

from reverie.tools.reports import tables
from reverie.tools.reports.comparison import Comparison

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


def as_latex(comparison: Comparison) -> str:
    """A tabular each for the environments, the settings and the verdicts. The notes are comments."""
    comments = ["Needs \\usepackage{booktabs}.", *map(tables.printable, tables.notes(comparison))]
    all_rows = (tables.score_rows(comparison), tables.group_rows(comparison), tables.difference_rows(comparison))
    tabulars = [_tabular(rows) for rows in all_rows if len(rows) > 1]
    return "".join(f"% {line}\n" for line in comments) + "\n\\bigskip\n\n".join(tabulars)


def _tabular(rows: tables.Rows) -> str:
    head, *body = (" & ".join(map(_escaped, row)) + r" \\" for row in rows)
    columns = "l" + "r" * (len(rows[0]) - 1)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, "\\bottomrule\n\\end{tabular}\n"]
    )


def _escaped(cell: str) -> str:
    return re.sub("-(?=-)", "-{}", tables.printable(cell).translate(_ESCAPES))  # two hyphens would become a dash
