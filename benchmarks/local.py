"""Small local CPU calls, beside ctypes and tvm-ffi."""

import ctypes
import subprocess

import numpy as np
import tvm_ffi
import tvm_ffi.libinfo

import kerndex
from benchmarks.harness import ROOT, build_examples, check, saxpy_arrays
from benchmarks.timing import Row, race, repeating


def build_for_tvm(folder):
    includes = [
        f"-I{path}" for path in (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path())
    ]
    library = folder / "tvm_saxpy.so"
    command = ["c++", "-std=c++17", "-O3", "-shared", "-fPIC", *includes, ROOT / "benchmarks/tvm_saxpy.cc"]
    subprocess.run([*command, tvm_ffi.libinfo.find_libtvm_ffi(), "-o", library], check=True)
    return library


def run(folder):
    registry = kerndex.open(build_examples(folder, "cpu_object"))
    yield from small(folder, registry)
    yield from unfamiliar(registry)


def small(folder, registry):
    (folder / "saxpy.so").write_bytes(registry.find("demo.saxpy").payload)
    raw, pointer = ctypes.CDLL(folder / "saxpy.so").saxpy, np.ctypeslib.ndpointer(np.float32, 1, flags="C")
    raw.argtypes, raw.restype = [pointer, pointer, ctypes.c_uint32, ctypes.c_float], None
    resident = tvm_ffi.load_module(str(build_for_tvm(folder)))["resident"]
    saxpy, (x, y) = registry.kernel("demo.saxpy", backend="cpu"), saxpy_arrays()
    bound_y, ctypes_y, tvm_y, numpy_y = (y.copy() for _ in range(4))
    tx, ty = tvm_ffi.from_dlpack(x), tvm_ffi.from_dlpack(tvm_y)

    def checked(calls):
        for _ in range(calls):
            saxpy(x=x, y=y, a=2.0)

    def with_ctypes(calls):
        for _ in range(calls):
            raw(x, ctypes_y, len(x), 2.0)

    def with_tvm(calls):
        for _ in range(calls):
            resident(tx, ty, 2.0)

    def with_tvm_on_numpy(calls):
        for _ in range(calls):
            resident(x, numpy_y, 2.0)

    bound = repeating(saxpy.bind(x=x, y=bound_y, a=2.0))
    times = race(
        {"checked": checked, "bound": bound, "ctypes": with_ctypes, "tvm": with_tvm, "numpy": with_tvm_on_numpy},
        10_000,
        31,
        group=100,
    )
    for result in (y, bound_y, ctypes_y, tvm_y, numpy_y):
        check(result, 2 * x * 10_000 * 32)
    yield Row(
        "local CPU call, all checks", times["checked"], "ctypes, ndpointer", times["ctypes"], at_most=0.4, number=12
    )
    yield Row("local CPU call, bound", times["bound"], "tvm-ffi, numpy arrays", times["numpy"], at_most=1.0, number=12)
    yield Row("local CPU call, bound", times["bound"], "tvm-ffi, own tensors", times["tvm"], at_most=1.0, number=12)


def unfamiliar(registry):
    saxpy, (x, y) = registry.kernel("demo.saxpy", backend="cpu"), saxpy_arrays(4000)
    pairs = iter([(x[:n], y[:n]) for n in range(1, 4001)])
    fresh = race({"new": repeating(lambda: saxpy(*next(pairs), a=2.0))}, 250)
    check(y, 2 * x * np.arange(4000, 0, -1))
    yield Row("local CPU call, a shape not seen before", fresh["new"])
    loading = race({"": repeating(lambda: registry.kernel("demo.saxpy", backend="cpu"))}, 50)
    yield Row("registry.kernel(), module cached", loading[""])
