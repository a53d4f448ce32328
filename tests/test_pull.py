"""Copies of a registry, whole and in part, and compressed payloads."""

import os
import pty
import subprocess
from contextlib import suppress

import msgpack
import pytest
import zstandard
from hosts import hosting
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXAMPLES, KERNDEX, cli, floats, refused, serving, variant, write, write_records

import kerndex

pytestmark = pytest.mark.usefixtures("cache")

TEXT = b"".join(b"ld.global.f32 %%f%d, [%%rd1];\n" % number for number in range(40_000))


def names(path):
    return [str(each) for each in kerndex.open(path).verify()]


def test_a_whole_copy_is_the_same_file_from_anywhere(registry_path, server, tmp_path):
    with hosting(lambda request: request.send_range(registry_path)) as host:
        for source in (registry_path, server.url, f"{host.url}/k.kdx"):
            assert cli("pull", source, "-o", tmp_path / "copy.kdx").returncode == 0
            assert (tmp_path / "copy.kdx").read_bytes() == registry_path.read_bytes()


words = st.text("ab.", min_size=1, max_size=3).filter(lambda text: text.strip("."))


@settings(max_examples=60)
@given(st.sets(st.tuples(words, st.integers(1, 3)), min_size=1, max_size=30), st.data())
def test_names_and_prefixes_select_what_a_filter_would(tmp_path_factory, kernels, data):
    folder, pool = tmp_path_factory.mktemp("pull"), st.sampled_from(sorted(kernels))
    write(folder / "all.kdx", *((b"x", {"target": target, "version": version}) for target, version in kernels))
    named = data.draw(st.lists(pool, max_size=3))
    prefixes = [target[:length] for (target, _), length in data.draw(st.lists(st.tuples(pool, st.integers(1, 3))))]
    kerndex.pull(folder / "all.kdx", folder / "part.kdx", kernels=[f"{t}.v{v}" for t, v in named], prefix=prefixes)
    expected = [each for each in sorted(kernels) if each in named or each[0].startswith((*prefixes,))]
    assert [key[:2] for key in kerndex.open(folder / "part.kdx").keys()] == (expected or sorted(kernels))  # noqa: SIM118


def test_an_architecture_gets_what_its_device_needs(tmp_path):
    builds = [("cuda_cubin", arch) for arch in ("sm_75", "sm_80", "sm_90", "sm_90a")] + [("metal_msl", "any")]
    builds += [("cuda_ptx", "sm_75"), ("cuda_ptx", "sm_100"), ("cpu_object", "x86-64"), ("cpu_object", "x86-64-v4")]
    entries = [(f"{format}{arch}".encode(), {"format": format, "arch": arch}) for format, arch in builds]
    write(path := tmp_path / "all.kdx", *entries, (b"new", {"target": "new", "arch": "sm_120"}))
    for arches, expected in [
        (["sm_86"], ["cuda_cubin sm_80", "cuda_ptx sm_75"]),
        (["sm_90", "x86-64-v3"], ["cpu_object x86-64", "cuda_cubin sm_90", "cuda_ptx sm_75"]),
        (["any"], ["metal_msl any"]),
    ]:
        result = cli("pull", path, "-o", tmp_path / "part.kdx", *(f"--arch={arch}" for arch in arches))
        assert names(tmp_path / "part.kdx") == [f"k.v1 {each}" for each in expected]
        assert "left out, with no variant for that device: new.v1" in result.stderr


@pytest.mark.parametrize(
    ("options", "code", "phrase"),
    [
        ({"prefix": ["k", "typo"]}, "not_found", "'typo'"),
        ({"kernels": "k.v2"}, "not_found", "the latest version is 1"),
        ({"arch": ["sm_80", "aarch64"], "prefix": "k"}, "not_found", "aarch64"),
        ({"arch": "sm80"}, "argument_mismatch", "sm_86"),
        ({"prefix": "z"}, "corrupt", "z.v1 cuda_ptx sm_80: the payload does not match"),
    ],
)
def test_a_pull_that_fails_leaves_the_earlier_file(tmp_path, options, code, phrase):
    write_records(tmp_path / "all.kdx", ({}, b"right"), ({"target": "z", "sha256": "0" * 64}, b"wrong"))
    (tmp_path / "part.kdx").write_text("earlier")
    with refused(code, phrase):
        kerndex.pull(tmp_path / "all.kdx", tmp_path / "part.kdx", **options)
    assert (tmp_path / "part.kdx").read_text() == "earlier"
    with refused("argument_mismatch", "is the registry itself"):
        kerndex.pull(tmp_path / "all.kdx", tmp_path / "all.kdx")


def test_a_shared_payload_is_fetched_once_and_an_unknown_field_is_kept(tmp_path):
    write_records(path := tmp_path / "all.kdx", *(({"target": f"k{i}", "colour": {"a": [i]}}, TEXT) for i in range(9)))
    with hosting(lambda request: request.send_range(path)) as host:
        kerndex.pull(f"{host.url}/all.kdx", tmp_path / "copy.kdx")
    assert sum(headers["Range"].startswith("bytes=128-") for _, headers in host.seen) == 1
    found = kerndex.open(tmp_path / "copy.kdx").find("k8", 1, "cuda")
    assert (found.record["colour"], found.payload, found.geometry().grid) == ({"a": [8]}, TEXT, (1, 1, 1))


def test_a_terminal_gets_a_progress_bar(registry_path, tmp_path):
    near, far = pty.openpty()
    command, shown = [*KERNDEX, "pull", registry_path, "-o", tmp_path / "copy.kdx"], b""
    with subprocess.Popen(command, stderr=far, env=os.environ | {"TERM": "xterm"}), open(near, "rb", 0) as terminal:
        os.close(far)
        with suppress(OSError):
            while piece := terminal.read(4096):
                shown += piece
    count = len({key.name for key in kerndex.open(registry_path).keys()})  # noqa: SIM118
    assert b"pulling" in shown
    assert b"%d/%d" % (count, count) in shown


def test_a_compressed_registry_is_smaller_and_runs_everywhere(tmp_path, backend):
    for name, options in (("plain", ()), ("small", ("--compress",))):
        formats = ("--format", "cpu_object") if backend == "cpu" else ()
        assert (
            cli("build", EXAMPLES / "kernels.toml", "-o", tmp_path / f"{name}.kdx", *formats, *options).returncode == 0
        )
    assert (tmp_path / "small.kdx").stat().st_size < (tmp_path / "plain.kdx").stat().st_size / 2
    assert kerndex.diff(tmp_path / "plain.kdx", tmp_path / "small.kdx") == []
    with serving(tmp_path / "small.kdx") as server, kerndex.connect(server.url, backend) as remote:
        for session in (kerndex.open(tmp_path / "small.kdx").on(backend), kerndex.open(server.url).on(backend), remote):
            assert session.kernel("demo.sum")(floats(1, 2))[0] == 3
        kerndex.pull(server.url, tmp_path / "copy.kdx")
    assert (tmp_path / "copy.kdx").read_bytes() == (tmp_path / "small.kdx").read_bytes()


@pytest.mark.parametrize("size", [3000, len(TEXT)])
def test_a_compressed_payload_is_served_as_stored_to_those_who_accept_it(tmp_path, size):
    text, path = TEXT[:size], "/v1/kernels/k/1/cuda_ptx/payload"
    registry = write(tmp_path / "k.kdx", (text, {}), (b"tiny", {"target": "tiny"}), compress=True)
    assert [registry.find("k", 1, "cuda_ptx").payload for _ in range(2)] == [text, text]
    with serving(tmp_path / "k.kdx") as server:
        for accepted in ("zstd", "gzip, ZSTD;q=0.5, br"):
            reply = server.request(path, headers={"Accept-Encoding": accepted})
            assert (reply.headers["Content-Encoding"], reply.headers["Vary"]) == ("zstd", "Accept-Encoding")
            assert (zstandard.decompress(reply.body), reply.body in (tmp_path / "k.kdx").read_bytes()) == (text, True)
        assert server.request(path, headers={"If-None-Match": reply.headers["ETag"]}).status == 304
        for accepted in ("identity", "gzip", "zstd;q=0", "zstd;q=0.000"):
            reply = server.request(path, headers={"Accept-Encoding": accepted})
            assert (reply.body, reply.headers["Content-Encoding"]) == (text, None)
        assert server.request(path, method="HEAD").headers["Content-Length"] == str(size)
        for asked, part in (("5-9", text[5:10]), ("-100", text[-100:]), ("100-", text[100:])):
            assert server.request(path, headers={"Range": f"bytes={asked}", "Accept-Encoding": "zstd"}).body == part
        found = msgpack.unpackb(server.request("/v1/lookup", {"keys": [["k", 1, "cuda_ptx"]]}).body)["artifacts"]
        assert found == [{**registry.find("k", 1, "cuda").record, "payload": text}]
        assert server.request(path.replace("/k/", "/tiny/"), headers={"Accept-Encoding": "zstd"}).body == b"tiny"


@pytest.mark.parametrize("size", [3, 1000, 2**40])
def test_a_frame_that_holds_another_size_than_its_record_is_not_expanded(tmp_path, size):
    record = {**variant().to_data(), "sha256": "0" * 64, "size": size}
    write_records(tmp_path / "k.kdx", (record, zstandard.compress(bytes(1 << 20))))
    with refused("corrupt", "k.v1", f"a payload of {size}"):
        bytes(kerndex.open(tmp_path / "k.kdx").find("k", 1, "cuda_ptx").payload)
