"""Tables of real or complex numbers as text. Whatever could be read in two ways is refused, with its line."""

import re
from pathlib import Path
from typing import BinaryIO

import numpy as np

from unfold.errors import InputError, require

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " "}  # for writing; reading goes by the content
_NO_DATA = re.compile(r"\s*($|%|#(?![A-Z/0]+[!?]|N/A))")  # blank or a comment, but not a spreadsheet's #DIV/0! or #N/A


def read_table(path: Path) -> np.ndarray:
    """The table as a 2-D float64 array, or complex128 if any cell is written with an imaginary part."""
    lines = _data_lines(path.read_text(encoding="utf-8-sig"))
    require(lines, f"{path} is empty")
    text = "\n".join(lines.values())
    delimiter = _delimiter(text)
    is_complex = any(unit in text for unit in "ijIJ")
    dtype = complex if is_complex else float
    rows = (_python_complex(text, delimiter) if is_complex else text).split("\n")
    try:
        table = _parse(rows, delimiter, dtype)
    except ValueError as error:
        raise InputError(f"{path}, {_first_fault(lines, delimiter) or error}") from error
    if doubt := _ambiguity(rows, delimiter, is_complex):
        row, cause = doubt
        raise InputError(f"{path}, line {list(lines)[row]}: {cause}")
    return table


def write_table(file: BinaryIO, table: np.ndarray, delimiter: str) -> None:
    """Write 17 digits, which restore any float64. Complex cells are `1+2j`, which NumPy and MATLAB both read."""
    table = table.reshape(-1, 1) if table.ndim < 2 else table
    cell = "%.16e%+.16ej" if np.iscomplexobj(table) else "%.16e"
    np.savetxt(file, table, fmt=delimiter.join([cell] * table.shape[1]))


def _data_lines(text: str) -> dict[int, str]:
    """Lines by number, less comments, blank lines and trailing delimiters.

    A line of delimiters alone is a spreadsheet's margin at either end of the table, but a row of holes inside it.
    """
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if not _NO_DATA.match(line)}
    trimmed = {number: line.rstrip(" \t,;") for number, line in lines.items()}
    filled = [number for number, line in trimmed.items() if line] or [0]
    return {number: trimmed[number] or line for number, line in lines.items() if filled[0] <= number <= filled[-1]}


def _delimiter(text: str) -> str | None:
    """None stands for runs of spaces. Beside semicolons or tabs a comma is no delimiter, unless the tab pads it."""
    if ";" in text:
        return ";"
    if "\t" in text and ",\t" not in text:
        return "\t"
    return "," if "," in text else None


def _python_complex(text: str, delimiter: str | None) -> str:
    """Respell `1 + 2i` as `1+2j`. Where spaces separate the cells, the sign in `1 -2i` stays with its own cell."""
    if delimiter:
        text = re.sub(r" +(?=[+-])", "", text)
    for sign in "+-":
        text = text.replace(f" {sign} ", sign).replace(f"{sign} ", sign)
    return re.sub(r"[iIJ](?<=[\d.].)", "j", text)


def _parse(rows: list[str], delimiter: str | None, dtype: type) -> np.ndarray:
    return np.loadtxt(rows, dtype=dtype, delimiter=delimiter, quotechar='"', comments=None, ndmin=2)


def _is_numeric(text: str, delimiter: str | None) -> bool:
    try:
        _parse([_python_complex(text, delimiter)], delimiter, complex)
    except ValueError:
        return False
    return True


def _first_fault(lines: dict[int, str], delimiter: str | None) -> str | None:
    """Say where and why a table failed to parse."""
    first, width = min(lines), None
    for number, line in lines.items():
        try:
            count = _parse([_python_complex(line, delimiter)], delimiter, complex).size
        except ValueError:
            return f"line {number}, {_bad_cell(line, delimiter, is_first=number == first)}"
        width = width or count
        if count != width:
            hint = " (decimal commas?)" if delimiter == "," and {count, width} == {1, 2} else ""
            return f"line {number}: the row has length {count}, but the one on line {first} has length {width}{hint}"
    return None


def _bad_cell(line: str, delimiter: str | None, is_first: bool) -> str:
    cells = [cell.strip() for cell in _parse([line], delimiter, object)[0]]
    bad = (column for column, cell in enumerate(cells) if not (cell and _is_numeric(cell, ";")))
    column = next(bad, 0)
    cell = cells[column]
    cause = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
    if re.fullmatch(r"[-+]?[\d.]+,\d\S*", cell) or re.match(r"\s*[-+]?\d+,\d\S* +[-+]?\d+,\d", line):
        cause += ": write decimal points, not decimal commas, and no thousands separators"
    elif is_first:
        cause += " (if this is a header or a row label, remove it)"
    return f"column {column + 1}: {cause}"


def _ambiguity(rows: list[str], delimiter: str | None, is_complex: bool) -> tuple[int, str] | None:
    """Find a row that parses, but probably not as its author meant, and say why."""
    names = rows[0].split(delimiter)
    if len(names) > 2 and names == [str(k) for k in range(len(names))] and any("." in row for row in rows):
        return 0, "0, 1, 2, ... looks like a header of column numbers: remove it, or write 0.0 if it is data"
    if all(re.fullmatch(r" *[-+]?\d+,\d+([eE][-+]?\d+)?", row) for row in rows):
        for index, row in enumerate(rows):
            if re.search(r"-0,|,0\d|,\d{3}", row):
                return index, f"{row!r} may hold a decimal comma: write a point, or put ';' between two columns"
    if is_complex and delimiter is None:
        for index, row in enumerate(rows):
            if split := re.search(r"(?<!\S)\S*[\d.] +[+-][\d.]+([eE][-+]?\d+)?j", row):
                return index, f"{split[0]!r} may be one number or two: put commas between the columns"
    return None
