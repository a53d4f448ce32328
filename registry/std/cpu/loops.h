// The CPU's loops over elements and rows.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

using Grid = const kdx_grid*;

constexpr size_t CHUNK = 16384;  // Elements in a block. The manifest's grids say the same.
constexpr size_t LINE = 16;      // Floats in a cache line.
constexpr size_t AHEAD = 512;    // Floats between what is read and what is asked for.
constexpr size_t LANES = 64;     // Sums kept apart, enough to hide an addition's latency.
// An output of this many floats would push itself out of the cache, so it is written past it, which spares a read.
constexpr size_t STREAM_FROM = 1 << 22;

SHARED size_t least(size_t a, size_t b) { return a < b ? a : b; }

template <class F>
SHARED void each_block(Grid g, F f) {
  for (uint64_t block = g->first; block < g->last; block++) f(block);
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// Asks for the lines that a loop will come to, across the page boundaries at which the processor stops guessing.
SHARED void look_ahead(const float* x, size_t count) {
  for (size_t i = 0; i < count; i += LINE) __builtin_prefetch(x + AHEAD + i);
}

// y[i] = f(i), where f may read y[i] but no other element of y.
template <class F, class... Inputs>
SHARED void write(float* y, size_t count, bool streams, F f, Inputs... from_memory) {
  size_t i = 0;
#ifdef __SSE2__
  if (streams && count >= 8 * LINE) {
    for (; uintptr_t(y + i) % (4 * LINE); i++) y[i] = f(i);
    for (; i + LINE <= count; i += LINE) {
      alignas(64) float line[LINE];
      (look_ahead(from_memory + i, LINE), ...);
#pragma omp simd
      for (size_t j = 0; j < LINE; j++) line[j] = f(i + j);
#if defined(__AVX512F__)
      _mm512_stream_ps(y + i, _mm512_load_ps(line));
#elif defined(__AVX__)
      for (size_t j = 0; j < LINE; j += 8) _mm256_stream_ps(y + i + j, _mm256_load_ps(line + j));
#else
      for (size_t j = 0; j < LINE; j += 4) _mm_stream_ps(y + i + j, _mm_load_ps(line + j));
#endif
    }
  }
#endif
#pragma omp simd
  for (size_t j = i; j < count; j++) y[j] = f(j);
}

template <class F, class... Inputs>
SHARED void pointwise(Grid g, float* y, size_t n, F f, Inputs... x) {
  bool streams = n >= STREAM_FROM && ((x != y) && ...);
  each_block(g, [&](size_t block) {
    size_t first = least(block * CHUNK, n);
    write(y + first, least(CHUNK, n - first), streams, [=](size_t i) { return f(x[first + i]...); }, (x + first)...);
  });
}

template <class Source>
SHARED void gather(Grid g, float* y, size_t rows, Source source) {
  size_t n = rows * source.width;
  each_block(g, [&](size_t block) {
    size_t at = block * CHUNK, end = least(at + CHUNK, n), row = at / source.width, column = at % source.width;
    while (at < end) {
      size_t count = least(source.run(column), end - at);
      const float* x = source.at(row, column);
      if ((column += count) == source.width) row++, column = 0;
      // What follows a short run lies elsewhere.
      const float* next = count <= AHEAD && row < rows ? source.at(row, column) : nullptr;
      if (x)
        write(y + at, count, n >= STREAM_FROM, [=](size_t i) { return x[i]; }, next ? next - AHEAD : x);
      else
        write(y + at, count, false, [](size_t) { return 0.0f; });
      at += count;
    }
  });
}

// Folds f(i) over [0, n). It does so in two levels, so that a long sum's small terms are not lost against its total.
template <class Fold, class F, class... Inputs>
SHARED float fold(size_t n, F f, Inputs... from_memory) {
  float total = Fold::start();
  if (n <= 4) {
    for (size_t i = 0; i < n; i++) total = Fold::with(total, f(i));
    return total;
  }
  for (size_t first = 0; first < n; first += LANES * LANES) {
    size_t end = least(first + LANES * LANES, n), i = first;
    float lanes[LANES];
    for (size_t j = 0; j < LANES; j++) lanes[j] = Fold::start();
    for (; i + LANES <= end; i += LANES) {
      (look_ahead(from_memory + i, LANES), ...);
#pragma GCC unroll 8
      for (size_t line = 0; line < LANES; line += LINE)
#pragma omp simd
        for (size_t j = line; j < line + LINE; j++) lanes[j] = Fold::with(lanes[j], f(i + j));
    }
#pragma omp simd
    for (size_t j = 0; j < end - i; j++) lanes[j] = Fold::with(lanes[j], f(i + j));
#pragma GCC unroll 8
    for (size_t half = LANES / 2; half; half /= 2)
#pragma omp simd
      for (size_t j = 0; j < half; j++) lanes[j] = Fold::with(lanes[j], lanes[j + half]);
    total = Fold::with(total, lanes[0]);
  }
  return total;
}

struct Row {
  const float* x;
  float *y, *spare;
  uint32_t n;
  bool streams;
  // Where to look ahead from: the next row, if this one is short enough to stay in the cache.
  const float* coming;

  template <class Fold, class F>
  SHARED float reduce(Fold, F f) const {
    return fold<Fold>(n, [&, x = x](size_t i) { return f(x[i]); }, coming);
  }
  template <class F>
  SHARED void update(F f) {
    for (size_t first = 0; first < n; first += 8 * LINE) {
      look_ahead(coming + first, 8 * LINE);
      write(spare + first, least(8 * LINE, n - first), false, [&, x = x + first](size_t i) { return f(x[i]); });
    }
    x = spare;
  }
  template <class F>
  SHARED void finish(F f) const {
    write(y, n, streams && x != y, [&, x = x](size_t i) { return f(x[i], i); });
  }
};

template <class F>
SHARED void each_row(Grid g, const float* x, float* y, uint32_t n, F f) {
  bool streams = size_t(g->grid[0]) * n >= STREAM_FROM;
  alignas(64) float spare[CHUNK];
  each_block(g, [&](size_t row) {
    const float* from = x + row * n;
    f(Row{from, y + row * n, n <= CHUNK ? spare : y + row * n, n, streams, n <= CHUNK ? from + n - AHEAD : from});
  });
}

// A block folds one part of one outer index, for up to COLUMNS inner ones.
template <class Fold>
SHARED void reduce(Grid g, const float* x, float* y, uint32_t n, uint32_t inner, uint32_t parts, float divisor) {
  constexpr size_t COLUMNS = 2048;
  size_t across = (inner + COLUMNS - 1) / COLUMNS;
  each_block(g, [&](size_t block) {
    size_t line = block / across, left = block % across * COLUMNS, width = least(COLUMNS, inner - left);
    size_t first = first_of_part(line % parts, parts, n), end = first_of_part(line % parts + 1, parts, n);
    const float* from = x + line / parts * n * inner + left;
    float* to = y + line * inner + left;
    if (inner == 1) {
      *to = fold<Fold>(end - first, [=](size_t i) { return from[first + i]; }, from + first) / divisor;
      return;
    }
    write(to, width, false, [](size_t) { return Fold::start(); });
    for (size_t row = first; row < end;) {
      float some[COLUMNS];
      write(some, width, false, [](size_t) { return Fold::start(); });
      size_t stop = least(row + 256, end);
      for (; row + 4 <= stop; row += 4)
        write(some, width, false, [&, at = from + row * inner, step = size_t(inner)](size_t j) {
          float two = Fold::with(at[j], at[step + j]), more = Fold::with(at[2 * step + j], at[3 * step + j]);
          return Fold::with(some[j], Fold::with(two, more));
        });
      for (; row < stop; row++)
        write(some, width, false, [&](size_t j) { return Fold::with(some[j], from[row * inner + j]); });
      write(to, width, false, [&](size_t j) { return Fold::with(to[j], some[j]); });
    }
    write(to, width, false, [=](size_t j) { return to[j] / divisor; });
  });
}

// Through a small copy: rows that are a power of two apart all fall on the same few lines of the cache.
SHARED void transpose(Grid g, const float* x, float* y, size_t m, size_t n) {
  constexpr size_t SIDE = 128;
  size_t across = (n + SIDE - 1) / SIDE;
  each_block(g, [&](size_t block) {
    size_t top = block / across * SIDE, left = block % across * SIDE;
    size_t height = least(SIDE, m - top), width = least(SIDE, n - left);
    float tile[SIDE][SIDE + LINE];
    for (size_t i = 0; i < height; i++) write(tile[i], width, false, [=](size_t j) { return x[(top + i) * n + left + j]; });
    for (size_t j = 0; j < width; j++)
      write(y + (left + j) * m + top, height, m * n >= STREAM_FROM, [&](size_t i) { return tile[i][j]; });
  });
}

// A block is one position.
SHARED void rotary(Grid g, const float* x, const float* cos, const float* sin, float* y, uint32_t, size_t heads,
                   uint32_t half) {
  each_block(g, [&](size_t at) {
    for (size_t head = at * heads; head < (at + 1) * heads; head++)
#pragma omp simd
      for (size_t j = 0; j < half; j++)
        rotate(x + 2 * head * half, y + 2 * head * half, j, half, cos[at * half + j], sin[at * half + j]);
  });
}

SHARED void attend(Query query, uint32_t d, float scale) {
  constexpr size_t KEYS = 256, MOST_D = 256;
  float sums[MOST_D] = {}, scores[KEYS];
  RunningSoftmax softmax;
  for (size_t first = 0; first < query.keys; first += KEYS) {
    size_t count = least(KEYS, query.keys - first);
    for (size_t i = 0; i < count; i++) {
      const float* key = query.k + (first + i) * query.stride;
      float score = 0;
#pragma omp simd reduction(+ : score)
      for (size_t j = 0; j < d; j++) score += query.q[j] * key[j];
      scores[i] = score * scale;
    }
    float shrink = softmax.raise(fold<Max>(count, [&](size_t i) { return scores[i]; }));
    write(scores, count, false, [&](size_t i) { return softmax.weight(scores[i]); });
    softmax.total += fold<Sum>(count, [&](size_t i) { return scores[i]; });
    write(sums, d, false, [&](size_t j) { return sums[j] * shrink; });
    for (size_t i = 0; i < count; i++)
      write(sums, d, false, [&, value = query.v + (first + i) * query.stride, weight = scores[i]](size_t j) {
        return sums[j] + weight * value[j];
      });
  }
  write(query.y, d, false, [&](size_t j) { return softmax.mean(sums[j]); });
}
