"""Each feature in each element type on each backend, and the table in the docs that says so."""

import re
import subprocess
import sys

import numpy as np
import pytest
from catalogue import SCALARS
from support import ROOT

import kerndex
from kerndex.formats.dtypes import DTYPES
from kerndex.launch.arrays import numpy_dtype

COLUMNS = {
    **{name: [name] for name in ("f64", "f32", "f16", "bf16")},
    "f8": ["f8e4m3", "f8e5m2"],
    "Integers": [name for name, dtype in DTYPES.items() if dtype.is_integer],
}

every = pytest.mark.parametrize("element", [name for names in COLUMNS.values() for name in names])


def sample(element):
    return (np.arange(12) % 8).reshape(3, 4).astype(numpy_dtype(DTYPES[element]))


@every
def test_arrays(session, element):
    copy, x = session.kernel(f"test.copy_{element}"), sample(element)
    assert copy(x.T).tobytes() == x.T.tobytes()
    assert copy(session.put(x)[1:]).numpy().tobytes() == x[1:].tobytes()


@every
def test_pipelines(session, element):
    stages = [{"kernel": f"test.copy_{element}.v1", "args": {"x": x, "y": y}} for x, y in [("x", "t"), ("t[1:]", "y")]]
    args = [f"x: in {element}[m, n]", f"y: out {element}[m - 1, n]"]
    pipeline = session.pipeline(args=args, scratch=[f"t: {element}[m, n]"], stages=stages, bounds={"m": {"min": 1}})
    again = pipeline.bind(session.put(x := sample(element)))
    assert {again().numpy().tobytes() for _ in range(3)} == {x[1:].tobytes()}


@every
def test_the_gate(registry_path, backend, element):
    results = kerndex.conform(registry_path, backend, kernels=f"test.copy_{element}", size=4096)["results"]
    assert [each["status"] for each in results] == ["passed" if backend == "cuda" else "reference"]


@every
def test_operators(registry, backend, element):
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    x = torch.from_numpy(sample(element).view(np.uint8)).to(backend).view(getattr(torch, DTYPES[element].long_name))
    copy = registry.torch_op(f"test.copy_{element}")
    for function in (copy, torch.compile(copy, fullgraph=True, backend="aot_eager")):
        assert ((y := function(x)).dtype, y.view(torch.uint8).tolist()) == (x.dtype, x.view(torch.uint8).tolist())


@pytest.mark.parametrize("element", SCALARS[1:])
def test_scalars(session, element):
    value = DTYPES[element].limits[1] if DTYPES[element].is_integer else DTYPES[element].rounded(0.1)
    given = {f"a_{name}": False if name == "bool" else 0 for name in SCALARS} | {f"a_{element}": value}
    assert value in [each for output in session.kernel("test.echo")(**given) for each in output.tolist()]


def test_every_cell_of_the_table_has_a_test_on_each_backend():
    header, _, *rows = (
        [cell.strip(" `") for cell in line.strip("|").split("|")]
        for line in (ROOT / "docs/parity.md").read_text().splitlines()
        if line.startswith("|")
    )
    for module in ("torch", "hawk"):
        pytest.importorskip(module)
    files = {f"tests/{row[-1].partition('::')[0]}.py" for row in rows}
    listed = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--collect-only", "-q", *files], cwd=ROOT, text=True
    )
    tests = [
        (*found[:2], {*found[2].split("-")}) for found in re.findall(r"^tests/(\w+)\.py::(\w+)\[(.*)\]$", listed, re.M)
    ]
    assert header[1:-1] == [*COLUMNS]
    for feature, *cells, test in rows:
        file, name, *words = re.findall(r"\w+", test)
        assert {*cells} <= {"yes", "no"}
        for element in (
            each for column, cell in zip(COLUMNS, cells, strict=True) if cell == "yes" for each in COLUMNS[column]
        ):
            for backend in ("cpu", "cuda"):
                needed = {backend, element, *words}
                assert any(each[:2] == (file, name) and needed <= each[2] for each in tests), (feature, needed)
