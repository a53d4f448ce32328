/* What judges the library in `kerndex conform`: each op by its definition, in doubles, with libm. It shares no code
 * with the kernels, so that a mistake in theirs cannot hide. */
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EACH(i, n) for (size_t i = 0; i < (n); i++)
#define UNARY(name, value)                                \
  void ref_##name(const float* xs, float* y, uint32_t n) { \
    EACH(i, n) { double x = xs[i]; y[i] = value; }        \
  }
#define BINARY(name, value)                                                 \
  void ref_##name(const float* as, const float* bs, float* y, uint32_t n) { \
    EACH(i, n) { double a = as[i], b = bs[i]; y[i] = value; }               \
  }
#define REDUCTION(name, start, next, result)                                              \
  void ref_##name(const float* x, float* y, uint32_t outer, uint32_t n, uint32_t inner) { \
    EACH(o, outer) EACH(j, inner) {                                                       \
      double total = start;                                                               \
      EACH(i, n) { double v = x[(o * n + i) * inner + j]; total = next; }                 \
      y[o * inner + j] = result;                                                          \
    }                                                                                     \
  }

static double most(double a, double b) { return isnan(a) || isnan(b) ? NAN : a > b ? a : b; }
static double least(double a, double b) { return -most(-a, -b); }

BINARY(add, a + b) BINARY(sub, a - b) BINARY(mul, a * b) BINARY(div, a / b) BINARY(pow, pow(a, b))
UNARY(neg, -x) UNARY(abs, fabs(x)) UNARY(sqrt, sqrt(x)) UNARY(exp, exp(x)) UNARY(log, log(x)) UNARY(erf, erf(x))
UNARY(floor, floor(x)) UNARY(ceil, ceil(x)) UNARY(round, nearbyint(x)) UNARY(tanh, tanh(x)) UNARY(relu, most(x, 0))
UNARY(sigmoid, 1 / (1 + exp(-x))) UNARY(silu, x / (1 + exp(-x))) UNARY(gelu, x / 2 * erfc(-x / sqrt(2)))
UNARY(hard_swish, x * least(most(x + 3, 0), 6) / 6)
REDUCTION(sum, 0, total + v, total) REDUCTION(mean, 0, total + v, total / n)
REDUCTION(max, -INFINITY, most(total, v), total) REDUCTION(min, INFINITY, least(total, v), total)

void ref_clip(const float* x, float* y, uint32_t n, float low, float high) { EACH(i, n) y[i] = least(most(x[i], low), high); }

void ref_leaky_relu(const float* x, float* y, uint32_t n, float slope) { EACH(i, n) y[i] = x[i] > 0 ? x[i] : x[i] * slope; }

void ref_softmax(const float* x, float* y, uint32_t rows, uint32_t n, bool is_log) {
  for (; rows--; x += n, y += n) {
    double top = -INFINITY, total = 0;
    EACH(i, n) top = most(top, x[i]);
    EACH(i, n) total += exp(x[i] - top);
    EACH(i, n) y[i] = is_log ? x[i] - top - log(total) : exp(x[i] - top) / total;
  }
}

void ref_norm(const float* x, const float* weight, const float* bias, float* y, uint32_t rows, uint32_t n, float eps,
              bool centres) {
  for (; rows--; x += n, y += n) {
    double mean = 0, power = 0;
    EACH(i, centres ? n : 0) mean += (double)x[i] / n;
    EACH(i, n) power += (x[i] - mean) * (x[i] - mean) / n;
    EACH(i, n) y[i] = (x[i] - mean) / sqrt(power + eps) * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
  }
}

void ref_gemm(const float* a, const float* b, float* c, uint32_t m, uint32_t n, uint32_t k, float alpha, float beta) {
  EACH(i, m) EACH(j, n) {
    double sum = 0;
    EACH(l, k) sum += (double)a[i * k + l] * b[l * n + j];
    c[i * n + j] = alpha * sum + (beta == 0 ? 0 : (double)beta * c[i * n + j]);
  }
}

void ref_linear(const float* x, const float* weight, const float* bias, const float* residual, float* y, uint32_t m,
                uint32_t n, uint32_t k) {
  EACH(i, m) EACH(j, n) {
    double sum = (double)(bias ? bias[j] : 0) + (residual ? residual[i * n + j] : 0);
    EACH(l, k) sum += (double)x[i * k + l] * weight[j * k + l];
    y[i * n + j] = sum;
  }
}

struct axis {
  uint32_t size, kernel, stride, pad, dilation;
};

void ref_conv2d(const float* x, const float* weight, const float* bias, float* y, uint32_t channels, uint32_t filters,
                uint32_t groups, struct axis down, struct axis across, uint32_t batch) {
  size_t taken = channels / groups;
  int64_t last_top = (int64_t)down.size + down.pad - (int64_t)down.dilation * (down.kernel - 1);
  int64_t last_left = (int64_t)across.size + across.pad - (int64_t)across.dilation * (across.kernel - 1);
  EACH(image, batch) EACH(filter, filters)
    for (int64_t top = -(int64_t)down.pad; top < last_top; top += down.stride)
      for (int64_t left = -(int64_t)across.pad; left < last_left; left += across.stride) {
        double sum = bias ? bias[filter] : 0;
        const float* w = weight + filter * taken * down.kernel * across.kernel;
        EACH(c, taken) EACH(r, down.kernel) EACH(s, across.kernel) {
          int64_t row = top + r * down.dilation, column = left + s * across.dilation;
          size_t plane = image * channels + filter / (filters / groups) * taken + c;
          bool is_inside = row >= 0 && row < down.size && column >= 0 && column < across.size;
          sum += (double)*w++ * (is_inside ? x[(plane * down.size + row) * across.size + column] : 0);
        }
        *y++ = sum;
      }
}

void ref_transpose(const float* x, float* y, uint32_t m, uint32_t n) { EACH(i, m) EACH(j, n) y[j * m + i] = x[i * n + j]; }

void ref_concat(const float* a, const float* b, float* y, uint32_t rows, uint32_t m, uint32_t width) {
  EACH(i, rows) EACH(j, width) *y++ = j < m ? *a++ : *b++;
}

void ref_embedding(const float* table, const int64_t* ids, float* y, uint32_t vocab, uint32_t width, uint32_t n) {
  EACH(i, n) EACH(j, width) *y++ = ids[i] >= 0 && ids[i] < vocab ? table[ids[i] * width + j] : 0;
}

void ref_cache_write(const float* x, const int64_t* start, float* cache, uint32_t t, uint32_t capacity, uint32_t width) {
  EACH(i, *start < 0 ? 0 : t) EACH(j, *start + i < capacity ? width : 0) cache[(*start + i) * width + j] = x[i * width + j];
}

void ref_rotary(const float* x, const float* cos, const float* sin, float* y, uint32_t t, uint32_t heads, uint32_t d) {
  size_t half = d / 2;
  EACH(at, t) EACH(head, heads) {
    EACH(j, d) y[j] = (double)x[j] * cos[at * half + j % half] + (double)(j < half ? -x[j + half] : x[j - half]) * sin[at * half + j % half];
    x += d, y += d;
  }
}

/* The scores must be small enough for exp() in a double. */
void ref_attention(const float* q, const float* k, const float* v, const int64_t* past, float* y, uint32_t t, uint32_t s,
                   uint32_t heads, uint32_t kv_heads, uint32_t d, float scale, bool causal) {
  double before = past ? *past : (double)s - t;
  EACH(at, t) EACH(head, heads) {
    double sums[256] = {0}, total = 0;
    for (size_t key = 0; key < s && key <= before + (causal ? at : t - 1); key++) {
      size_t where = (key * kv_heads + head * kv_heads / heads) * d;
      double score = 0;
      EACH(j, d) score += (double)q[j] * k[where + j];
      double weight = exp(score * scale);
      total += weight;
      EACH(j, d) sums[j] += weight * v[where + j];
    }
    EACH(j, d) y[j] = total ? sums[j] / total : 0;
    q += d, y += d;
  }
}
