"""Pushing, pulling, comparing, pinning, signing and searching, from a few kernels to very many."""

import http.client
import json
import os
import shutil
import statistics
import time

import kerndex
from benchmarks.harness import SIZES, get, growth, nginx, payload, serving, target, timed, write_many
from benchmarks.timing import race, repeating

PUBLISHER = {"KERNDEX_PUBLISH_TOKEN": "benchmark"}


def run(folder):
    kerndex.keygen(folder / "key")
    yield from growth((keys, size, measured(folder, keys, size)) for keys, size in SIZES)


def measured(folder, keys, size):
    (place := folder / "place").mkdir()
    path = write_many(place / "many.kdx", keys, size)
    for work, seconds in (*filed(path, folder / "key.key"), *served(path, keys), *all_pushed(path, keys, size)):
        yield work, seconds * 1e3, "ms"
    shutil.rmtree(place)


def served(path, keys):
    with serving(path, **PUBLISHER) as (url, _):
        yield "pull all from a server", pulled(url, path)
        yield "pull one by prefix", timed("pull", url, "--prefix", target(keys // 2), "-o", path.with_name("one.kdx"))
        yield "lock all", timed("lock", url, "-o", path.with_name("lock"))
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        yield "search that finds one", searched(connection, keys)
        yield from reloaded(connection, path)
        singles = (write_many(path.with_name("one.kdx"), [keys + number], 187_000) for number in range(5))
        yield "push one more", statistics.median(timed("push", each, url, **PUBLISHER) for each in singles)
        assert kerndex.open(url).find(target(keys + 4), 1, "cuda").payload == payload(keys + 4, 187_000)


def filed(path, key):
    with nginx(path.parent) as url:
        yield "pull all from nginx", pulled(f"{url}/{path.name}", path)
    yield "diff", timed("diff", path, path)
    yield "sign", timed("sign", path, "--key", key, "-o", path.with_name("copy.kdx"))
    path.with_name("copy.kdx").unlink()


def all_pushed(path, keys, size):
    with serving(path.with_name("empty.kdx"), "--create", **PUBLISHER) as (url, _):
        yield "push all to an empty server", timed("push", path, url, **PUBLISHER)
        yield "push all again", timed("push", path, url, **PUBLISHER)
        assert kerndex.open(url).find(target(keys - 1), 1, "cuda").payload == payload(keys - 1, size)
        yield "search among them", searched(http.client.HTTPConnection(url.removeprefix("http://")), keys)


def pulled(url, original):
    seconds = timed("pull", url, "-o", copy := original.with_name("copy.kdx"))
    assert copy.stat().st_size == original.stat().st_size
    assert not kerndex.diff(original, copy)
    copy.unlink()
    return seconds


def searched(connection, keys):
    def search():
        found = json.loads(get(connection, f"/v1/search?q=kernel{keys - 1:07d}"))["kernels"]
        assert [key["target"] for key in found] == [target(keys - 1)]

    return race({"": repeating(search)}, 1, rounds=9)[""] / 1e6


def reloaded(connection, path):
    started, waits, checked = time.perf_counter(), [], 0.0
    os.utime(path)
    while True:
        asked = time.perf_counter()
        get(connection, f"/v1/kernels/{target(0)}/1/cuda_ptx/payload")
        waits.append(time.perf_counter() - asked)
        if asked > checked + 0.1:
            if b'kerndex_reloads_total{outcome="ok"} 1' in get(connection, "/metrics"):
                break
            checked = asked
        time.sleep(0.002)
    yield "take up a rebuilt file", time.perf_counter() - started
    yield "a GET meanwhile, 99th percentile", statistics.quantiles(waits, n=100)[-1]
    yield "a GET meanwhile, worst", max(waits)
