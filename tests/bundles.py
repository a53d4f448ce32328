"""eagle bundles: those that hawk writes, and one with the first ABI."""

import importlib.util
import json
import subprocess

import numpy as np
import pytest
from support import HAS_GPU, KERNELS, nvcc

import kerndex
from kerndex.launch import machine
from kerndex.registry.toolchain import find_nvcc

REALS = {"f64": np.float64, "f32": np.float32}
FIRST_ABI = {
    "format": "ptx",
    "pattern": "pure",
    "aether_abi": "aether-abi/1",
    "kernel": "raptor_kernel",
    "params_schema": 2,
    "params": [{"name": "k", "dtype": "float"}, {"name": "by", "dtype": "int"}],
    "vector_inputs": ["v"],
    "per_sample": ["mass"],
    "vec_widths": {},
    "mat_shapes": {"a": [2, 3]},
    "buffers": [{"name": "table", "kind": "lookup", "dtype": "float", "shape": [2, 3], "count": 6}],
    "mutables": [
        {"name": "age", "dtype": "float", "width": 1, "default": 1.5},
        {"name": "steps", "dtype": "int", "width": 1, "default": None},
    ],
    "arg_spec": [
        *(["out", "out"], ["vec_in", "v"], ["mat_in", "a"], ["per_sample", "mass"], ["lookup", "table"]),
        *(["terminated", "terminated"], ["mutable", "age"], ["mutable", "steps"]),
        *(["uniform", "k"], ["uniform", "by"], ["nsamples", "nsamples"]),
    ],
}


def first_abi(folder, precision="f64", with_cuda=False, **changes):
    folder.mkdir(exist_ok=True)
    real, source = f"-DREAL={'double' if precision == 'f64' else 'float'}", KERNELS / "plugin.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-g", real, source, "-o", folder / "old.so"], check=True)
    if with_cuda:
        (folder / "old.ptx").write_bytes(nvcc(folder, source.read_text(), "-ptx", real))
    artifact = {"artifact": "old.ptx", "format": "ptx"} if with_cuda else {"artifact": "old.so", "format": "host"}
    plugins = [{"id": "old", "order": 0, "enabled": True, "sidecar": "old.json", **artifact}]
    (folder / "manifest.json").write_text(json.dumps({"pattern": "pure", "plugins": plugins}))
    (folder / "old.json").write_text(json.dumps({**FIRST_ABI, "scalar_type": REALS[precision].__name__, **changes}))
    return folder


def hawks_kernels():
    pytest.importorskip("hawk")
    spec = importlib.util.spec_from_file_location("with_hawk", KERNELS / "with_hawk.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def hawk_build(kernels, folder, precision="f64", arch=None, as_ptx=False, **options):
    """With `arch`, for that GPU too."""
    hawk, cache = pytest.importorskip("hawk"), folder.parent / "hawk-cache"
    options |= {"targets": ("host", "cuda"), "device_arch": arch} if arch else {"targets": ("host",)}
    with pytest.MonkeyPatch.context() as patch:
        # It would ask the driver which of the two to make, and there may be none.
        patch.setattr("hawk.compile.drivers._device_target", lambda *given: "ptx" if as_ptx else "cubin")
        hawk.build(kernels, folder, mode=REALS[precision].__name__, cache_dir=cache, **options)
    return folder


def import_all(folder):
    """A registry with every plugin in both precisions, as f64.NAME and f32.NAME. On a GPU, the second are PTX."""
    arch = machine.devices()[0]["cuda:0"].arch if HAS_GPU and find_nvcc() else None
    kernels = []
    for precision in REALS:
        bundles = [
            hawk_build(each, folder / f"{precision}-{name}", precision, arch, as_ptx=precision == "f32")
            for name, each in hawks_kernels().BUNDLES.items()
        ]
        bundles.append(first_abi(folder / f"{precision}-old", precision, with_cuda=bool(arch)))
        shapes = {"t": [4], "w": [4, 2], "a": ["r", 32], "b": [32, 64]}
        kernels += kerndex.from_eagle(bundles, prefix=f"{precision}.", shapes=shapes, warn=pytest.fail)
    kerndex.build(kernels, folder / "eagle.kdx")
    return folder / "eagle.kdx"
