"""Matrix products that would leave most of the register tile empty: a few rows or columns, and tiny matrices."""

from distnn_kernels.cpu.jit import Longs, Pointer, Value, emitted, inline, kernel
from distnn_kernels.cpu.jit.bindings import emitted_with_constants
from distnn_kernels.cpu.jit.host import REGISTERS
from distnn_kernels.cpu.jit.simd import scratch
from distnn_kernels.cpu.jit.values import Variable, loop, when
from distnn_kernels.cpu.tile import tile_lanes
from distnn_kernels.formula import where

# The words of a plan. A deep product is cut into parts of depth PART, which count as more matrices.
M, N, K, PART, MATRICES, A_ROW, A_STEP, B_STEP, B_COLUMN, HEIGHT, WIDTH, BATCH_AXES, BATCH = range(13)

DOT_BAND = 32  # rows of the long side in an item
_WIDEST = 4 if REGISTERS == 32 else 2
_SUMS_BYTES = 8 * 16


@inline
def operands(plan: Longs, matrix: int, a: Pointer, b: Pointer) -> tuple[Pointer, Pointer, int]:
    """Where one matrix's operands start, and its depth. Each batch axis has a size and two strides."""
    front = 0
    if matrix >= plan[MATRICES]:
        part, matrix = divmod(matrix, plan[MATRICES])
        front = part * plan[PART]
    a, b = a + front * plan[A_STEP], b + front * plan[B_STEP]
    for axis in range(BATCH, BATCH + 3 * plan[BATCH_AXES], 3):
        matrix, index = divmod(matrix, plan[axis]) if matrix >= plan[axis] else (0, matrix)
        a, b = a + index * plan[axis + 1], b + index * plan[axis + 2]
    return a, b, min(plan[PART], plan[K] - front)


def _sums_of_lanes(vectors: list[Value]) -> list[Value]:
    """Each vector's total, side by side, by adding neighbouring lanes of neighbouring vectors."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [a.shuffle(b, range(0, 2 * lanes, 2)) + a.shuffle(b, range(1, 2 * lanes, 2)) for a, b in pairs]
    return vectors


@emitted_with_constants
def _dot_tile(
    target: Pointer, x: Pointer, x_row: Value, x_count: Value, y: Pointer, y_row: Value, y_count: Value,
    depth: Value, height: int, width: int,
) -> None:  # fmt: skip
    """target[j * height + i] = x[i] . y[j]. Rows past the counts repeat the first one."""
    lanes = tile_lanes(target.dtype)
    xs = [x + where(x_count > i, x_row * i, 0) for i in range(height)]
    ys = [y + where(y_count > j, y_row * j, 0) for j in range(width)]
    sums = [[Variable(depth.constant(0, target.dtype, lanes)) for _ in xs] for _ in ys]

    def step(k: Value, count: Value | None) -> None:
        lefts = [(row + k).load(lanes, count) for row in xs]
        for row, totals in zip(ys, sums):
            right = (row + k).load(lanes, count)
            for left, total in zip(lefts, totals):
                total.set(left.multiply_add(right, total.get()))

    whole = depth & -lanes
    with loop(whole, step=lanes) as k:
        step(k, None)
    with when(whole < depth):
        step(whole, depth - whole)
    for number, vector in enumerate(_sums_of_lanes([total.get() for totals in sums for total in totals])):
        (target + number * lanes).store(vector)


@kernel
def dot_products(start: int, stop: int, plan: Longs, c: Pointer, a: Pointer, b: Pointer, bias: Pointer) -> None:
    """For rows of a and columns of b that are dense. An item is a band of the longer side of one matrix."""
    m, n, sums = plan[M], plan[N], scratch(c, _SUMS_BYTES)
    is_tall = m >= n
    long, x_row, c_long, thin, y_row, c_thin = (
        (m, plan[A_ROW], n, n, plan[B_COLUMN], 1) if is_tall else (n, plan[B_COLUMN], 1, m, plan[A_ROW], n)
    )
    height = 1 if long == 1 else 8 if thin == 1 else 4
    bands = (long + DOT_BAND - 1) // DOT_BAND
    matrix, band = divmod(start, bands)
    for _ in range(start, stop):
        left, right, depth = operands(plan, matrix, a, b)
        x, y = (left, right) if is_tall else (right, left)
        target, adds_bias = c + matrix * m * n, bool(bias) and matrix < plan[MATRICES]
        for first in range(0, thin, _WIDEST):
            ys, width = y + first * y_row, min(_WIDEST, thin - first)
            for top in range(band * DOT_BAND, min(long, (band + 1) * DOT_BAND), height):
                xs, rows = x + top * x_row, min(height, long - top)
                if height == 1:
                    _dot_tile(sums, xs, x_row, rows, ys, y_row, width, depth, 1, 1)
                elif height == 8:
                    _dot_tile(sums, xs, x_row, rows, ys, y_row, width, depth, 8, 1)
                elif width <= 2:
                    _dot_tile(sums, xs, x_row, rows, ys, y_row, width, depth, 4, 2)
                else:
                    _dot_tile(sums, xs, x_row, rows, ys, y_row, width, depth, 4, _WIDEST)
                for place in range(width * height):
                    j, i = (place >> 2, place & 3) if height == 4 else (0, place)
                    if i < rows:
                        total = sums[place]
                        if adds_bias:
                            total += bias[first + j if is_tall else top + i]
                        target[(top + i) * c_long + (first + j) * c_thin] = total
        matrix, band = (matrix, band + 1) if band + 1 < bands else (matrix + 1, 0)


@emitted
def _tiny_product(c: Pointer, a: Pointer, b: Pointer, bias: Pointer, plan: Pointer) -> None:
    """Emitted, so that LLVM does not unroll loops that turn only a few times."""
    m, n, k, a_row, a_step, b_step, b_column = (plan[word] for word in (M, N, K, A_ROW, A_STEP, B_STEP, B_COLUMN))
    with loop(m) as row, loop(n) as column:
        total = Variable(m.constant(0, c.dtype))
        with when(bias.address() != 0):
            total.set(bias[column])
        with loop(k) as step:
            left, right = a[row * a_row + step * a_step], b[step * b_step + column * b_column]
            total.set(left.multiply_add(right, total.get()))
        c[row * n + column] = total.get()


@kernel
def tiny_products(start: int, stop: int, plan: Longs, c: Pointer, a: Pointer, b: Pointer, bias: Pointer) -> None:
    """An item is a whole matrix, done an element at a time."""
    for matrix in range(start, stop):
        left, right, _ = operands(plan, matrix, a, b)
        _tiny_product(c + matrix * plan[M] * plan[N], left, right, bias, plan)
