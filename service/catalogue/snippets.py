"""Calls of one kernel for a person to copy, with the smallest arguments that its contract is found to take."""

import json
import keyword
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kerndex.formats.architectures import CUDA_FORMATS
from kerndex.formats.arguments import BufferArg
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Error
from kerndex.formats.expressions import UNITS
from kerndex.formats.keys import PIPELINE
from kerndex.formats.sampling import candidates, shapes_for, solve
from kerndex.formats.variant import Variant

_LISTED = 256
"""The most elements that are worth spelling out in JSON."""
_OUTSIDE_NUMPY = ("bf16", "f8e4m3", "f8e5m2")
_TOKEN = ' -H "Authorization: Bearer $KERNDEX_TOKEN"'


def snippets(kernel: Sequence[KernelCallArtifact], url: str, has_token: bool) -> dict[str, str]:
    """By title."""
    runnable = [each for each in kernel if each.format in ("cpu_object", PIPELINE)] or [
        e for e in kernel if e.format in CUDA_FORMATS
    ]
    first, curl = (runnable or kernel)[0], f"curl{_TOKEN * has_token}"
    route = f"{url}/v1/kernels/{first.target}/{first.version}"
    downloads = [
        f"{curl} --fail -o {shlex.quote(f'./{each.key.name[-150:]}.{each.format}.{each.arch}')} \\\n"
        f"  {shlex.quote(f'{route}/{each.format}/payload?arch={each.arch}')}"
        for each in kernel
    ]
    fetch, reminder = "\n".join(downloads), "# Set KERNDEX_TOKEN first.\n" * has_token
    if not runnable:
        found = f"kerndex.open({_quoted(url)}).get({_quoted(first.target)}, {first.version}, {_quoted(first.format)})"
        return {"Python": f"{reminder}import kerndex\n\npayload = {found}.payload", "curl: download": fetch}
    backend, example = "cuda" if first.format in CUDA_FORMATS else "cpu", _Example(first.variant)
    name, (imports, arguments) = _quoted(first.key.name), example.in_python()
    caution = "# No sizes were found that meet the contract: edit these.\n" * (not example.fits)
    imports = reminder + caution + imports
    result = {
        "Python: run here": (
            f"{imports}kernel = kerndex.open({_quoted(url)}).kernel({name}, backend={_quoted(backend)})\n"
            f"print(kernel({arguments}))"
        ),
        "Python: run on the server": (
            f"{imports}with kerndex.connect({_quoted(url)}, backend={_quoted(backend)}) as remote:\n"
            f"    kernel = remote.kernel({name})\n    print(kernel({arguments.replace(chr(10), chr(10) + '    ')}))"
        ),
    }
    sent = example.in_json()
    body = shlex.quote(json.dumps({"backend": backend, "args": sent})) if sent is not None else "@launch.json"
    if sent is None:
        caution += (
            f'# The arrays are too long to show. launch.json holds {{"backend": "{backend}", "args": {{...}}}}.\n'
        )
    launch = f"{curl} --fail-with-body {shlex.quote(f'{route}/launch')} \\\n  -H 'Content-Type: application/json'"
    return {**result, "curl: launch": f"{caution}{launch} \\\n  -d {body}", "curl: download": fetch}


class _Example:
    def __init__(self, variant: Variant) -> None:
        contract = variant.contract
        self._values, self.fits = _sizes(variant)
        shapes = {name: (4,) * len(arg.shape) for name, arg in contract.buffers.items() if arg.shape is not None}
        with suppress(Error):
            shapes = shapes_for(contract, self._values)
        given = {name: shapes.get(name, (4,)) for name, arg in contract.buffers.items() if arg.is_required}
        inferred = {axis.name for name in given for axis in contract.buffers[name].shape or ()}
        # A dimension that only an output shows is no argument, so then the output must be given.
        for name, arg in contract.buffers.items():
            if hidden := {axis.name for axis in arg.shape or ()} & (
                contract.dimensions - contract.scalars.keys() - inferred
            ):
                given[name], inferred = shapes.get(name, (4,)), inferred | hidden
        self._shapes = given
        self._args = [
            arg for arg in contract.args if arg.name in given or arg.name in contract.scalars.keys() - inferred
        ]

    def in_python(self) -> tuple[str, str]:
        """The imports, and what stands between the call's brackets."""
        lines, modules = [], set()
        for arg in self._args:
            if isinstance(arg, BufferArg):
                module = "ml_dtypes" if arg.dtype.name in _OUTSIDE_NUMPY else "np"
                filler = "zeros" if arg.dtype.is_integer else "ones"  # Integers may be indices.
                value = f"np.{filler}({self._shapes[arg.name]}, {module}.{arg.dtype.long_name})"
                modules |= {"numpy as np", module.replace("np", "numpy as np")}
            else:
                value = repr(self._scalar(arg))
            is_plain = not keyword.iskeyword(arg.name)
            lines.append(f"{arg.name}={value}" if is_plain else f"**{{{_quoted(arg.name)}: {value}}}")
        imports = "".join(f"import {module}\n" for module in sorted({*modules, "kerndex"}))
        return f"{imports}\n", "".join(f"\n    {line}," for line in lines) + "\n" * bool(lines)

    def in_json(self) -> dict[str, Any] | None:
        if sum(math.prod(max(extent, 1) for extent in shape) for shape in self._shapes.values()) > _LISTED:
            return None
        arguments = {}
        for arg in self._args:
            if isinstance(arg, BufferArg):
                value: Any = True if arg.dtype.name == "bool" else int(not arg.dtype.is_integer)
                for extent in reversed(self._shapes[arg.name]):
                    value = [value] * extent
            arguments[arg.name] = value if isinstance(arg, BufferArg) else self._scalar(arg)
        return arguments

    def _scalar(self, arg: Any) -> Any:
        return self._values.get(arg.name, False if arg.dtype.name == "bool" else 2.0)


def _sizes(variant: Variant) -> tuple[dict[str, int], bool]:
    """Values for the dimensions, and whether they fit. If none are found that do, these are for the user to edit."""
    contract = variant.contract
    sizes = (4, 2, 1, 8, 16, 3, 32, 64, 128, 256, 512, 1024)[2 * (len(contract.dimensions) > 8) :]
    choices = {n: candidates(contract, n, sizes if n in variant.names else [1]) for n in sorted(contract.dimensions)}
    derived = [axis for arg in contract.buffers.values() for axis in arg.shape or () if axis.names]

    def fits(values: dict[str, int]) -> bool:
        return bool(variant.geometry({**values, UNITS: 1})) and all(axis.evaluate(values) > 0 for axis in derived)

    with suppress(Error):
        if (found := solve(contract, choices, fits)) is not None:
            return found, True
    return {name: each[0] for name, each in choices.items()}, False


def _quoted(text: str) -> str:
    return json.dumps(text)
