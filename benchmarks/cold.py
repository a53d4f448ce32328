"""From a new process with an empty cache to the first result, against 23,000 kernels, beside compiling from source."""

import importlib.util
import os
import subprocess
import sys
import tempfile

import kerndex
from benchmarks.harness import EXAMPLES, build_examples, nginx, serving, write_many
from benchmarks.timing import Row, race, repeating
from kerndex.registry.copying import copies
from kerndex.registry.toolchain import find_nvcc

KERNELS, SIZE = 23_000, 187_000

ARRAYS = "import sys, numpy as np\nx, y = np.arange(256, dtype=np.float32), np.zeros(256, np.float32)\n"
CHECK = "\nassert (y == 2 * x).all()"
FETCHING = "import kerndex; kerndex.open(sys.argv[1]).kernel('demo.saxpy', 1, backend=sys.argv[2])(x=x, y=y, a=2)"
WITH_CC = """
import ctypes, subprocess
subprocess.run(["cc", "-O3", "-shared", "-fPIC", sys.argv[1], "-o", "k.so"], check=True)
ctypes.CDLL("./k.so").saxpy(*(ctypes.c_void_p(a.ctypes.data) for a in (x, y)), 256, ctypes.c_float(2))
"""
WITH_NVCC = """
import subprocess
from cuda.bindings import driver as cu
compiling = subprocess.Popen([sys.argv[2], "-cubin", "-arch", sys.argv[3], sys.argv[1], "-o", "k.cubin"])
cu.cuInit(0)
cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(0)[1])
assert compiling.wait() == 0
function = cu.cuModuleGetFunction(cu.cuModuleLoad(b"k.cubin")[1], b"saxpy")[1]
dx, dy = (int(cu.cuMemAlloc(1024)[1]) for _ in range(2))
cu.cuMemcpyHtoD(dx, x, 1024), cu.cuMemcpyHtoD(dy, y, 1024)
values = [np.array([dx], np.uint64), np.array([dy], np.uint64), np.array([256], np.uint32), np.array([2], np.float32)]
pointers = np.array([value.ctypes.data for value in values], np.uint64)
cu.cuLaunchKernel(function, 1, 1, 1, 256, 1, 1, 0, 0, pointers.ctypes.data, 0)
cu.cuMemcpyDtoH(y, dy, 1024)
"""
WITH_NVRTC = """
import cupy
dx, dy = cupy.asarray(x), cupy.asarray(y)
cupy.RawKernel(open(sys.argv[1]).read(), "saxpy")((1,), (256,), (dx, dy, np.uint32(256), np.float32(2)))
y = dy.get()
"""


def run(folder):
    has_gpu = os.path.exists("/dev/nvidiactl") and find_nvcc()
    demo = kerndex.open(build_examples(folder, *(() if has_gpu else ("cpu_object",))))
    path = write_many(folder / "many.kdx", KERNELS - 3, SIZE, copies(demo.verify()))
    with serving(path) as (url, _):
        times = race_processes(
            folder, ours=[FETCHING, url, "cpu"], cc=[WITH_CC, EXAMPLES / "saxpy.c"], numpy=["y = 2 * x"]
        )
        yield Row("first CPU result, from a server", times["ours"], "cc + ctypes", times["cc"], "ms")
        yield Row("of both, Python and numpy alone", times["numpy"], unit="ms")
        if has_gpu:
            source, arch = EXAMPLES / "saxpy.cu", demo.on("cuda").device.arch
            peers = {"nvcc": [WITH_NVCC, source, find_nvcc(), arch]}
            peers |= {"CuPy, NVRTC": [WITH_NVRTC, source]} if importlib.util.find_spec("cupy") else {}
            times = race_processes(folder, ours=[FETCHING, url, "cuda"], **peers)
            yield from (Row("first CUDA result, from a server", times["ours"], p, times[p], "ms") for p in peers)
    with nginx(folder) as url:
        times = race_processes(folder, ours=[FETCHING, f"{url}/many.kdx", "cpu"], cc=[WITH_CC, EXAMPLES / "saxpy.c"])
        yield Row("first CPU result, from nginx", times["ours"], "cc + ctypes", times["cc"], "ms")


def race_processes(folder, **sides):
    def process(script, *arguments):
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            caches = dict.fromkeys(("KERNDEX_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            command = [sys.executable, "-c", ARRAYS + script + CHECK, *arguments]
            subprocess.run(command, check=True, cwd=empty, env=os.environ | caches)

    times = race({name: repeating(lambda side=side: process(*side)) for name, side in sides.items()}, 1, rounds=7)
    return {name: microseconds / 1e3 for name, microseconds in times.items()}
