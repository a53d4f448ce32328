"""Builds a registry file from a manifest."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kerndex.formats import payloads
from kerndex.formats.architectures import ANY, CUDA_FEATURES, CUDA_FORMATS, CUDA_SUBGROUP, cpu_family
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about, suggest
from kerndex.formats.keys import parse_format
from kerndex.formats.variant import Variant
from kerndex.registry import toolchain
from kerndex.registry.compiler import Compiled, Compiler
from kerndex.registry.files import chunks, open_input
from kerndex.registry.manifest import Recipe, read_manifest
from kerndex.registry.progress import Progress
from kerndex.registry.toolchain import Command
from kerndex.registry.writer import Item, check_neighbours, order, write_registry


class BuildReport(NamedTuple):
    variants: int
    compiled: int
    reused: int
    size: int


class _Step(NamedTuple):
    label: str
    variant: Variant
    path: Path
    command: Command | None


def build(
    manifest: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    formats: Collection[str] = (),
    jobs: int | None = None,
    progress: Progress | None = None,
) -> BuildReport:
    """Build the registry `output`: of all the manifest's builds, or those in `formats`."""
    manifest, output, progress = Path(manifest), Path(output), progress or Progress()
    wanted = {parse_format(format) for format in formats}
    recipes = [recipe for recipe in read_manifest(manifest) if not wanted or recipe.format in wanted]
    with about(manifest):
        if not recipes:
            raise InvalidArtifact(f"it has no build{''.join(f' of {format}' for format in sorted(wanted)[:1])}")
        steps = sorted((_plan(recipe, manifest.parent) for recipe in recipes), key=lambda s: order(s.variant))
        for earlier, later in pairwise(steps):
            check_neighbours(earlier.variant, later.variant)
        if output.exists() and any(map(output.samefile, {manifest, *(step.path for step in steps)})):
            raise ArgumentMismatch(f"the output, {output}, is one of the build's own inputs")
        compiled = _compile(steps, manifest.parent, jobs or len(os.sched_getaffinity(0)), progress)
        write_registry(output, _items(steps, compiled, progress))
    reused = sum(result.reused for result in compiled.values())
    return BuildReport(len(steps), len(compiled) - reused, reused, output.stat().st_size)


def _plan(recipe: Recipe, folder: Path) -> _Step:
    """Check all that can be known without a compiler."""
    format, path = recipe.format, folder / recipe.path
    with about(recipe.label):
        open_input(path).close()
        variant = Variant(
            {**recipe.fields, "arch": _source_arch(recipe) if recipe.is_source else _file_arch(recipe, path)}
        )
        _check_needs(variant)
        command = None
        if format == "cpu_object":
            command = _cpu_command(recipe, path, variant.arch)
        elif recipe.is_source:
            command = toolchain.cuda_command(recipe.path, format, variant.arch, recipe.flags)
        if recipe.flags and not command:
            raise InvalidArtifact(f"flags have no effect on {recipe.path}, which is stored as it is")
        return _Step(recipe.label, variant, path, command)


def _source_arch(recipe: Recipe) -> str:
    if recipe.format not in ("cpu_object", *CUDA_FORMATS):
        raise InvalidArtifact(f"kerndex does not compile {recipe.format}; name the finished payload as file")
    if not (arch := recipe.arch or toolchain.DEFAULT_ARCHES.get(recipe.format)):
        raise InvalidArtifact('a cubin runs on one GPU generation, so it needs an arch, such as "sm_90"')
    return arch


def _file_arch(recipe: Recipe, path: Path) -> str:
    if recipe.format == "cpu_object" and recipe.arch is None:
        raise InvalidArtifact(f"{recipe.path} needs an arch: an object does not say which instructions it uses")
    return recipe.arch or (_cuda_arch(recipe.format, path) if recipe.format in CUDA_FORMATS else ANY)


def _check_needs(variant: Variant) -> None:
    """A misspelt need would build, and then fit no GPU."""
    if variant.key.format in CUDA_FORMATS:
        for needs, known in ((variant.features, CUDA_FEATURES), (variant.subgroup, CUDA_SUBGROUP)):
            if unknown := set(needs) - known.keys():
                raise InvalidArtifact(f"requires: no GPU has {min(unknown)!r}; {suggest(min(unknown), known)}")


def _cpu_command(recipe: Recipe, path: Path, arch: str) -> Command | None:
    if recipe.is_source:
        if path.suffix not in toolchain.CPU_SUFFIXES:
            raise InvalidArtifact(f"source {recipe.path} is not C or C++; name an object or a library as file")
        return toolchain.cpu_command(recipe.path, arch, recipe.flags, path.suffix in toolchain.CXX_SUFFIXES)
    with open_input(path) as file, about(recipe.path):
        given = payloads.read_cpu_object(file)
    return toolchain.cpu_command(recipe.path, arch, recipe.flags, given.is_cxx) if given.relocatable else None


def _cuda_arch(format: str, path: Path) -> str:
    with open_input(path) as file, about(path.name):
        return payloads.read_ptx_arch(file) if format == "cuda_ptx" else payloads.read_cubin_arch(file)


def _compile(steps: list[_Step], folder: Path, jobs: int, progress: Progress) -> dict[Command, Compiled]:
    # Kernels that share a source, an architecture and flags share one run of the compiler.
    users = {step.command: step for step in reversed(steps) if step.command}
    compiler, compiled = Compiler(folder), {}
    progress.stage("compiling", len(users))
    pool = ThreadPoolExecutor(jobs)
    try:
        running = {pool.submit(compiler.run, command): command for command in reversed(users)}
        for future in as_completed(running):
            command = running[future]
            variant = users[command].variant
            with about(users[command].label):
                result = compiled[command] = future.result()
            note = f"compiled {command.source} to {variant.key.format} for {variant.arch}\n{result.messages}"
            progress.step("" if result.reused else note.rstrip())
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _items(steps: list[_Step], compiled: dict[Command, Compiled], progress: Progress) -> Iterator[Item]:
    progress.stage("writing", len(steps))
    for step in steps:
        path = compiled[step.command].path if step.command else step.path
        with about(step.label), about(step.path.name):
            _check_payload(step.variant, path)
        yield Item(step.variant, chunks(path))
        progress.step()


def _check_payload(variant: Variant, path: Path) -> None:
    format = variant.key.format
    if format in CUDA_FORMATS and (arch := _cuda_arch(format, path)) != variant.arch:
        raise InvalidArtifact(f"it is built for {arch}, but arch says {variant.arch}")
    if format == "cpu_object":
        with open_input(path) as file:
            library = payloads.read_cpu_object(file)
        if library.family != cpu_family(variant.arch):
            raise InvalidArtifact(f"it is built for {library.family}, but arch says {variant.arch}")
        # The loader would go on to look in libc, and might find something else by that name.
        if variant.entry not in library.exports:
            known = suggest(variant.entry, sorted(library.exports)[:50])
            raise InvalidArtifact(f'it exports no function {variant.entry!r} (C++ needs extern "C"); {known}')
