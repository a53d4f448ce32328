import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import EXAMPLES, cli, floats


@pytest.fixture(params=["file", "url"])
def source(request, registry_path, server):
    return registry_path if request.param == "file" else server.url


def test_build_reports_what_it_compiled(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples")
    first, second = (cli("build", folder / "kernels.toml", "--format", "cpu_object", cwd=tmp_path) for _ in range(2))
    assert "compiled saxpy.c" in first.stderr
    assert "(3 compiled, 0 up to date)" in first.stdout
    assert ("(0 compiled, 3 up to date)" in second.stdout, second.stderr) == (True, "")
    assert "3 variants" in cli("verify", tmp_path / "kernels.kdx").stdout
    without = cli("build", folder / "kernels.toml", cwd=tmp_path, NVCC="no-such-nvcc")
    assert (without.returncode, "--format cpu_object" in without.stderr) == (1, True)


def test_ls_show_verify_and_get(source, registry, tmp_path):
    artifact = registry.find("demo.saxpy")
    names = [line.split()[0] for line in cli("ls", source, "--prefix", "demo.s").stdout.splitlines()]
    assert names == ["demo.saxpy.v1", "demo.sum.v1"]
    assert json.loads(cli("ls", source, "--json").stdout)["kernels"] == [key._asdict() for key in registry.keys("")]
    shown = cli("show", source, "demo.saxpy").stdout
    assert all(part in shown for part in ("y += a * x", "y: inout f32[n]", "ceil_div(n, 256)", artifact.sha256))
    record = json.loads(cli("show", source, "demo.saxpy.v1", "--json").stdout)["artifacts"][0]
    assert (record.pop("verdicts")[0]["fits"], record) == (True, artifact.record)
    assert json.loads(cli("verify", source, "--json").stdout)["variants"] == len(list(registry.verify()))
    cli("get", source, "demo.saxpy.v1", "--format", "cpu_object", "-o", tmp_path / "saxpy.so")
    assert (tmp_path / "saxpy.so").read_bytes() == artifact.payload


def test_run_reads_and_writes_arrays(source, backend, tmp_path):
    np.save(tmp_path / "x.npy", floats(1, 2))
    result = cli(
        "run",
        source,
        "demo.saxpy.v1",
        "--backend",
        backend,
        "x=x.npy",
        "y=[1, 1]",
        "a=-2",
        "-o",
        "out.npz",
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert_array_equal(np.load(tmp_path / "out.npz")["y"], [-1, -3])
    assert cli("run", source, "demo.sum", "--backend", backend, "--here", "x=[1,2,3]").stdout == "total = [6.]\n"


def test_run_keeps_bf16_through_npy(registry_path, tmp_path):
    x = np.array([[1.5, -2]], ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", x)
    cli("run", registry_path, "test.copy_bf16", "--backend", "cpu", "x=x.npy", "-o", "y.npy", cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("ls absent.kdx", "absent.kdx: No such file"),
        ("ls x.npy", "not a kerndex registry"),
        ("verify damaged.kdx", "(corrupt)"),
        ("show test.kdx demo.saxpy.v7", "the latest version is 1"),
        ("get test.kdx demo.saxpy --format metal", "it has: cpu_object"),
        ("get test.kdx demo.saxpy -o test.kdx", "the registry itself"),
        ("get test.kdx demo.saxpy -o absent/saxpy.so", "absent"),
        ("run test.kdx test.scale --backend cpu x=x.npy a=1", "x holds float64"),
        ("run test.kdx test.scale --backend cpu x=test.kdx a=1", "not a .npy file"),
        ("run test.kdx test.scale --backend cpu x=[1] a=1,5", "a is '1,5'"),
        ("run test.kdx test.scale --backend cpu x=[1] a=1e999", "a is '1e999'"),
        ("run test.kdx test.scale --backend cpu x=[1] 2", "NAME=VALUE"),
        ("run test.kdx test.scale --backend cpu x=1,2 a=1", "a list is written [1,2]"),
        ("run test.kdx test.scale --backend cpu x=1 a=1", "x has shape ()"),
        ("run test.kdx test.scale --backend cpu x=[1] a=1 --deadline 1", "on a server"),
        ("build x.npy", "not TOML"),
        ("serve absent.kdx --port 0", "absent.kdx: No such file"),
    ],
)
def test_errors_are_one_plain_message(registry_path, tmp_path, words, phrase):
    data = shutil.copy(registry_path, tmp_path / "test.kdx").read_bytes()
    (tmp_path / "damaged.kdx").write_bytes(data.replace(b"\x7fELF", b"\x7fELG", 1))
    np.save(tmp_path / "x.npy", np.ones(2))
    result = cli(*words.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.stderr
    assert phrase in result.stderr


def test_a_taken_port_is_named(registry_path, server):
    assert "already in use" in cli("serve", registry_path, "--port", server.port).stderr
