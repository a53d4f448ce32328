// The cost of a launch from C++: the driver's call, in a loop.
#include <cuda.h>

extern "C" int launch_many(const void* cubin, float* x, float* y, unsigned n, float a, int calls) {
  static CUmodule module;
  static CUfunction function;
  if (!function && (cuModuleLoadData(&module, cubin) || cuModuleGetFunction(&function, module, "saxpy"))) return -1;
  void* params[] = {&x, &y, &n, &a};
  for (int i = 0; i < calls; i++)
    if (CUresult status = cuLaunchKernel(function, (n + 255) / 256, 1, 1, 256, 1, 1, 0, 0, params, 0)) return status;
  return 0;
}
