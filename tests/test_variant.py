"""Contracts and geometry: each refusal at build, and each at launch that needs no arrays."""

import ctypes

import pytest
from support import refused, variant

import kerndex
from kerndex.formats.artifact import FetchedArtifact
from kerndex.formats.geometry import Geometry, Limits
from kerndex.formats.keys import split_name
from kerndex.formats.variant import Variant

ARGS = ["x: in f32[m, n]", "y: out f32[m]", "m: u32", "n: i64", "a: f32"]
CPU = {"format": "cpu_object", "arch": "x86-64"}


def geometry(scalars, **fields):
    return FetchedArtifact(variant(args=ARGS, **fields).to_data(), None).geometry(**scalars)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"grid": ["ceil_div(n, 0)"]}, "divides by zero"),
        ({"grid": [1, 0]}, "grid y is 0"),
        ({"block": [0]}, "block x is 0"),
        ({"grid": [2**32]}, "grid x is 4294967296"),
        ({"grid": [1, 1, 1, 1]}, "4 axes"),
        ({"grid": [1.5]}, "grid"),
        ({"grid": ["nn"]}, "did you mean 'n'"),
        ({"grid": ["a"]}, "a is f32"),
        ({"grid": ["x"]}, "x is a buffer"),
        ({"grid": ["stride(x, 0)"]}, "stride(x, 0)"),
        ({"grid": [3], "cluster": [2]}, "not a multiple of the cluster"),
        ({"shared": -1}, "shared is -1"),
        ({"bounds": {"n": {}}}, "bounds.n: it is empty"),
        ({"bounds": {"n": {"min": 4, "opt": 2}}}, "min <= opt <= max"),
        ({"bounds": {"n": {"min": 4, "max": 2}}}, "min <= opt <= max"),
        ({"bounds": {"n": {"multiple_of": 0}}}, "multiple_of"),
        ({"bounds": {"k": {"max": 1}}}, "bounds.k"),
        ({"bounds": {"a": {"max": 1}}}, "a is f32"),
        ({"args": ["n: u32", "n: f32"]}, "n is declared twice"),
        ({"static": ["m: u32 = 1"]}, "m is declared twice"),
        ({"static": ["eps: f32 = 1e40"]}, "does not fit f32"),
        ({"static": ["tile: u32 = 1.5"]}, "tile is 1.5"),
        ({"args": ["units: u32"]}, "reserved"),
        ({"args": ["x: in f32[units]"]}, "depends on the device"),
        ({"args": ["x: in f32[2 * k]"]}, "k is neither"),
        ({"args": ["x: in f32[-1]"]}, "negative"),
        ({"args": ["x: f32[n]"]}, "expected a buffer"),
        ({"args": ["x: input f32[n]"]}, "one of: in, inout"),
        ({"args": ["x: in f33[n]"]}, "unknown type 'f33'"),
        ({"args": ["a: f16"]}, "a scalar cannot be f16"),
        ({"args": [f"a{i}: u8" for i in range(129)]}, "the limit is 128"),
        ({"where": ["m"]}, "exactly one of"),
        ({"where": ["m < k"]}, "k is neither"),
        ({"in_place": [["x", "m"]]}, "in_place"),
        ({"params": ["x"]}, "the output y is not passed"),
        ({"params": ["y", "z"]}, "'z' is not an argument"),
        ({"params": ["y", "&x"]}, "is a pointer already"),
        ({"params": ["y", "i32: a"]}, "would be cast"),
        ({"params": ["y", "u8: 300"]}, "does not fit"),
        ({"bounds": {"n": {"max": 2**64}}}, "64 bits"),
        ({"params": ["y", []]}, "a struct needs a field"),
        ({"params": ["y", "i64: stride(x, 2)"]}, "stride(x, 2)"),
        ({"params": ["y"] * 513}, "4104 bytes"),
        ({"align": {"x": 24}}, "power of two"),
        ({"align": {"m": 16}}, "no such buffer"),
        ({"abi": "grid"}, "abi is for cpu_object"),
        ({**CPU, "abi": "params"}, "count"),
        ({**CPU, "arch": "native"}, "not a CPU architecture"),
        ({"arch": "80"}, "sm_80"),
        ({"target": "demo.v1"}, "must not end in"),
        ({"target": "a/b"}, "ASCII letters"),
        ({"version": 0}, "version 0"),
        ({"version": 2**32}, "version 4294967296"),
        ({"format": "cuda_pxt"}, "did you mean 'cuda_ptx'"),
        ({"format": "vulkan_spirv", "args": [f"a{i}: f64" for i in range(17)]}, "136 bytes of push constants"),
    ],
)
def test_an_invalid_artifact_is_refused_by_name(fields, phrase):
    with refused("invalid_artifact", phrase):
        variant(**{"args": ARGS, **fields})


def test_the_grid_follows_from_the_scalars():
    rule = {"grid": ["ceil_div(m, 8)", "ceil_div(n, 4)"], "block": [8, 4], "shared": "4 * m"}
    assert geometry({"m": 17, "n": 9}, **rule) == Geometry((3, 3, 1), (8, 4, 1), 68)
    assert geometry({}) == Geometry((1, 1, 1), (1, 1, 1), 0)
    assert geometry({"units": 3, "m": 40}, grid=["min(m, tile * units)"], static=["tile: u32 = 8"]).grid == (24, 1, 1)
    assert geometry({"m": 2**32 - 8}, grid=["ceil_div(m, 8)"]).grid == (2**29 - 1, 1, 1)


@pytest.mark.parametrize(
    ("scalars", "phrase"),
    [
        ({"m": 1}, "n is missing"),
        ({"m": 2.5, "n": 1}, "m is 2.5"),
        ({"m": True, "n": 1}, "m is True"),
        ({"m": "1", "n": 1}, "m is '1'"),
        ({"m": 2**32 + 5, "n": 1}, "does not fit u32"),
        ({"m": 1, "n": 1, "a": 1e40}, "does not fit f32"),
        ({"m": 1, "n": -1}, "must fit u32"),
        ({"m": 1, "n": 2**32}, "must fit u32"),
        ({"m": 1, "n": 2**32 - 3}, "overflows"),
        ({"m": 0, "n": 1}, "grid x is 0"),
        ({"m": 101, "n": 1}, "above its maximum, 100"),
        ({"m": 1, "n": 1, "k": 1}, "no scalar or dimension 'k'"),
    ],
)
def test_bad_scalars_are_a_mismatch(scalars, phrase):
    with refused("argument_mismatch", "k.v1: ", phrase):
        geometry(scalars, grid=["ceil_div(m, 8)", "ceil_div(n, 4)"], bounds={"m": {"max": 100}})


@pytest.mark.parametrize(
    ("asked", "phrases"),
    [
        (Geometry((1, 1, 65536), (1, 1, 1)), ["grid z", "65536", "65535"]),
        (Geometry((1, 1, 1), (1, 1, 65)), ["block z", "65", "64"]),
        (Geometry((1, 1, 1), (64, 32, 1)), ["2048 threads", "1024"]),
        (Geometry((1, 1, 1), (1, 1, 1), 49153), ["49153 bytes", "49152"]),
    ],
)
def test_a_device_limit_is_named_with_both_numbers(asked, phrases):
    with refused("limit_exceeded", *phrases):
        Limits((2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024, 49152, 1).check(asked)


def test_a_record_is_canonical_and_may_grow():
    messy = variant(args=["x :  in float32[ 2*n ] ?", "n:uint32"], grid=["ceil_div( n,256 )"], static=["e:f32=1e-5"])
    data = messy.to_data()
    assert data["args"] == ["x: in f32[2 * n]?", "n: u32"]
    assert Variant({**data, "added_later": 1}).to_data() == data


def test_kernels_with_the_same_shapes_share_a_fingerprint():
    first, same, other = (
        variant(args=args).contract.fingerprint
        for args in (["x: in f32[m, n]"], ["z: out f16[m, n]", "a: f32"], ["x: in f32[n, m]"])
    )
    assert first == same != other


def test_push_constants_are_the_scalars_at_their_offsets():
    shader = variant(format="vulkan_spirv", args=["x: in f32[n]", "n: u32", "s: f64", "on: bool"])
    assert shader.push_constants == {"size": 20, "offsets": {"n": 0, "s": 8, "on": 16}}


def test_structs_are_laid_out_as_c_does():
    def struct(*members):
        return type("S", (ctypes.Structure,), {"_fields_": [(f"m{i}", kind) for i, kind in enumerate(members)]})

    inner = struct(ctypes.c_double, ctypes.c_uint8)
    whole = struct(ctypes.c_uint8, struct(ctypes.c_int16, inner, ctypes.c_uint8), ctypes.c_int32)
    block = variant(params=["u8: 1", ["i16: 1", ["f64: 1", "u8: 1"], "u8: 1"], "i32: 1"]).block
    assert block.offsets == [whole.m0.offset, whole.m1.offset, whole.m2.offset]
    assert block.sizes == [whole.m0.size, whole.m1.size, whole.m2.size]


def test_a_name_may_carry_its_version():
    assert split_name("demo.saxpy.v3") == split_name("demo.saxpy", 3) == split_name("demo.saxpy.v3", 3)
    assert split_name("demo.vector", "latest") == ("demo.vector", None)
    with refused("argument_mismatch", "names version 3"):
        split_name("demo.saxpy.v3", 2)


@pytest.mark.parametrize("kind", kerndex.Error.__subclasses__())
def test_every_error_survives_the_wire(kind):
    error = kind("why")
    error.index = 4
    copy = kerndex.Error.from_problem(error.to_problem())
    assert (type(copy), str(copy), copy.index, copy.status) == (kind, "why", 4, kind.status)
    assert getattr(kerndex, kind.__name__) is kind


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        (["y: out f32[1] = 0"], "a default is for"),
        (["x: in f32[*] = 0"], "a default is for"),
        (["x: in f32[1]? = 0"], "a default is for"),
        (["x: in u8[1] = 256"], "does not fit"),
        (["x: in f32[1] = nan"], "cannot be nan"),
        (["x: in f16[1] = 1"], "for f16 it is 0"),
        (["y: out f32[*x]"], "x must be a buffer that is [*]"),
        (["x: in f32[*]?", "y: out f32[*x]"], "x must be a buffer that is [*]"),
    ],
)
def test_defaults_and_borrowed_shapes_that_make_no_sense(args, phrase):
    with refused("invalid_artifact", phrase):
        variant(args=args)


def test_defaults_are_stored_in_one_spelling():
    args = [
        "a: in f32[1]=1.0",
        "b: inout bool[1] = 0",
        "c: in f64[1] = -1e30",
        "d: in i8[*]",
        "e: inout i8[ * d ] = 10",
    ]
    stored = variant(args=args).to_data()["args"]
    assert [each.partition("[")[2] for each in stored] == ["1] = 1", "1] = false", "1] = -1e+30", "*]", "*d] = 10"]
    assert variant(args=stored).to_data()["args"] == stored
