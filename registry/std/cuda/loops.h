// The GPU's loops over elements and rows. The manifest's grids and blocks go with the constants here.
#pragma once

struct Grid {};

constexpr unsigned THREADS = 256, WARP = 32, ALL_LANES = 0xffffffff;

template <class F>
SHARED void each_block(Grid, F f) {
  f(blockIdx.x);
}

template <class... Pointers>
SHARED bool take_fours(Pointers... at) {
  return (uintptr_t(at) | ...) % 16 == 0;
}
SHARED float4& four_at(const float* at) { return *(float4*)at; }

template <class F, class... Fours>
SHARED float4 on_fours(F f, Fours... v) {
  return {f(v.x...), f(v.y...), f(v.z...), f(v.w...)};
}

// A thread takes two fours, and has asked for both before it waits for either.
template <class F, class... Inputs>
SHARED void pointwise(Grid, float* y, size_t n, F f, Inputs... x) {
  size_t first = size_t(blockIdx.x) * 8 * THREADS;
  if (first + 8 * THREADS <= n && take_fours(y, x...)) {
    size_t i = first + 4 * threadIdx.x, j = i + 4 * THREADS;
    float4 one = on_fours(f, four_at(x + i)...), other = on_fours(f, four_at(x + j)...);
    four_at(y + i) = one, four_at(y + j) = other;
    return;
  }
  float held[8];
  for (size_t k = 0, i = first + threadIdx.x; k < 8; k++, i += THREADS) held[k] = i < n ? f(x[i]...) : 0;
  for (size_t k = 0, i = first + threadIdx.x; k < 8 && i < n; k++, i += THREADS) y[i] = held[k];
}

template <class Source>
SHARED void gather(Grid, float* y, size_t rows, Source source) {
  size_t at = (size_t(blockIdx.x) * THREADS + threadIdx.x) * 4, n = rows * source.width;
  if (at >= n) return;
  size_t row = n >> 32 ? at / source.width : uint32_t(at) / source.width;
  uint32_t column = at - row * source.width;
  const float* x = source.at(row, column);
  if (source.run(column) >= 4 && take_fours(y, x)) {
    four_at(y + at) = x ? four_at(x) : float4{};
    return;
  }
  for (size_t end = min(at + 4, n); at < end; at++) {
    x = source.at(row, column);
    y[at] = x ? *x : 0;
    if (++column == source.width) row++, column = 0;
  }
}

template <class Fold>
SHARED float fold_warp(float value) {
  for (unsigned gap = WARP / 2; gap; gap /= 2) value = Fold::with(value, __shfl_xor_sync(ALL_LANES, value, gap));
  return value;
}

// Every thread of a block of whole warps must call it, and each gets the result.
template <class Fold>
SHARED float fold_block(float value) {
  __shared__ float warps[WARP];
  value = fold_warp<Fold>(value);
  if (blockDim.x == WARP) return value;
  unsigned lane = threadIdx.x % WARP;
  __syncthreads();
  if (lane == 0) warps[threadIdx.x / WARP] = value;
  __syncthreads();
  return fold_warp<Fold>(lane < blockDim.x / WARP ? warps[lane] : Fold::start());
}

// Folds f(i) over i = first, first + step, ... In two levels, so that a long sum's small terms are not lost.
template <class Fold, class F>
SHARED float fold_strided(size_t first, size_t end, size_t step, F f) {
  float total = Fold::start();
  for (; first + 7 * step < end; first += 8 * step) {
    float some = f(first);
#pragma unroll
    for (int k = 1; k < 8; k++) some = Fold::with(some, f(first + k * step));
    total = Fold::with(total, some);
  }
  for (; first < end; first += step) total = Fold::with(total, f(first));
  return total;
}

// A block has one row. Its start stays in registers, and only what is past that is read again.
struct Row {
  static constexpr unsigned HELD = 16;
  const float* x;
  float* y;
  uint32_t n;
  float held[HELD];

  template <class F>
  SHARED void each_held(F f) {
#pragma unroll
    for (unsigned k = 0; k < HELD; k++)
      if (unsigned i = threadIdx.x + k * blockDim.x; i < n) f(held[k], i);
  }
  SHARED size_t first_not_held() const { return threadIdx.x + HELD * blockDim.x; }

  template <class Fold, class F>
  SHARED float reduce(Fold, F f) {
    float total = fold_strided<Fold>(first_not_held(), n, blockDim.x, [&](size_t i) { return f(x[i]); });
    each_held([&](float value, unsigned) { total = Fold::with(total, f(value)); });
    return fold_block<Fold>(total);
  }
  template <class F>
  SHARED void update(F f) {
    each_held([&](float& value, unsigned) { value = f(value); });
    finish_rest([&](float value, size_t) { return f(value); });
    x = y;
  }
  template <class F>
  SHARED void finish(F f) {
    // All that f reads is asked for before the first store, which the compiler must take to overlap it.
    each_held([&](float& value, unsigned i) { value = f(value, i); });
    each_held([&](float value, unsigned i) { y[i] = value; });
    finish_rest(f);
  }
  template <class F>
  SHARED void finish_rest(F f) {
    for (size_t first = first_not_held(); first < n; first += 4 * blockDim.x) {
      float some[4];
      for (size_t k = 0, i = first; k < 4; k++, i += blockDim.x) some[k] = i < n ? f(x[i], i) : 0;
      for (size_t k = 0, i = first; k < 4 && i < n; k++, i += blockDim.x) y[i] = some[k];
    }
  }
};

template <class F>
SHARED void each_row(Grid, const float* x, float* y, uint32_t n, F f) {
  Row row{x + size_t(blockIdx.x) * n, y + size_t(blockIdx.x) * n, n};
  row.each_held([&](float& value, unsigned i) { value = row.x[i]; });
  f(row);
}

// A block folds one part of one outer index: a thread's x is a column, and its y a share of the rows.
template <class Fold>
SHARED void reduce(Grid, const float* x, float* y, uint32_t n, uint32_t inner, uint32_t parts, float divisor) {
  __shared__ float shares[THREADS];
  unsigned across = (inner - 1) / blockDim.x + 1, line = blockIdx.x / across, me = threadIdx.y * blockDim.x + threadIdx.x;
  size_t column = size_t(blockIdx.x % across) * blockDim.x + threadIdx.x;
  size_t first = first_of_part(line % parts, parts, n), end = first_of_part(line % parts + 1, parts, n);
  const float* from = x + size_t(line / parts) * n * inner + column;
  shares[me] = fold_strided<Fold>(first + threadIdx.y, column < inner ? end : 0, blockDim.y,
                                  [=](size_t row) { return from[row * inner]; });
  for (unsigned left = blockDim.y; left > 1; left = (left + 1) / 2) {
    __syncthreads();
    if (threadIdx.y < left / 2) shares[me] = Fold::with(shares[me], shares[me + (left + 1) / 2 * blockDim.x]);
  }
  if (threadIdx.y == 0 && column < inner) y[size_t(line) * inner + column] = shares[me] / divisor;
}

SHARED void transpose(Grid, const float* x, float* y, size_t m, size_t n) {
  constexpr unsigned SIDE = 64, STEP = THREADS / SIDE;
  __shared__ float tile[SIDE][SIDE + 1];  // The odd width puts a column's elements in different banks.
  unsigned across = (n + SIDE - 1) / SIDE, u = threadIdx.x % SIDE, v = threadIdx.x / SIDE;
  size_t top = size_t(blockIdx.x / across) * SIDE, left = size_t(blockIdx.x % across) * SIDE;
#pragma unroll
  for (unsigned k = 0; k < SIDE; k += STEP)
    tile[v + k][u] = top + v + k < m && left + u < n ? x[(top + v + k) * n + left + u] : 0;
  __syncthreads();
#pragma unroll
  for (unsigned k = 0; k < SIDE; k += STEP)
    if (left + v + k < n && top + u < m) y[(left + v + k) * m + top + u] = tile[u][v + k];
}

// A block is one position.
SHARED void rotary(Grid, const float* x, const float* cos, const float* sin, float* y, uint32_t, uint32_t heads,
                   uint32_t half) {
  size_t at = blockIdx.x;
  for (uint32_t pair = threadIdx.x; pair < heads * half; pair += blockDim.x) {
    size_t head = (at * heads + pair / half) * 2 * half, j = pair % half;
    rotate(x + head, y + head, j, half, cos[at * half + j], sin[at * half + j]);
  }
}

// For the scores a thread has a key. For the sum it has an element of the head, and a share of the keys.
SHARED void attend(Query query, uint32_t d, float scale) {
  __shared__ __align__(16) float q[THREADS], weights[THREADS];
  unsigned me = threadIdx.x, shares = THREADS / d, share = me / d;
  if (me < d) q[me] = query.q[me];
  RunningSoftmax softmax;
  float sum = 0;
  for (size_t first = 0; first < query.keys; first += THREADS) {
    __syncthreads();
    unsigned count = min(size_t(THREADS), query.keys - first);
    float score = -INFINITY;
    if (me < count) {
      const float* key = query.k + (first + me) * query.stride;
      unsigned j = 0;
      score = 0;
      if (take_fours(key))
#pragma unroll 8
        for (; j + 4 <= d; j += 4) {
          float4 a = four_at(q + j), b = four_at(key + j);
          score += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        }
      for (; j < d; j++) score += q[j] * key[j];
      score *= scale;
    }
    sum *= softmax.raise(fold_block<Max>(score));
    softmax.total += fold_block<Sum>(weights[me] = softmax.weight(score));
    const float* value = query.v + first * query.stride + me % d;
    sum += fold_strided<Sum>(share, share < shares ? count : 0, shares,
                             [&](size_t i) { return weights[i] * value[i * query.stride]; });
  }
  __syncthreads();
  weights[me] = sum;
  __syncthreads();
  if (me < d) query.y[me] = softmax.mean(fold_strided<Sum>(me, shares * d, d, [&](size_t i) { return weights[i]; }));
}
