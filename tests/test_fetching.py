"""`kerndex.open(URL)`."""

import socket

import msgpack
import pytest
from hosts import hosting
from numpy.testing import assert_array_equal
from support import floats, refused

import kerndex

pytestmark = pytest.mark.usefixtures("cache")


def test_a_served_registry_answers_as_its_file_does(server, registry):
    served = kerndex.open(server.url + "/")
    assert list(served.keys("demo.")) == list(registry.keys("demo."))
    for key in [("demo.saxpy", 1, "cpu_object"), ("test.write", None, "cpu")]:
        assert (served.find(*key).record, served.find(*key).payload) == (
            registry.find(*key).record,
            registry.find(*key).payload,
        )
    assert served.find("demo.saxpy", 2) is served.find("a/b?c") is served.find("demo.saxpy", 1, "wasm") is None


def test_a_fetched_kernel_runs_here(server, backend):
    assert_array_equal(kerndex.open(server.url).kernel("test.scale", backend=backend)(floats(1, 2), a=2), [2, 4])


def test_payloads_are_cached_and_a_damaged_entry_is_fetched_again(server, cache):
    artifact = kerndex.open(server.url).find("demo.saxpy")
    assert not (cache / "payloads").exists()
    payload, entry = artifact.payload, cache / "payloads" / artifact.sha256
    written = entry.stat().st_ino
    assert kerndex.open(server.url).find("demo.saxpy").payload == payload
    assert entry.stat().st_ino == written
    entry.write_bytes(b"cut")
    assert kerndex.open(server.url).find("demo.saxpy").payload == payload == entry.read_bytes()


def test_bytes_that_do_not_match_their_digest_are_refused(registry, cache):
    artifact = registry.find("demo.saxpy")

    def lie(request):
        request.reply(
            200, lies.pop() if "/payload" in request.path else msgpack.packb({"artifacts": [artifact.record]})
        )

    lies = [bytes(artifact.size + 1), b"other bytes", bytes(artifact.size)]
    with hosting(lie) as liar:
        served = kerndex.open(liar.url)
        for phrase in ("SHA-256", "do not give a payload", "sends more than"):
            with refused("corrupt", phrase):
                bytes(served.find("demo.saxpy").payload)
        with refused("corrupt", "was asked for demo.sum"):
            served.find("demo.sum")
        with refused("unreachable", "as a kerndex server does"):
            list(served.keys())
    assert not (cache / "payloads").exists()


def test_no_server_is_unreachable():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with refused("unreachable", url, "refused"):
            kerndex.open(url).find("demo.saxpy")
        with refused("unreachable", url):
            kerndex.connect(url, backend="cpu")
    with refused("argument_mismatch", "http://127.0.0.1:8470"):
        kerndex.connect("localhost:8470", backend="cpu")
