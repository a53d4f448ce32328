// What a matrix product multiplies and where its sums go, for CPU and CUDA alike. The tiling is each backend's own.
//
// Each is `a`, m rows of k, times a k x n matrix whose element is b(depth(l), column(j)). The two halves of that
// index are apart so that a loop can work out once the half that it does not change.
#pragma once

struct Product {
  const float* a;
  uint32_t m, n, k;
  static constexpr bool b_runs_along_k = false;
  SHARED uint32_t depth(uint32_t l) const { return l; }
  SHARED uint32_t column(uint32_t j) const { return j; }
};

struct Gemm : Product {
  const float* right;
  float* c;
  float alpha, beta;
  SHARED float b(size_t l, size_t j) const { return right[l * n + j]; }
  // As in BLAS, with beta = 0 what c holds is not read, so it may be NaN.
  SHARED void put(size_t i, size_t j, float sum) const {
    c[i * n + j] = beta == 0 ? alpha * sum : alpha * sum + beta * c[i * n + j];
  }
};

struct Linear : Product {
  const float *weight, *bias, *residual;
  float* y;
  static constexpr bool b_runs_along_k = true;
  SHARED float b(size_t l, size_t j) const { return weight[j * k + l]; }
  SHARED void put(size_t i, size_t j, float sum) const {
    y[i * n + j] = sum + (bias ? bias[j] : 0) + (residual ? residual[i * n + j] : 0);
  }
};

struct Axis {
  uint32_t size, kernel, stride, pad, dilation;
  SHARED uint32_t outputs() const { return (size + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1; }
};

// One group of one image: its filters times the patches of the image, which are never stored.
struct Convolution : Product {
  const float *x, *bias;
  float* y;
  Axis down, across;
  uint32_t width;

  struct Depth {
    size_t channel;
    int row, column;
  };
  struct Column {
    int row, column;
  };

  static SHARED Convolution of(const float* x, const float* weight, const float* bias, float* y, uint32_t channels,
                               uint32_t filters, uint32_t groups, Axis down, Axis across, size_t part) {
    uint32_t m = filters / groups, n = down.outputs() * across.outputs();
    uint32_t k = channels / groups * down.kernel * across.kernel;
    size_t first = part % groups * m, image = size_t(channels / groups) * down.size * across.size;
    return {{weight + first * k, m, n, k}, x + part * image, bias ? bias + first : nullptr, y + part * m * n,
            down, across, across.outputs()};
  }
  SHARED Depth depth(uint32_t l) const {
    uint32_t line = l / across.kernel;
    return {size_t(line / down.kernel) * down.size * across.size, int(line % down.kernel * down.dilation),
            int(l % across.kernel * across.dilation)};
  }
  SHARED Column column(uint32_t j) const {
    return {int(j / width * down.stride - down.pad), int(j % width * across.stride - across.pad)};
  }
  SHARED float b(Depth l, Column j) const {
    uint32_t row = l.row + j.row, column = l.column + j.column;  // In the padding, one of these is out of range.
    return row < down.size && column < across.size ? x[l.channel + size_t(row) * across.size + column] : 0;
  }
  SHARED void put(size_t i, size_t j, float sum) const { y[i * n + j] = sum + (bias ? bias[i] : 0); }

  // One element alone, for groups with too few filters to fill a tile.
  SHARED void put_alone(size_t i, uint32_t j) const {
    const float *weight = a + i * k, *end = weight + k;
    Column at = column(j);
    float sum = 0;
    for (size_t channel = 0; weight < end; channel += size_t(down.size) * across.size)
      for (uint32_t r = 0; r < down.kernel; r++)
        for (uint32_t s = 0; s < across.kernel; s++)
          sum += *weight++ * b({channel, int(r * down.dilation), int(s * across.dilation)}, at);
    put(i, j, sum);
  }
};

template <class P>
constexpr bool is_convolution = false;
template <>
constexpr bool is_convolution<Convolution> = true;
