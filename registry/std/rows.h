// Reductions and normalisations, for CPU and CUDA alike.
//
// A backend brings a Row, which is one row of x on its way to y:
//   reduce(Fold, f)   folds f(value) over the row
//   update(f)         replaces each value with f(value)
//   finish(f)         writes f(value, column) to y
#pragma once

struct Sum {
  static SHARED float start() { return 0; }
  static SHARED float with(float a, float b) { return a + b; }
};
struct Max {
  static SHARED float start() { return -INFINITY; }
  static SHARED float with(float a, float b) { return op::larger(a, b); }
};
struct Min {
  static SHARED float start() { return INFINITY; }
  static SHARED float with(float a, float b) { return op::smaller(a, b); }
};

// The first of the n rows that a part of a reduction takes. The next part's is its end.
SHARED size_t first_of_part(size_t part, uint32_t parts, uint32_t n) { return part * n / parts; }

template <class Row>
SHARED void softmax(Row row) {
  float top = row.reduce(Max{}, [](float x) { return x; });
  row.update([=](float x) { return fn::exp(x - top); });
  float scale = 1 / row.reduce(Sum{}, [](float x) { return x; });
  row.finish([=](float x, size_t) { return x * scale; });
}

template <class Row>
SHARED void log_softmax(Row row) {
  float top = row.reduce(Max{}, [](float x) { return x; });
  float shift = fn::log(row.reduce(Sum{}, [=](float x) { return fn::exp(x - top); }));
  row.finish([=](float x, size_t) { return x - top - shift; });
}

// A weight or a bias that is left out is null.
template <class Row>
SHARED void finish_scaled(Row& row, float mean, float scale, const float* weight, const float* bias) {
  if (weight && bias)
    row.finish([=](float x, size_t i) { return (x - mean) * scale * weight[i] + bias[i]; });
  else if (weight)
    row.finish([=](float x, size_t i) { return (x - mean) * scale * weight[i]; });
  else if (bias)
    row.finish([=](float x, size_t i) { return (x - mean) * scale + bias[i]; });
  else
    row.finish([=](float x, size_t) { return (x - mean) * scale; });
}

template <class Row>
SHARED void layer_norm(Row row, const float* weight, const float* bias, float eps) {
  // Two passes: the mean of the squares less the square of the mean would lose every digit when the mean is large.
  float mean = row.reduce(Sum{}, [](float x) { return x; }) / row.n;
  float variance = row.reduce(Sum{}, [=](float x) { return (x - mean) * (x - mean); }) / row.n;
  finish_scaled(row, mean, 1 / sqrtf(variance + eps), weight, bias);
}

template <class Row>
SHARED void rms_norm(Row row, const float* weight, float eps) {
  float power = row.reduce(Sum{}, [](float x) { return x * x; }) / row.n;
  finish_scaled(row, 0, 1 / sqrtf(power + eps), weight, nullptr);
}
