"""docker/, as far as it can run without an engine: the proxy's own settings, before two replicas."""

import json
import re
import shutil
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from support import ROOT, Server, assert_problem, eventually, serving

import kerndex

HAPROXY = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
TOKEN = {"Authorization": "Bearer s3cret"}
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_ready(server):
    with suppress(OSError):
        return server.request("/readyz").status == 200


@pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")
def test_replicas_are_replaced_in_turn_under_load_and_no_request_fails(registry_path, tmp_path):
    ports, done = {name: free_port() for name in ("replica-a", "replica-b", "bind ")}, threading.Event()
    settings = (ROOT / "docker/haproxy.cfg").read_text()
    for name, port in ports.items():
        settings = settings.replace(f"{name}:8470", f"{name * (name == 'bind ')}127.0.0.1:{port}")
    (tmp_path / "haproxy.cfg").write_text(settings)

    def replica(name):
        return stack.enter_context(serving(registry_path, "--port", str(ports[name]), KERNDEX_TOKEN="s3cret"))

    def keep_asking(path, body):
        statuses = Counter()
        while not done.is_set():
            statuses[proxy.request(path, body, TOKEN).status] += 1
        return statuses

    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        replicas = {name: replica(name) for name in ("replica-a", "replica-b")}
        process = stack.enter_context(subprocess.Popen([HAPROXY, "-q", "-db", "-f", tmp_path / "haproxy.cfg"]))
        stack.callback(process.terminate)
        proxy = Server(f"http://127.0.0.1:{ports['bind ']}", process, None)
        eventually(lambda: is_ready(proxy))
        launch = "/v1/kernels/test.nap/1/launch", {"backend": "cpu", "args": {"y": [0], "microseconds": 20_000}}
        load = [threads.submit(keep_asking, *each) for each in [launch, ("/v1/kernels/test.nap/1", None)] * 2]
        try:
            for name, old in replicas.items():
                eventually(lambda old=old: b'transport="http"' in old.request("/metrics", None, TOKEN).body)
                old.process.terminate()
                assert old.process.wait(30) == 0
                with kerndex.connect(proxy.url, "cpu", token="s3cret") as remote:
                    assert remote.kernel("test.write")()[0] == 2
                new = replica(name)
                eventually(lambda new=new: b"kernel_seconds_count{" in new.request("/metrics", None, TOKEN).body)
        finally:
            done.set()
        assert [each.result().keys() for each in load] == [{200}] * 4
        assert_problem(proxy.request("/v1/push", b"", TOKEN), 401, "unauthorized", "publishing is off")


def test_the_images_health_check_tells_a_ready_server_from_any_other(server):
    command = json.loads(re.search(r"HEALTHCHECK.*\n *CMD (.*)", DOCKERFILE)[1])

    def check(port, path="/readyz"):
        code = command[-1].replace("8470", str(port)).replace("/readyz", path)
        return subprocess.run([*command[:-1], code], capture_output=True).returncode

    eventually(lambda: is_ready(server))
    assert [check(server.port), check(server.port, "/absent"), check(free_port())] == [0, 1, 1]
