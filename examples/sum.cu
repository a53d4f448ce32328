// Threads stride over x, each warp sums its threads' parts, and its first thread adds that to the total.
extern "C" __global__ void sum(const float* x, float* total, unsigned n) {
  float part = 0;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) part += x[i];
  for (int lanes = 16; lanes > 0; lanes /= 2) part += __shfl_down_sync(0xffffffff, part, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, part);
}
