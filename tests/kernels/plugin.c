/* An eagle plugin with the first ABI, which hawk no longer writes, for the host and for CUDA. */
#include <stdint.h>

typedef struct { REAL* data; uint64_t samples, component_stride, sample_stride; int32_t device_type, device_id; } vector;
typedef struct { void* data; uint64_t samples, stride; int32_t device_type, device_id; } handle;

#ifdef __CUDACC__
#define SHARED static __device__
enum { DEVICE = 2 };
#else
#define SHARED static
enum { DEVICE = 1 };
#endif

#define AT(type, plane) ((type*)plane.data)[i * plane.stride]
#define COMPONENT(plane, c) plane.data[(c) * plane.component_stride + i * plane.sample_stride]

SHARED void sample(uint32_t i, vector out, vector v, vector a, handle mass, handle table, handle terminated, handle age,
                   handle steps, REAL k, int64_t by, uint32_t n) {
  if (AT(uint8_t, terminated) || out.device_type != DEVICE || mass.device_type != DEVICE || v.samples != n) return;
  for (int c = 0; c < 3; c++) COMPONENT(out, c) += k * AT(REAL, mass) * COMPONENT(v, c) + COMPONENT(a, 3 + c);
  AT(REAL, age) += ((REAL*)table.data)[(i % 2) * 3 + 2];
  AT(int64_t, steps) += by + n;
}

#ifdef __CUDACC__
extern "C" __global__ void raptor_kernel(vector out, vector v, vector a, handle mass, handle table, handle terminated,
                                         handle age, handle steps, REAL k, int64_t by, uint32_t n) {
  uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) sample(i, out, v, a, mass, table, terminated, age, steps, k, by, n);
}
#else
#define P(type, index) *(type*)params[index]
void raptor_kernel_host(void* const* params, int32_t n) {
  for (int32_t i = 0; i < n; i++)
    sample(i, P(vector, 0), P(vector, 1), P(vector, 2), P(handle, 3), P(handle, 4), P(handle, 5), P(handle, 6),
           P(handle, 7), P(REAL, 8), P(int64_t, 9), P(uint32_t, 10));
}

#include <stdio.h>
#include <stdlib.h>
__attribute__((constructor)) static void tell(void) {
  if (getenv("PLUGIN_LOADED")) fclose(fopen(getenv("PLUGIN_LOADED"), "w"));
}
#endif
