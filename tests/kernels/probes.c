/* Kernels that show what they were given. They compile as C and as CUDA, where they run as one thread. */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#else
#define KERNEL void
#endif
#define EACH(i, n) for (uint64_t i = 0; i < (uint64_t)(n); i++)

KERNEL scale(const float* x, float* y, uint32_t n, float a) { EACH(i, n) y[i] = a * x[i]; }

KERNEL add_bias(const float* x, const float* bias, float* y, uint32_t n) {
  EACH(i, n) y[i] = x[i] + (bias ? bias[i] : -1);
}

KERNEL min_max(const int32_t* x, int32_t* low, int32_t* high, uint32_t n) {
  *low = x[0];
  EACH(i, n) if (x[i] < *low) *low = x[i];
  if (!high) return;
  *high = x[0];
  EACH(i, n) if (x[i] > *high) *high = x[i];
}

KERNEL count_up(uint32_t* total, uint32_t by) { *total += by; }

KERNEL echo(int64_t* s, uint64_t* u, double* f, bool b, int8_t i8, int16_t i16, int32_t i32, int64_t i64, uint8_t u8,
            uint16_t u16, uint32_t u32, uint64_t u64, float f32, double f64) {
  s[0] = i8, s[1] = i16, s[2] = i32, s[3] = i64;
  u[0] = b, u[1] = u8, u[2] = u16, u[3] = u32, u[4] = u64;
  f[0] = f32, f[1] = f64;
}

KERNEL copy_bytes(const uint8_t* x, uint8_t* y, uint64_t size) { EACH(i, size) y[i] = x[i]; }

typedef struct { int8_t sign; double by; } Factor;
typedef struct { const float* data; uint8_t skip; Factor factor; uint16_t count; } Span;
typedef struct { float shift; int32_t first; } Small;

KERNEL structs(float* y, Span span, Small small) {
  EACH(i, span.count) y[i] = span.data[i + span.skip] * span.factor.sign * span.factor.by + small.shift + small.first;
}

KERNEL by_reference(const uint32_t* n, float* y, const float* a) { EACH(i, *n) y[i] = *a + i; }

KERNEL row_sums(const float* x, float* y, int64_t* seen, int32_t m, int32_t n, int64_t stride) {
  *seen = stride;
  EACH(i, m) {
    y[i] = 0;
    EACH(j, n) y[i] += x[i * stride + j];
  }
}

KERNEL address(const uint8_t* x, uint64_t* y) { y[0] = (uintptr_t)x % 64, y[1] = x[0]; }

KERNEL store(uint64_t* y, uint64_t value) { *y = value; }

KERNEL write_one(int32_t* y) { *y = 1; }

KERNEL forgetful(int32_t* y) {}

/* Writes at `where` unless it is 0. */
KERNEL crash(int32_t* y, uint64_t where) {
  if (where) *(volatile int32_t*)where = 1;
  *y += 1;
}

KERNEL spin(volatile int32_t* y, uint64_t turns) { EACH(i, turns) *y += 1; }
