"""Calls that succeed: the same on every backend, local and remote."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import floats

import kerndex
from kerndex.formats.dtypes import DTYPES
from kerndex.launch.arrays import numpy_dtype

random = np.random.default_rng(1)


@pytest.mark.parametrize("n", [1, 255, 256, 257, 20_000, 3_000_001])
def test_saxpy_matches_numpy(session, n):
    x, y = random.random((2, n), np.float32)
    expected = y + 2 * x
    assert session.kernel("demo.saxpy", 1)(x=x, y=y, a=2.0) is y
    assert_allclose(y, expected, rtol=1e-6)


@pytest.mark.parametrize("n", [0, 1, 4097, 3_000_001])
def test_a_sum_by_atomics_matches_numpy(session, n):
    x, total = random.integers(0, 4, n).astype(np.float32), floats(99)
    kernel = session.kernel("demo.sum")
    for _ in range(3):
        assert kernel(x=x, total=total) == kernel(x=x) == x.sum(dtype=np.float64)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (17, 33, 9), (3, 0, 2), (200, 129, 300)])
def test_a_tiled_matmul_matches_numpy(session, m, k, n):
    a, b = random.random((m, k), np.float32), random.random((k, n), np.float32)
    assert_allclose(session.kernel("demo.matmul")(a, b), a.astype(np.float64) @ b, rtol=1e-5)


def test_arguments_go_by_name_or_position(session):
    scale, x = session.kernel("test.scale.v1"), floats(1, 2)
    assert isinstance(scale, kerndex.Kernel)
    for result in (scale(x, None, 2, 3.0), scale(x, a=3), scale(a=np.float32(3), n=np.int64(2), x=x)):
        assert_array_equal(result, [3, 6])
    assert_array_equal(session.kernel("test.keywords")(**{"self": x, "lambda": None, "plan": 2}), [2, 4])


def test_each_scalar_arrives_at_its_declared_width(session):
    signed, unsigned = [-(2**7), -(2**15), -(2**31), -(2**63)], [2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 1]
    echo, outputs = session.kernel("test.echo"), [np.zeros(4, np.int64), np.zeros(5, np.uint64), np.zeros(2)]
    scalars = (True, *signed, *unsigned, float("inf"), 0.1)
    for results in (echo(*outputs, *scalars), echo.bind(None, None, None, *scalars)()):
        assert [each.tolist() for each in results] == [signed, [1, *unsigned], [float("inf"), 0.1]]


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_passes_unchanged(session, name):
    x = (random.random((3, 5)) * 100 - 50).astype(np.int8).astype(numpy_dtype(DTYPES[name]))
    copy = session.kernel(f"test.copy_{name}")
    for y in (copy(x), copy(session.put(x)).numpy(), copy(np.asfortranarray(x))):
        assert (y.dtype, y.tobytes()) == (x.dtype, x.tobytes())


def test_an_omitted_optional_buffer_is_null(session):
    add_bias, min_max = session.kernel("test.add_bias"), session.kernel("test.min_max")
    x = floats(1, 2)
    for _ in range(2):
        assert_array_equal(add_bias(x=x, bias=floats(10, 20), y=x * 0), [11, 22])
        assert_array_equal(add_bias(x=x, y=x * 0), [0, 1])
    assert min_max(np.int32([3, -1, 7]), high=np.zeros((), np.int32)) == (-1, 7)
    assert min_max(np.int32([3, -1, 7])) == (-1, None)


def test_a_zeroed_buffer_is_cleared_before_every_launch(session):
    total = session.put(np.uint32([99]))
    again = session.kernel("test.count_up").bind(total, 5)
    assert [again().numpy()[0] for _ in range(3)] == [5, 5, 5]


def test_params_can_fix_reorder_compute_nest_and_point(session):
    assert_array_equal(session.kernel("test.scale_static")(floats(2, 4)), [1, 2])
    assert_array_equal(session.kernel("test.pairs")(x=floats(1, 2, 3, 4), n=2, a=2), [2, 4])
    assert_array_equal(session.kernel("test.by_reference")(n=3, a=0.5), [0.5, 1.5, 2.5])
    structs, arguments = session.kernel("test.structs"), {"x": floats(9, 1, 2), "n": 2, "by": 3, "shift": 0.5}
    for result in (structs(**arguments), structs(**arguments, y=floats(0, 0)), structs.bind(**arguments)()):
        assert_array_equal(result, [1.5, -1.5])


def test_every_block_of_a_grid_runs_once(session):
    hits = session.kernel("test.blocks")(x=5, y=3, z=7, threads=32)
    assert hits.shape == (7, 3, 5)
    assert (hits == 32).all()


def test_empty_outputs_succeed_without_a_launch(session):
    assert session.kernel("demo.saxpy")(x=floats(), y=floats(), a=2).shape == (0,)
    assert session.kernel("demo.matmul")(np.ones((0, 3), np.float32), np.ones((3, 4), np.float32)).shape == (0, 4)
    assert session.kernel("test.scale").bind(x=session.put(floats()), a=1)().numpy().shape == (0,)


def test_strided_host_arrays_keep_their_logical_order(session):
    saxpy, base = session.kernel("demo.saxpy"), np.arange(8, dtype=np.float32)
    saxpy(x=base[::2], y=base[1::2], a=10)
    assert_array_equal(base, [0, 1, 2, 23, 4, 45, 6, 67])
    y = floats(0, 0, 0)
    saxpy(x=floats(1, 2, 3)[::-1], y=y, a=1)
    saxpy(x=np.broadcast_to(floats(10), 3), y=y[::-1], a=1)
    assert_array_equal(y, [13, 12, 11])
    a, b, c = random.random((3, 20, 20), np.float32)
    session.kernel("demo.matmul")(a.T, b, c.T)
    assert_allclose(c.T, a.T @ b, rtol=1e-5)


def test_a_stride_in_params_is_that_of_the_memory_passed(session):
    row_sums, wide = session.kernel("test.row_sums"), random.random((4, 10), np.float32)
    for x in (wide, wide[:, :3], wide[:, ::2], wide[::-1], wide.T):
        assert_allclose(row_sums(x)[0], x.sum(1), rtol=1e-6)


def test_a_misaligned_host_array_is_copied(session):
    address, data = session.kernel("test.address"), np.arange(200, dtype=np.uint8)
    for start in (1, 2, 16):
        assert address(data[start : start + 4], np.zeros(2, np.uint64)).tolist() == [0, start]
    y = np.frombuffer(bytearray(9), np.float32, offset=1)
    session.kernel("test.scale")(floats(1, 2), y, a=2)
    assert_array_equal(y, [2, 4])


def test_in_place_lets_two_arguments_be_one_array(session):
    scale = session.kernel("test.scale_in_place")
    for x in (floats(1, 2), session.put(floats(1, 2))):
        assert_array_equal(scale(x, x, a=3), [3, 6])


def test_an_output_never_shows_earlier_contents_of_the_pool(session):
    for n in (10, 100_000):
        session.kernel("test.copy_i32")(np.full((1, n), 7, np.int32))
        session.put(np.full(n, 7, np.int32)).free()
        assert not session.kernel("test.forgetful")(n=n).any()
        assert not session.zeros(n, "i32").numpy().any()


def test_versions_under_one_symbol_stay_apart(session):
    assert [session.kernel("test.write", version)()[0] for version in (1, 2, 1, None)] == [1, 2, 1, 2]


def test_a_bound_call_holds_its_arrays_and_sees_their_changes(session):
    x, y = floats(1, 2), floats(0, 0)
    again = session.kernel("demo.saxpy").bind(x=x, y=y, a=2.0)
    again()
    x += 1
    del x
    assert again() is y
    assert_array_equal(y, [6, 10])


def test_one_kernel_serves_many_threads(session):
    saxpy = session.kernel("demo.saxpy")

    def work(number):
        x = np.full(100 + number % 2, number, np.float32)
        y, dx, dy = x * 0, session.put(x), session.put(x * 0)
        for _ in range(100):
            saxpy(x=x, y=y, a=float(number))
            saxpy(x=dx, y=dy, a=float(number))
        return {*y.tolist(), *dy.numpy().tolist()}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{100 * number**2} for number in range(8)]


def test_ever_new_shapes_stay_right(session):
    scale, x = session.kernel("test.scale"), session.put(np.ones(1100, np.float32))
    total = session.zeros(1100, np.float32)
    for n in range(1100, 0, -1):
        scale(x[:n], total[:n], a=n)
    assert_array_equal(total, np.arange(1, 1101))
