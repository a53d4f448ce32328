"""Metrics and logs."""

import subprocess

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from support import FOR_EVER, KERNDEX, ROOT, Server, assert_problem, eventually, one, refused, serving

import kerndex


def test_launches_are_counted_by_outcome_on_connections_too(registry_path, backend):
    with serving(registry_path) as server:

        def launches(transport):
            outcomes = (
                "ok",
                "argument_mismatch",
                "limit_exceeded",
                "buffer_lost",
                "kernel_crashed",
                "deadline_exceeded",
            )
            counts = {
                each: server.metric("launches_total", backend=backend, transport=transport, outcome=each)
                for each in outcomes
            }
            return {outcome: count for outcome, count in counts.items() if count}

        for where in (0, 0, -1, 8):
            server.launch("test.crash", backend, y=[0], where=where)
        assert launches("http") == {"ok": 2, "argument_mismatch": 1, "kernel_crashed": 1}
        with kerndex.connect(server.url, backend=backend, deadline=0.3) as remote:
            crash, buffer = remote.kernel("test.crash"), remote.put(np.zeros(1000, np.int32))
            with remote.batch():
                for _ in range(100):
                    crash(buffer[:1], 0)
            assert (launches("connection"), server.metric("resident_bytes")) == ({"ok": 100}, 4000)
            for code, call in [
                ("kernel_crashed", lambda: crash(one(), 8)),
                ("buffer_lost", lambda: crash(buffer[:1], 0)),
                ("deadline_exceeded", lambda: remote.kernel("test.spin")(one(), FOR_EVER)),
            ]:
                with refused(code):
                    call()
        eventually(lambda: server.metric("worker_exits_total", backend=backend) == 3)
        assert launches("connection") == {"ok": 100, "kernel_crashed": 1, "buffer_lost": 1, "deadline_exceeded": 1}
        assert [server.metric("worker_exits_total", reason=reason) for reason in ("crash", "deadline")] == [2, 1]
        assert (server.metric("kernel_seconds_count"), server.metric("resident_bytes")) == (102, 0)
        ended = eventually(lambda: server.events("worker_ended")[2:])[0]
        assert (ended["kernel"], ended["reason"], ended["level"]) == ("test.spin.v1", "deadline", "warning")


def test_time_bytes_and_caches_are_counted(registry_path):
    with serving(registry_path) as server, kerndex.connect(server.url, backend="cpu") as remote:
        remote.kernel("test.nap")(one(), 200_000)
        for _ in range(3):
            remote.kernel("test.scale")(np.ones(100_000, np.float32), a=1)
        remote.kernel("test.write", 1)
        assert server.metric("kernel_seconds_sum", transport="connection") >= 0.2
        assert server.metric("kernel_seconds_bucket", le="0.1") <= 3 < server.metric("kernel_seconds_bucket", le="+Inf")
        assert [server.metric("transfer_bytes_total", direction=way) for way in ("in", "out")] == [1_200_004] * 2
        assert server.metric("transfer_seconds_total") > 0
        eventually(lambda: server.metric("cache_events_total", cache="modules", event="hit") == 3)
        assert [server.metric("cache_events_total", cache=each, event="miss") for each in ("modules", "buffers")] == [
            2,
            2,
        ]
        assert server.metric("workers", state="connected") == 1
        server.launch("test.write")
        assert server.metric("queue_seconds_count") == 1


def test_look_ups_are_counted_and_nothing_that_a_client_names_becomes_a_label(registry_path):
    def series():
        families = text_string_to_metric_families(server.request("/metrics").body.decode())
        return {(each.name, *each.labels.values()) for family in families for each in family.samples}

    def ask(word):
        for path in (f"/v1/kernels/{word}/1/cpu_object/payload", f"/v1/kernels/{word}/1", f"/{word}"):
            server.request(path)
        server.request("/v1/lookup", {"keys": [[word, 1, "cpu_object"]] * 3})
        server.launch(word)
        server.launch("test.write", word)

    with serving(registry_path) as server:
        eventually(lambda: server.request("/readyz").status == 200)
        ask("demo.saxpy")
        ask("first")
        before = series()
        for number in range(20):
            ask(f"other{number}")
        assert series() == before
        counts = [
            server.metric("lookups_total", route=route, outcome=outcome)
            for route in ("payload", "record", "lookup")
            for outcome in ("ok", "not_found")
        ]
        assert counts == [1, 21, 1, 21, 3, 63]
        page = (ROOT / "docs/monitoring.md").read_text()
        names = {family.name for family in text_string_to_metric_families(server.request("/metrics").body.decode())}
        assert [
            name for name in names if name.startswith("kerndex") and name.removeprefix("kerndex_") not in page
        ] == []


def test_neither_a_kernel_that_prints_for_ever_nor_an_unread_log_stops_the_server(registry_path):
    command = [*KERNDEX, "serve", registry_path, "--port", "0", "--log-level", "debug"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process.stdout.readline().split()[-1], process, None)
            assert_problem(server.launch("test.babble", deadline=1, y=[0]), 504, "deadline_exceeded")
            assert {server.launch("test.write").status for _ in range(600)} == {200}
        finally:
            process.terminate()
        assert process.wait(20) == 0
