#include <kerndex.h>
#include <stddef.h>

enum { TILE = 16 };

/* Each block computes one tile of c. */
void matmul(const float* a, const float* b, float* c, uint32_t m, uint32_t n, uint32_t k, const kdx_grid* g) {
  for (uint64_t block = g->first; block < g->last; block++) {
    size_t left = block % g->grid[0] * TILE, top = block / g->grid[0] * TILE;
    size_t width = n - left < TILE ? n - left : TILE;
    for (size_t row = top; row < top + TILE && row < m; row++) {
      float sums[TILE] = {0};
      for (size_t i = 0; i < k; i++)
        for (size_t j = 0; j < width; j++) sums[j] += a[row * k + i] * b[i * n + left + j];
      for (size_t j = 0; j < width; j++) c[row * n + left + j] = sums[j];
    }
  }
}
