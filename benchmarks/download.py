"""Payloads from one server process, beside a FastAPI route and nginx. wrk makes the load."""

import http.client
import itertools
import random
import re
import shutil
import statistics
import subprocess
import sys
import urllib.request

import msgpack

import kerndex
from benchmarks.harness import Missing, nginx, payload, running, serving, target, write_many
from benchmarks.timing import Rate, Row, Timing, race

KEYS, SIZE = 20_000, 4096
LARGE_KEYS, LARGE_SIZE = 16, 8 << 20
FILES = 10_000
"""Few enough for nginx to keep them all open."""
BUNDLE, BUNDLES = 256, 400
SECONDS, ROUNDS = 2, 5

AT_RANDOM = "function request() return requests[math.random(#requests)] end"
GETS = """
requests = {}
function init() for i = 1, %d do
  requests[i] = wrk.format("GET", string.format("/v1/kernels/bench.kernel%%07d/1/cuda_ptx/payload", i - 1))
end end
"""
POSTS = """
requests = {}
function init() for i = 1, %d do
  local file = io.open(string.format("%s/%%d", i - 1), "rb")
  local body = file:read("*a")
  file:close()
  requests[i] = wrk.format("POST", "/v1/lookup", {["Content-Type"] = "application/msgpack"}, body)
end end
"""

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def run(folder):
    if not shutil.which("wrk"):
        raise Missing("wrk is not installed (it is a system package)")
    with serving(write_many(folder / "many.kdx", KEYS, SIZE)) as (ours, _):
        with running([sys.executable, "-m", "benchmarks.fastapi_peer"]) as (theirs, _):
            check_payloads([ours, theirs], KEYS, SIZE)
            for keys, label in ((1, "one key"), (KEYS, f"{KEYS:,} keys at random")):
                mine, peer = rates(folder, (ours, GETS % keys, 32), (theirs, GETS % keys, 32))
                yield Row(
                    f"GET of a 4 KiB payload, {label}", mine, "FastAPI route", peer, unit="/s", at_least=3.0, number=9
                )
        with nginx(as_files(folder / "small", FILES, SIZE)) as theirs:
            check_payloads([theirs], FILES, SIZE)
            posts = POSTS % (BUNDLES, bundles(folder / "bundles", ours))
            mine, peer = rates(folder, (ours, posts, 4), (theirs, GETS % FILES, 32))
            yield Row(
                f"/v1/lookup of {BUNDLE}, in kernels", mine * BUNDLE, "nginx", peer, unit="/s", at_least=2.0, number=10
            )
            with serving(folder / "empty.kdx", "--create", KERNDEX_PUBLISH_TOKEN="benchmark") as (pushed, _):
                kerndex.push(folder / "many.kdx", pushed, token="benchmark")
                posts = POSTS % (BUNDLES, bundles(folder / "more", pushed))
                mine, peer = rates(folder, (pushed, posts, 4), (theirs, GETS % FILES, 32))
            yield Row(
                f"/v1/lookup of {BUNDLE} that were pushed",
                mine * BUNDLE,
                "nginx",
                peer,
                unit="/s",
                at_least=2.0,
                number=10,
            )

    root = as_files(folder / "large", LARGE_KEYS, LARGE_SIZE)
    with (
        serving(write_many(folder / "large.kdx", LARGE_KEYS, LARGE_SIZE)) as (ours, _),
        nginx(root) as copying,
        nginx(root, sendfile="on") as splicing,
    ):
        check_payloads(urls := [ours, copying, splicing], LARGE_KEYS, LARGE_SIZE)
        mine, *peers = (each * (LARGE_SIZE / 1e9) for each in rates(folder, *((u, GETS % LARGE_KEYS, 4) for u in urls)))
        yield Row("GET of an 8 MiB payload, wrk", mine, "nginx", max(peers), unit="GB/s", at_least=1.0, number=11)
        times = race({url: reader(url) for url in urls}, 2 * LARGE_KEYS, group=1)
        mine, *peers = (Rate(LARGE_SIZE / each / 1e3, each) for each in times.values())
        yield Row(
            "GET of an 8 MiB payload, http.client", mine, "nginx", max(peers), unit="GB/s", at_least=1.0, number=11
        )


def reader(url):
    connection, landing = http.client.HTTPConnection(url.removeprefix("http://")), bytearray(LARGE_SIZE)

    numbers = itertools.count()

    def side(calls):
        for number in itertools.islice(numbers, calls):
            connection.request("GET", f"/{route(number % LARGE_KEYS)}")
            assert connection.getresponse().readinto(landing) == LARGE_SIZE
            assert landing[-8:] == payload(number % LARGE_KEYS, 8)

    return side


def route(number):
    return f"v1/kernels/{target(number)}/1/cuda_ptx/payload"


def as_files(root, keys, size):
    for number in range(keys):
        (root / route(number)).parent.mkdir(parents=True)
        (root / route(number)).write_bytes(payload(number, size))
    return root


def check_payloads(urls, keys, size):
    for url in urls:
        for number in range(0, keys, 1 + keys // 20):
            with fetch(f"{url}/{route(number)}") as response:
                assert response.read() == payload(number, size)


def bundles(folder, url):
    """Requests for keys at random, in files for wrk. Each is sent once here, and its answer checked."""
    folder.mkdir()
    for index in range(BUNDLES):
        numbers = random.Random(index).sample(range(KEYS), BUNDLE)
        body = msgpack.packb({"keys": [[target(number), 1, "cuda_ptx"] for number in numbers]})
        with fetch(urllib.request.Request(f"{url}/v1/lookup", body, {"Content-Type": "application/msgpack"})) as answer:
            found = [(each["target"], each["payload"]) for each in msgpack.unpack(answer)["artifacts"]]
        assert found == [(target(number), payload(number, SIZE)) for number in numbers]
        (folder / str(index)).write_bytes(body)
    return folder


def rates(folder, *sides):
    """Each side's median requests a second. They take turns."""
    return [
        *map(statistics.median_low, zip(*([rate(folder, *side) for side in sides] for _ in range(ROUNDS)), strict=True))
    ]


def rate(folder, url, script, connections):
    (folder / "load.lua").write_text(script + AT_RANDOM)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{SECONDS}s", "--latency", "-s", folder / "load.lua", url]
    report = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in report, report
    assert "Socket errors" not in report, report
    found = re.findall(r"(?:50|99)% +([\d.]+)(us|ms|s)", report)
    latency = Timing(*(float(amount) * {"us": 1, "ms": 1e3, "s": 1e6}[unit] for amount, unit in found))
    return Rate(float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]), latency)
