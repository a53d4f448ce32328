"""The docs' examples run as written, but for the port, and print what their comments say."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from support import EXAMPLES, ROOT, blocks, cli, needs_nvcc

import kerndex
from kerndex.registry.toolchain import HOST_FAMILY, find_nvcc


def assert_prints(script, folder):
    (folder / "page.py").write_text(script)
    output = subprocess.check_output([sys.executable, "page.py"], cwd=folder, text=True, timeout=100)
    promised = re.findall(r"print\(.*\)  # ([^;\n]*)", script)
    assert promised
    assert set(promised) <= set(output.splitlines())


@contextmanager
def running(commands, folder):
    """A shell's output, and the port that stands for 8470. What it has left in the background runs to the end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shutil.copytree(EXAMPLES, folder / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (folder / "output").open("w") as output:
        command = ["bash", "-ec", commands.replace("8470", port)]
        shell = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, process_group=0)
    try:
        assert shell.wait(200) == 0
        yield (folder / "output").read_text(), port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_readme(tmp_path):
    commands = blocks("README.md", "sh")[1]
    if not find_nvcc():
        commands = commands.replace("-o demo.kdx", "-o demo.kdx --format cpu_object")
    with running(commands, tmp_path) as (output, port):
        assert "y = [12. 14.]" in output
        assert (tmp_path / "saxpy.so").read_bytes() == kerndex.open(tmp_path / "demo.kdx").find("demo.saxpy").payload
        assert_prints(blocks("README.md", "python")[0].replace("8470", port), tmp_path)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_the_pages_on_sharing(tmp_path):
    pages = [f"docs/{name}.md" for name in ("publishing", "fetching", "signing")]
    commands = "".join(blocks(page, "sh")[0] for page in pages)
    with running(commands.replace("x86-64-v3", "aarch64") if HOST_FAMILY == "aarch64" else commands, tmp_path) as (
        output,
        port,
    ):
        for line in ("pushed 3 variants: 3 added", "total = [3.]", "total = [7.]", "part.kdx: 3 kernels", "intact"):
            assert line in output
        assert_prints("".join(blocks(page, "python")[0] for page in pages[1:]).replace("8470", port), tmp_path)


def test_the_python_page(tmp_path, registry_path, server):
    shutil.copy(registry_path, tmp_path / "demo.kdx")
    assert_prints("".join(blocks("docs/python.md", "python")).replace("8470", str(server.port)), tmp_path)


@needs_nvcc
def test_the_manifest_page(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    (folder / "page.toml").write_text(blocks("docs/manifest.md", "toml")[0])
    assert "3 variants" in cli("build", "page.toml", cwd=folder).stdout


def test_the_checks_page(tmp_path, registry_path):
    shutil.copy(registry_path, tmp_path / "demo.kdx")
    assert_prints(blocks("docs/checks.md", "python")[0], tmp_path)
    assert cli(*blocks("docs/checks.md", "sh")[0].split()[1:], cwd=tmp_path).returncode == 0
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    (folder / "saxpy.c").write_text((EXAMPLES / "saxpy.c").read_text().replace("float a", "double a"))
    refusal = cli("build", "kernels.toml", "--format", "cpu_object", cwd=folder).stderr
    assert " ".join(blocks("docs/checks.md", "text")[0].split()) in refusal


def test_the_building_page(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton-cache"))
    assert_prints("".join(blocks("docs/building.md", "python")), tmp_path)


def test_the_pages_on_pipelines_conformance_and_the_library(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("docs/pipelines.md", "toml")[0])
    commands = "".join(blocks(f"docs/{name}.md", "sh")[0] for name in ("pipelines", "library", "conformance"))
    commands += "kerndex conform mine.kdx mine.feed_forward --backend cpu --size 1MiB\n"
    with running(commands, tmp_path) as (output, _):
        for line in ("y = [[-15.]]", "0 failed, 0 unchecked", "certificate.json holds", "y = [[0.5 0.5]]"):
            assert line in output
    assert_prints(blocks("docs/pipelines.md", "python")[0], tmp_path)


def test_the_pages_on_derivatives_and_pytorch(tmp_path, monkeypatch):
    (tmp_path / "square.toml").write_text(blocks("docs/derivatives.md", "toml")[0])
    with running(blocks("docs/derivatives.md", "sh")[0], tmp_path) as (output, _):
        assert "1 passed, 0 failed, 0 unchecked" in output
    assert_prints(blocks("docs/derivatives.md", "python")[0], tmp_path)
    pytest.importorskip("torch")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    assert_prints(blocks("docs/pytorch.md", "python")[0], tmp_path)


def test_the_page_on_eagle(tmp_path, monkeypatch):
    pytest.importorskip("hawk")
    monkeypatch.setenv("HAWK_CACHE_DIR", str(tmp_path / "hawk"))
    assert_prints(blocks("docs/eagle.md", "python")[0], tmp_path)
    with running(blocks("docs/eagle.md", "sh")[0], tmp_path) as (output, _):
        assert "passed     eagle.energy_vjp.v1" in output


def test_the_page_on_backends(tmp_path):
    assert_prints(blocks("docs/backends.md", "python")[0], tmp_path)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_pages_on_commands_http_limits_and_operations(tmp_path, registry_path):
    shutil.copy(registry_path, tmp_path / "demo.kdx")
    for name in "xy":
        np.save(tmp_path / f"{name}.npy", np.ones(2, np.float32))
    serve = blocks("docs/limits.md", "sh")[0].partition("#")[0]
    commands = f"{serve} --port 8470 &\ncurl -fs --retry 9 --retry-connrefused http://127.0.0.1:8470/healthz\n"
    commands += blocks("docs/http.md", "sh")[0] + blocks("docs/command-line.md", "sh")[0]
    with running(commands + blocks("docs/operations.md", "sh")[-1], tmp_path) as (output, _):
        answer, promised = (
            json.loads(re.search(r'{"outputs.*}', output)[0]),
            json.loads(*blocks("docs/http.md", "json")),
        )
    assert answer | {"timings": answer["timings"].keys()} == promised | {"timings": promised["timings"].keys()}
    assert (np.load(tmp_path / "out.npz")["y"].tolist(), "c = [[11.]]" in output) == ([3, 3], True)
    assert kerndex.open(tmp_path / "kernels-42.kdx", lock=tmp_path / "app.lock").get("demo.sum")


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], page.name
