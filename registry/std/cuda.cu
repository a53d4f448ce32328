#include <math.h>
#include <stdint.h>

#define SHARED __device__ __forceinline__
#define ENTRY(name, ...) extern "C" __global__ void std_##name(__VA_ARGS__)
#define ROW_ENTRY(name, ...) extern "C" __global__ void __launch_bounds__(1024) std_##name(__VA_ARGS__)
#define TILED_ENTRY(name, ...) extern "C" __global__ void __launch_bounds__(256, 2) std_##name(__VA_ARGS__)
#define HERE Grid{}

SHARED float pick(bool condition, float yes, float no) { return condition ? yes : no; }

namespace fn {
SHARED float exp(float x) { return expf(x); }
SHARED float log(float x) { return logf(x); }
SHARED float erf(float x) { return erff(x); }
SHARED float tanh(float x) { return tanhf(x); }
SHARED float pow(float a, float b) { return powf(a, b); }
}  // namespace fn

#include "pointwise.h"
#include "rows.h"
#include "indexing.h"
#include "products.h"
#include "cuda/loops.h"
#include "cuda/tiles.h"
#include "entries.h"
