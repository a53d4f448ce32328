"""Registries of growing size: building, verifying and listing them, and finding the latest version."""

import http.client
import json
import random
import shutil
import subprocess
import sys
import time

import kerndex
from benchmarks.harness import SIZES, get, growth, serving, target, timed, until_ready, write_many
from benchmarks.timing import Row, race, repeating

PTX = b".version 8.0\n.target sm_80\n.entry k(.param .u64 x, .param .u32 n) {\n.reg .f32 %%f<4>; // %d\n%b}\n"
STEP = b"\tfma.rn.f32 \t%f1, %f2, %f3, %f1;\n" * 7 + b"\t// begin inline asm\n"
BUILD = "import kerndex, sys; kerndex.build(*sys.argv[1:]); print(open('/proc/self/status').read())"


def run(folder):
    yield from growth((count, size, building(folder / "project", count, size)) for count, size in SIZES)
    few, many = ({**dict(listing(write_many(folder / f"{keys}.kdx", keys, 64), keys))} for keys in (1000, 1_000_000))
    yield from (Row(f"{work}, of 1,000,000 keys", many[work], "1,000 keys", few[work]) for work in many)


def building(project, count, size):
    project.mkdir()
    with (project / "kernels.toml").open("w") as manifest:
        for number in range(count):
            (project / f"{number}.ptx").write_bytes(PTX % (number, STEP * (size // len(STEP))))
            manifest.write(
                f'[[kernel]]\ntarget = "k{number}"\nversion = 1\nargs = ["x: inout f32[n]", "n: u32"]\n'
                f'grid = ["ceil_div(n, 256)"]\n'
                f'[[kernel.build]]\nformat = "cuda_ptx"\nfile = "{number}.ptx"\nentry = "k"\n'
            )
    path, started = project / "many.kdx", time.perf_counter()
    status = subprocess.check_output([sys.executable, "-c", BUILD, project / "kernels.toml", path], text=True)
    yield "build", time.perf_counter() - started, "s"
    yield "build, peak memory", int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, "MB"
    yield "verify", timed("verify", path), "s"
    yield "ls", timed("ls", path), "s"
    yield "serve, until /readyz", until_ready(path), "s"
    shutil.rmtree(project)


def listing(path, keys):
    registry, chooser = kerndex.open(path), random.Random(keys)

    def latest():
        assert registry.find(name := target(chooser.randrange(keys)), None, "cuda_ptx").target == name

    def latest_served():
        name = target(chooser.randrange(keys))
        assert json.loads(get(connection, f"/v1/kernels/{name}/latest/cuda_ptx"))["target"] == name

    def prefix():
        assert sum(1 for _ in registry.keys(target(chooser.randrange(keys))[:-2])) == 100

    def page():
        after = f"{target(chooser.randrange(keys - 100))}/1/cuda_ptx"
        assert len(json.loads(get(connection, f"/v1/kernels?limit=100&after={after}"))["kernels"]) == 100

    def every(calls):
        assert sum(1 for _ in registry.keys("")) == keys

    with serving(path) as (url, _):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        sides = {
            "latest": latest,
            "latest over HTTP": latest_served,
            "100 keys by prefix": prefix,
            "a page of 100": page,
        }
        yield from race({work: repeating(call) for work, call in sides.items()}, 200, 5, group=1).items()
        yield "each key of all", race({"": every}, 1, 3)[""] / keys
        yield "kerndex ls, for each key", timed("ls", path) * 1e6 / keys
        yield "kerndex ls URL, for each key", timed("ls", url) * 1e6 / keys
