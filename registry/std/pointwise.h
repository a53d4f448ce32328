// The elementwise maths, for CPU and CUDA alike. The includer defines SHARED, pick(condition, yes, no), and exp, log,
// erf, tanh and pow in `fn`. Every choice is a selection between two values, which a compiler can vectorise.
#pragma once

namespace op {
SHARED float add(float a, float b) { return a + b; }
SHARED float sub(float a, float b) { return a - b; }
SHARED float mul(float a, float b) { return a * b; }
SHARED float div(float a, float b) { return a / b; }
SHARED float pow(float a, float b) { return fn::pow(a, b); }
SHARED float neg(float x) { return -x; }
SHARED float abs(float x) { return fabsf(x); }
SHARED float sqrt(float x) { return sqrtf(x); }
SHARED float exp(float x) { return fn::exp(x); }
SHARED float log(float x) { return fn::log(x); }
SHARED float erf(float x) { return fn::erf(x); }
SHARED float tanh(float x) { return fn::tanh(x); }
SHARED float floor(float x) { return floorf(x); }
SHARED float ceil(float x) { return ceilf(x); }
SHARED float round(float x) { return rintf(x); }

// Unlike fmaxf and fminf, these give NaN if either is.
SHARED float larger(float a, float b) { return pick((a > b) | (a != a), a, b); }
SHARED float smaller(float a, float b) { return pick((a < b) | (a != a), a, b); }

SHARED float clip(float x, float low, float high) { return smaller(larger(x, low), high); }
SHARED float relu(float x) { return x < 0 ? 0 : x; }
SHARED float leaky_relu(float x, float slope) { return x > 0 ? x : x * slope; }
SHARED float sigmoid(float x) { return 1 / (1 + fn::exp(-x)); }
SHARED float silu(float x) { return x / (1 + fn::exp(-x)); }
SHARED float gelu(float x) { return 0.5f * x * (1 + fn::erf(x * 0.707106781f)); }
SHARED float hard_swish(float x) { return x * (clip(x + 3, 0, 6) * (1.0f / 6)); }
}  // namespace op
