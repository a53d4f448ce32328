#include <stdint.h>

void square(const double* x, double* y, uint32_t n) {
  for (uint32_t i = 0; i < n; i++) y[i] = x[i] * x[i];
}

void square_vjp(const double* x, const double* bar_y, double* bar_x, uint32_t n) {
  for (uint32_t i = 0; i < n; i++) bar_x[i] = 2 * x[i] * bar_y[i];
}
