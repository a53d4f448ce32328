"""Whatever the parsers are given, they accept it or raise `invalid_artifact`, in time that grows with its length."""

import re
import subprocess
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import EXAMPLES, needs_nvcc, nvcc, ptx, thorough, variant

import kerndex
from kerndex.formats.arguments import parse_argument, parse_condition, parse_static
from kerndex.formats.expressions import parse_expression
from kerndex.formats.payloads import mangling
from kerndex.formats.payloads.agreement import READERS, agree
from kerndex.formats.payloads.ptx import Ptx, loadable_ptx
from kerndex.formats.payloads.ptx_usage import usages
from kerndex.formats.variant import Variant
from kerndex.registry.toolchain import HOST_FAMILY

SAXPY = ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"]
MODULE = ptx(
    ".param .u64 .ptr .global .align 16 x, .param .b64 y, .param .u32 n, .param .align 4 .b8 a[4]",
    '.pragma "nounroll"; .reqntid 128, 1 .maxntid 0x100',
    "ld.param.u64 %rd1, [x]; { mov.u32 %r1, s; } call (r), vprintf, (a, b); $L1: @%p st.global.f32 [%rd1+4], %f1; ret;",
    '.file 1 "a\\"b.cu" .extern .shared .align 16 .b8 s[]; .extern .func (.param .b32 r) vprintf (.param .b64 a);',
).decode()
PTX_WORDS = [
    *re.findall(r"[.\w$%]+|\S", MODULE),
    "//",
    "/*",
    "*/",
    "\n",
    "\r\n",
    "\0",
    "é",
    "09",
    "9" * 30,
    ".v4",
    ".section",
]
WORDS = [
    *"xyn:[](),*?+-%&=<> 02",
    "in ",
    "out ",
    "f32",
    "u32",
    "bool",
    "ptr",
    "//",
    "min",
    "ceil_div",
    "stride",
    "units",
]
WORDS += ["==", "\n", "é", "٣", "0x", "1e9", "nan", "_", "9" * 19, "9" * 20, "-9223372036854775808"]
texts = st.lists(st.sampled_from(WORDS), max_size=14).map("".join)


def spliced(text, words):
    edits = st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 12), words), min_size=1, max_size=4)

    def apply(edits):
        edited = text
        for start, length, word in edits:
            edited = edited[:start] + word + edited[start + length :]
        return edited

    return edits.map(apply)


def hold(format, payload, **fields):
    """What a build does with a payload."""
    read = READERS[format](payload)
    fields = {"target": "k", "version": 1, "format": format, "arch": read.arch, "args": SAXPY, **fields}
    return agree(Variant(fields), fields, read)


def hold_ptx(text):
    return hold("cuda_ptx", loadable_ptx(text.encode()), entry="k", block=[128], shared=4)


@thorough
@given(spliced(MODULE, st.sampled_from(["", *PTX_WORDS])))
def test_damaged_ptx(text):
    with suppress(kerndex.InvalidArtifact):
        assert hold_ptx(text).entry == "k"
        module = Ptx(loadable_ptx(text.encode()))
        assert len(usages(module.body("k"), module.parameter_names("k"))) == 4


@thorough
@given(st.data())
def test_comments_and_white_space_change_nothing_in_ptx(data):
    fillers = st.sampled_from([" ", "\t", "\r\n", "\n\n", "/**/", '/* "{ .entry e( // */', "// /* } .entry k(é\n"])
    pieces = re.split(r'((?<![\\"]b\.cu)\s+)', MODULE)
    text = "".join(data.draw(fillers) if piece.isspace() else piece for piece in pieces)
    assert hold_ptx(text).to_data() == hold_ptx(MODULE).to_data()


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "unit",
    [
        "/*",
        '"',
        '"\\',
        ".entry ",
        ".entry a(",
        ".entry a ",
        ".extern ",
        ".extern (",
        ".extern .a 1 ",
        " ",
        ".pragma ",
        "a",
        ".ptr ",
        "1",
    ],
)
def test_ptx_that_would_make_a_scan_start_over_and_over(unit):
    flood = unit * (2_000_000 // len(unit))
    for text in (ptx(before=flood), ptx(f".param .u64 {flood} y"), ptx(directives=flood), flood.encode()):
        with pytest.raises(kerndex.InvalidArtifact):
            hold("cuda_ptx", text, entry="k")


@thorough
@given(texts)
@example("+".join(["min(0-n*n,0-n*n)"] * 13))
def test_expressions(text):
    with suppress(kerndex.InvalidArtifact):
        expression = parse_expression(text)
        stored = expression.to_data()
        assert reparsed(stored) == expression


def reparsed(stored):
    try:
        return parse_expression(stored)
    except kerndex.InvalidArtifact as error:
        raise AssertionError(f"what was stored cannot be read: {error}") from None


@thorough
@given(
    st.sampled_from(
        [(parse_argument, "x: in f32[n, 2 * m]?"), (parse_static, "a: f32 = 1e-5"), (parse_condition, "n % 2 == 0")]
    ),
    st.data(),
)
def test_declarations(kind, data):
    parse, usual = kind
    try:
        parsed = parse(data.draw(spliced(usual, st.sampled_from(["", *WORDS])) | texts))
    except kerndex.InvalidArtifact:
        return
    assert str(parse(str(parsed))) == str(parsed)


@thorough
@given(st.recursive(texts | st.sampled_from(["x", "y", "&n", "ptr: x", "i64: stride(x, 0)"]), st.lists, max_leaves=4))
def test_params(param):
    try:
        stored = variant(args=SAXPY, params=["y", param]).to_data()
    except kerndex.InvalidArtifact:
        return
    assert Variant(stored).to_data() == stored


@thorough
@given(
    spliced(
        "_ZN2ns2tkIfLi4EEEvPKT_PS1_iPFvfE", st.sampled_from([*"NEIPKRFvfiSTLz_1", "cl", "lt", "gt", "rs", "B1a", ""])
    )
)
def test_cxx_symbols(symbol):
    assert mangling.Symbols([symbol]).resolve(mangling.readable(symbol)) == symbol
    assert (mangling.signature(symbol) is None) == (mangling.readable(symbol) == symbol)


@pytest.fixture(scope="module", params=["cpu_object", pytest.param("cuda_cubin", marks=needs_nvcc)])
def binary(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("binary")
    if request.param == "cuda_cubin":
        return request.param, nvcc(folder, (EXAMPLES / "saxpy.cu").read_text(), "-cubin", "-arch=sm_90")
    words = ["-shared", "-fPIC", "-g", "-Wl,-z,noseparate-code", EXAMPLES / "saxpy.c", "-o", folder / "k.so"]
    subprocess.run(["cc", *words], check=True)
    return request.param, (folder / "k.so").read_bytes()


@thorough
@given(st.randoms(use_true_random=False))
def test_damaged_binaries(binary, random):
    format, payload = binary[0], bytearray(binary[1])
    assert hold(format, bytes(payload), entry="saxpy").arch in (HOST_FAMILY, "sm_90")
    used = [position for position, byte in enumerate(payload) if byte]
    for _ in range(random.randint(1, 8)):
        payload[random.choice(used) - random.randint(0, 1)] = random.choice([0, 1, 0x7F, 0xFF, random.randrange(256)])
    with suppress(kerndex.InvalidArtifact):
        hold(format, bytes(payload), entry="saxpy")
