"""Calls that are refused: the same code and words on every backend, local and remote."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import floats, refused

import kerndex

SHARED = floats(1, 2, 3, 4, 5, 6)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"x": np.ones(4)}, "x holds float64, but is declared f32"),
        ({"x": np.ones(4, np.int32)}, "x holds int32"),
        ({"x": np.ones(4, ">f4")}, "x holds big-endian float32"),
        ({"x": np.ones(4, object)}, "x holds object"),
        ({"x": [1.0, 2.0, 3.0, 4.0]}, "x: it is a list"),
        ({"x": np.ma.ones(4, np.float32)}, "x: it is a MaskedArray"),
        ({"x": None}, "x is missing"),
        ({"y": None}, "y is missing"),
        ({"a": None}, "a is missing"),
        ({"x": np.ones((2, 2), np.float32)}, "x has shape (2, 2), but is declared [n]"),
        ({"y": floats(0, 0)}, "y has shape (2,), but n = 4 (from x) needs (4,)"),
        ({"n": 16}, "x has shape (4,), but n = 16 needs (16,)"),
        ({"n": 2}, "n = 2 needs (2,)"),
        ({"n": -1}, "n = -1 does not fit u32"),
        ({"n": 2**32 + 5}, "does not fit u32"),
        ({"n": 4.0}, "n is 4.0"),
        ({"a": 1e40}, "a = 1e+40 does not fit f32"),
        ({"a": 10**400}, "does not fit f32"),
        ({"a": "2"}, "a is '2'"),
        ({"a": True}, "a is True"),
        ({"a": floats(2)}, "a is a ndarray"),
        ({"alpha": 2}, "no argument 'alpha'"),
        ({"y": np.frombuffer(bytes(16), np.float32)}, "y is read-only"),
        ({"y": np.lib.stride_tricks.as_strided(floats(0), (4,), (0,))}, "y has elements that share memory"),
        ({"x": SHARED[:4], "y": SHARED[:4]}, "x and y overlap"),
        ({"x": SHARED[:4], "y": SHARED[2:]}, "x and y overlap"),
        ({"x": SHARED[3::-1], "y": SHARED[2:]}, "x and y overlap"),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_right_call(session, changes, phrase):
    saxpy = session.kernel("demo.saxpy")
    right = {"x": floats(1, 1, 1, 1), "y": floats(0, 0, 0, 0), "a": 2.0}
    saxpy(**right)
    for attempt in (saxpy, saxpy.bind):
        with refused("argument_mismatch", "demo.saxpy.v1: ", phrase) as caught:
            attempt(**right | changes)
        assert caught.value.index is None
    assert_array_equal(saxpy(**right), [4, 4, 4, 4])


def test_positions_are_checked(session):
    scale, x = session.kernel("test.scale"), floats(1)
    with refused("argument_mismatch", "takes 4 arguments (x, y, n, a), but got 5"):
        scale(x, None, 1, 2.0, 3.0)
    with refused("argument_mismatch", "x is given both by position and by name"):
        scale(x, x=x, a=1)
    with refused("argument_mismatch", "m is not an argument"):
        session.kernel("demo.matmul")(m=1)
    with refused("argument_mismatch", "n is missing"):
        session.kernel("test.pairs")(x=floats(1, 2), a=1)


@pytest.mark.parametrize(
    ("n", "phrase"),
    [
        (2, "below its minimum, 4"),
        (18, "above its maximum, 16"),
        (5, "not a multiple of 2"),
        (10, "n != 10 does not hold"),
    ],
)
def test_bounds_and_conditions_hold_for_inferred_sizes(session, n, phrase):
    scale = session.kernel("test.scale_bounded")
    assert scale(np.ones(8, np.float32), a=2).sum() == 16
    with refused("argument_mismatch", phrase):
        scale(np.ones(n, np.float32), a=2)


def test_sizes_are_never_wrapped(session):
    with refused("argument_mismatch", "does not fit u16"):
        session.kernel("test.structs")(x=np.zeros(65537, np.float32), n=65536, by=1, shift=0)
    with refused("argument_mismatch", "n = 4294967296 does not fit u32"):
        session.kernel("test.scale")(x=np.broadcast_to(floats(1), 2**32), a=1)
    with refused("argument_mismatch", "m * n = 4294967296 does not fit u32"):
        session.kernel("test.area")(x=np.zeros((2**16, 2**16, 0), np.uint8))
    assert session.kernel("test.area_exact")(x=np.zeros((2**16 + 1, 2**16, 0), np.uint8))[0] == 2**32 + 2**16
    with refused("argument_mismatch", "y has shape (0,), but m = 65536, n = 65536 needs (4294967296,)"):
        session.kernel("test.flat")(y=np.zeros(0, np.int32), m=2**16, n=2**16)
    with refused("limit_exceeded", "no memory"):
        session.kernel("test.blocks")(x=2**31, y=2**31, z=4, threads=1)
    with refused("argument_mismatch", "block x is 0"):
        session.kernel("test.blocks")(x=1, y=1, z=1, threads=0)


def test_resident_buffers_are_checked_like_arrays(session):
    x = session.put(SHARED)
    with refused("argument_mismatch", "x and y overlap"):
        session.kernel("test.scale_in_place")(x[:4], x[1:5], a=1)
    with refused("argument_mismatch", "x must be aligned to 64 bytes"):
        session.kernel("test.address")(session.put(np.zeros(99, np.uint8))[1:])
    with refused("argument_mismatch", "x holds float64"):
        session.kernel("test.scale")(session.put(np.ones(2)), a=1)


def test_a_missing_kernel_or_variant_says_what_exists(session, backend):
    reason = "needs the feature telepathy" if backend == "cpu" else "is for another backend"
    with refused("not_found", "no kernel 'demo.nothing'"):
        session.kernel("demo.nothing")
    with refused("not_found", "the latest version is 1"):
        session.kernel("demo.saxpy", 2)
    with refused("unavailable", "test.needs_more.v1: no variant runs on", reason):
        session.kernel("test.needs_more")


@pytest.mark.parametrize(
    ("name", "phrase"), [("gpu", "no backend 'gpu'"), ("metal", "stored and served"), ("cuda:63", "cuda")]
)
def test_there_is_no_fall_back_to_another_backend(registry, server, name, phrase):
    with refused("unavailable", phrase):
        registry.kernel("demo.saxpy", backend=name)
    with refused("unavailable", phrase):
        kerndex.connect(server.url, backend=name)
