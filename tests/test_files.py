"""Reading binary files, and writing all kinds."""

import os
import struct
import zipfile
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from support import assert_reads, assert_refused, save_text

from unfold.errors import InputError
from unfold.files import check_output, split_spec, write_arrays, writing

REAL, IMAG = np.random.default_rng(0).standard_normal((2, 4, 3))
COMPLEX = REAL + 1j * IMAG


def save_v73(path, **arrays):
    hdf5storage.savemat(path, arrays, store_python_metadata=False)


SAVERS = {
    "npy": ("a.npy", lambda a: np.save("a.npy", a)),
    "npz": ("a.npz", lambda a: np.savez_compressed("a.npz", A=a, note="text")),
    "v5": ("a.mat", lambda a: scipy.io.savemat("a.mat", {"A": a, "note": "text"}, do_compression=True)),
    "v7.3": ("a.mat", lambda a: save_v73("a.mat", A=a, note="text")),
}


def save(form, array):
    path, saver = SAVERS[form]
    saver(array)
    return path


def save_sparse(form, matrix):
    if form == "npz":
        scipy.sparse.save_npz("a.npz", matrix)
        return "a.npz"
    if form == "v5":
        return save(form, matrix)
    save_v73("a.mat", note="text")
    with h5py.File("a.mat", "a") as file:
        group = file.create_group("A")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(matrix.shape[0]))
        group["jc"] = matrix.indptr.astype("u8")
        if matrix.nnz:
            group["ir"] = matrix.indices.astype("u8")
            group["data"] = matrix.data.view([("real", "f8"), ("imag", "f8")] if matrix.dtype == complex else "f8")
    return "a.mat"


@pytest.mark.parametrize(
    ("spec", "path", "name"),
    [
        ("data.npz:y", "data.npz", "y"),
        ("data.MAT:", "data.MAT", None),
        ("data.npz:layer/w:0", "data.npz", "layer/w:0"),
        ("mes données/a=1,b 12:30.npy", "mes données/a=1,b 12:30.npy", None),
        ("v1.2:final.csv", "v1.2:final.csv", None),
        (r"C:\runs\A.mat", r"C:\runs\A.mat", None),
        (r"C:\runs\A.mat:A", r"C:\runs\A.mat", "A"),
        ("book.xlsx:v1.2:B2", "book.xlsx", "v1.2:B2"),
        ("~/A.mat:A", Path.home() / "A.mat", "A"),
        ("~draft.csv", "~draft.csv", None),
    ],
)
def test_split_spec(spec, path, name):
    assert split_spec(spec) == (Path(path), name)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no colons in file names")
def test_an_existing_file_wins_over_a_variable_name():
    assert_reads(save_text("7", "a.mat:é copy.CSV"), np.array([[7.0]]))


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (REAL, "f8"),
        (np.asfortranarray(REAL), "f8"),
        (REAL.astype(">f8"), "f8"),
        (REAL.astype("f4"), "f4"),
        (COMPLEX, "c16"),
        (COMPLEX.astype("c8"), "c8"),
        ((10 * REAL).astype("i2"), "f8"),
        (REAL > 0, "f8"),
        (REAL[:, :1], "f8"),
        (REAL[:1], "f8"),
        (REAL[:1, :1], "f8"),
        (COMPLEX.reshape(2, 1, 6), "c16"),
    ],
)
def test_binary_formats_keep_values_shape_and_precision(form, stored, dtype):
    assert_reads(save(form, stored), stored.astype(dtype))


@pytest.mark.parametrize("stored", [REAL[0].astype("f2"), np.array(2, "f2")])
def test_half_precision_vectors_and_scalars(stored):
    assert_reads(save("npy", stored), stored.astype("f4"))


@pytest.mark.parametrize("part", ["i8", "i4", ">f8"])
def test_integer_and_big_endian_complex_in_v73(part):
    with h5py.File(save("v7.3", np.zeros((1, 2))), "a") as file:
        file["z"] = np.array([[(1, 2)], [(3, -4)]], [("real", part), ("imag", part)])
        file["z"].attrs["MATLAB_class"] = np.bytes_(np.dtype(part).name.replace("float64", "double"))
    assert_reads("a.mat:z", np.array([[1 + 2j, 3 - 4j]]))


def test_a_matlab_string_does_not_hide_the_arrays():
    def element(kind, payload):
        return struct.pack("II", kind, len(payload)) + payload + bytes(-len(payload) % 8)

    opaque = element(6, struct.pack("II", 17, 0)) + b"".join(element(1, word) for word in (b"s", b"MCOS", b"string"))
    path = Path(save("v5", REAL))
    path.write_bytes(path.read_bytes() + element(14, opaque))
    assert_reads(path, REAL)


@pytest.mark.parametrize("form", ["npz", "v5", "v7.3"])
@pytest.mark.parametrize("dense", [np.triu(REAL), np.triu(COMPLEX), np.zeros((4, 3))])
def test_sparse_becomes_dense(form, dense):
    assert_reads(save_sparse(form, scipy.sparse.csc_array(dense)), dense)


@pytest.mark.parametrize("form", ["npz", "v5", "v7.3"])
def test_huge_sparse_is_refused(form):
    assert_refused(save_sparse(form, scipy.sparse.csc_array((2 * 10**9, 10**4))), "needs .* GB")


def test_sparse_with_indices_out_of_range_is_refused():
    np.savez("a.npz", format="csr", shape=[1, 2], data=[1.0], indices=[10**6], indptr=[0, 1])
    assert_refused("a.npz", "damaged")


def test_huge_compressed_arrays_are_refused_from_their_headers():
    shape = (10**7, 10**7)
    with zipfile.ZipFile("a.npz", "w") as archive, archive.open("A.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": shape})
    assert_refused("a.npz", "needs .* GB")
    with h5py.File(save("v7.3", REAL), "a") as file:
        file.create_dataset("B", shape, "f8", compression="gzip").attrs["MATLAB_class"] = np.bytes_("double")
    assert_refused("a.mat:B", "needs .* GB")


@pytest.mark.parametrize(
    ("path", "saver"),
    [("a.npz", np.savez), ("a.mat", save_v73), ("a.mat", lambda path, **arrays: scipy.io.savemat(path, arrays))],
)
def test_choosing_a_variable(path, saver):
    saver(path, A=REAL, settings={"m": 4.0}, y=IMAG)
    assert_reads(f"{path}:y", IMAG)
    assert_refused(path, rf"holds A \(4x3\), settings.+, y \(4x3\): name the one that you mean, as {path}:NAME$")
    assert_refused(f"{path}:x", "no numeric array named 'x': it holds A ")
    assert_refused(f"{path}:settings", r"holds (settings.m \(1x1\)|settings \(pickled objects\))")


@pytest.mark.parametrize("saver", [save_v73, lambda path, **arrays: scipy.io.savemat(path, arrays)])
def test_fields_of_structs(saver):
    saver("a.mat", data={"A": COMPLEX, "run": {"y": REAL[:, :1]}, "note": "text"})
    assert_reads("a.mat:data.A", COMPLEX)
    assert_reads("a.mat:data.run.y", REAL[:, :1])
    assert_refused("a.mat:data", r"data.A \(4x3\)")
    saver("b.mat", A=REAL, settings={"m": 4.0})
    assert_reads("b.mat", REAL)


def test_hdf5_keeps_the_axes_as_their_writer_sees_them():
    with h5py.File("a.h5", "w") as file:
        file["run/A"], file["note"] = COMPLEX, "text"
    assert_reads("a.h5", COMPLEX)
    assert_reads("a.h5:/run/A", COMPLEX)
    assert_reads(Path(save("v7.3", REAL)).rename("matlab.hdf5"), REAL)
    with h5py.File("octave.h5", "w") as file:
        file["A/type"], file["A/value"] = np.bytes_("matrix"), REAL.T
        file["A"].attrs["OCTAVE_NEW_FORMAT"] = 1
    assert_reads("octave.h5:A", REAL)


def test_tensors_however_they_are_stored():
    A = torch.tensor(COMPLEX)
    torch.save(torch.nn.Parameter(A).conj().T, "a.pt")
    assert_reads("a.pt", COMPLEX.conj().T)
    torch.save({"A": A.real.to_sparse(), "pair": (torch.ones(2, dtype=torch.bfloat16), 3)}, "b.pth")
    assert_reads("b.pth:A", REAL)
    assert_reads("b.pth:pair.0", np.ones(2, "f4"))
    assert_refused("b.pth", r"A \(4x3\), pair.0 \(2\), pair.1 \(int\)")
    torch.save(torch.nn.Linear(2, 2), "module.pt")
    assert_refused("module.pt", "pickled objects")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("matrix\n# rows: 2\n# columns: 3\n 0 1 2\n 1 5 6", [[0.0, 1, 2], [1, 5, 6]]),
        ("complex matrix\n# rows: 1\n# columns: 2\n (1,2) (0,-3.5)", [[1 + 2j, -3.5j]]),
        ("float scalar\n2.5", np.float32([[2.5]])),
        ("int32 matrix\n# ndims: 2\n 2 2\n  1\n  2\n  3\n  4", [[1.0, 3], [2, 4]]),
        ("sparse matrix\n# nnz: 2\n# rows: 2\n# columns: 3\n2 1 7\n1 3 8", [[0.0, 0, 8], [7, 0, 0]]),
        ("sparse complex matrix\n# nnz: 1\n# rows: 1\n# columns: 2\n1 2 (3,4)", [[0, 3 + 4j]]),
        ("diagonal matrix\n# rows: 2\n# columns: 3\n4\n5", [[4.0, 0, 0], [0, 5, 0]]),
    ],
)
def test_octaves_text(text, expected):
    A, y = f"# name: A\n# type: {text}\n\n\n", "# name: y\n# type: scalar\n9\n\n\n"
    assert_reads(save_text(f"# Created by Octave\n{A}", "a.txt"), np.array(expected))
    cell = "# name: c\n# type: cell\n# rows: 1\n# columns: 1\n" + y.replace(": y", ": <cell-element>")
    struct = "# name: data\n# type: scalar struct\n# ndims: 2\n 1 1\n# length: 2\n" + cell + A
    assert_reads(save_text(struct + y, "b.mat") + ":data.A", np.array(expected))
    assert_refused(save_text(A + y + cell, "c.dat"), r"y \(1x1\), c \(cell\): name the one")


def test_matlabs_ascii():
    np.savetxt("a.mat", REAL, "%25.16e")
    assert_reads("a.mat", REAL)


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (np.array([[1, np.nan]]), r"NaN or Inf, first at index \[0, 1\]"),
        (np.array([[complex(0, np.inf)]]), "NaN or Inf"),
        (np.zeros((0, 3)), "is empty"),
        (np.array([1.0, "a"], object), "pickled objects|cell"),
        ("words", "not numbers|no numeric array"),
    ],
)
def test_unusable_values_are_refused(form, stored, cause):
    assert_refused(save(form, stored), cause)


@pytest.mark.parametrize("form", SAVERS)
@pytest.mark.parametrize("kept", [0.05, 0.5])
def test_cut_off_files_are_refused(form, kept):
    path = Path(save(form, COMPLEX))
    os.truncate(path, int(kept * path.stat().st_size))
    assert_refused(path, "cut off")


@pytest.mark.parametrize(
    ("form", "suffix"), [("npy", ".npz"), ("npy", ".mat"), ("npz", ".npy"), ("v5", ".npy"), ("npy", ".csv")]
)
def test_mislabelled_files_are_refused(form, suffix):
    assert_refused(Path(save(form, REAL)).rename("b" + suffix), f"not a {suffix} file|not UTF-8 text")


def test_bad_paths_are_refused():
    Path("folder.npy").mkdir()
    assert_refused("missing.mat:A", "does not exist")
    assert_refused("folder.npy", "is a folder")
    assert_refused(save_text("1", "a.xls"), "unsupported suffix")
    assert_refused(save_text("", "a.mat"), "is empty")
    assert_refused(save("npy", REAL) + ":A", "leave out ':A'")


@pytest.mark.parametrize("suffix", writing.SUFFIXES)
@pytest.mark.parametrize(
    "array", [REAL, COMPLEX, COMPLEX.T, COMPLEX[:1], np.array([[1.0, 500]]), np.eye(3) + [-1, 1, 2]]
)
def test_round_trip_is_exact(suffix, array):
    write_arrays(Path("x" + suffix), {"x": array})
    assert_reads("x" + suffix, array)


def test_written_files_open_elsewhere():
    x = COMPLEX[:, 0].astype("c8")
    for name in ("x.NPY", "x.npz", "x.mat", "x.csv", "x.tsv"):
        write_arrays(Path(name), {"x": x, "x_var": REAL, "ok": np.array(True)})
    np.testing.assert_array_equal(np.load("x.NPY"), x, strict=True)
    np.testing.assert_array_equal(np.loadtxt("x.csv", complex, ndmin=2), x[:, None])
    np.testing.assert_array_equal(scipy.io.loadmat("x.mat")["x"], x[:, None], strict=True)
    assert scipy.io.whosmat("x.mat")[1:] == [("x_var", (4, 3), "double"), ("ok", (1, 1), "logical")]
    assert_reads("x.npz:x_var", REAL)


@pytest.mark.parametrize(
    "status", [np.array(["ok", "misfit", "ok"]), np.array([["ok"], ["unsettled"]]), np.array("ok")]
)
def test_words_are_written_beside_the_numbers(status):
    for name in ("x.npz", "x.mat"):
        write_arrays(Path(name), {"x": REAL, "x_var": IMAG, "status": status})
        assert_reads(f"{name}:x", REAL)
        assert_refused(f"{name}:status", r"status \((text|cell)\)")
    np.testing.assert_array_equal(np.load("x.npz")["status"], status, strict=True)
    cells = scipy.io.loadmat("x.mat")["status"]
    assert cells.shape == (status.size, 1) and [cell.item() for cell in cells.flat] == list(status.flat)


def test_a_refused_write_keeps_the_old_file(monkeypatch):
    monkeypatch.setattr(writing, "_MAT_V5_BYTES", REAL.nbytes)
    for name, cause in [("x.csv", r"\(2, 2, 3\) is not a table"), ("x.mat", "2 GiB")]:
        with pytest.raises(InputError, match=cause):
            write_arrays(Path(save_text("old", name)), {"x": REAL.reshape(2, 2, 3)})
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"x.csv": "old", "x.mat": "old"}
    with pytest.raises(InputError, match="cannot write"):
        write_arrays(Path("missing/x.npy"), {"x": REAL})


@pytest.mark.parametrize(
    ("name", "overwrite", "cause"),
    [
        ("x.xlsx", True, "unsupported suffix"),
        ("missing/x.npy", True, "folder missing does not exist"),
        ("folder.npy", True, "is a folder"),
        ("old.csv", False, "--overwrite"),
    ],
)
def test_check_output(name, overwrite, cause):
    Path("folder.npy").mkdir()
    check_output(Path(save_text("1", "old.csv")), overwrite=True)
    check_output(Path("new.mat"), overwrite=False)
    with pytest.raises(InputError, match=cause):
        check_output(Path(name), overwrite)
