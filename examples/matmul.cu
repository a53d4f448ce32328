constexpr int TILE = 16;

// Each block computes one tile of c, from tiles of a and b that it passes through dynamic shared memory.
extern "C" __global__ void matmul(const float* a, const float* b, float* c, unsigned m, unsigned n, unsigned k) {
  extern __shared__ float tiles[][TILE][TILE];
  unsigned x = threadIdx.x, y = threadIdx.y;
  size_t row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (size_t start = 0; start < k; start += TILE) {
    tiles[0][y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
    tiles[1][y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0;
    __syncthreads();
    for (int i = 0; i < TILE; i++) sum += tiles[0][y][i] * tiles[1][i][x];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}
