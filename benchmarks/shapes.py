"""Calls that nothing was tuned for: few and many arguments, a 3-D grid, and arrays from 1 KiB to 1 GiB."""

import ctypes
from itertools import pairwise

import numpy as np

import kerndex
from benchmarks.harness import EXAMPLES, check, launch_request, poster, saxpy_arrays, serving
from benchmarks.timing import Row, race, repeating

BUFFERS = [f"x{number}" for number in range(11)]
SCALARS = [f"a{number}" for number in range(11)]
SOURCE = f"""
#include <kerndex.h>
void few(float* y) {{ y[0] += 1; }}
void many(const float* {", const float* ".join(BUFFERS)}, float* y, uint32_t n, float {", float ".join(SCALARS)}) {{
  for (uint32_t i = 0; i < n; i++) y[i] += {" + ".join(f"{a} * {x}[i]" for a, x in zip(SCALARS, BUFFERS, strict=True))};
}}
void cube(float* y, uint32_t k, uint32_t m, uint32_t n, const kdx_grid* g) {{
  for (uint64_t block = g->first; block < g->last; block++) y[block] += 1;
}}
"""
KERNELS = {
    "few": ({"args": ["y: inout f32[1]"]}, {}),
    "many": (
        {"args": [*(f"{x}: in f32[n]" for x in BUFFERS), "y: inout f32[n]", "n: u32", *(f"{a}: f32" for a in SCALARS)]},
        {},
    ),
    "cube": (
        {"args": ["y: inout f32[k, m, n]", "k: u32", "m: u32", "n: u32"], "grid": ["n", "m", "k"]},
        {"abi": "grid"},
    ),
}
CALLS, ROUNDS = 1000, 9


def run(folder):
    (folder / "shapes.c").write_text(SOURCE)
    build = {"format": "cpu_object", "source": folder / "shapes.c"}
    kernels = [
        {"target": name, "version": 1, **kernel, "build": [{**build, "entry": name, **more}]}
        for name, (kernel, more) in KERNELS.items()
    ]
    kerndex.build([EXAMPLES / "kernels.toml", *kernels], path := folder / "k.kdx", formats=["cpu_object"])
    (folder / "shapes.so").write_bytes(kerndex.open(path).find("few").payload)
    with serving(path) as (url, _), kerndex.connect(url, "cpu") as remote:
        yield from arguments(kerndex.open(path).on("cpu"), remote, url, ctypes.CDLL(folder / "shapes.so"))
        yield from sizes(kerndex.open(path).on("cpu"), url)


def arguments(here, remote, url, library):
    def many():
        given = {name: np.ones(16, np.float32) for name in BUFFERS}
        return given | {"y": np.zeros(16, np.float32), "n": 16} | dict.fromkeys(SCALARS, 1.0)

    for name, label, make, step in [
        ("few", "1 argument", lambda: {"y": np.zeros(1, np.float32)}, 1),
        ("many", "24 arguments", many, len(BUFFERS)),
        ("cube", "a grid of 4 x 4 x 4", lambda: {"y": np.zeros((4, 4, 4), np.float32)}, 1),
    ]:
        resident = {key: remote.put(each) if isinstance(each, np.ndarray) else each for key, each in make().items()}
        calls = {
            "local": (here, make()),
            "remote, resident": (remote, resident),
            "remote, travelling": (remote, make()),
        }
        sides = {way: calling(session.kernel(name), (), given) for way, (session, given) in calls.items()}
        if name != "cube":
            given, types = make(), {np.ndarray: np.ctypeslib.ndpointer(np.float32), int: ctypes.c_uint32}
            (raw := getattr(library, name)).argtypes = [
                types.get(type(each), ctypes.c_float) for each in given.values()
            ]
            sides["ctypes"], calls["ctypes"] = calling(raw, given.values(), {}), (None, given)
        times = race(sides, CALLS, ROUNDS, group=10)
        for _, given in calls.values():
            check(np.asarray(given["y"]), step * CALLS * (ROUNDS + 1))
        peer = ("ctypes, ndpointer", times.pop("ctypes")) if "ctypes" in times else ()
        yield from (Row(f"{label}, {way}", taken, *peer * (way == "local")) for way, taken in times.items())
        lists = {key: each.tolist() if isinstance(each, np.ndarray) else each for key, each in make().items()}
        post = poster(url, {"backend": "cpu", "args": lists}, "json", name)
        check(post(decoded=True)["outputs"]["y"], step)
        yield Row(f"{label}, HTTP in JSON", race({"": repeating(post)}, 200, 5, group=1)[""])


def calling(function, args, kwargs):
    def side(calls):
        for _ in range(calls):
            function(*args, **kwargs)

    return side


def sizes(here, url):
    """Of each of saxpy's two arrays. A step of 32 may cost about 32 times the time."""
    found = {}
    for size in (1 << bits for bits in (10, 15, 20, 25, 30)):
        (x, y), calls = saxpy_arrays(size // 4), max(1, min(200, (1 << 24) // size))
        with kerndex.connect(url, "cpu") as shared, kerndex.connect(url, "cpu", shared_memory=False) as plain:
            sessions = {"local": here, "remote": shared, "remote, TCP only": plain}
            sides = {way: calling(each.kernel("demo.saxpy"), (x, y), {"a": 2.0}) for way, each in sessions.items()}
            for kind, most in (("msgpack", 1 << 25), ("json", 1 << 20)):
                sides |= {f"HTTP in {kind}": repeating(launch_request(url, size // 4, kind))} if size <= most else {}
            found[size] = race(sides, calls, 5, group=1)
        check(y[:: 1 + size // 9999], (2 * x * calls * 6 * len(sessions))[:: 1 + size // 9999])
    for way in found[1 << 10]:
        yield Row(f"saxpy of 1 KiB, {way}", found[1 << 10][way])
        for small, size in (pair for pair in pairwise(found) if way in found[pair[1]]):
            yield Row(f"saxpy of {size >> 10:,} KiB, {way}", found[size][way], "a 32nd of that", found[small][way])
