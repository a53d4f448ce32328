// The CPU's matrix product: a block makes one tile of sums, from panels of b that are copied to lie side by side.
#pragma once

#if defined(__AVX512F__)
constexpr size_t WIDTH = 16, VECTORS = 4;
#elif defined(__AVX__)
constexpr size_t WIDTH = 8, VECTORS = 2;
#else
constexpr size_t WIDTH = 4, VECTORS = 2;
#endif
// ROWS x VECTORS sums, a row of b and an element of a fill the registers.
constexpr size_t ROWS = 6, TILE_M = 192, TILE_N = 64, TILE_K = 128;

typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

SHARED Vector& vector_at(const float* at) { return *(Vector*)at; }

SHARED void add_strip(const float* const (&a)[ROWS], const float* panel, size_t depth, float* sums) {
  Vector held[ROWS][VECTORS];
  for (size_t i = 0; i < ROWS; i++)
    for (size_t v = 0; v < VECTORS; v++) held[i][v] = Vector{};
  for (size_t l = 0; l < depth; l++)
#pragma GCC unroll 8
    for (size_t i = 0; i < ROWS; i++)
#pragma GCC unroll 8
      for (size_t v = 0; v < VECTORS; v++) held[i][v] += a[i][l] * vector_at(panel + l * TILE_N + v * WIDTH);
  for (size_t i = 0; i < ROWS; i++)
    for (size_t v = 0; v < VECTORS; v++) vector_at(sums + i * TILE_N + v * WIDTH) += held[i][v];
}

template <class P>
SHARED void multiply_tile(const P p, size_t top, size_t left) {
  size_t height = least(TILE_M, p.m - top), width = least(TILE_N, p.n - left);
  alignas(64) float sums[TILE_M][TILE_N], panel[TILE_K][TILE_N];
  __builtin_memset(sums, 0, (height + ROWS - 1) / ROWS * ROWS * sizeof sums[0]);
  if (width < TILE_N) __builtin_memset(panel, 0, sizeof panel);
  decltype(p.column(0)) columns[TILE_N];
  for (size_t j = 0; j < width; j++) columns[j] = p.column(left + j);
  for (size_t start = 0; start < p.k; start += TILE_K) {
    size_t depth = least(TILE_K, p.k - start);
    if constexpr (P::b_runs_along_k) {
      for (size_t j = 0; j < width; j++)
        for (size_t l = 0; l < depth; l++) panel[l][j] = p.b(start + l, left + j);
    } else if constexpr (!is_convolution<P>) {
      for (size_t l = 0; l < depth; l++) write(panel[l], width, false, [&](size_t j) { return p.b(start + l, left + j); });
    } else {
      for (size_t l = 0; l < depth; l++)
        write(panel[l], width, false, [&, at = p.depth(start + l)](size_t j) { return p.b(at, columns[j]); });
    }
    for (size_t i = 0; i < height; i += ROWS) {
      const float* a[ROWS];
      // Past the last row it repeats that one, and those sums are never put.
      for (size_t r = 0; r < ROWS; r++) a[r] = p.a + least(top + i + r, p.m - 1) * p.k + start;
      for (size_t j = 0; j < width; j += VECTORS * WIDTH) add_strip(a, &panel[0][j], depth, &sums[i][j]);
    }
  }
  for (size_t i = 0; i < height; i++)
#pragma omp simd
    for (size_t j = 0; j < width; j++) p.put(top + i, left + j, sums[i][j]);
}

// `product(part)` gives one of several products of the same size.
template <class F>
SHARED void multiply(Grid g, F product) {
  size_t across = (product(0).n + TILE_N - 1) / TILE_N, tiles = across * ((product(0).m + TILE_M - 1) / TILE_M);
  each_block(g, [&](size_t block) {
    multiply_tile(product(block / tiles), block % tiles / across * TILE_M, block % across * TILE_N);
  });
}

// With so few rows each weight is used about once, so it is read where it lies, and copied nowhere.
SHARED void linear(Grid g, Linear p) {
  constexpr size_t AT_ONCE = 4;
  if (p.m > 4) return multiply(g, [=](size_t) { return p; });
  for (size_t j = g->first * TILE_N, end = least(g->last * TILE_N, p.n); j < end; j += AT_ONCE)
    for (size_t i = 0; i < p.m; i++) {
      const float *x = p.a + i * p.k, *weights[AT_ONCE];
      for (size_t r = 0; r < AT_ONCE; r++) weights[r] = p.weight + least(j + r, end - 1) * p.k;
      Vector held[AT_ONCE] = {};
      size_t l = 0;
      for (; l + WIDTH <= p.k; l += WIDTH)
#pragma GCC unroll 8
        for (size_t r = 0; r < AT_ONCE; r++) {
          __builtin_prefetch(weights[r] + l + AT_ONCE * size_t(p.k));
          held[r] += vector_at(x + l) * vector_at(weights[r] + l);
        }
      for (size_t r = 0; r < least(AT_ONCE, end - j); r++) {
        float sum = 0;
        for (size_t lane = 0; lane < WIDTH; lane++) sum += held[r][lane];
        for (size_t rest = l; rest < p.k; rest++) sum += x[rest] * weights[r][rest];
        p.put(i, j + r, sum);
      }
    }
}
