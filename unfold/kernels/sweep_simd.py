"""Dense algebra for Numba on rows padded to whole vectors of eight doubles.

Numba's own loops reach a fraction of this speed on rows of a few dozen numbers. The vectors are LLVM's, which it maps
to whatever the processor has.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from unfold.kernels.numba_tools import OPTIONS

LANES = 8
TILE_ROWS = 4
TILE_VECTORS = 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1  # a tile takes half the registers

_VECTOR = ir.VectorType(ir.DoubleType(), LANES)

# Numba's stubs know neither that an intrinsic's caller omits the first argument, nor `_nrt`: no reference counting.
intrinsic: Any = extending.intrinsic
njit: Any = numba.njit
inlined = njit(**OPTIONS, _nrt=False, forceinline=True)


def zeros(rows: int, columns: int) -> np.ndarray:
    """A matrix padded to whole tiles and vectors, with every vector on a cache line of its own."""
    rows, columns = rows + -rows % TILE_ROWS, columns + -columns % LANES
    memory = np.zeros(rows * columns + LANES)
    return memory[-(memory.ctypes.data // 8) % LANES :][: rows * columns].reshape(rows, columns)


class _Writer:
    """Writes vector instructions. An array is a pair of its Numba type and its structure in the IR."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def address(self, array: tuple, *index: ir.Value) -> ir.Value:
        return cgutils.get_item_pointer(self.context, self.builder, array[0], array[1], index)

    def load(self, array: tuple, *index: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.bitcast(self.address(array, *index), _VECTOR.as_pointer()), align=8)

    def store(self, vector: ir.Value, array: tuple, *index: ir.Value) -> None:
        self.builder.store(vector, self.builder.bitcast(self.address(array, *index), _VECTOR.as_pointer()), align=8)

    def repeat(self, number: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(_VECTOR(None), number, cgutils.int32_t(0))
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, LANES)(None))

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.builder.fadd(self.builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    def accumulate(self, variable: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.builder.store(self.multiply_add(a, b, self.builder.load(variable)), variable)

    def steps(self, first: ir.Value, count: int, step: int = 1) -> list[ir.Value]:
        return [self.builder.add(first, first.type(n * step)) for n in range(count)]

    def length(self, array: tuple, axis: int) -> ir.Value:
        return cgutils.unpack_tuple(self.builder, array[1].shape)[axis]

    @contextmanager
    def each_vector(self, array: tuple) -> Iterator[ir.Value]:
        length = self.length(array, -1)
        with cgutils.for_range_slice(self.builder, length.type(0), length, length.type(LANES)) as (j, _):
            yield j

    def call(self, name: str, result: ir.Type, *arguments: ir.Value, **flags: Any) -> ir.Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments, **flags)


def _written(write: Callable[..., Any], *kinds: types.Type, result: types.Type = types.none) -> tuple:
    """What `intrinsic` wants, from a function of a `_Writer` and the arguments."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
        arguments = [
            (kind, context.make_array(kind)(context, builder, value)) if isinstance(kind, types.Array) else value
            for kind, value in zip(kinds, values)
        ]
        return write(_Writer(context, builder), *arguments) or context.get_dummy_value()

    return result(*kinds), generate


@intrinsic
def dot(_: Any, a: Any, b: Any) -> tuple:
    def write(code: _Writer, a: tuple, b: tuple) -> ir.Value:
        sums = cgutils.alloca_once_value(code.builder, _VECTOR(None))
        with code.each_vector(a) as j:
            code.accumulate(sums, code.load(a, j), code.load(b, j))
        terms = _VECTOR.element(-0.0), code.builder.load(sums)
        return code.call(f"llvm.vector.reduce.fadd.v{LANES}f64", _VECTOR.element, *terms, fastmath=["reassoc"])

    return _written(write, a, b, result=types.float64)


@intrinsic
def clear(_: Any, matrix: Any) -> tuple:
    def write(code: _Writer, matrix: tuple) -> None:
        with cgutils.for_range(code.builder, code.length(matrix, 0)) as loop, code.each_vector(matrix) as j:
            code.store(_VECTOR(None), matrix, loop.index, j)

    return _written(write, matrix)


@intrinsic
def scale(_: Any, out: Any, factor: Any, row: Any) -> tuple:
    """out = factor row."""

    def write(code: _Writer, out: tuple, factor: ir.Value, row: tuple) -> None:
        with code.each_vector(out) as j:
            code.store(code.builder.fmul(code.repeat(factor), code.load(row, j)), out, j)

    return _written(write, out, types.float64, row)


@intrinsic
def add_scaled(_: Any, out: Any, factor: Any, row: Any) -> tuple:
    """out += factor row."""

    def write(code: _Writer, out: tuple, factor: ir.Value, row: tuple) -> None:
        with code.each_vector(out) as j:
            code.store(code.multiply_add(code.repeat(factor), code.load(row, j), code.load(out, j)), out, j)

    return _written(write, out, types.float64, row)


@intrinsic(prefer_literal=True)
def _add_tile(_: Any, out: Any, left: Any, right: Any, i: Any, j: Any, depth: Any, vectors: Any) -> tuple:
    """`add_product` on the tile from (i, j) that is so many `vectors` wide, and stays in registers meanwhile."""

    def write(code: _Writer, out: tuple, left: tuple, right: tuple, i: Any, j: Any, depth: Any, _: Any) -> None:
        rows, columns = code.steps(i, TILE_ROWS), code.steps(j, vectors.literal_value, LANES)
        tile = [[cgutils.alloca_once_value(code.builder, code.load(out, i, j)) for j in columns] for i in rows]
        with cgutils.for_range(code.builder, depth) as loop:
            terms = [code.load(right, loop.index, j) for j in columns]
            for i, sums in zip(rows, tile):
                factor = code.repeat(code.builder.load(code.address(left, i, loop.index)))
                for variable, term in zip(sums, terms):
                    code.accumulate(variable, factor, term)
        for i, sums in zip(rows, tile):
            for j, variable in zip(columns, sums):
                code.store(code.builder.load(variable), out, i, j)

    return _written(write, out, left, right, types.intp, types.intp, types.intp, vectors)


@intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> tuple:
    def write(code: _Writer, array: tuple, index: ir.Value) -> None:
        address = code.builder.bitcast(code.builder.gep(array[1].data, [index]), cgutils.voidptr_t)
        code.call("llvm.prefetch.p0", ir.VoidType(), address, *map(cgutils.int32_t, (0, 2, 1)))  # read, to L2, data

    return _written(write, array, types.intp)


@inlined
def prefetch(array: np.ndarray, part: int, parts: int) -> None:
    """Start one of so many parts of a contiguous array on its way to the cache."""
    size = array.size // parts + 1
    for index in range(part * size, (part + 1) * size, 64 // array.itemsize):
        _prefetch(array, index)


@inlined
def add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray, depth: int, upper: bool = False) -> None:
    """out += left[:, :depth] right[:depth], on whole tiles of rows. `upper` says that `right` is upper triangular."""
    for j in range(0, out.shape[1], TILE_VECTORS * LANES):
        vectors = min(TILE_VECTORS, (out.shape[1] - j) // LANES)
        terms = min(depth, j + vectors * LANES) if upper else depth
        for i in range(0, len(out), TILE_ROWS):
            if vectors == 4:
                _add_tile(out, left, right, i, j, terms, 4)
            elif vectors == 3:
                _add_tile(out, left, right, i, j, terms, 3)
            elif vectors == 2:
                _add_tile(out, left, right, i, j, terms, 2)
            else:
                _add_tile(out, left, right, i, j, terms, 1)
