"""Lock files."""

import json

import pytest
from support import cli, refused, write, write_records, writing

import kerndex

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def lock(tmp_path):
    write(tmp_path / "k.kdx", (b"pinned", {}), (b"other", {"target": "other"}))
    assert "2 kernels" in cli("lock", "k.kdx", cwd=tmp_path).stdout
    return tmp_path / "kerndex.lock"


def test_what_is_added_later_changes_nothing_for_a_locked_program(tmp_path, lock):
    later = (b"portable", {"arch": "sm_70"}), (b"v2", {"version": 2}), (b"new", {"target": "new"})
    write(tmp_path / "k.kdx", (b"pinned", {"doc": "reworded"}), *later, compress=True)
    registry = kerndex.open(tmp_path / "k.kdx", lock=lock)
    assert registry.find("k", None, "cuda").payload == registry.choose("k.v1", device="sm_90").payload == b"pinned"
    assert registry.find("k", 1, "cuda", "sm_70") is registry.find("absent") is None
    for name, phrase in [("k.v2", "k.v2 is not in"), ("new", "new.v1 is not in"), ("other", "has none of its")]:
        with refused("untrusted", phrase, "kerndex.lock"):
            registry.find(name, None, "cuda")


@pytest.mark.parametrize(
    ("fields", "payload", "code", "phrase"),
    [
        ({}, b"forged", "untrusted", "kerndex.lock pins 3fab5c18"),
        ({"block": [2]}, b"pinned", "untrusted", "another contract"),
        ({"sha256": "3fab5c181bd28a09b64397df76ae2bfaf1eac182979b5fdb7a342858004f36af"}, b"forged", "corrupt", "SHA"),
    ],
)
def test_a_mismatch_is_refused(tmp_path, lock, fields, payload, code, phrase):
    write_records(tmp_path / "k.kdx", (fields, payload), ({"target": "other"}, b"other"))
    with refused(code, "k.v1 cuda_ptx sm_80", phrase):
        bytes(kerndex.open(tmp_path / "k.kdx", lock=lock).find("k", 1, "cuda").payload)
    assert kerndex.open(tmp_path / "k.kdx", lock=lock).find("other", 1, "cuda").payload == b"other"
    for command in (["get", "k.kdx", "k", "--format", "cuda"], ["verify", "k.kdx"], ["pull", "k.kdx", "-o", "p.kdx"]):
        assert f"error ({code})" in cli(*command, "--lock", lock, cwd=tmp_path).stderr


def test_a_lock_selects_for_pull_and_run(tmp_path, server):
    kerndex.build([writing(tmp_path, 1), writing(tmp_path, 2, version=2)], tmp_path / "k.kdx")
    assert cli("lock", "k.kdx", "k.v1", "-o", "one.lock", cwd=tmp_path).returncode == 0
    assert "y = [1]" in cli("run", "k.kdx", "k", "--backend", "cpu", "--lock", "one.lock", cwd=tmp_path).stdout
    assert "1 kernel," in cli("pull", "k.kdx", "--lock", "one.lock", "-o", "part.kdx", cwd=tmp_path).stdout
    assert "--here" in cli("run", server.url, "k", "--backend", "cpu", "--lock", "one.lock", cwd=tmp_path).stderr


def test_a_lock_file_may_be_saved_in_other_ways_but_not_half_merged(tmp_path, lock):
    text = lock.read_text()
    for saved in (b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(), json.dumps(json.loads(text)).encode("utf-16")):
        lock.write_bytes(saved)
        assert kerndex.open(tmp_path / "k.kdx", lock=lock).find("k", 1, "cuda").payload == b"pinned"
    for broken, code, phrase in [
        (text.replace("other.v1", "k.v1"), "argument_mismatch", "'k.v1' stands twice"),
        (text.replace("other.v1", "other"), "argument_mismatch", "needs a version"),
        (text.replace('"terms"', '"term"'), "argument_mismatch", '"terms"'),
        (text.replace('    "k.v1"', '<<<<<<< HEAD\n"k.v1"'), "argument_mismatch", "line 4"),
        ("[]", "argument_mismatch", "kerndex_lock"),
        (text.replace('"kerndex_lock": 1', '"kerndex_lock": 2'), "unavailable", "needs a newer kerndex"),
    ]:
        lock.write_text(broken)
        with refused(code, phrase):
            kerndex.open(tmp_path / "k.kdx", lock=lock)
    with refused("not_found", "absent.lock"):
        kerndex.open(tmp_path / "k.kdx", lock=tmp_path / "absent.lock")
