import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from benchmarks.harness import Missing

SUITES = (
    "local",
    "remote",
    "lookup",
    "download",
    "cold",
    "sharing",
    "cuda",
    "plugins",
    "library",
    "model",
    "spread",
    "wide",
    "recovery",
    "soak",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    chosen = parser.parse_args().suites or SUITES
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}")
    missed = 0
    for name in chosen:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["KERNDEX_CACHE"] = f"{folder}/cache"
            try:
                for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder)):
                    print(row, flush=True)
                    missed += not row.holds
            except (Missing, ModuleNotFoundError) as error:
                print(f"not run: {error}")
    print(f"\ntargets missed: {missed}")


main()
