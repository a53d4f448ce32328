"""Builds a registry file from manifests, or from kernels given as data."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about
from kerndex.formats.keys import PIPELINE, parse_format
from kerndex.formats.payloads.agreement import agree
from kerndex.registry import toolchain
from kerndex.registry.compiler import Compiled, Compiler
from kerndex.registry.files import chunks
from kerndex.registry.inspection import Inspector
from kerndex.registry.manifest import Recipe, read_kernel, read_manifest
from kerndex.registry.ordering import check_neighbours, order
from kerndex.registry.planning import Step, plan
from kerndex.registry.progress import Progress
from kerndex.registry.relations import related
from kerndex.registry.toolchain import Command
from kerndex.registry.writer import Item, write_registry

STD = Path(__file__).parent / "std/kernels.toml"

T = TypeVar("T")
Kernels: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A manifest's path; "std", the standard library; or a dict with the keys of a `[[kernel]]` or `[[pipeline]]`."""


class BuildReport(NamedTuple):
    variants: int
    compiled: int
    reused: int
    size: int
    unchecked: list[str]
    """The variants whose payloads tell nothing of their parameters."""


def build(
    kernels: Kernels | Iterable[Kernels],
    output: str | os.PathLike[str],
    *,
    formats: Collection[str] = (),
    compress: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> BuildReport:
    """Build the registry `output` from a manifest, a kernel as a dict, or a list of either.

    With `formats`, only the builds of those formats are made. With `compress`, payloads are stored with zstd.
    """
    output, progress, inspector = Path(output), progress or Progress(), Inspector()
    if jobs is not None and jobs < 1:
        raise ArgumentMismatch(f"jobs is {jobs}, but must be at least 1")
    formats = [formats] if isinstance(formats, str) else formats
    is_one = isinstance(kernels, str | bytes | Mapping) or not isinstance(kernels, Iterable)
    given: list[Any] = [kernels] if is_one else [*kernels]  # type: ignore[misc]
    given = [STD if isinstance(each, str) and each == "std" else each for each in given]
    manifests = [Path(each) for each in given if isinstance(each, str | os.PathLike)]
    recipes, declared = _recipes(given, manifests, {parse_format(format) for format in formats})
    progress.stage("reading", len(recipes))
    steps = []
    for recipe in _grouped(recipes, lambda recipe: recipe.content):
        steps.append(plan(recipe, inspector))
        progress.step()
    steps.sort(key=lambda step: order(step.variant))
    for earlier, later in pairwise(steps):
        with about(later.recipe.label):
            check_neighbours(earlier.variant, later.variant)
    steps = related(steps, declared)
    inputs = {*manifests, *(recipe.content for recipe in recipes if isinstance(recipe.content, Path))}
    if output.exists() and any(map(output.samefile, inputs)):
        raise ArgumentMismatch(f"the output, {output}, is one of the build's own inputs")

    describing = _describing(steps)
    compiled = _compile(steps, describing, jobs or len(os.sched_getaffinity(0)), progress)
    progress.stage("checking", len(steps))
    checked = []
    for step in _grouped(_grouped(steps, lambda step: step.command), lambda step: step.content):
        checked.append(_check(step, describing, compiled, inspector))
        progress.step()
    write_registry(output, _items(sorted(checked, key=lambda step: order(step.variant)), progress), compress)
    reused = [compiled[command].reused for command in describing]
    unchecked = [str(step.variant) for step in checked if step.variant.checked == "nothing"]
    return BuildReport(len(steps), reused.count(False), reused.count(True), output.stat().st_size, unchecked)


def _recipes(given: list[Any], manifests: list[Path], formats: set[str]) -> tuple[list[Recipe], set[tuple[str, int]]]:
    """Those of these formats, and the names of all."""
    every = [
        recipe
        for number, each in enumerate(given, 1)
        for recipe in (read_manifest(Path(each)) if isinstance(each, str | os.PathLike) else read_kernel(each, number))
    ]
    recipes = [recipe for recipe in every if not formats or recipe.format in (*formats, PIPELINE)]
    if not recipes or (formats and all(recipe.format == PIPELINE for recipe in recipes)):
        if formats == {PIPELINE}:
            raise ArgumentMismatch("a pipeline is built whenever its stages are: name their format")
        subject = "".join(f"{path}: " for path in manifests)
        raise InvalidArtifact(f"{subject}there is no build{' of ' * bool(formats)}{' or '.join(sorted(formats))}")
    return recipes, {(recipe.fields["target"], recipe.fields["version"]) for recipe in every}


def _describing(steps: list[Step]) -> dict[Command, Command | None]:
    """For each command, the one whose output has the prototypes. A source's architectures all share one."""
    commands = {step.command: step for step in steps if step.command}
    shared = {toolchain.without_arch(command): command for command in commands}
    return {
        command: toolchain.describing(shared[toolchain.without_arch(command)])
        if step.recipe.is_source and not command.source.endswith(".ptx")
        else None
        for command, step in commands.items()
    }


def _compile(
    steps: list[Step], describing: dict[Command, Command | None], jobs: int, progress: Progress
) -> dict[Command, Compiled]:
    # Kernels that share a source, an architecture and flags share one run of the compiler.
    users = {step.command: step for step in reversed(steps) if step.command}
    askers = {extra: users[command] for command, extra in describing.items() if extra}
    compiler, compiled = Compiler(), {}
    progress.stage("compiling", len(users) + len(askers))
    pool = ThreadPoolExecutor(jobs)
    try:
        running = {pool.submit(compiler.run, command): command for command in describing}
        extras = {command: pool.submit(compiler.run, command) for command in askers}
        for future in as_completed(running):
            command = running[future]
            variant = users[command].variant
            with about(users[command].recipe.label):
                result = compiled[command] = future.result()
            note = f"compiled {command.source} to {variant.key.format} for {variant.arch}\n{result.messages}"
            progress.step("" if result.reused else note.rstrip())
        for command, future in extras.items():
            with about(askers[command].recipe.label), about("with debug information, to check its prototypes"):
                compiled[command] = future.result()
            progress.step()
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _check(
    step: Step, describing: dict[Command, Command | None], compiled: dict[Command, Compiled], inspector: Inspector
) -> Step:
    """Hold a variant against what its command made."""
    if not step.command:
        return step
    format, source = step.recipe.format, None
    with about(step.recipe.label), about(step.recipe.name):
        if extra := describing[step.command]:
            source = inspector.read_description(format, compiled[extra].path)
        elif step.recipe.is_source:
            source, _ = inspector.read("cuda_ptx", step.content)
        payload, content = inspector.read(format, compiled[step.command].path)
        return Step(step.recipe, agree(step.variant, step.fields, payload, source), content)


def _items(steps: list[Step], progress: Progress) -> Iterator[Item]:
    progress.stage("writing", len(steps))
    for step in steps:
        yield Item(
            step.variant, [step.content] if isinstance(step.content, bytes) else chunks(step.content), step.content
        )
        progress.step()


def _grouped(items: list[T], key: Callable[[T], Hashable]) -> list[T]:
    """In the same order, but with each item moved up to the first that has its key."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return [item for group in groups.values() for item in group]
