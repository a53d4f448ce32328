"""Kernels from other generators."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kerndex.formats.architectures import check_arch
from kerndex.formats.errors import ArgumentMismatch
from kerndex.formats.keys import parse_format
from kerndex.launch import machine
from kerndex.registry.eagle.kernels import Importer
from kerndex.registry.files import File
from kerndex.sharing import Words, listed


def from_eagle(
    bundles: File | Iterable[File],
    *,
    arch: str | None = None,
    formats: Words = (),
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    prefix: str = "eagle.",
    version: int = 1,
    warn: Callable[[str], None] = partial(warnings.warn, stacklevel=2),  # noqa: B008
) -> list[dict[str, Any]]:
    """The plugins of eagle bundles, as kernels for `build`. None of their code is run.

    `arch` is what the host libraries were compiled for; by default this machine's level. `shapes` are of tables.
    """
    paths = [Path(each) for each in ([bundles] if isinstance(bundles, str | os.PathLike) else bundles)]
    check_arch("cpu_object", arch := arch or machine.cpu().arch)
    for name, shape in (shapes or {}).items():
        if not isinstance(shape, list | tuple) or not shape:
            raise ArgumentMismatch(f"the shape of {name} must be a list of sizes or names, such as [4, 3]")
    importer = Importer(prefix, version, arch, shapes or {}, warn)
    return importer.kernels(paths, {*map(parse_format, listed(formats))})
