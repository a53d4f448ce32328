"""Drafts a manifest from sources and PTX. Types are the compiler's; shapes and grids are guesses, marked as such."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about
from kerndex.formats.expressions import NAME, UNITS
from kerndex.formats.params import MAX_BYTES
from kerndex.formats.payloads import mangling
from kerndex.formats.payloads.agreement import signatures
from kerndex.formats.payloads.ptx import Ptx
from kerndex.formats.payloads.ptx_usage import Usage, usages
from kerndex.formats.payloads.signatures import INTEGER, OPAQUE, POINTER, STRUCT, Payload, Signature, Type
from kerndex.registry import toolchain
from kerndex.registry.compiler import Compiler
from kerndex.registry.files import open_input
from kerndex.registry.inspection import Inspector

_BLOCK = 256
_COUNTS = re.compile(r"n|count|size|len|length|numel|(n|num)_?(elements|elems|items)", re.IGNORECASE)
_OTHER_SIZES = re.compile(r"[mk]|.*(rows|cols|columns|width|height|stride|dim).*", re.IGNORECASE)


def draft(files: Sequence[Path], folder: Path, arch: str | None = None, flags: tuple[str, ...] = ()) -> str:
    """The text of a manifest that will lie in `folder`. Entries of one name in C and CUDA become one kernel."""
    kernels: dict[str, _Kernel] = {}
    skipped = []
    for file in files:
        with about(file):
            payload, build = _read(file, folder, arch, flags)
            for symbol in sorted(payload.symbols, key=mangling.readable):
                signature = next(signatures(symbol, [payload]), None)
                if not signature or signature.result != "void" or signature.is_variadic:
                    skipped.append(mangling.plain_name(symbol))
                elif not symbol.startswith(("_ZSt", "_ZNSt", "_ZNKSt", "_ZN9__gnu_cxx")):
                    _add(kernels, _Kernel(payload, symbol, signature, build))
    if not kernels:
        others = f"; {', '.join(skipped[:10])} cannot be one" if skipped else ""
        raise InvalidArtifact(f"{', '.join(map(str, files))}: no entry was found. One is void and not static{others}")
    left_out = [f"# Left out, as not void or not of a known prototype: {_toml(skipped[:20])}\n"] if skipped else []
    return "\n".join(
        ["# A draft. Check each line that is marked, since only you know it.\n", *left_out, *map(str, kernels.values())]
    )


def _read(file: Path, folder: Path, arch: str | None, flags: tuple[str, ...]) -> tuple[Payload, dict[str, Any]]:
    open_input(file).close()
    name, folder = os.path.relpath(file.parent.resolve() / file.name, folder.resolve()), folder.resolve()
    if file.suffix == ".ptx":
        return Inspector().read("cuda_ptx", file)[0], {"format": "cuda_ptx", "file": name}
    if file.suffix == ".cu":
        build: dict[str, Any] = {
            "format": "cuda_ptx",
            "source": name,
            "arch": arch or toolchain.DEFAULT_ARCHES["cuda_ptx"],
        }
        command = toolchain.cuda_command(folder, name, "cuda_ptx", build["arch"], flags)
    elif file.suffix in (".c", *toolchain.CXX_SUFFIXES):
        build = {"format": "cpu_object", "source": name}
        command = toolchain.cpu_command(folder, name, toolchain.HOST_FAMILY, flags, file.suffix != ".c")
    else:
        raise ArgumentMismatch("a manifest is drafted from a .c, .cpp, .cu or .ptx file")
    output = Compiler().run(toolchain.describing(command)).path
    return Inspector().read_description(build["format"], output), build | ({"flags": flags} if flags else {})


def _add(kernels: dict[str, "_Kernel"], kernel: "_Kernel") -> None:
    base, number = kernel.target, 1
    while (other := kernels.get(kernel.target)) and not other.absorb(kernel):
        number += 1
        kernel.target = f"{base}_{number}"
    kernels.setdefault(kernel.target, kernel)


class _Kernel:
    def __init__(self, payload: Payload, symbol: str, signature: Signature, build: dict[str, Any]) -> None:
        name = mangling.plain_name(symbol)
        self.target = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:200] or "kernel"
        self._args: dict[str, str] = {}
        """A buffer's lacks its shape."""
        self._doubts: dict[str, str] = {}
        self._shapeless: set[str] = set()
        parameters = list(signature.parameters)
        if (own := payload.signature(symbol)) and len(own.parameters) == len(parameters):
            # A C++ symbol names a struct, but does not tell its size.
            parameters = [
                each if each.type.size else other for each, other in zip(parameters, own.parameters, strict=True)
            ]
        build = {**build, "entry": payload.symbols.shortest_name(symbol)}
        if parameters and parameters[-1].is_grid:
            build["abi"] = "grid"
            parameters.pop()
        if (size := sum(each.type.size for each in parameters)) > MAX_BYTES:
            raise InvalidArtifact(f"the parameters of {name} take {size} bytes; the limit is {MAX_BYTES}")
        uses = [Usage()] * len(parameters)
        if isinstance(payload, Ptx) and "file" in build:
            uses = usages(payload.body(symbol), payload.parameter_names(symbol))
        params = [
            self._param(each.name if re.fullmatch(NAME, each.name) else f"arg{number}", each.type, use)
            for number, (each, use) in enumerate(zip(parameters, uses, strict=True))
        ]
        if params != list(self._args):
            build["params"] = params
        self._builds = [build]
        self._demands = payload.demands(symbol)
        self._has_grid = build["format"] != "cpu_object" or "abi" in build

    def absorb(self, other: "_Kernel") -> bool:
        """Take in the same kernel's build for another format."""
        formats = [build["format"] for build in self._builds]
        if other._builds[0]["format"] in formats or len(other._args) != len(self._args) or "params" in other._builds[0]:
            return False
        self._builds += other._builds
        if other._builds[0]["format"] != "cpu_object":
            self._demands = other._demands
        self._has_grid |= other._has_grid
        return True

    def __str__(self) -> str:
        count = self._count()
        lines = ["[[kernel]]", f"target = {_toml(self.target)}", "version = 1", "args = ["]
        for name, text in self._args.items():
            doubts = [self._doubts[name]] if name in self._doubts else []
            if " " in text:
                shape = count if count and name not in self._shapeless else "*"
                doubts += ["the shape" if shape != "*" else "the shape, since [*] lets an array be too short"]
                doubts += ["out, if every element is written and none is read"] * text.startswith("inout")
                text += f"[{shape}]"
            lines.append(f"  {_toml(f'{name}: {text}')},{'  # check: ' * bool(doubts)}{'; '.join(doubts)}")
        lines.append("]")
        if self._has_grid:
            block = self._demands.block or (min(_BLOCK, self._demands.max_threads or _BLOCK), 1, 1)
            step = (self._demands.cluster or [1])[0]
            blocks = f"ceil_div({count}, {block[0] * step}){f' * {step}' * (step > 1)}" if count else step
            lines.append(
                f"grid = {_toml([blocks])}  # check: {'one thread an element' if count else 'how many blocks'}"
            )
            lines.append(
                f"block = {_toml(block[:1] if block[1:] == (1, 1) else block)}{'  # check' * (not self._demands.block)}"
            )
        if self._demands.uses_dynamic_shared:
            lines.append("# shared = 0  # check: the bytes of dynamic shared memory; the build fails without it")
        for build in self._builds:
            lines += ["", "[[kernel.build]]", *(f"{key} = {_toml(value)}" for key, value in build.items())]
        return "\n".join([*lines, ""])

    def _count(self) -> str | None:
        """The scalar that most likely is the arrays' length."""
        integers = [name for name, text in self._args.items() if text in DTYPES and DTYPES[text].is_integer]
        counts = [name for name in integers if _COUNTS.fullmatch(name)]
        others = [name for name in integers if name not in counts and _OTHER_SIZES.fullmatch(name)]
        likely = integers if len(integers) == 1 else [] if others else counts
        return likely[0] if len(likely) == 1 else None

    def _param(self, name: str, type: Type, use: Usage) -> Any:
        if type.kind == STRUCT:
            return [self._param(f"{name[:50]}_{i}", member, Usage()) for i, (_, member) in enumerate(type.fields)]
        if type.size not in (1, 2, 4, 8):
            word = next(size for size in (8, 4, 2, 1) if type.size % size == 0)
            return [self._param(f"{name[:50]}_{i}", Type("", word, OPAQUE), Usage()) for i in range(type.size // word)]
        if type.kind == POINTER and not type.target and not use.is_pointer:
            return "u64: 0"  # Never used, as Triton's scratch pointers are not.
        while name in self._args or name == UNITS:
            name += "_"
        if type.size == 8 and (type.kind == POINTER or use.is_pointer):
            self._args[name] = self._buffer(name, type.target, use)
            if type.target and type.target.kind not in (*DTYPES, POINTER, STRUCT, OPAQUE):
                return f"ptr: {name}"
        elif type.kind in DTYPES and DTYPES[type.kind].code:
            self._args[name] = type.kind
        else:
            is_float = type.kind != INTEGER and use.element == f"f{8 * type.size}"
            self._args[name], self._doubts[name] = f"{'f' if is_float else 'u'}{8 * type.size}", "the type"
        return name

    def _buffer(self, name: str, target: Type | None, use: Usage) -> str:
        if target:
            kinds = {member.kind.replace(POINTER, "u64") for _, member in target.flatten()}
            dtype, is_input = kinds.pop() if len(kinds) == 1 else "", target.is_const
            if target.kind not in DTYPES:
                self._shapeless.add(name)
        else:
            dtype, is_input = re.sub("^s", "i", use.element), use.is_read and not use.is_written
        if dtype not in DTYPES or not target:
            self._doubts[name] = "the dtype"
            dtype = dtype if dtype in DTYPES else {"b16": "f16", "b32": "f32", "b64": "f64"}.get(dtype, "u8")
        return f"{'in' if is_input else 'inout'} {dtype}"


def _toml(value: Any) -> str:
    """TOML's strings, integers and arrays are JSON's."""
    return json.dumps(value, ensure_ascii=False)
