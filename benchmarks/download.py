"""GET of 4 KiB payloads from one server process, beside a FastAPI route. wrk makes the load."""

import re
import shutil
import statistics
import subprocess
import sys
import urllib.request

from benchmarks.harness import Missing, Row, payload, running, serving, target, write_many

KEYS, SIZE = 20_000, 4096
SECONDS, ROUNDS = 2, 3

SCRIPT = """
local requests = {}
function init() for i = 1, %d do
  requests[i] = wrk.format("GET", string.format("/v1/kernels/bench.kernel%%07d/1/cuda_ptx/payload", i - 1))
end end
function request() return requests[math.random(#requests)] end
"""


def run(folder):
    if not shutil.which("wrk"):
        raise Missing("wrk is not installed (it is a system package)")
    with (
        serving(write_many(folder / "many.kdx", KEYS, SIZE)) as (ours, _),
        running([sys.executable, "-m", "benchmarks.fastapi_peer"]) as (theirs, _),
    ):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for url in (ours, theirs):
            for number in range(0, KEYS, 997):
                with opener.open(f"{url}/v1/kernels/{target(number)}/1/cuda_ptx/payload") as response:
                    assert response.read() == payload(number, SIZE)
        for keys, label in ((1, "one key"), (KEYS, f"{KEYS:,} keys at random")):
            (folder / "load.lua").write_text(SCRIPT % keys)
            rates = [[rate(url, folder / "load.lua") for url in (ours, theirs)] for _ in range(ROUNDS)]
            mine, peer = map(statistics.median, zip(*rates, strict=True))
            yield Row(f"GET of a 4 KiB payload, {label}", mine, "FastAPI route", peer, unit="/s", at_least=3.0)


def rate(url, script):
    report = subprocess.check_output(["wrk", "-t1", "-c32", f"-d{SECONDS}s", "-s", script, url], text=True)
    assert "Non-2xx" not in report, report
    assert "Socket errors" not in report, report
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])
