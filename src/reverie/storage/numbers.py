"""Numbers as people write them, with a decimal point or comma, and with or without thousands separators."""

import itertools
import re

_NUMBER = r"[+\-−–]?(?=[.,]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][+\-−]?\d+)?"
_WITH_POINT = re.compile(_NUMBER.format(mark=".", other=","))
_WITH_COMMA = re.compile(_NUMBER.format(mark=",", other="."))
_AS_PYTHON_WRITES = re.compile(r"[\x21-\x26\x28-\x2b\x2d-\x7e]*")  # ASCII, less what could separate thousands


def with_plain_numbers(rows: list[list[str]], separator: str) -> list[list[str]]:
    """The rows of a table with that `separator`, with each number as Python writes it.

    A number such as 1,475 takes its decimal mark from the others, so -19.3 shows that it is whole. Raises `ValueError`
    if they show both marks, or neither. Between commas, a point is a decimal point unless another number disagrees.
    """
    if separator == "," and _AS_PYTHON_WRITES.fullmatch("".join(map("".join, rows))):
        return rows
    cells = dict.fromkeys(itertools.chain.from_iterable(rows))
    by_point = {cell: _plain(cell, ",") for cell in cells if _WITH_POINT.fullmatch(cell)}
    by_comma = {cell: _plain(cell, ".") for cell in cells if _WITH_COMMA.fullmatch(cell)}
    has_point = bool(by_point.keys() - by_comma.keys())
    has_comma = bool(by_comma.keys() - by_point.keys())
    for cell in by_point if has_point == has_comma else ():
        is_usual = separator == "," and not has_comma and "," not in cell
        if by_point[cell] != by_comma.get(cell, by_point[cell]) and not is_usual:
            whole = re.sub("[.,]", "", cell)
            raise ValueError(f"{cell!r} may have a thousands separator or a decimal mark; write {whole} or {cell}0")
    plain = by_point | by_comma if has_comma else by_comma | by_point
    return [[plain.get(cell, cell) for cell in row] for row in rows]


def _plain(number: str, thousands: str) -> str:
    ungrouped = re.sub(rf"[{thousands}'’\s]", "", number)
    return re.sub("[−–]", "-", ungrouped).replace(",", ".")
