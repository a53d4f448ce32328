"""Finds a bundle's plugins and their payloads, and holds each payload against the structs that it will be passed."""

import os
import struct
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kerndex.formats.errors import InvalidArtifact, NotFound, about
from kerndex.formats.payloads.agreement import READERS
from kerndex.formats.payloads.ptx import loadable_ptx
from kerndex.registry.eagle.sidecars import ABIS, Listed, Sidecar, read_manifest, read_sidecar
from kerndex.registry.inspection import read_all

FORMATS = {"host": "cpu_object", "ptx": "cuda_ptx", "cubin": "cuda_cubin"}
_SIZES = {"GRefMirror": 40, "ScalarHandle": 32, "IntHandle": 32, "index": 4, "PartitionTriple": 24}
"""In the order of `eagle_layout_sizes`."""


class Plugin(NamedTuple):
    id: str
    sidecar: Sidecar
    payloads: dict[str, Path]
    """By format."""
    origin: Path
    """Its sidecar's file."""


def read_bundle(path: Path, formats: Collection[str]) -> list[Plugin]:
    """`path` is the folder, or its manifest. With `formats`, plugins have only those payloads."""
    manifest = path / "manifest.json" if path.is_dir() else path
    if path.is_dir() and not manifest.exists():
        raise NotFound(f"{path} is not an eagle bundle: it has no manifest.json")
    with about(manifest):
        listed = [each for each in read_manifest(manifest).plugins if each.enabled]
        if len({each.id for each in listed}) < len(listed):
            raise InvalidArtifact("two of its plugins have one id")
        files = [(each, *_files(manifest.parent, each)) for each in listed]
    plugins = []
    for each, artifact, origin in files:
        with about(origin):
            plugins.append(_plugin(each, artifact, origin, formats))
    return plugins


def _files(folder: Path, listed: Listed) -> tuple[Path, Path]:
    names = listed.artifact, listed.sidecar or f"{os.path.splitext(listed.artifact)[0]}.json"
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts or not name.isprintable() or not Path(name).name:
            raise InvalidArtifact(f"{listed.id:.80}: {name!r:.200} is not a file inside the bundle")
    return folder / names[0], folder / names[1]


def _plugin(listed: Listed, artifact: Path, origin: Path, formats: Collection[str]) -> Plugin:
    sidecar, payloads = read_sidecar(origin), {FORMATS[listed.format]: artifact}
    # The manifest names one artifact. A plugin that is for both has its library beside that.
    library = artifact.with_suffix(".so")
    if listed.format != "host" and ("host" in sidecar.exec_targets if sidecar.exec_targets else library.exists()):
        payloads["cpu_object"] = library
    payloads = {format: path for format, path in payloads.items() if not formats or format in formats}
    if sidecar.scalar_type == "softdouble" and "cpu_object" in payloads:
        hint = f"; --format {FORMATS[listed.format]} takes the GPU's build alone" * (listed.format != "host")
        raise InvalidArtifact(f"its scalar_type is softdouble, which does not run on the host{hint}")
    for format, path in payloads.items():
        with about(path.name):
            _check_layout(format, read_all(path), sidecar.aether_abi)
    return Plugin(listed.id, sidecar, payloads, origin)


def _check_layout(format: str, data: bytes, abi: str) -> None:
    payload = READERS[format](loadable_ptx(data) if format == "cuda_ptx" else data)
    tag, sizes = map(payload.variable, ("eagle_abi_tag", "eagle_layout_sizes"))
    if tag is not None and (built := tag.partition(b"\0")[0].decode(errors="replace")) != abi:
        raise InvalidArtifact(f"it was built for {built!r:.40}, but its sidecar says {abi}")
    if sizes is None:
        if abi != ABIS[0]:
            raise InvalidArtifact(f"it has no eagle_layout_sizes, which {abi} demands")
        return
    if len(sizes) != 8 * len(_SIZES):
        raise InvalidArtifact(f"its eagle_layout_sizes has {len(sizes)} bytes, in place of {8 * len(_SIZES)}")
    for (name, ours), (theirs,) in zip(_SIZES.items(), struct.iter_unpack("<Q", sizes), strict=True):
        if ours != theirs:
            raise InvalidArtifact(
                f"it has other struct sizes: eagle_layout_sizes gives {name} {theirs} bytes, not {ours}"
            )
