"""The buffer pool and the module cache, on every backend."""

import gc
from pathlib import Path

import pytest
from support import refused

from kerndex.launch.pool import BufferPool

MIB = 1 << 20


@pytest.fixture
def pool(registry, backend):
    device = registry.on(backend).runtime.backend
    made = BufferPool(device.memory, device.synchronize)
    yield made
    made.clear()


def test_a_released_block_serves_the_next_of_about_its_size(pool):
    first = pool.take(MIB - 100)
    address, second = first.address, pool.take(MIB)
    del first
    assert pool.stats() == (0, 2, MIB, MIB)
    third = pool.take(MIB)
    assert third.address == address != second.address
    assert pool.stats() == (1, 2, 2 * MIB, 0)


def test_the_pool_keeps_to_its_limits(pool):
    pool.max_idle_bytes, pool.max_used_bytes = 2 * MIB, 4 * MIB
    blocks = [pool.take(MIB) for _ in range(4)]
    with refused("limit_exceeded", str(4 * MIB)):
        pool.take(1)
    blocks.clear()
    assert pool.stats()[2:] == (0, 2 * MIB)
    pool.clear()
    assert pool.stats().idle_bytes == 0


def test_more_than_the_device_has_is_a_limit(pool):
    with refused("limit_exceeded"):
        pool.take(1 << 50)


def test_modules_are_shared_evicted_and_loaded_again(registry, backend, monkeypatch):
    here = registry.on(backend)
    here.modules.clear()
    monkeypatch.setattr(here.modules, "max_modules", 1)
    before, held = here.modules.stats(), here.kernel("test.write", 1)
    assert [here.kernel("test.write", version)()[0] for version in (1, 2, 1, 2)] == [1, 2, 1, 2]
    after = here.modules.stats()
    assert (after.hits - before.hits, after.misses - before.misses, after.evictions - before.evictions) == (1, 4, 3)
    assert after.modules == 1
    here.modules.clear()
    gc.collect()
    assert here.modules.stats()[3:] == (0, 0)
    assert held()[0] == 1


def test_evicted_libraries_are_unloaded(registry):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:kerndex")

    here = registry.on("cpu")
    here.modules.clear()
    gc.collect()
    before = mapped()
    for _ in range(20):
        here.kernel("test.write", 2)
        here.modules.clear()
    gc.collect()
    assert mapped() == before
