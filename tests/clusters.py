"""A real Ray cluster on this machine. By default Ray contacts outside addresses, so it runs only when sealed off."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
_SEAL = [
    "unshare",
    *["--map-root-user"] * bool(os.getuid()),
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
_RAISE_LOOPBACK = (
    "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"
)
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RES_OPTIONS": "attempts:0"}
_HOST = """
import sys
from ray.cluster_utils import Cluster

small = {"object_store_memory": 80_000_000}
head = {"num_cpus": 0, "num_gpus": 0, "gcs_server_port": 6379, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head | small)
print(cluster.head_node.all_processes["gcs_server"][0].process.pid, flush=True)
for line in sys.stdin:
    cpus, gpus = map(int, line.split())
    node = cluster.add_node(wait=False, num_cpus=cpus, num_gpus=gpus, **small)
    print(node.all_processes["raylet"][0].process.pid, flush=True)
"""


def can_seal():
    with suppress(OSError):
        return subprocess.run([*_SEAL, "true"], capture_output=True).returncode == 0
    return False


def run_sealed(command, **options):
    """With only loopback, and with no process outliving it."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        script = 'python="$1" code="$2"; shift 2; "$python" -c "$code" && "$@"; exit $?'
        words = [*_SEAL, "sh", "-c", script, "sh", sys.executable, _RAISE_LOOPBACK, *map(str, command)]
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        return subprocess.run(words, env=os.environ | _QUIET | own, **options)


class Node:
    def __init__(self, raylet):
        self._raylet = raylet

    def signal(self, number):
        """Every process that it has, as if the machine had failed."""
        pids = _family(self._raylet)
        for each in (signal.SIGSTOP, number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, each)

    def has(self, pid):
        return pid in _family(self._raylet)

    def end(self):
        self.signal(signal.SIGKILL)


@contextmanager
def cluster(hidden):
    """A head without CPUs. Gives what adds a node. None can see the folder `hidden`, as another machine could not."""
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "Ray must not reach a network"
    assert os.environ.items() >= _QUIET.items()
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*hiding, sys.executable, "-c", _HOST], **pipes) as host:

        def add(cpus=1, gpus=0):
            print(cpus, gpus, file=host.stdin, flush=True)
            return Node(int(host.stdout.readline()))

        try:
            add.head = Node(int(host.stdout.readline()))
            yield add
        finally:
            Node(host.pid).end()


def _is_up(name):
    with socket.socket() as probe:
        return fcntl.ioctl(probe, 0x8913, name.encode().ljust(40, b"\0"))[16] & 1


def _family(pid):
    children = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (task / "children").read_text().split())
    return [pid, *(each for child in children for each in _family(child))]
