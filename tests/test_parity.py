"""One call has one outcome: in this process, over a connection, and over HTTP in JSON and in msgpack."""

import math

import msgpack
import numpy as np
import pytest
from catalogue import SCALARS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import floats

import kerndex
from kerndex.formats.dtypes import BY_LONG_NAME, DTYPES
from kerndex.launch.arrays import numpy_dtype

SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_json(value):
    if isinstance(value, np.ndarray):
        return to_json((value if value.dtype.kind in "biu" else value.astype(np.float64)).tolist())
    if isinstance(value, list):
        return [*map(to_json, value)]
    return next((text for text, number in SPECIAL.items() if repr(value) == repr(number)), value)


def to_msgpack(array):
    return {"dtype": BY_LONG_NAME[array.dtype.name].name, "shape": array.shape, "data": array.tobytes()}


@pytest.fixture(scope="module")
def outcomes(registry, server, backend):
    """A function that gives, for each interface, the outputs as JSON would hold them or the error's code."""

    def in_python(session, name, args):
        kernel = session.kernel(name)
        try:
            result = kernel(
                **{key: each.copy() if isinstance(each, np.ndarray) else each for key, each in args.items()}
            )
        except kerndex.Error as error:
            return error.code
        return {key: to_json(array) for key, array in kernel.contract.name_outputs(result).items()}

    def in_json(name, args):
        body = {"backend": backend, "args": {key: to_json(each) for key, each in args.items()}}
        answer = server.request(f"/v1/kernels/{name}/1/launch", body).json()
        return answer.get("code") or answer["outputs"]

    def in_msgpack(name, args):
        body = msgpack.packb({"backend": backend, "args": args}, default=to_msgpack)
        reply = server.request(f"/v1/kernels/{name}/1/launch", body, {"Content-Type": "application/msgpack"})
        if reply.status != 200:
            return reply.json()["code"]
        return {
            key: each
            and to_json(np.frombuffer(each["data"], numpy_dtype(DTYPES[each["dtype"]])).reshape(each["shape"]))
            for key, each in msgpack.unpackb(reply.body)["outputs"].items()
        }

    def agreed(name, **args):
        found = [in_python(registry.on(backend), name, args), in_python(remote, name, args), in_json(name, args)]
        if not any(type(each) is int and not -(2**63) <= each < 2**64 for each in args.values()):
            found.append(in_msgpack(name, args))
        assert len(set(map(repr, found))) == 1, found
        return found[0]

    with kerndex.connect(server.url, backend=backend) as remote:
        yield agreed


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("demo.saxpy", {"x": floats(1, 2), "y": floats(1, 1), "a": 2}, {"y": [3, 5]}),
        ("demo.saxpy", {"x": floats(), "y": floats(), "n": 0, "a": 2}, {"y": []}),
        ("demo.saxpy", {"x": floats(), "y": floats(), "n": -1, "a": 2}, "argument_mismatch"),
        ("demo.saxpy", {"x": floats(1), "y": floats(1), "n": 2, "a": 2}, "argument_mismatch"),
        ("demo.saxpy", {"x": floats(1), "y": floats(1), "n": 2**32 + 1, "a": 2}, "argument_mismatch"),
        ("demo.saxpy", {"x": floats(1), "y": floats(1), "a": 2, "b": None}, "argument_mismatch"),
        ("demo.saxpy", {"x": floats(1), "y": floats(1), "a": 2, "self": 1}, "argument_mismatch"),
        ("demo.saxpy", {"x": 1.0, "y": floats(1), "a": 2}, "argument_mismatch"),
        ("demo.saxpy", {"x": floats(1), "y": floats(1), "a": floats(2)}, "argument_mismatch"),
        ("test.scale", {"x": floats(1, 0, -1), "a": math.inf}, {"y": ["Infinity", "NaN", "-Infinity"]}),
        ("test.scale", {"x": floats(math.nan, 3e38), "a": 2}, {"y": ["NaN", "Infinity"]}),
        ("test.add_bias", {"x": floats(1), "bias": None}, {"y": [0]}),
        ("test.min_max", {"x": np.array([3, -2], np.int32)}, {"low": -2, "high": None}),
        ("test.copy_u64", {"x": np.array([[2**64 - 1, 2**53 + 1]], np.uint64)}, {"y": [[2**64 - 1, 2**53 + 1]]}),
        ("test.copy_i64", {"x": np.array([[-(2**63)]])}, {"y": [[-(2**63)]]}),
        ("test.copy_f32", {"x": np.zeros((2, 0), np.float32)}, {"y": [[], []]}),
        ("test.copy_f32", {"x": np.zeros((0, 0), np.float32)}, {"y": []}),
        ("demo.matmul", {"a": np.zeros((0, 2), np.float32), "b": np.ones((2, 1), np.float32)}, {"c": []}),
        ("test.scale_bounded", {"x": np.ones(10, np.float32), "a": 1}, "argument_mismatch"),
        ("test.blocks", {"x": 2**31, "y": 2**31, "z": 4, "threads": 1}, "limit_exceeded"),
    ],
)
def test_calls_at_the_edges(outcomes, name, args, expected):
    assert outcomes(name, **args) == expected


EDGES = [
    sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)
]


@settings(max_examples=150)
@given(st.sampled_from(SCALARS), st.sampled_from([*EDGES, True, None, "1"]) | st.floats() | st.integers(-2, 2))
def test_any_scalar(outcomes, kind, value):
    args = {f"a_{name}": False if name == "bool" else 0 for name in SCALARS}
    outcome = outcomes("test.echo", **args | {f"a_{kind}": value})
    if kind[0] in "iu":
        fits = type(value) is int and DTYPES[kind].limits[0] <= value <= DTYPES[kind].limits[1]
        assert value in outcome["s"] + outcome["u"] if fits else outcome == "argument_mismatch"


@settings(max_examples=100)
@given(st.sampled_from([name for name in DTYPES if name != "bool"]), st.binary(min_size=16, max_size=16))
def test_any_bits_in_any_dtype(outcomes, name, data):
    x = np.frombuffer(data, numpy_dtype(DTYPES[name])).reshape(2, -1)
    with np.errstate(invalid="ignore"):
        assert repr(outcomes(f"test.copy_{name}", x=x)) == repr({"y": to_json(x)})
