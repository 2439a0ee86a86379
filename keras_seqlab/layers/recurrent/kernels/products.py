"""Matrix products whose right side is packed once, and then serves every step of a sequence.

A BLAS would pack the weights anew at each step, which for a few sequences takes as long as the product.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from keras_seqlab.layers.recurrent.kernels.vectors import FLOATS, LANES, broadcast, load, routine, store

# A tile of the result stays in registers while its sums grow. The size affects speed alone.
_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
_TILE_ROWS, _TILE_VECTORS = 6, 4 if _HAS_AVX512 else 1
_PANEL = _TILE_VECTORS * LANES


@routine
def empty(rows: int, blocks: int, width: int) -> np.ndarray:
    """A float32 array that starts at a cache line."""
    spacious = np.empty(rows * blocks * width + LANES, np.float32)
    skip = -np.intp(spacious.ctypes.data) % 64 // 4
    return spacious[skip : skip + rows * blocks * width].reshape(rows, blocks, width)


@routine
def zeros(rows: int, blocks: int, width: int) -> np.ndarray:
    array = empty(rows, blocks, width)
    array.fill(0)
    return array


@routine
def columns(array: np.ndarray, first: int, last: int) -> np.ndarray:
    """Some blocks of a (rows, blocks, width) array, as a view with two axes."""
    rows, blocks, width = array.shape
    return array.reshape(rows, blocks * width)[:, first * width : last * width]


@routine
def room_to_pack(depth: int, width: int) -> np.ndarray:
    return empty((width + _PANEL - 1) // _PANEL, depth, _PANEL)


@routine
def pack(array: np.ndarray, first: int, last: int, panels: np.ndarray) -> np.ndarray:
    """Cuts `columns(array, first, last)` into narrow panels, each of which a tile reads in one run."""
    rows, blocks, width = array.shape
    flat, start, count = array.reshape(rows, 1, blocks * width), first * width, (last - first) * width
    for left in range(0, count, _PANEL):
        for k in range(rows):
            for j in range(0, min(_PANEL, count - left), LANES):
                store(panels, left // _PANEL, k, j, load(flat, k, 0, start + left + j))
    return panels


@routine
def packed(array: np.ndarray, first: int, last: int) -> np.ndarray:
    return pack(array, first, last, room_to_pack(len(array), (last - first) * array.shape[2]))


@routine
def packed_transpose(array: np.ndarray, first: int, last: int) -> np.ndarray:
    matrix = columns(array, first, last)
    width, depth = matrix.shape
    panels = room_to_pack(depth, width)
    for left in range(0, len(panels) * _PANEL, LANES):
        for k in range(depth):
            for j in range(left, left + LANES):
                panels[left // _PANEL, k, j % _PANEL] = matrix[j, k] if j < width else 0
    return panels


@routine
def add_product(a: np.ndarray, panels: np.ndarray, c: np.ndarray) -> None:
    """`c += a @ b` for a packed `b`. The rows of `c` are contiguous, and a multiple of LANES long."""
    (rows, depth), width = a.shape, c.shape[1]
    # The tiles work on addresses, which no bounds check sees.
    if len(c) != rows or width % LANES or width > len(panels) * _PANEL or depth > panels.shape[1]:
        raise IndexError("The matrices of a product do not fit together.")
    left = np.intp(a.ctypes.data), a.strides[0], a.strides[1]
    right, result = (np.intp(panels.ctypes.data), panels.strides[0]), (np.intp(c.ctypes.data), c.strides[0])
    _in_tiles(rows, width // LANES, depth, left, right, result)


@routine
def _in_tiles(rows: int, vectors: int, depth: int, left: tuple, right: tuple, result: tuple) -> None:
    (a, a_row, a_depth), (b, b_panel), (c, c_row) = left, right, result
    tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    for vector in range(0, vectors, _TILE_VECTORS):
        panel, width = b + vector // _TILE_VECTORS * b_panel, min(vectors - vector, _TILE_VECTORS)
        for tile in range(tiles):
            first, last = tile * rows // tiles, (tile + 1) * rows // tiles  # no tile is left with one row
            corner = c + first * c_row + 4 * LANES * vector
            _tile(last - first, width, depth, a + first * a_row, a_row, a_depth, panel, corner, c_row)


@intrinsic
def _tile(
    _: Any, rows: Any, vectors: Any, depth: Any, a: Any, a_row: Any, a_depth: Any, b: Any, c: Any, c_row: Any
) -> Any:
    """`c += a @ b` for one tile, from addresses and strides in bytes. Each size has code of its own."""

    def emit(context: Any, to: ir.IRBuilder, signature: Any, arguments: list) -> None:
        for height in range(1, _TILE_ROWS + 1):
            for width in range(1, _TILE_VECTORS + 1):
                sizes = zip(arguments, (height, width), strict=False)
                with to.if_then(to.and_(*(to.icmp_signed("==", size, size.type(n)) for size, n in sizes))):
                    _emit_tile(to, height, width, *arguments[2:])

    return types.void(*[types.intp] * 9), emit


def _emit_tile(to: ir.IRBuilder, rows: int, vectors: int, depth: ir.Value, *addresses: ir.Value) -> None:
    a, a_row, a_depth, b, c, c_row = addresses
    number: Callable[[int], ir.Value] = depth.type
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    multiply_add = cgutils.get_or_insert_function(to.module, kind, f"llvm.fmuladd.v{LANES}f32")

    def vector_at(base: ir.Value, row: ir.Value, stride: ir.Value, vector: int) -> ir.Value:
        address = to.add(to.add(base, to.mul(row, stride)), number(4 * LANES * vector))
        return to.inttoptr(address, FLOATS.as_pointer())

    places = {(r, v): vector_at(c, number(r), c_row, v) for r in range(rows) for v in range(vectors)}
    sums = {key: cgutils.alloca_once_value(to, FLOATS(None)) for key in places}
    with cgutils.for_range(to, depth) as loop:
        right = [to.load(vector_at(b, loop.index, number(4 * _PANEL), v), align=4) for v in range(vectors)]
        for r in range(rows):
            address = to.add(to.add(a, to.mul(a_row, number(r))), to.mul(a_depth, loop.index))
            left = broadcast(to, to.load(to.inttoptr(address, ir.FloatType().as_pointer())))
            for v in range(vectors):
                to.store(to.call(multiply_add, [left, right[v], to.load(sums[r, v])]), sums[r, v])
    for key, place in places.items():
        to.store(to.fadd(to.load(place, align=4), to.load(sums[key])), place, align=4)
