"""What a new process, or a new connection, takes before its first result."""

import subprocess
import sys
import time

import numpy as np

import kerndex
from benchmarks.harness import EXAMPLES, KERNDEX, build_examples, check, serving, until_ready
from benchmarks.timing import Row, Timing, race, repeating

NUMPY = "import sys, numpy as np; x = np.ones(3, np.float32)"
LAUNCH = "; import kerndex; assert kerndex.open(sys.argv[1]).kernel('demo.sum', backend='cpu')(x) == 3"


def run(folder):
    path = build_examples(folder, "cpu_object")
    times = processes(numpy=[sys.executable, "-c", NUMPY], ours=[sys.executable, "-c", NUMPY + LAUNCH, path])
    yield Row(
        "import kerndex and a local launch, beyond numpy's", times["ours"] - times["numpy"], unit="ms", at_most=150
    )
    kerndex.keygen(folder / "key")
    with serving(path, KERNDEX_PUBLISH_TOKEN="benchmark") as (url, _):
        yield from commands(folder, path, url)
        yield Row("connect, load and first launch", Timing.of([first_result(url) for _ in range(5)]), unit="ms")
    yield Row("kerndex serve, until /readyz", Timing.of([1e3 * until_ready(path) for _ in range(5)]), unit="ms")


def commands(folder, path, url):
    launch, output = ["demo.sum", "--backend", "cpu", "x=[1,2]"], ["-o", folder / "output"]
    sides = {
        "--help": ["--help"],
        "ls FILE": ["ls", path],
        "ls URL": ["ls", url],
        "show": ["show", path, "demo.sum"],
        "get": ["get", path, "demo.sum", *output],
        "verify": ["verify", path],
        "run FILE": ["run", path, *launch],
        "run URL": ["run", url, *launch],
        "build, up to date": ["build", EXAMPLES / "kernels.toml", "--format", "cpu", *output],
        "init FILE": ["init", EXAMPLES / "saxpy.c", "-o", "-"],
        "diff": ["diff", path, path],
        "push": ["push", path, url],
        "pull": ["pull", url, *output],
        "lock": ["lock", path, "-o", folder / "lock"],
        "sign": ["sign", path, "--key", folder / "key.key", *output],
        "conform, 4 KiB": ["conform", path, "demo.saxpy", "--backend", "cpu", "--size", "4KiB"],
    }
    tokened = ["env", "KERNDEX_PUBLISH_TOKEN=benchmark", *KERNDEX]
    for label, taken in processes(**{label: [*tokened, *words] for label, words in sides.items()}).items():
        yield Row(f"kerndex {label}", taken, unit="ms", at_most=200 if label.startswith("ls") else None)


def processes(**commands):
    def side(command):
        return repeating(lambda: subprocess.run(command, check=True, capture_output=True))

    return {name: taken / 1e3 for name, taken in race({n: side(c) for n, c in commands.items()}, 1, 9).items()}


def first_result(url):
    time.sleep(0.6)  # For the next spare worker to be ready.
    started = time.perf_counter()
    with kerndex.connect(url, backend="cpu") as session:
        check(session.kernel("demo.sum")(np.ones(3, np.float32)), 3)
    return (time.perf_counter() - started) * 1e3
