#include <stdint.h>

#ifdef __CUDACC__
extern "C" __global__
#endif
void write_one(int32_t* y) { *y = 2; }
