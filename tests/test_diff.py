"""`kerndex diff` as a release gate."""

import json

import pytest
from support import cli, write

import kerndex

OLD = {"args": ["x: in f32[n]", "n: u32"], "block": [64]}


@pytest.mark.parametrize(
    ("payload", "fields", "kinds", "phrase", "statuses"),
    [
        (b"old", {}, [], "no differences", (0, 0)),
        (b"new", {"version": 2, "args": []}, ["removed", "added"], "k.v2 cuda_ptx sm_80", (0, 0)),
        (b"new", {"arch": "sm_90", "block": [32]}, ["added", "removed"], "sm_90", (0, 0)),
        (b"old", {"doc": "\x1b[2J"}, ["notes"], "doc changed", (0, 0)),
        (b"new", {}, ["payload"], "sha256 cba06b5736fa -> 11507a0e2f5e", (1, 0)),
        (b"old", {"entry": "other"}, ["payload"], "entry k -> other", (1, 0)),
        (b"old", {"args": ["x: in f64[n]", "n: u32"]}, ["contract"], "['x: in f32[n]'] -> ['x: in f64[n]']", (1, 1)),
        (b"new", {"block": [32]}, ["contract"], "block [64] -> [32]", (1, 1)),
        (b"old", {"bounds": {"n": {"max": 9}}}, ["contract"], "bounds", (1, 1)),
        (b"old", {"static": ["eps: f32 = 1"]}, ["contract"], "static", (1, 1)),
        (b"new", {"format": "metal_msl", "args": []}, ["contract", "removed"], "args", (1, 1)),
    ],
)
def test_only_a_change_without_a_new_version_fails(tmp_path, payload, fields, kinds, phrase, statuses):
    same = [(b"same", {"target": target}) for target in "az"]
    write(old := tmp_path / "old.kdx", (b"old", OLD), *same)
    write(new := tmp_path / "new.kdx", (payload, OLD | fields), *same, compress=True)
    assert [change.kind for change in kerndex.diff(old, new)] == kinds
    plain, rebuilt = cli("diff", old, new), cli("diff", old, new, "--rebuilt", "--json")
    assert (plain.returncode, rebuilt.returncode) == statuses
    assert phrase in plain.stdout
    assert ("without a new version" in plain.stderr) == bool(statuses[0])
    assert any(each["breaks"] for each in json.loads(rebuilt.stdout)["changes"]) == bool(statuses[1])
