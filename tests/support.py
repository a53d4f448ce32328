"""Manifests, registries, servers and assertions that the tests share."""

import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from prometheus_client.parser import text_string_to_metric_families

import kerndex
from kerndex.formats.variant import Variant
from kerndex.registry.ordering import order
from kerndex.registry.reader import Reader
from kerndex.registry.toolchain import find_nvcc
from kerndex.registry.writer import Copy, Item, write_registry

ROOT = Path(__file__).parent.parent
EXAMPLES, KERNELS = ROOT / "examples", ROOT / "tests/kernels"
KERNDEX = [sys.executable, "-m", "kerndex"]
PUBLISHER = "publish-s3cret"
FOR_EVER = 2**63
HAS_GPU = os.path.exists("/dev/nvidiactl")

thorough = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)), derandomize=True, database=None, deadline=None
)
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="nvcc is not installed")
needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
needs_gpu = pytest.mark.skipif(not (HAS_GPU and find_nvcc()), reason="there is no NVIDIA GPU, or no nvcc")


def floats(*values):
    return np.array(values, np.float32)


@contextmanager
def refused(code, *phrases):
    with pytest.raises(kerndex.Error) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for phrase in phrases:
        assert phrase in str(caught.value)


def eventually(condition, seconds=30):
    until = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < until, "it did not happen in time"
        time.sleep(0.02)
    return result


def write_manifest(path, kernels):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{name} = {spell(each)}" for name, each in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    lines = []
    for kernel in kernels:
        for header, table in [("kernel", kernel), *(("kernel.build", build) for build in kernel["build"])]:
            lines += [
                f"[[{header}]]",
                *(f"{name} = {spell(value)}" for name, value in table.items() if name != "build"),
            ]
    path.write_text("\n".join(lines))
    return path


def variant(**fields):
    usual = {"target": "k", "version": 1, "format": "cuda_ptx", "arch": "sm_80", "entry": "k", "args": []}
    return Variant(usual | fields)


def write(path, *payloads_and_fields, compress=False):
    items = [Item(variant(**fields), [payload]) for payload, fields in payloads_and_fields]
    write_registry(path, sorted(items, key=lambda item: order(item.variant)), compress)
    return kerndex.Registry(Reader.open(path))


def write_records(path, *fields_and_payloads):
    """As a forger would: nothing is checked but the checksums' own arithmetic."""
    copies = []
    for fields, payload in fields_and_payloads:
        honest = {**variant().to_data(), "sha256": hashlib.sha256(payload).hexdigest(), "size": len(payload)}
        copies.append(Copy(Variant(honest | fields), honest | fields, memoryview(payload)))
    write_registry(path, copies)


def writing(folder, value, target="k", version=1, scalars="", before=""):
    """A kernel in C that writes `value`, which may use `scalars`."""
    text = f"{before}void k(int* y{''.join(f', int {name}' for name in scalars)}) {{ *y = {value}; }}"
    (source := folder / f"{hashlib.sha256(text.encode()).hexdigest()[:8]}.c").write_text(text)
    build = {"format": "cpu_object", "source": str(source), "entry": "k"}
    args = ["y: out i32[1]", *(f"{name}: i32" for name in scalars)]
    return {"target": target, "version": version, "args": args, "build": [build]}


def pushed(server, *payloads_and_fields, rebuilt=False):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "new.kdx"), *payloads_and_fields)
        return kerndex.push(path, server.url, rebuilt=rebuilt)


def built(folder, *builds, **kernel):
    """The registry of one kernel, k, whose builds are PTX unless they say otherwise."""
    builds = [{"format": "cuda_ptx", "entry": "k", **build} for build in builds]
    kerndex.build({"target": "k", "version": 1, "args": ["y: out i32[1]"], **kernel, "build": builds}, folder / "k.kdx")
    return kerndex.open(folder / "k.kdx")


def ptx(parameters=".param .u64 y", directives="", body="ret;", before="", version="7.0", arch="sm_75"):
    head = f".version {version}\n.target {arch}\n.address_size 64\n{before}\n"
    return f"{head}.visible .entry k({parameters})\n{directives}\n{{\n{body}\n}}\n".encode()


def ptx_writing(value, **kind):
    return ptx(body=f".reg .b64 %a; ld.param.u64 %a, [y]; st.u32 [%a], {value}; ret;", **kind)


def nvcc(folder, source, *options, name="k.cu"):
    (folder / name).write_text(source)
    subprocess.run([find_nvcc(), *options, name, "-o", "k.out"], cwd=folder, check=True)
    return (folder / "k.out").read_bytes()


def cli(*words, cwd=None, **environment):
    command = [*KERNDEX, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=200)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def request(self, path, body=None, headers=None, method=None):
        headers = dict(headers or {})
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=100)
        try:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def launch(self, name, backend="cpu", deadline=30, **args):
        return self.request(f"/v1/kernels/{name}/1/launch", {"backend": backend, "args": args, "deadline": deadline})

    def events(self, event=None):
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line for line in lines if event in (None, line["event"])]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").body.decode())
        samples = (each for family in families for each in family.samples if each.name == f"kerndex_{name}")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def pids(self, state=None, backend="cpu"):
        return {each["pid"] for each in self.workers(state) if each["backend"] == backend}

    def workers(self, state=None):
        return [each for each in self.request("/v1/workers").json()["workers"] if state in (None, each["state"])]


@contextmanager
def serving(path, *options, **environment):
    command = [*KERNDEX, "serve", path, "--port", "0", *os.environ.get("SERVE_OPTIONS", "").split(), *options]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        server = Server(process.stdout.readline().split()[-1], process, Path(log.name))
        try:
            yield server
        finally:
            process.terminate()
            process.wait()
        # Every line is JSON, and none is a failure of the server's own code.
        assert not [line for line in server.events() if "message" in line]


def assert_problem(reply, status, code, phrase=""):
    problem = reply.json()
    assert (reply.status, problem["status"], problem["code"]) == (status, status, code), problem
    assert (reply.headers["Content-Type"], problem["type"]) == ("application/problem+json", f"urn:kerndex:error:{code}")
    assert phrase in problem["detail"]


def read_reply(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return Reply(response.status, response.headers, response.read())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def one():
    return np.zeros(1, np.int32)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def install(site, package, entries):
    (info := site / f"{package}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kerndex.backends]\n{entries}\n")
