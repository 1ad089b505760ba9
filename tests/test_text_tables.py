"""Text tables as people and spreadsheets save them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import assert_reads, assert_refused, save_text

from unfold import InputError
from unfold.files import read_array

TABLE = np.array([[1.5, -2, 3e-4], [4, 0, 6]])


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3e-4\n4,0,6",
        "\ufeff1.5,-2,3E-04\r\n4,0,6\r\n",
        "1.5, -2, .0003\r+4, 0, 6\r",
        "1.5\t-2\t3e-4\t\n4\t0\t6\t\n",
        "1.5,\t-2,\t3e-4\n4,\t0,\t6\n",
        "   1.5  -2   3e-4\n   4     0   6  \n",
        "1.5;-2;3e-4;\n4;0;6;\n",
        "1.5, -2, 3e-4;\n4, 0, 6;\n",
        "\n1.5,-2,3e-4,,\n  \n4,0,6,,\n,,,,\n\n",
        '"1.5","-2","3e-4"\n"4","0","6"\n',
        "# first; in volts\n% second\n1.5,-2,3e-4\n4,0,6\n",
    ],
)
def test_real_text(text):
    assert_reads(save_text(text), TABLE)


@pytest.mark.parametrize(
    "text",
    [
        "1+2i,-3i\n4,0.5-1e-3i",
        "1 + 2i, -3i\n4, 0.5 - 1e-3i",
        "1 +2J;-3I\n4;0.5 -1e-3i",
        " (1+2j)  (-0-3j)\n (4+0j)  (5e-1-1e-3j)",
        "1 + 2i   -3i\n4   0.5 - 1e-3i",
        "1+2i\t0+-3i\n4\t0.5-1e-3i",
    ],
)
def test_complex_text(text):
    assert_reads(save_text(text), np.array([[1 + 2j, -3j], [4, 0.5 - 1e-3j]]))


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1.5,-2,3e-4\n4,0,6",
        '"tap\n0","tap, 1",tap 2\nV,V,V\n1.5,-2,3e-4\n4,0,6',
        "Pilots; run 4, day 2\n\nsep=,\na,b,c\n1.5,-2,3e-4\n4,0,6",
        "Pilots,,,\nRate,1000,,\n,,,\n,1.5,-2,3e-4\n,4,0,6",
        "Pilot matrix, run 4\n1.5 -2 3e-4\n4 0 6",
        ",0,1,2\n0,1.5,-2,3e-4\n1,4,0,6",
        ",0,1,2\n17,1.5,-2,3e-4\n5,4,0,6",
        ",400,450,500\n0,1.5,-2,3e-4\n1,4,0,6",
        "   0  1  2\n0  1.5 -2 3e-4\n1  4  0  6",
        "tap,1,2,3\n1,1.5,-2,3e-4\n2,4,0,6",
        "index,a,b,c\n0,1.5,-2,3e-4\n1,4,0,6",
        ",name,a,b,c\n0,x,1.5,-2,3e-4\n1,y,4,0,6",
        "first row,1.5,-2,3e-4\n2026-03-01,4,0,6",
        '"V1" "V2" "V3"\n"1" 1.5 -2 3e-4\n"2" 4 0 6',
        '"";"V1";"V2";"V3"\n"1";1,5;-2;3e-4\n"2";4;0;6',
        "1,5\t−2\t0,0003\n4\t0\t6",
        "1,5 -2 3,0E-04\n4,0 0 6",
        '"1,5",-2,"0,0003"\n4,False,6',
    ],
)
def test_titles_headers_labels_and_decimal_commas(text):
    assert_reads(save_text(text), TABLE)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 2), (5, 1), (5, 2), (5, 4)])
@pytest.mark.parametrize("scale", [1, 0.37, 0.37 + 1j], ids=["whole", "real", "complex"])
@pytest.mark.parametrize("form", [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}, {"quoting": 1}], ids=str)
def test_what_pandas_writes_reads_back_exactly(shape, scale, form):
    table = pd.DataFrame(np.random.default_rng(0).integers(2, 99, shape) * scale)
    for frame in (table, table.add_prefix("tap "), table.add_prefix("row ", axis=0), table[::-1]):
        frame.to_csv("a.csv", **form)
        assert_reads("a.csv", frame.to_numpy() * 1.0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2\n3\n", [[1.0], [2], [3]]),
        ("0,1,2\n", [[0.0, 1, 2]]),
        ("1 2\n3 4\n", [[1.0, 2], [3, 4]]),
        ("0\n0.5\n0\n", [[0], [0.5], [0]]),
        ("1 - 2i\n3 + 4i\n", [[1 - 2j], [3 + 4j]]),
        ("0.0,1,2\n3,4,5\n", [[0.0, 1, 2], [3, 4, 5]]),
        ("a,b,c\n0,1,2\n3,4,5\n", [[0.0, 1, 2], [3, 4, 5]]),
        ("volts\n1,5\n7\n2,05\n", [[1.5], [7], [2.05]]),
        ("a,b\n7,5\n2,25\n", [[7.0, 5], [2, 25]]),
    ],
)
def test_text_keeps_its_shape(text, expected):
    assert_reads(save_text(text), np.array(expected))


@pytest.mark.parametrize(
    ("text", "labels", "data"),
    [
        ("0,7,8\n1,5,4\n2,3,9", np.s_[:, 1:], "A1"),
        ("1;7,5\n2;5,5\n3;3,5", np.s_[:, 1:], "A1"),
        ("t,a\n1,7.5\n2,5.5\n3,3.5", np.s_[:, 1:], "A2"),
        ("0,1,2\n1,-1,1\n-1,1,1", np.s_[1:], "A1"),
        ("Run 4\n\n1 2 3\n7 8 9", np.s_[1:], "A3"),
        ("0,1\n7,-8\n5,4", np.s_[1:], "A1"),
        ("0\n0.5\n1.5", np.s_[1:], "A1"),
    ],
)
def test_a_count_is_refused_with_both_ways_to_settle_it(text, labels, data):
    with pytest.raises(InputError, match="may be a header|may be an index") as error:
        read_array(save_text(text))
    without, whole = re.findall(r"a\.csv:\w+", str(error.value))
    assert whole == f"a.csv:{data}" and read_array(whole)[0, 0] in (0, 1)
    assert_reads(without, read_array(whole)[labels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5\n2,25\n", "line 1: '1,5' may hold a decimal comma"),
        ("volts\n0\n1,375\n", "line 3: .*decimal comma"),
        ("1,234\t2,500\n", "'1,234' may hold .* thousands separator"),
        ("1.234;12\n7;5.678\n", "'1.234' may hold .* thousands separator"),
        ("0,5;1.234,5\n", "'1.234,5' may hold .* thousands separator"),
        ("7,2,3\n\n4,5\n", "line 3: the row has length 2, but the one on line 1 has length 3"),
        ("7,2,3\n4,5,\n", "line 2: the row has length 2"),
        ("a,7,2\nb,4,5,6\n", "line 2: the row has length 3"),
        ("7,2,3\n4,,6\n", "line 2, column 2: the cell is empty"),
        ("7\t2\t3\n\t5\t6\n", "line 2, column 1: the cell is empty"),
        (",0.5,1.5\n2.5,3,4\n", "line 1, column 1: the cell is empty"),
        ("7.5,2\n,\n3,4\n", "line 2, column 1: the cell is empty"),
        ("a,b,c\n7.5,2,\n3,4,\n", "line 1: the column 'c' has no numbers"),
        ('y\n""\n0.5\n', "NaN"),
        ("1,2\n#N/A,4\n", "line 2, column 1: '#N/A'"),
        ("7;2\n#NV;4\n5;6\n", "line 2, column 1: '#NV'"),
        ("#NV;#NV\n5;6\n", "line 1, column 1: '#NV'"),
        ("0,5\n#Н/Д\n1,05\n", "line 2, column 1: '#Н/Д'"),
        ("NA,NA\n7,2.5\n", "line 1, column 1: 'NA'"),
        ("O.5,1.5\n7,2.5\n", "line 1, column 1: 'O.5'"),
        ("ca. 0.5\n7.5\n", "line 1, column 1: 'ca.'"),
        ("50%,1.5\n20%,2.5\n", "line 1, column 1: '50%'"),
        ("7,(2.5)\n", r"'\(2.5\)' is not a number"),
        ("7,1_2\n", "'1_2' is not a number"),
        ("x,7,2\ny,3,4\nTotal,10,6\n", "line 3: remove the row 'Total'"),
        ("7,2.5\n3,4e", "line 2, column 2: '4e' is not a number"),
        ("1,2\n3,NaN\n", r"NaN or Inf, first at index \[1, 1\]"),
        ("1,-Inf\n", "NaN or Inf"),
        ("1 -2i\n3 +4i\n", "line 1: .* one number or two"),
        ("a,b\n", "does not end with a row of numbers"),
        ("# nothing\n\n", "is empty"),
    ],
)
def test_doubtful_text_is_refused(text, cause):
    assert_refused(save_text(text), cause)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(encoding):
    Path("a.csv").write_text("µV\n0.5\n", encoding)
    assert_refused("a.csv", "not UTF-8 text.* UTF-16 or Windows-1252")


def test_workbooks():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame(["Measured in the lab"]).to_excel(book, sheet_name="Notes", header=False, index=False)
        pd.DataFrame(TABLE).to_excel(book, sheet_name="A", startrow=2, startcol=1)
    assert_reads("a.xlsx", TABLE)
    assert_reads("a.xlsx:D4", TABLE[:, 1:])
    with pd.ExcelWriter("a.xlsx", mode="a") as book:
        pd.DataFrame(TABLE.T).to_excel(book, sheet_name="run 2", header=False)
    assert_refused("a.xlsx", "has numbers on A, run 2: name the one")
    assert_reads("a.xlsx:A", TABLE)
    assert_refused("a.xlsx:run 2", "pass a.xlsx:run 2:B1")
    assert_reads("a.xlsx:run 2:B1", TABLE.T)
