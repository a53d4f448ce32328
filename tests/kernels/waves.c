/* A primal and its derivatives, for the host and for CUDA. BUG picks what is wrong with the derivatives. */
#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define EACH(i, n) for (uint32_t i = threadIdx.x; i < (n); i += blockDim.x)
#else
#define KERNEL void
#define EACH(i, n) for (uint32_t i = 0; i < (n); i++)
#endif

enum { RIGHT, SCALED, ONE_ELEMENT, SCALAR, FORGETS_AN_OUTPUT, KINK, NOT_A_NUMBER };

#define SLOPE(i) \
  (a * cos(x[i]) * (bug == SCALED ? 1.02 : 1) + (bug == ONE_ELEMENT && i == 64 ? 1 : 0) + \
   (bug == NOT_A_NUMBER && x[i] > 1 ? NAN : 0))
#define STEP(i) (bug == FORGETS_AN_OUTPUT ? 0 : x[i] > 0 || bug == KINK)

/* y = a sin(x), and z += relu(x). */
KERNEL wave(const REAL* x, REAL* y, REAL* z, uint32_t n, REAL a) {
  EACH(i, n) y[i] = a * sin(x[i]), z[i] += x[i] > 0 ? x[i] : 0;
}

KERNEL wave_vjp(const REAL* x, const REAL* bar_y, REAL* bar_z, REAL* bar_x, REAL* bar_a, uint32_t n, REAL a, int32_t bug) {
  EACH(i, n) bar_x[i] = bar_y[i] * SLOPE(i) + bar_z[i] * STEP(i), bar_a[i] = bar_y[i] * sin(x[i]) * (bug == SCALAR ? -1 : 1);
}

KERNEL wave_jvp(const REAL* x, const REAL* dot_x, REAL* dot_y, REAL* dot_z, uint32_t n, REAL a, REAL dot_a, int32_t bug) {
  EACH(i, n) dot_y[i] = dot_x[i] * SLOPE(i) + dot_a * sin(x[i]) * (bug == SCALAR ? -1 : 1), dot_z[i] += dot_x[i] * STEP(i);
}
