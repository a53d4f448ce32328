"""A registry file on a static host, and the ways in which hosts and networks behave."""

import os
import shutil

import numpy as np
import pytest
from hosts import hosting, needs_nginx, running_nginx
from support import cli, eventually, refused, variant, write

import kerndex
from kerndex.registry.writer import Item, write_into

pytestmark = pytest.mark.usefixtures("cache")

ARCHES = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90"]


@pytest.fixture
def nginx(tmp_path, monkeypatch):
    """The URL of `tmp_path`, and a function that gives the size of each answer since it was last called."""
    site = f"""server {{ listen 443 ssl; root {tmp_path};
        ssl_certificate /etc/ssl/kerndex/cert.pem; ssl_certificate_key /etc/ssl/kerndex/key.pem;
        location = /mark.kdx {{ return 404 "mark!"; }}
        location = /down.kdx {{ return 302 http://127.0.0.1:1/k.kdx; }} }}"""
    log = tmp_path / "sizes.log"

    def answers():
        with refused("not_found"):
            kerndex.open(f"{url}/mark.kdx").find("k")
        sizes = eventually(lambda: (lines := log.read_text().split())[-1:] == ["5"] and lines)
        log.write_text("")
        return [size for size in map(int, sizes[:-1]) if size]

    with running_nginx(tmp_path, site) as url:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        yield url, answers


@needs_nginx
def test_a_first_look_up_takes_four_small_requests_with_its_payload(tmp_path, nginx, cache):
    url, answers = nginx
    write(tmp_path / "k.kdx", *((b"%d" % i * 200, {"target": f"k{i // 3}", "version": 1 + i % 3}) for i in range(6000)))
    for target, version, number in [("k0", 1, 0), ("k1999", None, 5999), ("k777.v2", None, 2332)]:
        assert kerndex.open(f"{url}/k.kdx").find(target, version, "cuda").payload == b"%d" % number * 200
        sizes = answers()
        assert (len(sizes), sum(sizes) < 8000) == (4, True)
    assert kerndex.open(f"{url}/k.kdx").find("absent") is None
    assert len(answers()) == 2
    assert list(kerndex.open(f"{url}/k.kdx").keys()) == list(kerndex.open(tmp_path / "k.kdx").keys())
    assert len(answers()) < 12


@needs_nginx
def test_kernels_run_and_commands_work_from_nginx(tmp_path, nginx, registry_path, backend):
    url, answers = f"{nginx[0]}/any/p ath.kdx", nginx[1]
    (tmp_path / "any").mkdir()
    shutil.copy(registry_path, tmp_path / "any/p ath.kdx")
    assert kerndex.open(url).kernel("test.scale", backend=backend)(np.ones(1, np.float32), a=2) == 2
    assert len(answers()) == 4
    assert "y = [2]" in cli("run", url, "test.write", "--backend", "cpu").stdout
    assert "intact" in cli("verify", url).stdout
    assert cli("diff", url, registry_path).stdout == "no differences\n"
    with refused("unreachable", "has no TLS"):
        kerndex.open(f"{nginx[0]}/down.kdx").find("k")


@needs_nginx
def test_of_six_architectures_about_one_payload_crosses_the_wire(tmp_path, nginx):
    url, answers = nginx
    payloads = {arch: np.random.default_rng(i).bytes(300_000) for i, arch in enumerate(ARCHES)}
    write(tmp_path / "k.kdx", *((payloads[arch], {"arch": arch, "format": "cuda_cubin"}) for arch in ARCHES))
    assert kerndex.open(f"{url}/k.kdx").choose("k", device="sm_87").payload == payloads["sm_86"]
    assert 300_000 < sum(answers()) < 310_000
    kerndex.pull(f"{url}/k.kdx", tmp_path / "part.kdx", arch="sm_80")
    assert 300_000 < sum(answers()) < 310_000
    assert [each.payload for each in kerndex.open(tmp_path / "part.kdx").verify()] == [payloads["sm_80"]]


@needs_nginx
def test_a_record_past_4_gib_reads_right(tmp_path, nginx):
    def items():
        yield Item(variant(target="a"), [b"early"])
        yield Item(variant(target="b"), [b"also early"])
        file.seek(5 << 30)
        yield Item(variant(target="c", doc="far"), [b"late"])

    with (tmp_path / "k.kdx").open("wb") as file:
        write_into(file, items())
    for source in (tmp_path / "k.kdx", f"{nginx[0]}/k.kdx"):
        found = kerndex.open(source).find("c", 1, "cuda_ptx")
        assert (found.record["doc"], found.payload, found.extent[0] > 2**32) == ("far", b"late", True)
        assert [bytes(each.payload) for each in kerndex.open(source).verify()] == [b"early", b"also early", b"late"]


@needs_nginx
def test_a_file_that_changes_is_noticed_even_with_the_same_etag(tmp_path, nginx):
    path, url = tmp_path / "k.kdx", f"{nginx[0]}/k.kdx"

    def publish(*entries):
        write(path, *((payload, {"target": target, "version": version}) for payload, target, version in entries))
        os.utime(path, (1e9, 1e9))
        return path.stat().st_size

    size, registry = publish((b"one", "a", 1), (b"kept", "b", 1)), kerndex.open(url)
    gone, kept = registry.find("a", 1, "cuda"), registry.find("b", 1, "cuda")
    assert publish((b"two", "a", 1), (b"kept", "b", 1)) == size
    with refused("conflict", "has changed", "a.v1"):
        bytes(gone.payload)
    assert registry.find("a", 1, "cuda").payload == b"two"
    publish((b"x" * 1000, "a", 2), (b"kept", "b", 1), (b"new", "c", 1))
    assert (registry.find("c", 1, "cuda").payload, registry.find("a", None, "cuda").version) == (b"new", 2)
    assert kept.payload == b"kept"
    publish((b"z", "z", 1))
    assert registry.find("c", 1, "cuda") is None


def test_a_listing_is_never_half_of_one_file_and_half_of_another(tmp_path):
    def publish(prefix):
        write(tmp_path / "k.kdx", *((b"x", {"target": f"{prefix}{i}"}) for i in range(300)))

    publish("old")
    with hosting(lambda request: request.send_range(tmp_path / "k.kdx")) as host:
        keys = kerndex.open(f"{host.url}/k.kdx").keys()
        next(keys)
        publish("new")
        with refused("conflict", "changed while it was being read"):
            list(keys)


def test_damage_on_a_host_gives_corrupt_or_the_right_answer(tmp_path, cache):
    write(path := tmp_path / "k.kdx", (b"right", {}))
    whole, outcomes = path.read_bytes(), set()
    with hosting(lambda request: request.send_range(path)) as host:
        for at in range(0, len(whole), 7):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
            try:
                outcomes.add(bytes(kerndex.open(f"{host.url}/k.kdx").find("k", 1, "cuda").stored()))
            except kerndex.Error as error:
                outcomes.add(error.code)
    assert outcomes == {b"right", "corrupt"}


@pytest.mark.parametrize(
    ("answer", "code", "phrase"),
    [
        (lambda request: request.reply(200, bytes(1 << 20), Content_Length=1 << 40), "unreachable", "ignores Range"),
        (lambda request: request.reply(206, bytes(1 << 20)), "corrupt", "sends more than"),
        (lambda request: request.reply(206, b"x", Content_Range="bytes 5-5/9"), "unreachable", "another range"),
        (lambda request: request.reply(206, b"<p>", Content_Range="bytes 0-2/3"), "corrupt", "not a kerndex registry"),
        (lambda request: request.reply(404), "not_found", "k.kdx answered 404"),
        (lambda request: request.reply(403), "unauthorized", "403"),
        (lambda request: request.reply(302, Location=request.path), "unreachable", "more than 10 times"),
        (lambda request: request.reply(302, Location="file:///k.kdx"), "unreachable", "not an HTTP URL"),
        (lambda request: request.reply(503, Retry_After=3600), "unreachable", "503"),
    ],
)
def test_a_host_that_will_not_do_is_named_without_the_secrets_in_its_url(answer, code, phrase):
    with hosting(answer) as host, refused(code, phrase) as caught:
        kerndex.open(f"{host.url.replace('//', '//me:s3cret@')}/k.kdx?signature=s3cret").find("k")
    assert "s3cret" not in str(caught.value)
    assert (host.seen[0][0], host.seen[0][1]["Authorization"]) == ("/k.kdx?signature=s3cret", "Basic bWU6czNjcmV0")


def test_passing_failures_are_tried_again_with_growing_waits(tmp_path, monkeypatch):
    write(path := tmp_path / "k.kdx", (b"right" * 100, {}))
    monkeypatch.setattr("kerndex.registry.remote.endpoint.time.sleep", (waits := []).append)

    def cut_short(request):
        status, body, headers = request.range_of(path)
        request.reply(status, body[:9], Content_Length=len(body), **headers)
        request.close_connection = True

    def hang_up(request):
        request.close_connection = True

    script = [hang_up, lambda request: request.reply(502), cut_short, lambda request: request.reply(429, Retry_After=2)]
    with hosting(lambda request: script.pop(0)(request) if script else request.send_range(path)) as host:
        assert kerndex.open(f"{host.url}/k.kdx").find("k", 1, "cuda").payload == b"right" * 100
    assert (len(waits), sorted(waits), waits[-1]) == (4, waits, 2)
    with hosting(lambda request: request.reply(503)) as host, refused("unreachable", "503"):
        kerndex.open(f"{host.url}/k.kdx").find("k")
    assert len(host.seen) == 5


def test_a_token_follows_a_redirect_only_within_its_origin(tmp_path, server):
    write(path := tmp_path / "k.kdx", (b"right", {}))
    valid = ["first"]

    def bucket(request):
        request.send_range(path) if request.path.endswith(valid[0]) else request.reply(403)

    def front(request):
        onward = f"{other.url}/blob?{valid[0]}" if request.path == "/moved.kdx" else "moved.kdx"
        request.reply(302, Location=onward)

    with hosting(bucket) as other, hosting(front) as host:
        registry = kerndex.open(f"{host.url}/k.kdx", token="s3cret")
        assert registry.find("k", 1, "cuda").payload == b"right"
        assert (len(host.seen), len(other.seen)) == (2, 4)
        valid[0] = "second"  # The signed link has expired.
        assert registry.find("k", 1, "cuda").size == 5
    assert {headers["Authorization"] for _, headers in host.seen} == {"Bearer s3cret"}
    assert {headers["Authorization"] for _, headers in other.seen} == {None}

    with (
        hosting(lambda request: request.relay(server.port)) as other,
        hosting(lambda request: request.reply(307, Location=other.url + request.path)) as host,
    ):
        assert kerndex.open(host.url, token="s3cret").kernel("test.write", backend="cpu")()[0] == 2
    assert {headers["Authorization"] for _, headers in other.seen} == {None}


def test_a_static_host_gets_the_token_of_the_environment_only_if_it_asks(tmp_path, monkeypatch):
    write(path := tmp_path / "k.kdx", (b"right", {}))
    monkeypatch.setenv("KERNDEX_TOKEN", "s3cret")

    def answer(request):
        is_refused = request.path == "/private.kdx" and request.headers["Authorization"] != "Bearer s3cret"
        request.reply(401) if is_refused else request.send_range(path)

    with hosting(answer) as host:
        assert kerndex.open(f"{host.url}/public.kdx").find("k", 1, "cuda")
        assert {headers["Authorization"] for _, headers in host.seen} == {None}
        assert kerndex.open(f"{host.url}/private.kdx").find("k", 1, "cuda")
        with refused("unauthorized", "401"):
            kerndex.open(f"{host.url}/private.kdx", token="wrong").find("k")


def test_plain_http_goes_through_the_proxy_of_the_environment(server, monkeypatch):
    def answer(request):
        request.tunnel(server.port) if request.command == "CONNECT" else request.relay(server.port)

    with hosting(answer) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:s3cret@"))
        assert kerndex.open(server.url).kernel("test.write", backend="cpu")()[0] == 2
        with kerndex.connect(server.url, backend="cpu") as remote:
            assert remote.kernel("test.write")()[0] == 2
        assert [path.startswith(server.url) for path, _ in proxy.seen] == [True, True, False]
        assert {headers["Proxy-Authorization"] for _, headers in proxy.seen} == {"Basic bWU6czNjcmV0"}
        monkeypatch.setenv("no_proxy", "localhost, 127.0.0.1")
        assert kerndex.open(server.url).find("test.write")
        assert len(proxy.seen) == 3


@needs_nginx
def test_tls_goes_through_a_tunnel_that_shows_the_proxy_no_token(tmp_path, nginx, monkeypatch):
    write(tmp_path / "k.kdx", (b"right", {}))
    with hosting(lambda request: request.tunnel(int(nginx[0].rpartition(":")[2]))) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.removeprefix("http://"))
        assert kerndex.open(f"{nginx[0]}/k.kdx", token="s3cret").find("k", 1, "cuda").payload == b"right"
    assert [(path, "s3cret" in str(headers)) for path, headers in proxy.seen] == [(nginx[0][8:], False)]


def test_a_proxy_on_another_machine_is_not_asked_for_this_one(monkeypatch):
    from kerndex.registry.remote.routes import Address, Route

    monkeypatch.setenv("http_proxy", "http://proxy.invalid:3128")
    hosts = [Route(Address.parse(url), None).connection.host for url in ("http://127.0.0.1:1", "http://far.invalid")]
    assert hosts == ["127.0.0.1", "proxy.invalid"]


@pytest.mark.parametrize("password", ["SECRET/x", "12/SECRET", "p@ss/SECRET", "SECRET#1", "SECRET?"])
def test_a_password_that_is_not_escaped_is_neither_sent_nor_shown(password, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", None)
    with refused("argument_mismatch", "percent-encoding") as caught:
        kerndex.open(f"http://me:{password}@127.0.0.1:1/k.kdx")
    assert "SECRET" not in str(caught.value)


def test_a_redirect_that_is_pointed_elsewhere_is_followed_again(tmp_path, monkeypatch):
    def answer(request):
        request.reply(302, Location=f"/{release}") if request.path == "/k.kdx" else request.send_range(
            tmp_path / request.path[1:]
        )

    monkeypatch.setattr("kerndex.registry.remote.static._REDIRECT_SECONDS", 0)
    with hosting(answer) as host:
        registry = kerndex.open(f"{host.url}/k.kdx")
        for release in (1, 2):
            write(tmp_path / str(release), (b"x", {"version": release}))
            assert registry.find("k", None, "cuda").version == release


def test_a_pull_takes_neighbouring_payloads_in_one_range(tmp_path):
    write(path := tmp_path / "k.kdx", *((b"%d" % (i % 700) * 2000, {"target": f"k{i:04}"}) for i in range(1000)))
    with hosting(lambda request: request.send_range(path)) as host:
        kerndex.pull(f"{host.url}/k.kdx", tmp_path / "copy.kdx")
    assert ((tmp_path / "copy.kdx").read_bytes() == path.read_bytes(), len(host.seen) < 20) == (True, True)
