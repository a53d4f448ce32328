import triton
import triton.language as tl


@triton.jit
def saxpy(x_ptr, y_ptr, n, a, BLOCK: tl.constexpr = 256):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(y_ptr + i, i < n) + a * tl.load(x_ptr + i, i < n), i < n)


@triton.jit
def softmax(x, y, row_step, y_step, n, bias, negate, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_step + i, i < n, -float("inf"))
    if bias is not None:
        values += tl.load(bias + i, i < n, 0)
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + row * y_step + i, tl.where(negate, -1.0, 1.0) * powers / tl.sum(powers, 0), i < n)


@triton.jit
def matmul(a, b, c, m, n, k, a_row, a_column, b_row, b_column, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * a_row + inner[None, :] * a_column, (rows < m) & (inner[None, :] < k), 0)
        right = tl.load(b + inner[:, None] * b_row + columns * b_column, (inner[:, None] < k) & (columns < n), 0)
        total += tl.dot(left, right)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def shift_rows(x, y, step, n, by, BLOCK: tl.constexpr = 64):
    at, inside = tl.program_id(0) * step + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n
    tl.store(y + at, tl.load(x + at, inside) + by, inside)


@triton.jit
def total(x, y, n, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(y, tl.sum(tl.load(x + i, i < n, 0), 0))


@triton.jit
def described(x, n):
    tiles = tl.make_tensor_descriptor(x, [n, 16], [16, 1], [16, 16])
    tiles.store([0, 0], tiles.load([0, 0]) * 2)


tuned_saxpy = triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 1024}, num_warps=8)], ["n"])(
    saxpy
)
