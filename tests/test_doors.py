"""Who is let in: tokens, browsers, and a proxy that ends TLS."""

import http.client
import ssl
from contextlib import closing

import numpy as np
import pytest
from hosts import needs_nginx, running_nginx
from numpy.testing import assert_array_equal
from support import assert_problem, blocks, cli, eventually, is_alive, one, read_reply, refused, serving

import kerndex

PAYLOAD = "/v1/kernels/demo.saxpy/1/cpu_object/payload"
LAUNCH = "/v1/kernels/test.write/1/launch"
CONNECT = "/v1/connect?backend=cpu"
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Protocol": "kerndex.v1",
}
DOORS = [(PAYLOAD, None, {}), ("/v1/kernels", None, {}), ("/metrics", None, {}), (LAUNCH, {"backend": "cpu"}, {})]
DOORS += [(CONNECT, None, UPGRADE)]


def test_a_token_guards_every_door_and_is_never_logged(registry_path):
    with serving(registry_path, "--log-level", "debug", KERNDEX_TOKEN="s3cret") as server:
        for path, body, headers in DOORS:
            for given in ("", "Bearer", "Bearer s3cre", "Bearer s3cret1", "Basic s3cret", "s3cret"):
                reply = server.request(
                    f"{path}{'&' if '?' in path else '?'}token=s3cret", body, {**headers, "Authorization": given}
                )
                assert_problem(reply, 401, "unauthorized")
                assert (reply.headers["WWW-Authenticate"], b"s3cre" in reply.body) == ("Bearer", False)
            assert server.request(path, body, {**headers, "Authorization": "bearer s3cret"}).status in (200, 101)
        assert_problem(server.request("/healthz", None, UPGRADE), 404, "not_found")
        with refused("unauthorized", "KERNDEX_TOKEN"):
            kerndex.connect(server.url, backend="cpu")
        assert server.request("/healthz").status == 200
        assert kerndex.open(server.url, token="s3cret").find("demo.saxpy").payload
        assert len(eventually(lambda: server.events("refused")[30:])) == 1
        assert "s3cre" not in server.log.read_text()


def test_an_empty_token_is_not_taken_for_none(tmp_path):
    assert "is set but empty" in cli("serve", tmp_path / "absent.kdx", KERNDEX_TOKEN=" ").stderr


@pytest.mark.parametrize("token", [{}, {"KERNDEX_TOKEN": ""}])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_listening_beyond_loopback_needs_a_token(tmp_path, host, token):
    # The file is absent, so even a server that failed to refuse would stop before it listened.
    assert "set KERNDEX_TOKEN" in cli("serve", tmp_path / "absent.kdx", "--host", host, **token).stderr


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        ({"Host": "rebound.example"}, "loopback"),
        ({"Host": "127.0.0.1.example"}, "loopback"),
        ({"Host": "other.example@localhost"}, "loopback"),
        ({"Origin": "http://other.example"}, "other sites"),
        ({"Origin": "http://127.0.0.1:1"}, "other sites"),
        ({"Origin": "null"}, "other sites"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, "other sites"),
    ],
    ids=str,
)
def test_a_web_page_is_turned_away_at_every_door(server, more, phrase):
    for path, body, headers in DOORS:
        assert_problem(server.request(path, body, headers | more), 401, "unauthorized", phrase)


def test_the_servers_own_pages_and_links_to_them_are_let_in(server):
    assert (
        server.request(LAUNCH, {"backend": "cpu"}, {"Origin": server.url, "Sec-Fetch-Site": "same-origin"}).status
        == 200
    )
    assert (
        server.request("/v1/kernels", None, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status
        == 200
    )


@pytest.mark.parametrize(
    "kind", ["text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""]
)
def test_no_type_that_a_form_can_send_is_taken(server, kind):
    assert_problem(server.request(LAUNCH, b'{"backend": "cpu"}', {"Content-Type": kind}), 415, "argument_mismatch")


def nginx(folder, server, idle="1d"):
    """With the configuration that the docs give."""
    site = blocks("docs/security.md", "nginx")[0].replace("8470", str(server.port))
    return running_nginx(folder, site.replace(" 1d;", f" {idle};"))


@needs_nginx
def test_a_server_without_a_token_refuses_all_that_comes_through_the_proxy(server, tmp_path):
    with nginx(tmp_path, server) as url:
        trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        with closing(http.client.HTTPSConnection(url.removeprefix("https://"), context=trusting)) as connection:
            connection.request("GET", PAYLOAD, headers={"Host": "localhost"})
            assert connection.getresponse().status == 401


@needs_nginx
def test_everything_works_through_nginx_with_tls(registry_path, tmp_path, monkeypatch):
    with serving(registry_path, KERNDEX_TOKEN="s3cret") as server, nginx(tmp_path, server, idle="2s") as url:
        with refused("unreachable", "CERTIFICATE_VERIFY_FAILED"):
            kerndex.connect(url, backend="cpu", token="s3cret")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        with refused("unauthorized"):
            kerndex.connect(url, backend="cpu")
        assert kerndex.open(url, token="s3cret").kernel("test.write", backend="cpu")()[0] == 2
        with kerndex.connect(url, backend="cpu", token="s3cret") as remote:
            x, nap, count = np.arange(1 << 22, dtype=np.float32), remote.kernel("test.nap"), remote.put(one())
            assert_array_equal(remote.kernel("test.scale")(x, a=2), 2 * x)
            with remote.batch():
                for _ in range(500):
                    nap(count, 0)
            assert count.numpy() == 500
            with refused("kernel_crashed", "SIGSEGV"):
                remote.kernel("test.crash")(one(), 8)
            # The proxy drops a tunnel that is idle for too long. That costs its buffers, and no call.
            pid = remote.kernel("test.threads")(n=1, microseconds=0)[0]
            eventually(lambda: not is_alive(pid))
            assert nap(one(), 0) == 1


def test_an_upgrade_behind_an_unanswered_request_takes_no_worker_and_leaves_no_launch(server):
    body = b'{"backend": "cpu", "args": {"y": [0], "turns": 9000000000000000000}, "deadline": 1000}'
    launch = (
        b"POST /v1/kernels/test.spin/1/launch HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    )
    upgrade = f"GET {CONNECT} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in UPGRADE.items())
    with server.socket() as sock:
        sock.sendall(launch % len(body) + body)
        eventually(lambda: server.pids("busy"))
        sock.sendall(f"{upgrade}\r\n".encode())
        assert read_reply(sock).status == 400
    eventually(lambda: not server.pids("busy"))
