#define SHARED static __device__
#include "finish.h"

/* One block, of a power of two of threads. */
extern "C" __global__ void finish(const REAL* rows, const REAL* lost, REAL* cell, uint32_t n, int32_t op) {
  __shared__ partial totals[1024];
  totals[threadIdx.x] = gathered(rows, lost, n, threadIdx.x, blockDim.x, op);
  for (uint32_t half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) totals[threadIdx.x] = joined(totals[threadIdx.x], totals[threadIdx.x + half], op);
  }
  if (threadIdx.x == 0) *cell = ended(totals[0]);
}
