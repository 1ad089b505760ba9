"""Text files and workbooks, split into the cells of a table."""

import csv
import re
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from unfold.errors import InputError, require
from unfold.files.octave import OCTAVE, read_octave
from unfold.files.table import CELL, numbers_of
from unfold.machine.memory import require_memory

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " "}  # for writing; reading goes by the content
_DIGITS = re.compile(r" *[-+(]?\d")
_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")
# A spreadsheet's errors start like comments. In every language they are capitals: #N/A, #NV, #DIV/0!, #¡VALOR!
_ERROR = re.compile(r"\s*(#[\w/¡¿]+[!?]?)(\s*$|[,;\s]+[-+.\d\"#])")


def read_text(path: Path, name: str | None) -> np.ndarray:
    require_memory(8 * path.stat().st_size, f"reading {path}")
    text = path.read_text(encoding="utf-8-sig")
    if OCTAVE.match(text):
        return read_octave(path, name, text)
    lines = [_content(line) for line in text.split("\n")]
    delimiter = _delimiter(path, lines)
    if delimiter == " ":
        lines = [line.replace(" + ", "+").replace(" - ", "-") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {reader.line_num: cells for cells in reader if cells}  # noqa: B035 (it advances)
    table = numbers_of(str(path), rows, name, delimiter)
    for number, line in enumerate(lines if delimiter == " " and np.iscomplexobj(table) else [], 1):
        if split := re.search(r"(?<!\S)\S*[\d.] +[+-][\d.]+([eE][-+]?\d+)?[ijIJ]", line):
            raise InputError(f"{path}, line {number}: {split[0]!r} may be one number or two: put commas between cells")
    return table


def read_workbook(path: Path, name: str | None) -> np.ndarray:
    """`name` is a sheet, the first cell of the numbers, or both as in `Sheet1:B2`."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book:
            sheet.reset_dimensions()  # some programs state them wrongly
        texts = {sheet: map(str, chain.from_iterable(sheet.values)) for sheet in book}
        sheets = {sheet.title: sheet for sheet in book if any(map(_DIGITS.match, texts[sheet]))}
        title, _, first = (name or "").rpartition(":")
        if name in sheets or not CELL.fullmatch(first):
            title, first = name or "", ""
        title = title or (next(iter(sheets)) if len(sheets) == 1 else "")
        require(sheets, f"{path} holds no numbers")
        listed = ", ".join(sheets)
        require(title in sheets, f"{path} has numbers on {listed}: name the one that you mean, as {path}:NAME")
        rows = [["" if value is None else str(value) for value in row] for row in sheets[title].values]
    return numbers_of(f"{path}:{title}", dict(enumerate(rows, 1)), first or None)


def write_text(file: BinaryIO, table: np.ndarray, delimiter: str) -> None:
    """Write 17 digits, which restore any float64. Complex cells are `1+2j`, which NumPy and MATLAB both read."""
    table = table.reshape(-1, 1) if table.ndim < 2 else table
    cell = "%.16e%+.16ej" if np.iscomplexobj(table) else "%.16e"
    np.savetxt(file, table, fmt=delimiter.join([cell] * table.shape[1]))


def _content(line: str) -> str:
    """A line less its trailing delimiters, unless it is a whole row of empty cells. Nothing, for a comment."""
    if line.lstrip().startswith(("#", "%", "```")) and not ((error := _ERROR.match(line)) and error[1].isupper()):
        return ""
    return "nan" if line == '""' else line.rstrip(" \t,;") or line.strip(" ")  # "" is pandas' hole in one column


def _delimiter(path: Path, lines: list[str]) -> str:
    """That of the last line that has one, since a title may hold anything."""
    bare = (re.sub(r'"[^"]*"', "0", line).strip(" ") for line in reversed(lines) if line.strip(" \t,;"))
    line = next((line for line in bare if re.search(r"[;\t, ]", line)), "")
    if ";" in line:
        return ";"
    if "\t" in line and ",\t" not in line:
        return "\t"
    if " " in line and ("," not in line or all(map(_COMMA_NUMBER.fullmatch, line.split()))):
        return " "
    return ";" if _is_one_column(path, lines) else ","


def _is_one_column(path: Path, lines: list[str]) -> bool:
    """Whether lines such as `1,5` hold a decimal comma. They might be pairs of whole numbers."""
    rows = {number: line.strip() for number, line in enumerate(lines, 1) if _DIGITS.match(line)}
    pairs = [number for number, row in rows.items() if "," in row]
    if len(rows) < 2 or not pairs or not all(map(_COMMA_NUMBER.fullmatch, rows.values())):
        return False
    if any(re.search(r"-0,|,0\d", row) for row in rows.values()):
        return True
    has_two_names = min(rows) > 1 and re.fullmatch(r"[^,]*,[^, ][^,]*", lines[min(rows) - 2])
    doubt = f"{rows[pairs[0]]!r} may hold a decimal comma: write a point, or put ';' between two columns"
    require(has_two_names, f"{path}, line {pairs[0]}: {doubt}")
    return False
