"""`find` and a view of the payload, at random among 200,000 keys, beside LMDB."""

import random

import lmdb

import kerndex
from benchmarks.harness import Row, payload, race, target, write_many

KEYS, CALLS = 200_000, 20_000


def run(folder):
    for size in (64, 512, 4096):
        yield from compare(folder, size)


def compare(folder, size):
    registry = kerndex.open(write_many(folder / f"{size}.kdx", KEYS, size))
    with lmdb.open(str(folder / f"{size}.lmdb"), map_size=4 << 30, sync=False) as environment:
        with environment.begin(write=True) as transaction:
            for number in range(KEYS):
                transaction.put(f"{target(number)}/1/cuda_ptx".encode(), payload(number, size), append=True)
        environment.sync(True)
        with environment.begin(buffers=True) as transaction:
            find, get = registry.find, transaction.get
            for number in range(KEYS):
                name = target(number)
                assert find(name, 1, "cuda_ptx").payload == get(f"{name}/1/cuda_ptx".encode()) == payload(number, size)

            # Each round has keys of its own, so neither side finds its data in the processor's cache.
            chooser = random.Random(size)
            rounds = [[(target(chooser.randrange(KEYS)), 1, "cuda_ptx") for _ in range(CALLS)] for _ in range(32)]

            def ours(calls):
                for name, version, format in rounds.pop():
                    find(name, version, format).payload  # noqa: B018

            def theirs(calls):
                for name, version, format in rounds.pop():
                    get(f"{name}/{version}/{format}".encode())

            times = race({"ours": ours, "theirs": theirs}, CALLS)
    yield Row(f"find + checked payload of {size} B", times["ours"], "LMDB, unchecked", times["theirs"], at_most=1.0)
