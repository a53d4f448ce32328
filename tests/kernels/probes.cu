#include "probes.c"

KERNEL blocks(uint32_t* hits) {
  if (threadIdx.x == 0) atomicAdd(&hits[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x], blockDim.x);
}

KERNEL shared_bytes(uint32_t* y, uint32_t size) {
  __shared__ volatile uint8_t fixed[16];
  extern __shared__ volatile uint8_t dynamic[];
  EACH(i, size) dynamic[i] = 1;
  EACH(i, 16) fixed[i] = 1;
  EACH(i, size) *y += dynamic[i];
  EACH(i, 16) *y += fixed[i];
}

KERNEL cluster_size(uint32_t* y) {
#if __CUDA_ARCH__ >= 900
  *y = __clusterSizeInBlocks();
#endif
}

KERNEL trap(int32_t* y) { __trap(); }
