"""Users' arrays, in and out. Each format's library is imported where it is used, so that commands start quickly."""

from unfold.files.reading import read_array, split_spec
from unfold.files.writing import check_output, write_arrays

__all__ = ["check_output", "read_array", "split_spec", "write_arrays"]
