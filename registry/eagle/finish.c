#define SHARED static inline
#include "finish.h"

void finish(const REAL* rows, const REAL* lost, REAL* cell, uint32_t n, int32_t op) {
  *cell = ended(gathered(rows, lost, n, 0, 1, op));
}
