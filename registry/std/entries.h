// Every entry, once. A backend defines ENTRY, which adds what else its entries take, HERE, which passes that on,
// and the loops that are called here.
#pragma once

#define UNARY(name) \
  ENTRY(name, const float* x, float* y, uint32_t n) { pointwise(HERE, y, n, [](float v) { return op::name(v); }, x); }
#define BINARY(name)                                                              \
  ENTRY(name, const float* a, const float* b, float* y, uint32_t n) {             \
    pointwise(HERE, y, n, [](float u, float v) { return op::name(u, v); }, a, b); \
  }
#define REDUCTION(name, Fold)                                                                                      \
  ENTRY(name, const float* x, float* y, uint32_t n, uint32_t inner, uint32_t parts, float divisor) { \
    reduce<Fold>(HERE, x, y, n, inner, parts, divisor);                                                            \
  }

BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(pow)
UNARY(neg) UNARY(abs) UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(erf) UNARY(floor) UNARY(ceil) UNARY(round)
UNARY(relu) UNARY(sigmoid) UNARY(tanh) UNARY(gelu) UNARY(silu) UNARY(hard_swish)
REDUCTION(sum, Sum) REDUCTION(max, Max) REDUCTION(min, Min)

ENTRY(clip, const float* x, float* y, uint32_t n, float low, float high) {
  pointwise(HERE, y, n, [=](float v) { return op::clip(v, low, high); }, x);
}
ENTRY(leaky_relu, const float* x, float* y, uint32_t n, float slope) {
  pointwise(HERE, y, n, [=](float v) { return op::leaky_relu(v, slope); }, x);
}

ROW_ENTRY(softmax, const float* x, float* y, uint32_t n) {
  each_row(HERE, x, y, n, [](Row row) { softmax(row); });
}
ROW_ENTRY(log_softmax, const float* x, float* y, uint32_t n) {
  each_row(HERE, x, y, n, [](Row row) { log_softmax(row); });
}
ROW_ENTRY(layer_norm, const float* x, const float* weight, const float* bias, float* y, uint32_t n, float eps) {
  each_row(HERE, x, y, n, [=](Row row) { layer_norm(row, weight, bias, eps); });
}
ROW_ENTRY(rms_norm, const float* x, const float* weight, float* y, uint32_t n, float eps) {
  each_row(HERE, x, y, n, [=](Row row) { rms_norm(row, weight, eps); });
}

TILED_ENTRY(matmul, const float* a, const float* b, float* c, uint32_t m, uint32_t n, uint32_t k) {
  multiply(HERE, [=](size_t) { return Gemm{{a, m, n, k}, b, c, 1, 0}; });
}
TILED_ENTRY(gemm, const float* a, const float* b, float* c, uint32_t m, uint32_t n, uint32_t k, float alpha,
            float beta) {
  multiply(HERE, [=](size_t) { return Gemm{{a, m, n, k}, b, c, alpha, beta}; });
}
TILED_ENTRY(linear, const float* x, const float* weight, const float* bias, const float* residual, float* y,
            uint32_t m, uint32_t n, uint32_t k) {
  linear(HERE, Linear{{x, m, n, k}, weight, bias, residual, y});
}
TILED_ENTRY(conv2d, const float* x, const float* weight, const float* bias, float* y, uint32_t channels,
            uint32_t filters, uint32_t groups, Axis down, Axis across) {
  multiply(HERE, [=](size_t part) {
    return Convolution::of(x, weight, bias, y, channels, filters, groups, down, across, part);
  });
}

ENTRY(transpose, const float* x, float* y, uint32_t m, uint32_t n) { transpose(HERE, x, y, m, n); }
ENTRY(concat, const float* a, const float* b, float* y, uint32_t rows, uint32_t m, uint32_t width) {
  gather(HERE, y, rows, Concat{a, b, m, width});
}
ENTRY(embedding, const float* table, const int64_t* ids, float* y, uint32_t vocab, uint32_t width, uint32_t n) {
  gather(HERE, y, n, Embedding{table, ids, vocab, width});
}
ENTRY(cache_write, const float* x, const int64_t* start, float* cache, uint32_t t, uint32_t capacity, uint32_t width) {
  if (size_t count = appended(*start, t, capacity, width))
    pointwise(HERE, cache + *start * width, count, [](float v) { return v; }, x);
}
ENTRY(rotary, const float* x, const float* cos, const float* sin, float* y, uint32_t t, uint32_t heads, uint32_t d) {
  rotary(HERE, x, cos, sin, y, t, heads, d / 2);
}
ENTRY(attention, const float* q, const float* k, const float* v, const int64_t* past, float* y, uint32_t t, uint32_t s,
      uint32_t heads, uint32_t kv_heads, uint32_t d, float scale, bool causal) {
  each_block(HERE, [=](size_t number) {
    attend(Query::of(q, k, v, past, y, t, s, heads, kv_heads, d, causal, number), d, scale);
  });
}
