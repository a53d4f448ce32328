#include <kerndex.h>
#include <math.h>
#include <stddef.h>

#define SHARED inline __attribute__((always_inline))
#define ENTRY(name, ...) extern "C" __attribute__((flatten)) void std_##name(__VA_ARGS__, const kdx_grid* g)
#define ROW_ENTRY ENTRY
#define TILED_ENTRY ENTRY
#define HERE g

#include "cpu/functions.h"
#include "pointwise.h"
#include "rows.h"
#include "indexing.h"
#include "products.h"
#include "cpu/loops.h"
#include "cpu/tiles.h"
#include "entries.h"
