"""Numbers as people write them, with a decimal point or comma, and with or without thousands separators."""

import itertools
import re

_NUMBER = r"[+\-−–]?(?=[.,]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{other}'’\s]\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][+\-−]?\d+)?"
_WITH_POINT = re.compile(_NUMBER.format(mark=".", other=","))
_WITH_COMMA = re.compile(_NUMBER.format(mark=",", other="."))
_AS_PYTHON_WRITES = re.compile(r"[\x21-\x26\x28-\x2b\x2d-\x7e]*")  # ASCII, less what could separate thousands


def with_plain_numbers(rows: list[list[str]], separator: str) -> list[list[str]]:
    """The rows of a table with that `separator`, with each number as Python writes it.

    A table has one decimal mark, so -19.3 shows that 1,475 is whole. Raises `ValueError` if it has both, or if
    nothing shows which it has. Between commas, a point is a decimal point unless another number says otherwise.
    """
    if separator == "," and _AS_PYTHON_WRITES.fullmatch("".join(map("".join, rows))):
        return rows
    cells = dict.fromkeys(itertools.chain.from_iterable(rows))
    by_point = {cell: _plain(cell, ",") for cell in cells if _WITH_POINT.fullmatch(cell)}
    by_comma = {cell: _plain(cell, ".") for cell in cells if _WITH_COMMA.fullmatch(cell)}
    point = next((cell for cell in by_point if cell not in by_comma), None)
    comma = next((cell for cell in by_comma if cell not in by_point), None)
    if point and comma:
        raise ValueError(f"{point!r} and {comma!r} do not have the same decimal mark; write every number with a point")
    unclear = [] if point or comma else [cell for cell in by_point if by_point[cell] != by_comma[cell]]
    if unclear := [cell for cell in unclear if separator != "," or "," in cell]:
        whole = re.sub("[.,]", "", unclear[0])
        raise ValueError(
            f"{unclear[0]!r} may have a thousands separator or a decimal mark; write {whole} or {unclear[0]}0"
        )
    plain = by_comma if comma else by_point
    return [[plain.get(cell, cell) for cell in row] for row in rows]


def _plain(number: str, thousands: str) -> str:
    ungrouped = re.sub(rf"[{thousands}'’\s]", "", number)
    return re.sub("[−–]", "-", ungrouped).replace(",", ".")
