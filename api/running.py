"""`kerndex run`: arguments from the command line, and outputs to a file or the screen."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kerndex.formats.arguments import parse_literal
from kerndex.formats.contract import Contract
from kerndex.formats.errors import ArgumentMismatch, about
from kerndex.formats.media import JSON, MSGPACK
from kerndex.launch import arrays
from kerndex.launch.binder import Kernel
from kerndex.registry.files import open_input, replacing
from kerndex.service import bodies
from kerndex.service.worker import values


def run(kernel: Kernel, words: Sequence[str]) -> dict[str, Any]:
    arguments, listed = {}, []
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise ArgumentMismatch(f"{word!r} must be NAME=VALUE, such as x=x.npy, x=[1,2] or a=2")
        if name in arguments:
            raise ArgumentMismatch(f"{name} is given twice")
        arguments[name] = _read(kernel.contract, name, text)
        if text.lstrip().startswith("["):
            listed.append(name)
    values.restore_axes(kernel.contract, arguments, listed)
    outputs = kernel.contract.name_outputs(kernel(**arguments))
    return {name: array for name, array in outputs.items() if array is not None}


def spell(outputs: dict[str, Any]) -> str:
    with np.printoptions(floatmode="unique"):
        return "\n".join(f"{name} = {array}" for name, array in outputs.items())


def save(outputs: dict[str, Any], path: Path) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise ArgumentMismatch(f"a .npy file holds one array, but there are {len(outputs)}; name a .npz file")
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, _savable(*outputs.values()))
            return
        # Not np.savez, whose own parameters would clash with an output named `file`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _savable(array))


def _savable(array: Any) -> Any:
    """.npy has no names for bf16 and the f8 types, so they are stored as raw bytes."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}")


def _read(contract: Contract, name: str, text: str) -> Any:
    if name not in contract.buffers:
        return parse_literal(text)
    if text.lstrip().startswith("["):
        with about(name):
            lists = bodies.decode(text.encode(errors="replace"), JSON)
        return values.read_argument(contract, name, lists, JSON)
    if not isinstance(number := parse_literal(text), str):
        return values.read_argument(contract, name, number, MSGPACK)
    if "," in text and not Path(text).exists():
        raise ArgumentMismatch(f"{name}: there is no file {text}; a list is written [{text}]")
    with about(name), open_input(Path(text).expanduser()) as file:
        try:
            array = np.lib.format.read_array(file)
        except (ValueError, EOFError) as error:
            raise ArgumentMismatch(f"{text} is not a .npy file of numbers: {error}") from None
    declared = arrays.numpy_dtype(contract.buffers[name].dtype)
    return array.view(declared) if declared.isbuiltin != 1 and array.dtype == f"V{declared.itemsize}" else array
