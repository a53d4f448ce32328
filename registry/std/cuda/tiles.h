// The GPU's matrix product: a block makes a tile of 128 x 128 sums, and each of its threads 8 x 8 of them.
#pragma once

constexpr unsigned TILE = 128, TILE_K = 8, PADDED = TILE + 4;

// Elements l to l + 3 of a row of k, with zeros past its end, and for a row that is null.
SHARED float4 four_of_row(const float* row, uint32_t l, uint32_t k) {
  if (row && l + 4 <= k && take_fours(row + l)) return four_at(row + l);
  auto one = [=](uint32_t i) { return row && i < k ? row[i] : 0; };
  return {one(l), one(l + 1), one(l + 2), one(l + 3)};
}

// Both panels have k as their first axis, so that a thread reads its part of each as two fours.
template <class P>
SHARED void multiply_tile(const P p, uint32_t top, uint32_t left) {
  if constexpr (is_convolution<P>)
    if (p.m <= 8) {
      uint32_t j = left + threadIdx.x % TILE;
      for (uint32_t i = threadIdx.x / TILE; i < p.m && j < p.n; i += THREADS / TILE) p.put_alone(i, j);
      return;
    }
  __shared__ __align__(16) float panels[2][2][TILE_K][PADDED];
  // What a thread fetches: four along k of one row; of a b that runs the other way, four of one column.
  unsigned row = threadIdx.x / 2, along = threadIdx.x % 2 * 4;
  unsigned b_column = P::b_runs_along_k ? row : threadIdx.x % TILE;
  unsigned b_along = P::b_runs_along_k ? along : threadIdx.x / TILE * 4;
  const float* a = top + row < p.m ? p.a + size_t(top + row) * p.k : nullptr;
  bool has_b = left + b_column < p.n;
  auto column = p.column(left + b_column);
  float4 next[2];
  auto fetch = [&](uint32_t start) {
    next[0] = four_of_row(a, start + along, p.k);
    uint32_t l = start + b_along;
    if constexpr (P::b_runs_along_k) {
      next[1] = four_of_row(has_b ? p.weight + size_t(column) * p.k : nullptr, l, p.k);
    } else {
      auto one = [&](uint32_t i) { return has_b && i < p.k ? p.b(p.depth(i), column) : 0; };
      next[1] = {one(l), one(l + 1), one(l + 2), one(l + 3)};
    }
  };
  auto lay = [](float (&panel)[TILE_K][PADDED], unsigned l, unsigned at, float4 v) {
    panel[l][at] = v.x, panel[l + 1][at] = v.y, panel[l + 2][at] = v.z, panel[l + 3][at] = v.w;
  };

  unsigned down = threadIdx.x / 16 * 4, across = threadIdx.x % 16 * 4;
  float sums[8][8] = {};
  fetch(0);
  for (uint32_t start = 0, side = 0; start < p.k; start += TILE_K, side ^= 1) {
    // The two sides take turns, so one barrier a step is enough, and the next fetch overlaps these sums.
    lay(panels[side][0], along, row, next[0]);
    lay(panels[side][1], b_along, b_column, next[1]);
    __syncthreads();
    fetch(start + TILE_K);
#pragma unroll
    for (unsigned l = 0; l < TILE_K; l++) {
      __align__(16) float u[8], v[8];
      for (unsigned half = 0; half < 2; half++) {
        four_at(u + 4 * half) = four_at(&panels[side][0][l][down + half * TILE / 2]);
        four_at(v + 4 * half) = four_at(&panels[side][1][l][across + half * TILE / 2]);
      }
#pragma unroll
      for (unsigned i = 0; i < 8; i++)
#pragma unroll
        for (unsigned j = 0; j < 8; j++) sums[i][j] += u[i] * v[j];
    }
  }
#pragma unroll
  for (unsigned i = 0; i < 8; i++)
#pragma unroll
    for (unsigned j = 0; j < 8; j++) {
      uint32_t y = top + down + i / 4 * TILE / 2 + i % 4, x = left + across + j / 4 * TILE / 2 + j % 4;
      if (y < p.m && x < p.n) p.put(y, x, sums[i][j]);
    }
}

// `product(part)` gives one of several products of the same size.
template <class F>
SHARED void multiply(Grid, F product) {
  unsigned across = (product(0).n + TILE - 1) / TILE, tiles = across * ((product(0).m + TILE - 1) / TILE);
  multiply_tile(product(blockIdx.x / tiles), blockIdx.x % tiles / across * TILE, blockIdx.x % across * TILE);
}

// With few rows there would be too few tiles to fill the device. Then a warp takes one row of the weights instead.
SHARED void linear(Grid g, Linear p) {
  if (p.m > 16) return multiply(g, [=](size_t) { return p; });
  uint32_t j = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (j >= p.n) return;
  const float* weight = p.weight + size_t(j) * p.k;
  for (uint32_t i = 0; i < p.m; i++) {
    const float* x = p.a + size_t(i) * p.k;
    uint32_t fours = take_fours(x, weight) ? p.k / 4 : 0;
    float sum = 0;
    for (uint32_t first = lane; first < fours; first += 6 * WARP) {
      float4 a[6], b[6];
#pragma unroll
      for (uint32_t step = 0, l = first; step < 6; step++, l += WARP) {
        a[step] = l < fours ? four_at(x + 4 * l) : float4{};
        b[step] = l < fours ? four_at(weight + 4 * l) : float4{};
      }
#pragma unroll
      for (uint32_t step = 0; step < 6; step++)
        sum += a[step].x * b[step].x + a[step].y * b[step].y + a[step].z * b[step].z + a[step].w * b[step].w;
    }
    for (uint32_t l = 4 * fours + lane; l < p.k; l += WARP) sum += x[l] * weight[l];
    sum = fold_warp<Sum>(sum);
    if (lane == 0) p.put(i, j, sum);
  }
}
