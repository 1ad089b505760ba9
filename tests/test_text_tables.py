"""Text tables as people and spreadsheets save them."""

import numpy as np
import pytest
from support import assert_reads, assert_refused, save_text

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
    ("text", "expected"),
    [
        ("1\n2\n", [[1.0], [2]]),
        ("1,2\n", [[1.0, 2]]),
        ("1 - 2i\n3 + 4i\n", [[1 - 2j], [3 + 4j]]),
        ("0,1,2\n3,4,5\n", [[0.0, 1, 2], [3, 4, 5]]),
    ],
)
def test_text_keeps_its_shape(text, expected):
    assert_reads(save_text(text), np.array(expected))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("time,volts\n1,2\n", "line 1, column 1: 'time' is not a number .*header"),
        (",0,1\n0,0.5,1.5\n", "line 1, column 1: .*header"),
        ("0,1,2\n0.5,1.5,2.5\n", "line 1: .*header of column numbers"),
        ("1;2\n3;4,5\n", "line 2, column 2: '4,5' .*decimal commas"),
        ("1,5\t2,5\n", "decimal commas"),
        ("1,5 2,5\n", "decimal commas"),
        ('"1,5","2,5"\n', "decimal commas"),
        ("1,5\n-0,25\n", "line 2: '-0,25' may hold a decimal comma"),
        ("0\n1,375\n", "line 2: .*decimal comma"),
        ("1,2,3\n\n4,5\n", "line 3: the row has length 2, but the one on line 1 has length 3"),
        ("1,2,3\n4,5,\n", "line 2: the row has length 2"),
        ("1,2,3\n4,,6\n", "line 2, column 2: the cell is empty"),
        ("1\t2\t3\n\t5\t6\n", "line 2, column 1: the cell is empty"),
        ("1,2\n,\n3,4\n", "line 2, column 1: the cell is empty"),
        ("1,2\n#N/A,4\n", "line 2, column 1: '#N/A'"),
        ("1,2\n3,4e", "line 2, column 2: '4e' is not a number"),
        ("1,2\n3,NaN\n", r"NaN or Inf, first at index \[1, 1\]"),
        ("1,-Inf\n", "NaN or Inf"),
        ("1 -2i\n3 +4i\n", "line 1: .* one number or two"),
        ("# nothing\n\n", "is empty"),
    ],
)
def test_doubtful_text_is_refused(text, cause):
    assert_refused(save_text(text), cause)
