/* Ends a reduction over samples. A plugin has left a row for every 32 of them and, for a sum, what each row's
   rounding has lost. Partial sums are doubles that keep their own loss, so their order hardly matters. */
#include <math.h>
#include <stdint.h>

enum { SUM, MAX, MIN };

typedef struct {
  double value, lost;
} partial;

SHARED partial nothing(int32_t op) {
  partial start = {op == SUM ? 0.0 : op == MAX ? -INFINITY : INFINITY, 0.0};
  return start;
}

SHARED partial joined(partial a, partial b, int32_t op) {
  if (op != SUM) return a.value != a.value || (op == MAX ? a.value > b.value : a.value < b.value) ? a : b;
  double sum = a.value + b.value, taken = sum - a.value;
  partial both = {sum, a.lost + b.lost + ((a.value - (sum - taken)) + (b.value - taken))};
  return both;
}

SHARED partial gathered(const REAL* rows, const REAL* lost, uint32_t n, uint32_t first, uint32_t step, int32_t op) {
  partial total = nothing(op);
  for (uint64_t i = first; i < n; i += step) {
    partial row = {rows[i], lost ? lost[i] : 0.0};
    total = joined(total, row, op);
  }
  return total;
}

/* Beside an infinity, the loss is NaN. */
SHARED REAL ended(partial total) { return (REAL)(isfinite(total.value) ? total.value + total.lost : total.value); }
