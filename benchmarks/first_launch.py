"""One process's first launch of a kernel, once its context is ready. Prints the milliseconds."""

import ctypes
import sys
import time

import numpy as np
from cuda.bindings import driver

import kerndex
from benchmarks.harness import SMALL, check, saxpy_arrays

side, path = sys.argv[1:]
registry = kerndex.open(path)
here = registry.on("cuda")
x, y = saxpy_arrays()
dx, dy = here.put(x), here.put(y)
image = bytes(registry.find("demo.saxpy", 1, "cuda_ptx").payload) + b"\0"

with here.runtime.backend.current():
    started = time.perf_counter()
    if side == "kerndex":
        here.kernel("demo.saxpy", 1)(x=dx, y=dy, a=2.0)
    else:
        function = driver.cuModuleGetFunction(driver.cuModuleLoadData(image)[1], b"saxpy")[1]
        values = (dx.memory.address, dy.memory.address, SMALL, 2.0)
        types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_float)
        driver.cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, 0, (values, types), 0)
    here.synchronize()
    taken = time.perf_counter() - started
check(dy.numpy(), np.float32(2) * x)
print(taken * 1e3)
