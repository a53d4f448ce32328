#include <kerndex.h>

/* Each block sums an equal share of x. Ranges of blocks run at once, so the total is added atomically. */
void sum(const float* x, float* total, uint32_t n, const kdx_grid* g) {
  double part = 0;
  for (uint64_t i = n * g->first / g->grid[0]; i < n * g->last / g->grid[0]; i++) part += x[i];

  float seen, next;
  __atomic_load(total, &seen, __ATOMIC_RELAXED);
  do next = seen + (float)part;
  while (!__atomic_compare_exchange(total, &seen, &next, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}
