"""The numbers in a table of cells, less its title, header and row labels. What could be read in two ways is refused."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, takewhile

import numpy as np

from unfold.errors import InputError, require

Rows = dict[int, list[str]]  # by the number of the line

CELL = re.compile(r"([A-Z])([1-9]\d*)")
# What stands for a number is never a label, even if it is missing, mistyped or has a unit.
_VALUE = re.compile(
    r"[-+−($€£]*(\.?\d[\d.,]*(e[-+]?\d+)?(\s*[^\d\s]{0,3}|.*\d[ij]\)?|[\d\s.,]*)|nan|inf(inity)?)"
    r"|#\S+|n/?a|null|none|true|false|[-?]",
    re.IGNORECASE,
)
_INDEX = re.compile(r"(|index|idx|id|row|no|nr|number|sample|[ijkmn]|unnamed: 0)\.?", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(total|sum|mean|average)s?:?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def numbers_of(source: str, rows: Rows, first: str | None, delimiter: str = "") -> np.ndarray:
    """A 2-D array, complex if any cell has an imaginary part. `first` is the cell at which the numbers start."""
    for cells in rows.values():
        while cells and not cells[-1].strip():
            cells.pop()
    filled = [line for line, cells in rows.items() if cells] or [0]
    rows = {line: cells for line, cells in rows.items() if filled[0] <= line <= filled[-1]}
    require(rows, f"{source} is empty")
    if first is None:
        top, left = _first_cell(source, rows, delimiter)
    else:
        require(CELL.fullmatch(first), f"{source} is one table: leave out ':{first}', or name a first cell such as B2")
        top, left = int(first[1:]), ord(first[0]) - ord("A")
    body = {line: cells[left:] if left else cells for line, cells in rows.items() if line >= top}
    require(any(body.values()), f"{source} has no numbers from {_cell(top, left)} on")
    return _parse(source, body, left, delimiter)


def _first_cell(source: str, rows: Rows, delimiter: str) -> tuple[int, int]:
    """The line, and the column from 0, at which the numbers start."""
    last = rows[max(rows)]
    above = list(takewhile(lambda cells: not _holds_data(cells, last), rows.values()))
    lines, body = list(rows)[len(above) :], list(rows.values())[len(above) :]
    require(body, f"{source} does not end with a row of numbers: line {max(rows)} starts with {last[0][:40]!r}")
    if len(body[0]) == len(last) - 1 and _counts(body[0]) and _counts(_column(body[1:], 0)):
        body[0] = ["", *body[0]]  # between spaces, an empty corner does not show
    headers, names = [cells for cells in above if len(cells) == len(last)], rows.get(lines[0] - 1, [])
    if len(names) == len(last) - 1 > 1 and _counts(_column(body, 0)):  # R leaves out the corner
        headers = [["", *names]]
    if len(names) > len(body[0]) == len(last) > 1 and delimiter != " ":
        raise InputError(f"{source}, line {lines[0] - 1}: the column {names[-1][:40]!r} has no numbers")
    left = next(index for index in range(len(last)) if any(_column(body, index)))  # after an empty margin
    labels = _column(body[1:], left)
    if _is_numbered_header(body[0][left:] or [""], labels):
        headers, lines, body = [*headers, body[0]], lines[1:], body[1:]
        left += _counts(labels)
    while left < len(last) - 1 and _are_labels(_column(body, left), _column(headers, left)):
        require(not _TOTAL.fullmatch(last[left].strip()), f"{source}, line {lines[-1]}: remove the row {last[left]!r}")
        left += 1

    row, below = [cell.strip() for cell in body[0][left:]], (cell for cells in body[1:] for cell in cells[left:])
    column, beside = _column(body, left), (cell for cells in body for cell in cells[left + 1 :])
    skip_row = len(body) > 1 and not headers and _may_be_labels(row, below)
    skip_column = len(row) > 1 and not (headers and any(last[:left])) and _may_be_labels(column, beside)
    if skip_row or skip_column:
        what, count = ("row", row) if skip_row else ("column", column)
        raise InputError(
            f"{source}, line {lines[0]}: the first {what} is {', '.join(count[:3] + ['...'] * (len(count) > 3))}, "
            f"which may be {'a header' if skip_row else 'an index'}: pass "
            f"{source}:{_cell(lines[skip_row], left + skip_column)} to leave it out, "
            f"or {source}:{_cell(lines[0], left)} if it is data"
        )
    return lines[0], left


def _holds_data(cells: list[str], last: list[str]) -> bool:
    """Whether a line is a row like the last, be it a faulty one, rather than a title or a header."""
    values = [_is_value(cell) for cell in cells if cell.strip()]
    labelled = not _is_value(next(filter(None, last))) and all(values[1:])
    if len(last) == 1 and re.fullmatch(r"\D*\d+[^\w\s]\d+", " ".join(cells)):  # such as "ca. 0.5"
        return True
    return any(values) and (values[0] or labelled or len(cells) == len(last))


def _is_numbered_header(cells: list[str], labels: list[str]) -> bool:
    """Whether a row names the columns by numbers. That shows in its corner, beside a count or above `labels`."""
    corner, *names = (cell.strip() for cell in cells)
    if _is_value(corner) or not any(labels):
        return False
    are_words = not any(map(_is_value, labels))
    if _counts(names) and names != ["1"]:
        return not are_words or bool(_INDEX.fullmatch(corner))
    return not corner and (are_words or (len(labels) > 1 and _counts(labels)))


def _are_labels(column: list[str], names: list[str]) -> bool:
    """Words, numbers that the header leaves unnamed, or a count that it calls an index."""
    if not any(map(_is_value, column)):
        return any(column)
    return bool(names) and (not any(names) or (_counts(column) and any(map(_INDEX.fullmatch, filter(None, names)))))


def _may_be_labels(cells: list[str], others: Iterable[str]) -> bool:
    """A count to three. A shorter one must make up for that: by starting at 0, or by standing among decimals."""
    if not _counts(cells):
        return False
    among_decimals = not any(cell.strip(" +-").isdigit() for cell in others)
    return len(cells) + (cells[0] == "0") + among_decimals >= 3


def _counts(cells: list[str]) -> bool:
    return bool(cells) and any(all(cell == str(k) for k, cell in enumerate(cells, start)) for start in (0, 1))


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


def _column(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index].strip() if index < len(cells) else "" for cells in rows]


def _cell(line: int, column: int) -> str:
    return f"{chr(ord('A') + column)}{line}"


def _parse(source: str, body: Rows, left: int, delimiter: str) -> np.ndarray:
    text = "".join(chain.from_iterable(body.values()))
    _require_one_decimal_mark(source, body, {mark for mark in ".," if mark in text}, delimiter)
    if "_" not in text:  # Python would read 1_2 as 12
        with suppress(ValueError):
            return np.array(list(body.values()), float)
    top, rows = min(body), []
    hint = f" (if it is a label, name the numbers' first cell, such as B2, as {source}:CELL)"
    for line, cells in body.items():
        row = [_number(cell) for cell in cells or [""]]
        if None in row:
            index = row.index(None)
            cell = "".join(cells[index : index + 1]).strip()
            cause = f"{cell[:40]!r} is not a number{hint * (line == top)}" if cell else "the cell is empty"
            raise InputError(f"{source}, line {line}, column {left + index + 1}: {cause}")
        if len(row) != len(body[top]):
            lengths = f"the row has length {len(row)}, but the one on line {top} has length {len(body[top])}"
            raise InputError(f"{source}, line {line}: {lengths}")
        rows.append(np.array(row))
    return np.array(rows)


def _number(cell: str) -> float | complex | None:
    text = cell.strip().lower().replace("−", "-").replace(",", ".").replace("_", " ")
    with suppress(ValueError):
        if text.endswith(("i", "j", "j)")) and text[-2:-1] not in "+-":
            text = re.sub(r" *([-+]) *", r"\1", text) if " " in text else text
            return complex(text.replace("+-", "-").replace("i", "j"))
        return float({"true": "1", "false": "0"}.get(text, text))
    return None


def _require_one_decimal_mark(source: str, body: Rows, marks: set[str], delimiter: str) -> None:
    """It is the point or the comma throughout, and never what may separate thousands, as in 1,234 or 1.234;5.678."""
    mark = "." if delimiter == ";" else ","  # the one that does not go with the delimiter
    if mark in marks:
        marked = ((line, cell.strip()) for line, cells in body.items() for cell in cells if mark in cell)
        line, cell = next(marked)
        require(
            len(marks) == 1 and not (_THOUSANDS.fullmatch(cell) and all(_THOUSANDS.fullmatch(c) for _, c in marked)),
            f"{source}, line {line}: {cell[:40]!r} may hold a decimal mark or a thousands separator: "
            "write decimal points throughout, commas between the cells, and no thousands separators",
        )
