import argparse
import compileall
import importlib
import json
import os
import platform
import tempfile
from pathlib import Path

import kerndex
from benchmarks.harness import Missing

TARGETS = ("local", "remote", "lookup", "download", "cuda")
WIDE = ("shapes", "crowd", "scale", "sharing", "startup", "cold", "spread")
SUITES = (*TARGETS, *WIDE, "plugins", "library", "model", "recovery", "soak")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}; by default all")
    parser.add_argument("--save", type=Path, help="a JSON file for benchmarks.chart")
    chosen, rows = (options := parser.parse_args()).suites or SUITES, []
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    # As pip does for an installed package. Otherwise each process that is timed might compile kerndex anew.
    compileall.compile_dir(Path(kerndex.__file__).parent, quiet=2)
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in chosen:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["KERNDEX_CACHE"] = f"{folder}/cache"
            try:
                for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder)):
                    print(row, flush=True)
                    rows.append(row)
            except (Missing, ModuleNotFoundError) as error:
                print(f"not run: {error}")
    print(f"\ntargets missed: {sum(not row.holds for row in rows)}")
    if options.save:
        options.save.write_text(json.dumps(rows))


main()
