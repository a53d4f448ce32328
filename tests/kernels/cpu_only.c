#include <kerndex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

void blocks(uint32_t* hits, const kdx_grid* g) {
  for (uint64_t b = g->first; b < g->last; b++) __atomic_fetch_add(&hits[b], g->block[0], __ATOMIC_RELAXED);
}

void threads(int64_t* ids, uint32_t n, uint32_t microseconds, const kdx_grid* g) {
  for (uint64_t b = g->first; b < g->last; b++) {
    if (microseconds) usleep(microseconds);
    ids[b] = syscall(SYS_gettid);
  }
}

void packed(void* const* params, int32_t n) {
  const float* x = *(const float**)params[0];
  float* y = *(float**)params[1];
  for (int32_t i = 0; i < n; i++) y[i] = *(float*)params[2] * x[i];
}

void leave(int32_t status) { exit(status); }

void nap(int32_t* y, uint32_t microseconds) {
  usleep(microseconds);
  *y += 1;
}

void ranged(void* const* params, int64_t first, int64_t count, int64_t n) {
  uint32_t* hits = *(uint32_t* const*)params[0];
  for (int64_t i = first; i < first + count; i++) hits[i] += (uint32_t)n;
}
