"""One entry of a plugin as a kernel: the structs as `params`, the geometry, and a build for each payload."""

from collections.abc import Collection, Iterator
from typing import Any

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.dtypes import U32_MAX
from kerndex.formats.expressions import parse_expression
from kerndex.registry.eagle.bundle import Plugin
from kerndex.registry.eagle.roles import Arg, Roles, dimensions, product
from kerndex.registry.eagle.sidecars import ABIS

_BLOCK = 256
_ON_CPU, _ON_CUDA = 1, 2
"""DLPack's numbers, which the structs carry."""
_TOLERANCES = {"f64": {"ulp": 1 << 16, "atol": 1e-10}, "f32": {"ulp": 256, "atol": 1e-4}}
"""A GPU fuses other products and sums than a CPU does, and has other maths functions."""
_FEW = 1000


def contract(args: Collection[Arg], roles: Collection[Roles]) -> dict[str, Any]:
    """With a scalar for each dimension, and what `kerndex conform` needs to try it."""
    lanes, real = next(iter(roles)).lanes, next(iter(roles)).real
    # A plugin's indices are 32 bits wide.
    planes = (arg.shape for arg in args if isinstance(arg, BufferArg) and arg.shape)
    sizes = {parse_expression(product(axes)): None for axes in (lanes, *planes)}
    accesses = {each.sidecar.exec_access for each in roles}
    # Nothing tells which integers are indices, or into what. 0 is the likeliest to be a valid one.
    most = 8 if accesses == {"sample_local"} else 0
    inputs = {arg.name: {"min": -2, "max": 2} for arg in args if arg.dtype.is_float}
    inputs |= {arg.name: {"min": 0, "max": most} for arg in args if arg.dtype.is_integer}
    inputs |= {"fused_steps": {"min": 1, "max": 4}} if "fused_steps" in inputs else {}
    named = dimensions(args, lanes)
    # The order of atomic sums differs from run to run, which only a short one can bear.
    is_scattered = not accesses <= {"sample_local", "cross_sample_read"}
    # The gate's limit on bytes does not bound a dimension that no buffer has.
    bounded = named if is_scattered else [name for name in named if name not in dimensions(args)]
    inputs |= {name: {"min": 1, "max": _FEW} for name in bounded}
    return {
        "args": [*map(str, args), *(f"{name}: u32" for name in named)],
        "where": [f"{size} <= {U32_MAX}" for size in sizes if size.names and not size.name],
        "reference": _TOLERANCES[real],
        "inputs": inputs,
    }


def main_builds(plugin: Plugin, roles: Roles, arch: str) -> list[dict[str, Any]]:
    sidecar, box = plugin.sidecar, plugin.sidecar.launch.box
    threads = f"ceil_div({roles.samples}, {box.T * box.stride}) * {box.stride}" if box else roles.samples
    can_split = sidecar.exec_access in ("sample_local", "cross_sample_read") and not roles.counters
    entries = sidecar.host_entry or f"{sidecar.kernel}_host", sidecar.kernel
    return [*_builds(plugin, roles, roles.args, entries, roles.samples, threads, can_split, arch)]


def fold_builds(
    plugin: Plugin, roles: Roles, planes: Collection[str], target: str, size: str, arch: str
) -> list[dict[str, Any]]:
    """The entry that adds to a sum what its companion has kept. It has the main entry's parameters, and uses two."""
    entry = f"{plugin.sidecar.kernel}__fold_{target}"
    return [*_builds(plugin, roles, planes, (f"{entry}_host", entry), size, size, True, arch)]


def _builds(
    plugin: Plugin,
    roles: Roles,
    passed: Collection[str],
    entries: tuple[str, str],
    samples: str,
    threads: str,
    can_split: bool,
    arch: str,
) -> Iterator[dict[str, Any]]:
    sidecar = plugin.sidecar
    has_range = sidecar.aether_abi != ABIS[0]
    for format, path in plugin.payloads.items():
        is_host, block = format == "cpu_object", sidecar.launch.block or _BLOCK
        device = _ON_CPU if is_host else _ON_CUDA
        params = [_param(roles, role, name, name in passed, samples, device) for role, name in sidecar.arg_spec]
        build = {"format": format, "file": path.absolute(), "entry": entries[not is_host], "params": params}
        if not is_host:
            params += ["i64: 0", f"i64: {threads}", f"i64: {samples}"] * has_range
            yield {**build, "grid": [f"max(1, ceil_div({threads}, {block}))"], "block": [block]}
        elif not has_range:
            yield {**build, "arch": arch, "abi": "params", "count": samples}
        else:
            # A box's threads must not run past their own number, which is less than that of the samples.
            block = sidecar.launch.box.stride if sidecar.launch.box and threads != samples else _BLOCK
            grid, width = (f"max(1, ceil_div({threads}, {block}))", block) if can_split else (1, f"max(1, {threads})")
            yield {**build, "arch": arch, "abi": "range", "count": samples, "grid": [grid], "block": [width]}


def _param(roles: Roles, role: str, name: str, is_passed: bool, samples: str, device: int) -> Any:
    if role == "nsamples":
        return f"u32: {samples}"
    if isinstance(arg := roles.args[name], ScalarArg):
        return name if is_passed else f"{arg.dtype}: 0"
    count = f"u64: {roles.columns_of(name) if is_passed and name in roles.sidecar.gather_mats else samples}"
    strides = [count, "u64: 1"] if roles.is_wide(role, name) else ["u64: 1"]
    return [f"ptr: {name}" if is_passed else "u64: 0", count, *strides, f"i32: {device}", "i32: 0"]
