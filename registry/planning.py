"""Works out how each variant is to be made, and refuses all that can be known to be wrong without a compiler."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from kerndex.formats.architectures import ANY, CUDA_FORMATS
from kerndex.formats.devices import CUDA_FEATURES, CUDA_SUBGROUP
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.keys import PIPELINE
from kerndex.formats.payloads.agreement import MAGIC_SIZE, READERS, agree, check_magic
from kerndex.formats.payloads.library import Library
from kerndex.formats.variant import Variant
from kerndex.registry import toolchain
from kerndex.registry.files import cache_folder, open_input, replacing
from kerndex.registry.inspection import Content, Inspector, read_all
from kerndex.registry.manifest import Recipe
from kerndex.registry.toolchain import Command


class Step(NamedTuple):
    recipe: Recipe
    variant: Variant
    """Without a command, it has been held against its payload already."""
    content: Content
    """The payload, or what the command makes it from."""
    command: Command | None = None

    @property
    def fields(self) -> dict[str, Any]:
        return {**self.recipe.fields, "arch": self.variant.arch}


def plan(recipe: Recipe, inspector: Inspector) -> Step:
    with about(recipe.label):
        if recipe.format == PIPELINE:
            # Its record says all there is. The payload repeats the stages, for those who fetch it.
            data = (variant := Variant(recipe.fields)).to_data()
            return Step(recipe, variant, json.dumps({part: data[part] for part in ("scratch", "stages")}).encode())
        if isinstance(recipe.content, Path):
            open_input(recipe.content).close()
        step = _from_source(recipe) if recipe.is_source else _prebuilt(recipe, inspector)
        if recipe.flags and not step.command:
            raise InvalidArtifact(f"flags have no effect on {recipe.name}, which is stored as it is")
        return step


def _from_source(recipe: Recipe) -> Step:
    format, suffix = recipe.format, Path(recipe.name).suffix
    if format not in READERS:
        raise InvalidArtifact(f"kerndex does not compile {format}; name the finished payload as file")
    if not (arch := recipe.arch or toolchain.DEFAULT_ARCHES.get(format)):
        raise InvalidArtifact('a cubin runs on one GPU generation, so it needs an arch, such as "sm_90"')
    variant = _variant(recipe, arch)
    if format == "cpu_object" and suffix not in toolchain.CPU_SUFFIXES:
        raise InvalidArtifact(f"source {recipe.name} is not C or C++; name an object or a library as file")
    if format == "cuda_ptx" and suffix == ".ptx":
        raise InvalidArtifact(f"source {recipe.name} is PTX already; name it as file")
    if format == "cpu_object":
        command = toolchain.cpu_command(
            recipe.folder, recipe.name, arch, recipe.flags, suffix in toolchain.CXX_SUFFIXES
        )
    else:
        command = toolchain.cuda_command(recipe.folder, recipe.name, format, arch, recipe.flags)
    return Step(recipe, variant, recipe.content, command)


def _prebuilt(recipe: Recipe, inspector: Inspector) -> Step:
    format, content = recipe.format, recipe.content
    if format not in READERS:
        variant = _variant(recipe, recipe.arch or ANY)
        with about(recipe.name):
            check_magic(format, read_all(content, MAGIC_SIZE))
        return Step(recipe, variant, content)
    if Path(recipe.name).suffix in (".cu", *toolchain.CPU_SUFFIXES):
        raise InvalidArtifact(f"file {recipe.name} is not built yet; name it as source")
    if format == "cpu_object" and recipe.arch is None:
        raise InvalidArtifact(f"{recipe.name} needs an arch: an object does not say which instructions it uses")
    with about(recipe.name):
        payload, content = inspector.read(format, content)
    step = Step(recipe, _variant(recipe, recipe.arch or payload.arch), content)
    if isinstance(payload, Library) and payload.is_relocatable:
        name = recipe.name if isinstance(content, Path) else _spill(content)
        return step._replace(
            command=toolchain.cpu_command(recipe.folder, name, step.variant.arch, recipe.flags, payload.is_cxx)
        )
    with about(recipe.name):
        return step._replace(variant=agree(step.variant, step.fields, payload))


def _variant(recipe: Recipe, arch: str) -> Variant:
    variant = Variant({**recipe.fields, "arch": arch})
    if recipe.format in CUDA_FORMATS:
        # A misspelt need would build, and then fit no GPU.
        for needs, known in ((variant.features, CUDA_FEATURES), (variant.subgroup, CUDA_SUBGROUP)):
            if unknown := set(needs) - known.keys():
                raise InvalidArtifact(f"requires: no GPU has {min(unknown)!r}; {suggest(min(unknown), known)}")
    return variant


def _spill(relocatable: bytes) -> str:
    """The linker takes only files."""
    path = cache_folder("objects") / f"{xxhash.xxh3_128_hexdigest(relocatable)}.o"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(relocatable)
    return str(path)
