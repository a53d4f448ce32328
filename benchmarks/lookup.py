"""`find` and a view of the payload, at random among 200,000 keys, beside LMDB; and the cost of opening."""

import random

import lmdb
import msgpack
from xxhash import xxh3_64_intdigest

import kerndex
from benchmarks.harness import payload, target, write_many
from benchmarks.timing import Row, race

KEYS, CALLS, ROUNDS, GROUP = 200_000, 12_000, 15, 100


def run(folder):
    yield opening(folder)
    for size in (512, 4096):
        path = write_many(folder / "many.kdx", KEYS, size)
        with lmdb.open(str(folder / f"{size}.lmdb"), map_size=8 << 30, max_dbs=2, sync=False) as environment:
            payloads = fill(environment, kerndex.open(path), size)
            with environment.begin(buffers=True, db=payloads) as transaction:
                yield from compare(kerndex.open(path), transaction.get, size)


def opening(folder):
    def side(keys):
        path, chooser = write_many(folder / f"{keys}.kdx", keys, 512), random.Random(keys)

        def first_finds(calls):
            for number in (chooser.randrange(keys) for _ in range(calls)):
                assert kerndex.open(path).find(target(number), 1, "cuda_ptx").payload == payload(number, 512)

        return first_finds

    times = race({keys: side(keys) for keys in (1000, 1_000_000)}, 300, group=1)
    return Row("open + first find, 1,000,000 keys", times[1_000_000], "1,000 keys", times[1000], at_most=2.0, number=8)


def fill(environment, registry, size):
    """LMDB at its best: keys appended in order, and payloads in a table of their own, so one `get` gives a view."""
    records, payloads = environment.open_db(b"records"), environment.open_db(b"payloads")
    with environment.begin(write=True) as transaction:
        for number, key in enumerate(registry.keys()):
            transaction.put(str(key).encode(), msgpack.packb(registry.find(*key).record), db=records, append=True)
            transaction.put(str(key).encode(), payload(number, size), db=payloads, append=True)
    environment.sync(True)
    return payloads


def compare(registry, get, size):
    find, chooser = registry.find, random.Random(size)

    def ours(calls):
        for name, version, format in mine.pop():
            find(name, version, format).payload  # noqa: B018

    def theirs(calls):
        for name, version, format in others.pop():
            get(f"{name}/{version}/{format}".encode())

    def theirs_hashed(calls):
        for name, version, format in others.pop():
            xxh3_64_intdigest(get(f"{name}/{version}/{format}".encode()))

    # kerndex checks a payload when it is first used. Here, each side meets each key for the first time.
    keys = [(target(number), 1, "cuda_ptx") for number in chooser.sample(range(KEYS), KEYS)]
    groups = [keys[start : start + GROUP] for start in range(0, CALLS * (ROUNDS + 1), GROUP)]
    mine, others = [*groups], [*groups]
    first = race({"ours": ours, "theirs": theirs_hashed}, CALLS, ROUNDS, group=GROUP)

    for number in range(KEYS):
        name = target(number)
        assert bytes(find(name, 1, "cuda_ptx").payload) == get(f"{name}/1/cuda_ptx".encode()) == payload(number, size)

    # Every round has keys of its own, so that neither side finds its data in the processor's cache.
    mine = others = [
        [(target(chooser.randrange(KEYS)), 1, "cuda_ptx") for _ in range(GROUP)]
        for _ in range((4 * ROUNDS + 2) * CALLS // GROUP)
    ]
    later = race({"ours": ours, "theirs": theirs}, CALLS, 2 * ROUNDS, group=GROUP)
    yield Row(f"find + payload of {size} B", later["ours"], "LMDB", later["theirs"], at_most=1.0, number=7)
    yield Row(f"find + payload of {size} B, first use", first["ours"], "LMDB + xxh3", first["theirs"])
