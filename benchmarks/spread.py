"""More than one of everything: workers under `map`, HTTP processes, and the nodes of a Ray cluster."""

import importlib.util
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import kerndex
from benchmarks.harness import EXAMPLES, ROOT, Missing, await_ready, check, launch_request, saxpy_arrays, serving
from benchmarks.timing import Row, race, repeating

sys.path.append(str(ROOT / "tests"))
from clusters import ADDRESS, can_seal, cluster, run_sealed

CALLS, ROUNDS = 2000, 15
SERIAL = "void serial(double* y, double x) { for (int i = 0; i < 1000000; i++) x = x * 0.999999 + 1; *y = x; }"


def run(folder):
    (folder / "serial.c").write_text(SERIAL)
    build = {"format": "cpu_object", "source": folder / "serial.c", "entry": "serial"}
    serial = {"target": "serial", "version": 1, "args": ["y: out f64[1]", "x: f64"], "build": [build]}
    kerndex.build([EXAMPLES / "kernels.toml", serial], path := folder / "demo.kdx", formats=["cpu_object"])
    with serving(path) as (url, _), kerndex.connect(url, "cpu") as remote:
        yield from mapping(remote)
    with serving(path) as (one, _), serving(path, "--processes", "2") as (two, _):
        times = race({url: repeating(launch_request(url)) for url in (one, two)}, 500)
        yield Row("HTTP launch, --processes 2", times[two], "one process", times[one])
    if not (importlib.util.find_spec("ray") and can_seal()):
        raise Missing("Ray, or a network namespace to keep it in")
    run_sealed([sys.executable, "-m", "benchmarks.spread", path, folder / "rows.json"], cwd=ROOT, check=True)
    yield from (Row(*each) for each in json.loads((folder / "rows.json").read_text()))


def mapping(remote):
    small = remote.kernel("demo.sum"), [{"x": np.full(256, n % 7, np.float32)} for n in range(CALLS)]
    slow = remote.kernel("serial"), [{"x": n / 7} for n in range(400)]
    for label, (kernel, calls) in {"a sum of 256 elements": small, "a kernel of one thread": slow}.items():
        results = {}

        def mapped(_, kernel=kernel, calls=calls, results=results):
            results["map"] = [*remote.map(kernel, calls)]

        def looped(_, kernel=kernel, calls=calls, results=results):
            results["loop"] = [kernel(**call) for call in calls]

        times = race({"map": mapped, "loop": looped}, len(calls), 5)
        check(results["map"], results["loop"])
        yield Row(f"map, {label}", times["map"], "a loop", times["loop"])


def on_ray(path, add_node):
    """Each server takes one node's CPU."""
    ways = {"local": (), "direct": ("--ray", ADDRESS, "--workers", "1", "--ray-direct")}
    ways["relayed"] = ways["direct"][:-1]
    add_node(), add_node()
    with ExitStack() as stack:
        urls = {way: stack.enter_context(serving(path, *options))[0] for way, options in ways.items()}
        sides, ys, (x, y) = {}, [], saxpy_arrays()
        for way, url in urls.items():
            await_ready(url)
            remote = stack.enter_context(kerndex.connect(url, "cpu"))
            ys.append(remote.put(y))
            sides[way] = repeating(remote.kernel("demo.saxpy").bind(x=remote.put(x), y=ys[-1], a=2.0))
        times = race(sides, CALLS, ROUNDS)
        for each in ys:
            check(each.numpy(), 2 * x * CALLS * (ROUNDS + 1))
        yield Row("remote launch on Ray, --ray-direct", times["direct"], "one machine", times["local"], at_most=1.2)
        yield Row("remote launch on Ray, relayed", times["relayed"], "one machine", times["local"])
        times = race({way: repeating(launch_request(urls[way])) for way in ("local", "relayed")}, 500)
        yield Row("HTTP launch on Ray", times["relayed"], "one machine", times["local"])


if __name__ == "__main__":
    registry, output = map(Path, sys.argv[1:])
    with cluster(hidden=registry.parent) as add:
        output.write_text(json.dumps([*on_ray(registry, add)]))
