#include <stdint.h>

void saxpy(const float* x, float* y, uint32_t n, float a) {
  for (uint32_t i = 0; i < n; i++) y[i] += a * x[i];
}
