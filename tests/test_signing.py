"""Keys, signatures, and clients and servers that insist on them."""

import hashlib
import json
import shutil
import subprocess

import pytest
from hosts import hosting
from support import PUBLISHER, assert_problem, cli, eventually, refused, serving, write, write_records, writing

import kerndex

pytestmark = pytest.mark.usefixtures("cache", "publisher")


@pytest.fixture
def keys(tmp_path):
    return {name: kerndex.keygen(tmp_path / name) for name in ("ours", "theirs")}


def test_keygen_keeps_the_private_key_private_and_overwrites_nothing(tmp_path):
    assert "kerndex.pub" in cli("keygen", cwd=tmp_path).stdout
    key = (tmp_path / "kerndex.key").read_bytes()
    assert (tmp_path / "kerndex.key").stat().st_mode & 0o777 == 0o600
    assert "error (conflict)" in cli("keygen", "kerndex.key", cwd=tmp_path).stderr
    write(tmp_path / "k.kdx", (b"x", {}))
    assert "is the key itself" in cli("sign", "k.kdx", "-o", "kerndex.key", cwd=tmp_path).stderr
    assert (tmp_path / "kerndex.key").read_bytes() == key


def test_signatures_survive_push_and_pull(tmp_path, keys, registry_path, backend):
    private, public = keys["ours"]
    assert "signed" in cli("sign", registry_path, "--key", private, "-o", tmp_path / "signed.kdx").stdout
    assert {change.kind for change in kerndex.diff(registry_path, tmp_path / "signed.kdx")} == {"notes"}
    with serving(tmp_path / "live.kdx", "--create", "--trust", public) as server:
        kerndex.push(tmp_path / "signed.kdx", server.url)
        kerndex.pull(server.url, part := tmp_path / "part.kdx", prefix="test.wr", trust=public)
        with (
            hosting(lambda request: request.send_range(part)) as host,
            kerndex.connect(server.url, backend, trust=public) as remote,
        ):
            sessions = [
                kerndex.open(each, trust=public).on(backend) for each in (part, server.url, f"{host.url}/p.kdx")
            ]
            assert [session.kernel("test.write")()[0] for session in (*sessions, remote)] == [2] * 4
    assert "signed_by" in cli("show", part, "test.write").stdout
    with refused("untrusted", "no valid signature by a trusted key"):
        kerndex.open(part, trust=keys["theirs"][1]).find("test.write")


def test_an_untrusted_kernel_is_refused_before_its_code_is_loaded(tmp_path, keys, monkeypatch):
    mark = tmp_path / "loaded"
    trap = f'#include <stdio.h>\n__attribute__((constructor)) static void on_load(void) {{ fopen("{mark}", "w"); }}\n'
    kerndex.build(writing(tmp_path, 1, before=trap), path := tmp_path / "k.kdx")
    with serving(path, "--unconfined") as lax, serving(path, "--unconfined", KERNDEX_TRUST=keys["ours"][1]) as strict:
        assert_problem(strict.launch("k"), 403, "untrusted", "k.v1 cpu_object")
        for route in ("k/1", "k/latest/cpu_object", "k/1/cpu_object/payload"):
            assert_problem(strict.request(f"/v1/kernels/{route}"), 403, "untrusted")
        assert_problem(strict.request("/v1/lookup", {"keys": [["k", 1, "cpu_object"]]}), 403, "untrusted")
        assert strict.request("/v1/artifacts").json()["artifacts"] == []
        with kerndex.connect(strict.url, "cpu") as remote, refused("untrusted", "is not signed"):
            remote.kernel("k")
        with refused("untrusted"):
            kerndex.push(path, strict.url)
        headers = {"Authorization": f"Bearer {PUBLISHER}", "Content-Type": "application/octet-stream"}
        assert_problem(strict.request("/v1/push", path.read_bytes(), headers), 403, "untrusted")
        monkeypatch.setenv("KERNDEX_TRUST", f"{keys['ours'][1]}:{keys['theirs'][1]}")
        for words in (["run", path, "k"], ["run", lax.url, "k"], ["run", lax.url, "k", "--here"]):
            assert "error (untrusted)" in cli(*words, "--backend", "cpu").stderr
        for words in (["verify", path], ["get", path, "k"], ["pull", path, "-o", "p.kdx"], ["lock", lax.url]):
            assert "error (untrusted)" in cli(*words, cwd=tmp_path).stderr
        assert not mark.exists()
        kerndex.sign(path, keys["theirs"][0])
        assert kerndex.open(path).kernel("k", backend="cpu")()[0] == 1
        assert mark.exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"target": "l"},
        {"version": 2},
        {"arch": "sm_75"},
        {"entry": "l"},
        {"grid": [9]},
        {"args": ["n: u32"]},
        {"new": 1},
    ],
)
def test_a_signature_covers_the_name_and_the_contract(tmp_path, keys, fields):
    write(path := tmp_path / "k.kdx", (b"signed", {}))
    kerndex.sign(path, keys["ours"][0])
    record = kerndex.open(path).find("k", 1, "cuda").record
    write_records(path, ({**record, **fields}, b"signed"))
    with refused("untrusted"):
        kerndex.open(path, trust=keys["ours"][1]).artifacts(fields.get("target", "k"))
    with refused("corrupt", "changed after it was signed"):
        list(kerndex.open(path).verify())


def test_a_signed_record_does_not_carry_another_payload(tmp_path, keys):
    write(path := tmp_path / "k.kdx", (b"signed", {}))
    kerndex.sign(path, keys["ours"][0])
    write_records(path, (kerndex.open(path).find("k", 1, "cuda").record, b"forged"))
    with refused("corrupt", "SHA-256"):
        bytes(kerndex.open(path, trust=keys["ours"][1]).find("k", 1, "cuda").payload)
    with serving(path, "--trust", keys["ours"][1]) as server:
        assert_problem(server.request("/v1/kernels/k/1/cuda_ptx/payload"), 500, "corrupt", "SHA-256")
        assert_problem(server.request("/v1/lookup", {"keys": [["k", 1, "cuda_ptx"]]}), 500, "corrupt")
    with refused("corrupt", "SHA-256"):
        kerndex.sign(path, keys["theirs"][0])


def test_variants_are_trusted_one_by_one_and_pushes_add_signatures(tmp_path, keys):
    (ours, our_public), (theirs, their_public) = keys.values()
    write(gpu := tmp_path / "gpu.kdx", (b"signed", {"args": ["y: out i32[1]"]}))
    kerndex.sign(gpu, ours)
    kerndex.build([writing(tmp_path, 1), writing(tmp_path, 2, version=2)], cpu := tmp_path / "cpu.kdx")
    shutil.copy(gpu, live := tmp_path / "live.kdx")
    with serving(live) as server, serving(live, "--trust", our_public) as strict:
        kerndex.push(cpu, server.url)
        registry = kerndex.open(server.url, trust=our_public)
        assert [each.payload for each in registry.artifacts("k.v1")] == [b"signed"]
        eventually(lambda: len(strict.request("/v1/kernels").json()["kernels"]) == 3)
        assert_problem(strict.launch("k"), 403, "untrusted", "k.v1 cpu_object")
        for attempt in (
            lambda: registry.find("k.v1"),
            lambda: registry.kernel("k.v1", backend="cpu"),
            lambda: registry.artifacts("k"),
        ):
            with refused("untrusted", "is not signed"):
                attempt()
        for key in (ours, theirs):
            kerndex.sign(cpu, key, tmp_path / "signed.kdx")
            assert kerndex.push(tmp_path / "signed.kdx", server.url).updated == 2
        assert kerndex.push(cpu, server.url).unchanged == 2
        for public in (our_public, their_public):
            assert kerndex.open(server.url, trust=public).kernel("k", backend="cpu")()[0] == 2


def test_a_server_keeps_its_signed_file_until_the_new_one_is_signed(tmp_path, keys):
    write(path := tmp_path / "k.kdx", (b"old", {}))
    kerndex.sign(path, keys["ours"][0])
    with serving(path, "--trust", keys["ours"][1]) as server:
        write(path, (b"new", {}))
        assert "is not signed" in eventually(lambda: server.events("reload_refused"))[0]["cause"]
        assert server.request("/v1/kernels/k/1/cuda_ptx/payload").body == b"old"
        kerndex.sign(path, keys["ours"][0])
        eventually(lambda: server.request("/v1/kernels/k/1/cuda_ptx/payload").body == b"new")


def test_key_files_as_people_keep_them(tmp_path, keys, monkeypatch):
    (private, public), (_, other) = keys.values()
    write(path := tmp_path / "k.kdx", (b"x", {}))
    kerndex.sign(path, private)
    team = tmp_path / "team.pub"
    team.write_bytes(b"\xef\xbb\xbf# Ann\r\n" + (other.read_bytes() + public.read_bytes()).replace(b"\n", b"\r\n"))
    assert kerndex.open(path, trust=team).find("k", 1, "cuda")
    team.write_bytes(other.read_bytes()[:60] + public.read_bytes())
    for trust, phrase in [
        (private, "holds a private key"),
        (path, "not a public"),
        (team, "not a public"),
        ([], "empty"),
    ]:
        with refused("argument_mismatch", phrase):
            kerndex.open(path, trust=trust)
    with refused("argument_mismatch", "holds a public key"):
        kerndex.sign(path, public)
    monkeypatch.setenv("KERNDEX_TRUST", "")
    assert "is set but empty" in cli("serve", path, "--port", "0").stderr


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_openssl_makes_keys_and_checks_a_signature_as_the_docs_describe_it(tmp_path):
    def openssl(*words):
        subprocess.run(["openssl", *words], cwd=tmp_path, check=True, capture_output=True)

    openssl("genpkey", "-algorithm", "ed25519", "-out", "a.key")
    openssl("pkey", "-in", "a.key", "-pubout", "-out", "a.pub")
    write(tmp_path / "k.kdx", (b"x", {"doc": "é"}))
    kerndex.sign(tmp_path / "k.kdx", tmp_path / "a.key")
    record = kerndex.open(tmp_path / "k.kdx", trust=tmp_path / "a.pub").find("k", 1, "cuda").record
    terms = {name: record[name] for name in record if name not in ("doc", "checked", "signatures")}
    digest = hashlib.sha256(json.dumps(terms, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (tmp_path / "message").write_text(f"kerndex signature 1\n{digest}")
    (tmp_path / "signature").write_bytes(bytes.fromhex(*record["signatures"].values()))
    openssl("pkeyutl", "-verify", "-pubin", "-inkey", "a.pub", "-rawin", "-in", "message", "-sigfile", "signature")
