// exp, log, erf, tanh and pow without branches or tables, so that loops over them vectorise. libm's do not.
#pragma once

SHARED int32_t bits(float x) { return __builtin_bit_cast(int32_t, x); }
SHARED float from_bits(int32_t x) { return __builtin_bit_cast(float, x); }

// Of several `?:` in a row, GCC makes branches that it then cannot vectorise. It leaves a mask alone.
SHARED float pick(bool condition, float yes, float no) {
  int32_t mask = -int32_t(condition);
  return from_bits((bits(yes) & mask) | (bits(no) & ~mask));
}

namespace fn {
template <class T>
SHARED T polynomial(T, T last) {
  return last;
}
template <class T, class... Rest>
SHARED T polynomial(T x, T first, Rest... rest) {
  return first + x * polynomial(x, T(rest)...);
}

// Added to a small float, it rounds that to a whole number, which the sum's lowest bits then hold.
constexpr float ROUNDER = 12582912.0f;

// e^r for |r| <= ln(2) / 2.
SHARED float near_one(float r) { return polynomial(r, 1.0f, 1.0f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f); }

// What is left of x after n times ln(2), which comes in two parts, the first so short that the product is exact.
SHARED float rest(float x, float n) { return x - n * 0.693359375f + n * 2.12194440e-4f; }

// The power of two comes in two halves, so that the result can overflow or be subnormal.
SHARED float scaled(float y, float n_plus_rounder) {
  int32_t n = int32_t(uint32_t(bits(n_plus_rounder)) - uint32_t(bits(ROUNDER))), half = n >> 1;
  return y * from_bits(uint32_t(half + 127) << 23) * from_bits(uint32_t(n - half + 127) << 23);
}

SHARED float exp(float x) {
  // A product that underflows takes a hundred times as long, and softmax's masks would make many.
  bool is_zero = x < -104;
  x = pick(is_zero, 0, x > 89 ? 89 : x);
  float rounded = x * 1.44269504f + ROUNDER;
  return pick(is_zero, 0, scaled(near_one(rest(x, rounded - ROUNDER)), rounded));
}

// For |x| < 87, or NaN.
SHARED float moderate_exp(float x) {
  float rounded = x * 1.44269504f + ROUNDER;
  return near_one(rest(x, rounded - ROUNDER)) * from_bits((uint32_t(bits(rounded)) + 127) << 23);
}

// x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
struct Split {
  float mantissa, exponent;
};
SHARED Split split(float x) {
  bool is_subnormal = x < 1.17549435e-38f;
  uint32_t raw = bits(x * pick(is_subnormal, 8388608, 1));
  int32_t exponent = int32_t(raw - 0x3f3504f3) >> 23;
  return {from_bits(raw - (uint32_t(exponent) << 23)), float(exponent) - pick(is_subnormal, 23, 0)};
}

// ln(m) = 2 atanh(s), where s = (m - 1) / (m + 1).
SHARED float log(float x) {
  auto [m, e] = split(x);
  float f = m - 1, s = f / (m + 1), u = s * s;
  float tail = u * polynomial(u, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  float y = e * 0.693359375f + (f - (s * (f - tail) + e * 2.12194440e-4f));
  y = x < INFINITY ? y : x;
  y = x == 0 ? -INFINITY : y;
  return x < 0 ? NAN : y;
}

// The coefficients of erf and tanh are least-squares fits at Chebyshev points.
SHARED float erf(float x) {
  float size = fabsf(x) > 4 ? 4 : fabsf(x);
  float near = size * polynomial(size * size, 1.12837917f, -0.376126269f, 0.112835974f, -0.0268543264f, 0.00518930726f,
                                 -0.000801881167f, 7.88234576e-05f);
  float far = 1 - moderate_exp(polynomial(size - 2, -5.36494126f, -4.41816087f, -0.923750946f, -0.0164646239f, 0.00357104103f,
                                 -0.000733500788f, 0.000135275695f, -1.97655185e-05f, 1.61402627e-06f));
  return copysignf(size < 1 ? near : far, x);
}

SHARED float tanh(float x) {
  float size = fabsf(x) > 10 ? 10 : fabsf(x), u = size * size;
  float tail = u * polynomial(u, -0.333333286f, 0.133327308f, -0.0538448032f, 0.020967546f, -0.00605296098f);
  return copysignf(size < 0.625f ? size + size * tail : 1 - 2 / (moderate_exp(2 * size) + 1), x);
}

// The logarithm is a double: its error is multiplied by as much as 150. The special cases are C's.
SHARED float pow(float a, float b) {
  float size = fabsf(a);
  auto [m, e] = split(size);
  double s = (m - 1.0) / (m + 1.0);
  double series = s * polynomial(s * s, 1.0, 1 / 3., 1 / 5., 1 / 7., 1 / 9., 1 / 11., 1 / 13.);
  e = pick(size == 0, -INFINITY, pick(size < INFINITY, e, size));
  double power = (e + 2.8853900817779268 * series) * b;
  float rough = float(power);
  float rounded = pick(rough > 130, 130, pick(rough < -152, -152, rough)) + ROUNDER;
  float left = float((power - (rounded - ROUNDER)) * 0.6931471805599453);
  float y = pick(size == 1, 1, scaled(near_one(pick(fabsf(left) > 1, 0, left)), rounded));

  // From 2^24 up, every float is even.
  float small = pick(fabsf(b) < 16777216, b, 0);
  int32_t whole = int32_t(small);
  bool is_whole = float(whole) == small;
  y = pick(is_whole, from_bits(bits(y) | (bits(a) & int32_t(uint32_t(whole) << 31))), y);
  y = pick(((a < 0) & (size < INFINITY) & !is_whole) | (b != b), NAN, y);
  return pick((a == 1) | (b == 0), 1, y);
}
}  // namespace fn
