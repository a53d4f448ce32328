"""Small local CUDA launches on torch tensors, beside Triton, CuPy and C++."""

import ctypes
import os
import subprocess
import sys
import tempfile

import cupy
import numpy as np
import torch
import triton
import triton.language as tl

import kerndex
from benchmarks.harness import EXAMPLES, LARGE, ROOT, SMALL, Missing, build_examples, check, saxpy_arrays, serving
from benchmarks.timing import Row, Timing, race, repeating
from kerndex.registry.toolchain import find_nvcc

# Fewer than the driver's queue holds, so that this times the calls and not the GPU.
CALLS, ROUNDS = 500, 201
STAGES = 100


@triton.jit
def triton_saxpy(x, y, n, a, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i, i < n) + a * tl.load(x + i, i < n), i < n)


def run(folder):
    if not torch.cuda.is_available():
        raise Missing("there is no GPU")
    path = build_examples(folder)
    here = kerndex.open(path).on("cuda")
    print(here.device)
    yield from small(folder, here, kerndex.open(path))
    yield graph(here)
    yield first_launch(folder, path)
    yield from others(here, path)


def small(folder, here, registry):
    saxpy = here.kernel("demo.saxpy", 1)
    source = (ROOT / "benchmarks/cuda_loop.cu", "-o", folder / "loop.so")
    subprocess.run([find_nvcc(), "-O3", "-shared", "-Xcompiler", "-fPIC", *source, "-lcuda"], check=True)
    launch_many = ctypes.CDLL(folder / "loop.so").launch_many
    launch_many.argtypes = [ctypes.c_char_p, *[ctypes.c_void_p] * 2, ctypes.c_uint, ctypes.c_float, ctypes.c_int]
    image = bytes(registry.find(*saxpy.variant.key, saxpy.variant.arch).payload)
    raw = cupy.RawKernel((EXAMPLES / "saxpy.cu").read_text(), "saxpy")

    host_x, host_y = saxpy_arrays()
    x = torch.from_numpy(host_x).cuda()
    y, bound_y, triton_y, cpp_y, cupy_y = (torch.from_numpy(host_y).cuda() for _ in range(5))
    again = saxpy.bind(x=x, y=bound_y, a=2.0)
    cx, cy, n, a = cupy.asarray(x), cupy.asarray(cupy_y), np.uint32(SMALL), np.float32(2)

    def checked(calls):
        for _ in range(calls):
            saxpy(x=x, y=y, a=2.0)

    def with_triton(calls):
        for _ in range(calls):
            triton_saxpy[(1,)](x, triton_y, SMALL, 2.0, BLOCK=256)

    def with_cupy(calls):
        for _ in range(calls):
            raw((1,), (256,), (cx, cy, n, a))

    def with_cpp(calls):
        assert launch_many(image, x.data_ptr(), cpp_y.data_ptr(), SMALL, 2.0, calls) == 0

    sides = {"checked": checked, "bound": repeating(again), "Triton": with_triton, "CuPy": with_cupy, "C++": with_cpp}
    times = race(sides, CALLS, ROUNDS, after=torch.cuda.synchronize)
    for result in (y, bound_y, triton_y, cpp_y, cupy_y):
        check(result.cpu().numpy(), 2 * host_x * CALLS * (ROUNDS + 1))
    yield Row("local CUDA call, all checks", times["checked"], "Triton", times["Triton"], at_most=0.5, number=13)
    yield Row("local CUDA call, all checks", times["checked"], "CuPy, unchecked", times["CuPy"], at_most=1.0, number=13)
    yield Row("local CUDA call, bound", times["bound"], "C++", times["C++"], at_most=1.3, number=13)


def graph(here):
    raw = cupy.RawKernel((EXAMPLES / "saxpy.cu").read_text(), "saxpy")
    host_x, host_y = saxpy_arrays()
    x, y, their_y = (torch.from_numpy(array).cuda() for array in (host_x, host_y, host_y))
    arguments = (cupy.asarray(x), cupy.asarray(their_y), np.uint32(SMALL), np.float32(2))
    stages = [{"kernel": "demo.saxpy.v1", "args": {"x": "x", "y": "y", "a": "a"}}] * STAGES
    pipeline = here.pipeline(args=["x: in f32[n]", "y: inout f32[n]", "a: f32"], stages=stages)

    def replay():
        pipeline(x=x, y=y, a=2.0)
        torch.cuda.synchronize()

    def loop():
        for _ in range(STAGES):
            raw((1,), (256,), arguments)
        torch.cuda.synchronize()

    times = race({"graph": repeating(replay), "loop": repeating(loop)}, 20, 50, group=1)
    for result in (y, their_y):
        check(result.cpu().numpy(), 2 * host_x * STAGES * 20 * 51)
    return Row(
        f"a pipeline of {STAGES} CUDA stages, and a wait",
        times["graph"],
        "CuPy loop",
        times["loop"],
        at_most=0.25,
        number=14,
    )


def first_launch(folder, path):
    times = {"kerndex": [], "driver": []}
    for _ in range(7):
        for side, each in times.items():
            command = [sys.executable, "-m", "benchmarks.first_launch", side, path]
            cold = os.environ | {"CUDA_CACHE_PATH": tempfile.mkdtemp(dir=folder)}
            each.append(float(subprocess.check_output(command, cwd=ROOT, env=cold)))
    ours, theirs = map(Timing.of, times.values())
    return Row("first CUDA launch, from a cubin", ours, "PTX, by the driver", theirs, "ms", at_most=0.05, number=15)


def others(here, path):
    x, y = saxpy_arrays(LARGE)
    saxpy, tx, ty = here.kernel("demo.saxpy", 1), torch.from_numpy(x), torch.from_numpy(y.copy())

    def with_torch():
        ty.copy_(ty.cuda().add_(tx.cuda(), alpha=2))

    times = race({"ours": repeating(lambda: saxpy(x=x, y=y, a=2.0)), "torch": repeating(with_torch)}, 3)
    check(y, ty.numpy())
    yield Row("local CUDA call, host arrays, 32 MiB up, 16 back", times["ours"], "torch", times["torch"])

    with serving(path) as (url, _), kerndex.connect(url, backend="cuda") as remote:
        sides = {}
        for name, session in (("remote", remote), ("local", here)):
            kernel, (dx, dy) = session.kernel("demo.saxpy", 1), map(session.put, saxpy_arrays())
            sides[name] = (kernel.bind(x=dx, y=dy, a=2.0), dy)
        local = sides["local"][0]
        calls = {"remote": repeating(sides["remote"][0]), "local": repeating(lambda: (local(), here.synchronize()))}
        times = race(calls, CALLS, group=1)
        check(sides["remote"][1].numpy(), sides["local"][1].numpy())
        yield Row(
            "remote CUDA launch, resident buffers",
            times["remote"],
            "local launch + wait",
            times["local"],
            at_most=3.5,
            number=16,
        )
