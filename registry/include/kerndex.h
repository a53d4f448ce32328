/* For CPU kernels built with abi = "grid". */
#ifndef KERNDEX_H
#define KERNDEX_H

#include <stdint.h>

/* The entry's last parameter points at one of these, valid until the entry returns.
 *
 * The entry runs the blocks from `first` up to, and not including, `last`. Blocks are numbered with x
 * fastest: block b is at x = b % grid[0], y = b / grid[0] % grid[1], z = b / grid[0] / grid[1].
 *
 * One launch may call the entry many times, from several threads at once, with ranges that cover the grid
 * exactly once. So, as on a GPU, blocks run in no set order, and what two blocks both write needs atomics.
 */
typedef struct kdx_grid {
  uint32_t grid[3];
  uint32_t block[3];
  uint64_t first;
  uint64_t last;
} kdx_grid;

#endif
