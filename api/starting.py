"""`kerndex init`: writes a manifest, or a whole small project, and never over a file that is there."""

from collections.abc import Mapping
from pathlib import Path

from kerndex.registry import starter, toolchain
from kerndex.registry.files import check_absent


def project(manifest: Path) -> dict[Path, str]:
    text = starter.manifest({"cuda_ptx": toolchain.DEFAULT_ARCHES["cuda_ptx"]}, bool(toolchain.find_nvcc()))
    return {manifest: text, **{manifest.parent / name: source for name, source in starter.SOURCES.items()}}


def write_new(files: Mapping[Path, str]) -> None:
    check_absent(files, "name another place with -o")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
