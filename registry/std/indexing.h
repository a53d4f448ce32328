// Which element goes where, for CPU and CUDA alike. An index that comes from a buffer is never trusted.
#pragma once

// A gather's output is rows of `width`. at() gives where an element comes from, or null for a zero, and run() how
// many lie side by side there.
struct Embedding {
  const float* table;
  const int64_t* ids;
  uint32_t vocab, width;
  SHARED const float* at(size_t row, uint32_t column) const {
    return uint64_t(ids[row]) < vocab ? table + ids[row] * width + column : nullptr;
  }
  SHARED uint32_t run(uint32_t column) const { return width - column; }
};

struct Concat {
  const float *a, *b;
  uint32_t m, width;
  SHARED const float* at(size_t row, uint32_t column) const {
    return column < m ? a + row * m + column : b + row * (width - m) + (column - m);
  }
  SHARED uint32_t run(uint32_t column) const { return (column < m ? m : width) - column; }
};

// The elements of new rows that fit a cache from row `start` on.
SHARED size_t appended(int64_t start, uint32_t rows, uint32_t capacity, uint32_t width) {
  if (uint64_t(start) >= capacity) return 0;
  return size_t(rows < capacity - start ? rows : capacity - start) * width;
}

// Element j of a head's first half turns with element j of its second.
SHARED void rotate(const float* x, float* y, size_t j, uint32_t half, float cos, float sin) {
  float first = x[j], second = x[j + half];
  y[j] = first * cos - second * sin;
  y[j + half] = second * cos + first * sin;
}

// One head of one query, and the keys and values that it sees.
struct Query {
  const float *q, *k, *v;
  float* y;
  size_t stride;
  uint32_t keys;

  static SHARED Query of(const float* q, const float* k, const float* v, const int64_t* past, float* y, uint32_t t,
                         uint32_t s, uint32_t heads, uint32_t kv_heads, uint32_t d, bool causal, size_t number) {
    const int64_t far = int64_t(1) << 40;
    int64_t before = !past ? int64_t(s) - t : *past > far ? far : *past;
    int64_t keys = before + (causal ? int64_t(number / heads) + 1 : int64_t(t));
    size_t head = number % heads / (heads / kv_heads) * d;
    return {q + number * d, k + head, v + head, y + number * d, size_t(kv_heads) * d,
            uint32_t(keys < 0 ? 0 : keys > s ? s : keys)};
  }
};

// A softmax over keys that come a chunk at a time. What has been summed so far shrinks when a higher score comes.
struct RunningSoftmax {
  float top = -3.4e38f, total = 0;
  SHARED float raise(float score) {
    float higher = op::larger(top, score), shrink = fn::exp(top - higher);
    top = higher;
    total *= shrink;
    return shrink;
  }
  SHARED float weight(float score) const { return fn::exp(score - top); }
  SHARED float mean(float sum) const { return total == 0 ? 0 : sum / total; }
};
