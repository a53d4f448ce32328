import gc
import hashlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import refused, write

import kerndex
from kerndex.formats.keys import FORMATS, PIPELINE, Key
from kerndex.registry import layout

KERNEL_FORMATS = [format for format in FORMATS if format != PIPELINE]
ARCHES = {"cpu_object": "x86-64", "cuda_ptx": "sm_80", "cuda_cubin": "sm_80"}


def entry(target, version=1, format="cuda_ptx", arch=None):
    arch = arch or ARCHES.get(format, "any")
    return f"{target} {version} {format} {arch}".encode(), {
        "target": target,
        "version": version,
        "format": format,
        "arch": arch,
    }


def test_every_format_is_stored_and_found(tmp_path):
    entries = [entry("k", format=format) for format in KERNEL_FORMATS]
    registry = write(tmp_path / "r.kdx", *entries)
    for payload, fields in entries:
        artifact = registry.find("k", 1, fields["format"])
        assert artifact.payload == payload
        assert (artifact.sha256, artifact.size) == (hashlib.sha256(payload).hexdigest(), len(payload))
        assert (artifact.key, artifact.entry, artifact.arch) == (("k", 1, fields["format"]), "k", fields["arch"])
    assert registry.find("k.v1", format="metal").format == "metal_msl"
    with refused("argument_mismatch", "did you mean 'cuda_ptx'"):
        registry.find("k", 1, "cuda_pxt")


def test_the_most_portable_variant_comes_first(tmp_path):
    arches = ["sm_100f", "sm_90a", "sm_100", "sm_80", "sm_75", "sm_86", "sm_89", "sm_90", "sm_120", "sm_103"]
    registry = write(tmp_path / "r.kdx", *(entry("k", arch=arch) for arch in arches))
    for _ in range(2):
        assert registry.find("k", 1, "cuda_ptx").payload == b"k 1 cuda_ptx sm_75"
        for arch in arches:
            assert registry.find("k", 1, "cuda_ptx", arch).payload == f"k 1 cuda_ptx {arch}".encode()
    assert registry.find("k", 1, "cuda_ptx", "sm_70") is None
    with refused("not_found", "sm_70", "cuda_ptx sm_90a"):
        registry.get("k", 1, "cuda_ptx", "sm_70")


def test_latest_is_the_highest_version_whatever_the_format(tmp_path):
    registry = write(tmp_path / "r.kdx", entry("k", 9), entry("k", 10, "cpu_object"), entry("k.z", 11), entry("j", 12))
    assert registry.find("k").version == registry.find("k", "latest").version == 10
    assert registry.find("k", "latest", "cuda_ptx") is None
    with refused("not_found", "no k.v3", "the latest version is 10"):
        registry.artifacts("k", 3)


@pytest.mark.parametrize("target", ["", "j", "kk", "k/1/cuda_ptx\0", "\udc80", "k" * 1000])
def test_an_absent_key_is_none(tmp_path, target):
    assert write(tmp_path / "r.kdx", entry("k")).find(target, 1, "cuda_ptx") is None


targets = st.text("ab.-", min_size=1, max_size=4).filter(lambda text: text.strip("."))


@settings(max_examples=40)
@given(st.sets(st.builds(Key, targets, st.integers(1, 11), st.sampled_from(KERNEL_FORMATS)), max_size=300), targets)
def test_a_registry_agrees_with_a_sorted_list(tmp_path_factory, keys, probe):
    registry = write(tmp_path_factory.mktemp("r") / "r.kdx", *(entry(*key) for key in keys))
    assert list(registry.keys()) == sorted(keys)
    assert all(registry.find(*key).payload == entry(*key)[0] for key in keys)
    assert list(registry.keys(probe)) == sorted(key for key in keys if key.target.startswith(probe))
    after = Key(probe, 5, "cuda_ptx")
    assert list(registry.keys(after=after)) == sorted(key for key in keys if key > after)
    assert (registry.find(*after) is not None) == (after in keys)


def test_listing_and_latest_cross_pages(tmp_path):
    keys = [Key(f"k{target}", version, "cuda_ptx") for target in range(10) for version in range(1, 65)]
    registry = write(tmp_path / "r.kdx", *(entry(*key) for key in keys))
    assert [next(registry.keys(after=key)) for key in keys[:-1]] == keys[1:]
    assert [registry.find(f"k{target}", None, "cuda").key for target in range(10)] == keys[63::64]


def test_equal_payloads_are_stored_once_and_aligned(tmp_path):
    payload = bytes(range(256)) * 1000
    entries = [(payload, entry(name)[1]) for name in "abz"] + [entry("c")]
    registry = write(tmp_path / "r.kdx", *entries)
    data = (tmp_path / "r.kdx").read_bytes()
    assert len(data) < 1.1 * len(payload)
    assert data.index(payload) % 64 == data.index(entry("c")[0]) % 64 == 0
    assert [artifact.payload for artifact in registry.verify()] == [payload, payload, entry("c")[0], payload]
    write(tmp_path / "again.kdx", *reversed(entries))
    assert (tmp_path / "again.kdx").read_bytes() == data


def test_a_view_outlives_its_registry_and_its_file(tmp_path):
    view = write(tmp_path / "r.kdx", entry("k")).find("k", 1, "cuda_ptx").payload
    write(tmp_path / "r.kdx", entry("other"))
    gc.collect()
    assert view == entry("k")[0]
    assert view.readonly


def test_the_writer_refuses_and_leaves_the_old_file(tmp_path):
    write(tmp_path / "r.kdx", entry("old"))
    with refused("duplicate_artifact", "k.v1 cuda_ptx sm_80"):
        write(tmp_path / "r.kdx", entry("k"), entry("k"))
    with refused("invalid_artifact", "differ in args"):
        write(tmp_path / "r.kdx", entry("k"), (b"x", {**entry("k", format="cpu_object")[1], "args": ["n: u32"]}))
    with refused("invalid_artifact", "empty"):
        write(tmp_path / "r.kdx", (b"", {}))
    assert [key.target for key in kerndex.open(tmp_path / "r.kdx").keys()] == ["old"]  # noqa: SIM118
    assert [path.name for path in tmp_path.iterdir()] == ["r.kdx"]


def answers(path):
    """What each question gives: the answer, or the error's code."""

    def attempt(question):
        try:
            return question(kerndex.open(path))
        except kerndex.Error as error:
            return error.code

    def look(*key):
        return lambda registry: [(a := registry.find(*key)) and (bytes(a.payload), a.record) for _ in range(2)]

    keys = [("a", 1, "cuda_ptx"), ("a", 1, "cuda_ptx", "sm_90"), ("b", None, "cpu"), ("c", 1, "cuda_ptx")]
    return [attempt(question) for question in (*(look(*key) for key in keys), lambda registry: list(registry.keys()))]


def test_damage_gives_corrupt_or_the_right_answer(tmp_path):
    path = tmp_path / "r.kdx"
    write(path, entry("a"), entry("a", arch="sm_90"), entry("b", 2, "cpu_object"))
    whole, right = path.read_bytes(), answers(path)
    flips = (whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole)))
    blanks = (whole[:at] + bytes(24) + whole[at + 24 :] for at in range(0, len(whole) - 24, 8))
    cuts = (whole[:at] for at in range(0, len(whole), 37))
    for damaged in (*flips, *blanks, *cuts):
        path.unlink()
        path.write_bytes(damaged)
        given = answers(path)
        assert all(answer in (expected, "corrupt") for answer, expected in zip(given, right, strict=True))
        if "corrupt" in given:
            with refused("corrupt"):
                list(kerndex.open(path).verify())


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "r.kdx"
    with refused("not_found", "r.kdx", "No such file"):
        kerndex.open(path)
    path.write_text("[[kernel]]")
    with refused("corrupt", "not a kerndex registry"):
        kerndex.open(path)
    write(path, entry("k"))
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 8, layout.VERSION + 1)
    path.write_bytes(layout.seal(bytes(data[: layout.HEADER.size])) + data[layout.HEADER_SIZE :])
    with refused("unavailable", "needs a newer kerndex"):
        kerndex.open(path)
