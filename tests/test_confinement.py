"""What a kernel on a worker can and cannot reach. Every target is one that the test itself has made."""

import errno
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support import KERNDEX, assert_problem, built, eventually, needs_gpu, one, serving

import kerndex

ATTEMPTS = ["read", "write", "create", "list", "truncate", "chmod", "unlink", "tcp", "udp", "unix"]
ATTEMPTS += ["signal", "limit", "fork", "outlive", "getenv"]


def attempt(session, what, text="", number=0):
    name = np.frombuffer(f"{text}\0".encode(), np.uint8)
    return session.kernel("test.attempt")(text=name, what=ATTEMPTS.index(what), number=number)[0]


@pytest.fixture
def targets(tmp_path):
    """The arguments of each attempt that should fail."""
    (secret := tmp_path / "secret").write_text("mine")
    with ExitStack() as stack:
        tcp, unix = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))),
            stack.enter_context(socket.socket(socket.AF_UNIX)),
        )
        unix.bind(str(tmp_path / "s"))
        unix.listen()
        other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        port = tcp.getsockname()[1]
        yield [
            ("read", secret),
            ("read", f"/proc/self/root{secret}"),
            ("read", f"/proc/{other.pid}/environ"),
            ("read", f"/proc/{other.pid}/mem"),
            ("write", secret),
            ("create", tmp_path / "new"),
            ("list", tmp_path),
            ("chmod", secret),
            ("truncate", secret),
            ("unlink", secret),
            ("tcp", "", port),
            ("udp", "", port),
            ("unix", tmp_path / "s"),
            ("signal", "", other.pid),
            ("limit", "", other.pid),
            ("fork",),
            ("outlive",),
        ]


def test_by_default_a_kernel_reaches_no_file_socket_or_process(server, registry_path, targets, tmp_path):
    own = [("read", registry_path), ("read", __file__), ("write", np.__file__), ("signal", "", server.process.pid)]
    with kerndex.connect(server.url, backend="cpu") as remote:
        for target in (*targets, *own):
            assert attempt(remote, *target) in (errno.EACCES, errno.EPERM, errno.ENOSYS), target
    reply = server.launch("test.attempt", text=[*f"{tmp_path}/secret\0".encode()], what=0, number=0)
    assert (reply.json()["outputs"], (tmp_path / "secret").read_text()) == ({"result": [errno.EACCES]}, "mine")


def test_unconfined_the_same_attempts_all_work(registry_path, targets):
    with serving(registry_path, "--unconfined") as server, kerndex.connect(server.url, backend="cpu") as remote:
        assert [target for target in targets if attempt(remote, *target)] == []


def test_a_confined_kernel_still_has_threads_and_the_systems_libraries(server):
    with kerndex.connect(server.url, backend="cpu") as remote:
        assert remote.kernel("test.in_parallel")(one()) == 3


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_every_thread_of_a_worker_is_filtered_and_has_no_privileges(server, backend):
    with kerndex.connect(server.url, backend=backend) as remote:
        remote.kernel("test.write")()
        threads = [task for pid in server.pids("connected", backend) for task in Path(f"/proc/{pid}/task").iterdir()]
        statuses = [dict(line.split(":\t") for line in (task / "status").read_text().splitlines()) for task in threads]
    assert {(each["Seccomp"], each["NoNewPrivs"], int(each["CapEff"], 16)) for each in statuses} == {("2", "1", 0)}


def test_an_operator_can_give_workers_a_folder_and_a_variable(registry_path, tmp_path):
    (tmp_path / "table").write_text("1 2 3")
    secrets = {"KERNDEX_TOKEN": "s3cret", "AWS_SECRET_ACCESS_KEY": "s3cret", "CUDA_LICENSE_KEY": "s3cret", "MINE": "1"}
    with (
        serving(registry_path, "--allow-read", tmp_path, "--pass-env", "MINE", **secrets) as server,
        kerndex.connect(server.url, backend="cpu", token="s3cret") as remote,
    ):
        assert [attempt(remote, what, tmp_path / "table") for what in ("read", "write")] == [0, errno.EACCES]
        assert [name for name in secrets if not attempt(remote, "getenv", name)] == ["MINE"]
        assert attempt(remote, "read", f"/proc/{server.process.pid}/environ") == errno.EACCES
        pid = remote.kernel("test.threads")(n=1, microseconds=0)[0]
        assert all(b"s3cret" not in Path(f"/proc/{pid}/{part}").read_bytes() for part in ("environ", "cmdline"))


def test_a_library_that_confinement_hides_is_explained(tmp_path):
    (tmp_path / "lib.c").write_text("int get(void) { return 9; }")
    (tmp_path / "k.c").write_text("int get(void); void k(int* y) { *y = get(); }")
    subprocess.run(["cc", "-shared", "-fPIC", "lib.c", "-o", "libmine.so"], cwd=tmp_path, check=True)
    flags = [f"-L{tmp_path}", "-lmine", f"-Wl,-rpath,{tmp_path}"]
    built(tmp_path, {"format": "cpu_object", "source": tmp_path / "k.c", "flags": flags})
    with serving(tmp_path / "k.kdx") as server:
        assert_problem(server.launch("k"), 409, "unavailable", "--allow-read")
    with serving(tmp_path / "k.kdx", "--allow-read", tmp_path) as server:
        assert server.launch("k").json()["outputs"] == {"y": [9]}


def test_where_landlock_is_missing_nothing_launches_unless_the_operator_says_so(registry_path, monkeypatch):
    without = """if True:
        import ctypes, os, sys
        library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        rules = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))
        assert not library.seccomp_rule_add(rules, 0x50000 | 38, 444, 0) and not library.seccomp_load(rules)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    monkeypatch.setattr("support.KERNDEX", [sys.executable, "-c", without, *KERNDEX])
    with serving(registry_path) as server:
        assert_problem(server.launch("test.write"), 503, "overloaded", "--unconfined")
        assert_problem(server.request("/readyz"), 503, "overloaded", "Landlock")
    with serving(registry_path, "--unconfined") as server:
        assert server.launch("test.write").status == 200


def test_no_buffer_shows_another_clients_bytes(registry_path, backend):
    with serving(registry_path, "--workers", "1") as server:
        for n in (100, 100_000):
            assert server.launch("test.copy_i32", backend, x=[[7] * n]).json()["outputs"]["y"] == [[7] * n]
            assert not any(server.launch("test.forgetful", backend, n=n).json()["outputs"]["y"])
        served = set()
        for _ in range(3):
            with kerndex.connect(server.url, backend=backend) as remote:
                (pid,) = eventually(lambda: server.pids("connected", backend) - served)
                served.add(pid)
                assert not remote.kernel("test.forgetful")(n=100_000).any()
                assert not remote.zeros(100_000, "i32").numpy().any()
                remote.put(np.full(100_000, 7, np.int32)).free()
                assert not remote.kernel("test.forgetful")(n=100_000).any()
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in served))


def test_what_one_clients_kernel_printed_is_not_in_anothers_error(registry_path):
    with serving(registry_path, "--workers", "1") as server:
        assert server.launch("test.say", y=[12345]).status == 200
        assert "12345" not in server.launch("test.leave", status=1).json()["detail"]
        assert eventually(lambda: server.events("worker_output"))[0]["text"] == "the number is 12345"
