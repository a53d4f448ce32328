"""Holds a pipeline's stages against their kernels' contracts, and puts them in the order in which they run."""

import heapq
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from kerndex.formats.arguments import BufferArg, ScalarArg
from kerndex.formats.contract import Contract, Shape, needed_shape
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, LimitExceeded, about, suggest
from kerndex.formats.expressions import Expression
from kerndex.formats.keys import Name
from kerndex.formats.sampling import candidates, shapes_for, solve
from kerndex.formats.stages import MAX_STAGES, Given, Stage, Stages, View

MAX_NESTING = 8

Linked = list[tuple[Stage, Contract]]

_PROBES = 6
_PROBED_SIZES = (1, 2, 3, 5, 6, 7, 8, 11, 12, 13, 24, 30, 64)


def link(contract: Contract, stages: Stages, contracts: Mapping[Name, Contract]) -> Linked:
    """In dependency order; or as listed, if a buffer has more than one value in the course of a call."""
    linked = [(stage, contracts[stage.target, stage.version]) for stage in stages.listed]
    for each, theirs in linked:
        with about(each):
            _check_arguments(each, theirs)
    writes = Counter(name for stage in linked for name in _buffers(stage, written=True))
    for arg in contract.buffers.values():
        if arg.access == "out" and not writes[arg.name]:
            raise InvalidArtifact(f"no stage writes the output {arg.name}")
    filled = {name for name, arg in contract.buffers.items() if arg.access != "out"}
    for stage in linked:
        if never := [name for name in _buffers(stage, written=False) if name not in filled and not writes[name]]:
            raise InvalidArtifact(f"{stage[0]} reads {never[0]}, which nothing writes")
    updated = {name for name, arg in contract.buffers.items() if arg.access == "inout"}
    updated.update(*({*_buffers(stage, written=True)} & {*_buffers(stage, written=False)} for stage in linked))
    if not (rewritten := [name for name, count in writes.items() if count > 1 or name in updated]):
        linked = _by_dependency(linked)
    for stage in linked:
        if early := [name for name in _buffers(stage, written=False) if name not in filled]:
            why = f"; the stages run as listed, since {rewritten[0]} is rewritten" if rewritten else ""
            raise InvalidArtifact(f"{stage[0]} reads {early[0]} before anything has written it{why}")
        filled.update(_buffers(stage, written=True))
    return linked


def probe_shapes(contract: Contract, stages: Stages, linked: Linked) -> None:
    """Try the shapes with several sets of sizes that the pipeline's contract allows. A call checks its own again."""
    for seed in range(_PROBES):
        chooser = random.Random(seed)
        sizes = {name: chooser.sample(_PROBED_SIZES, len(_PROBED_SIZES)) for name in sorted(contract.dimensions)}
        choices = {name: candidates(contract, name, sizes[name]) for name in sizes}
        if (values := solve(contract, choices, lambda values: shapes_for(contract, values) is not None)) is None:
            continue
        try:
            shapes = shapes_for(contract, values) | scratch_shapes(stages, values)
            for stage, theirs in linked:
                with about(stage):
                    _probe(stage, theirs, shapes, values)
        except ArgumentMismatch as error:
            sizes_tried = ", ".join(f"{name} = {values[name]}" for name in sorted(values))
            raise InvalidArtifact(f"{error}{f', when {sizes_tried}' * bool(values)}") from None


def scratch_shapes(stages: Stages, values: Mapping[str, int]) -> dict[str, Shape]:
    return {name: needed_shape(f"the scratch {name}", arg.shape or (), values) for name, arg in stages.scratch.items()}


def check_nesting(name: Name, within: tuple[Name, ...]) -> None:
    """Of a stage, inside these pipelines."""
    if name in within:
        chain = " -> ".join(f"{target}.v{version}" for target, version in (*within, name))
        raise InvalidArtifact(f"a pipeline contains itself: {chain}")
    if len(within) > MAX_NESTING:
        raise LimitExceeded(f"pipelines nest more than {MAX_NESTING} deep")


def count_launches(stages: Stages, counts: Mapping[Name, int]) -> int:
    """`counts` has those of the pipelines among the stages."""
    if (count := sum(counts.get((stage.target, stage.version), 1) for stage in stages.listed)) > MAX_STAGES:
        raise LimitExceeded(f"it has {count} stages, with those of its pipelines; the limit is {MAX_STAGES}")
    return count


def _check_arguments(stage: Stage, theirs: Contract) -> None:
    declared = {arg.name: arg for arg in theirs.args}
    for name, given in stage.args.items():
        if name not in declared:
            raise InvalidArtifact(f"it has no argument {name!r:.80}; {suggest(name, declared)}")
        with about(name):
            arg = declared[name]
            _check_buffer(arg, given) if isinstance(arg, BufferArg) else _check_scalar(arg, given)
    shown = {axis.name for name, arg in theirs.buffers.items() if name in stage.args for axis in arg.shape or ()}
    for name, arg in declared.items():
        if name not in stage.args and not (arg.optional if isinstance(arg, BufferArg) else name in shown):
            raise InvalidArtifact(f"{name} is missing")
    views = {name: given for name, given in stage.args.items() if isinstance(given, View)}
    for name in (name for name in views if theirs.buffers[name].is_written):
        for other in views:
            one, two = views[name], views[other]
            is_same = one.buffer == two.buffer and (not one.rows or not two.rows or one.rows == two.rows)
            if other != name and is_same and {name, other} not in theirs.in_place:
                raise InvalidArtifact(f"{name} and {other} are both {one.buffer.name}, and the kernel writes to {name}")


def _check_buffer(arg: BufferArg, given: Given) -> None:
    if not isinstance(given, View):
        raise InvalidArtifact("it is a buffer, but is given a scalar")
    ours = given.buffer
    if ours.dtype != arg.dtype:
        raise InvalidArtifact(f"it is {arg.dtype}, but {ours.name} is {ours.dtype}")
    if arg.is_written and not ours.is_written:
        raise InvalidArtifact(f"the kernel writes to it, but {ours.name} is declared in")
    if ours.optional and not arg.optional:
        raise InvalidArtifact(f"it is required, but {ours.name} is optional")


def _check_scalar(arg: ScalarArg, given: Given) -> None:
    if isinstance(given, View):
        raise InvalidArtifact(f"it is a scalar, but {given.buffer.name} is a buffer")
    if isinstance(given, ScalarArg) and not given.dtype.is_integer:
        if given.dtype != arg.dtype and (given.dtype.name, arg.dtype.name) != ("f32", "f64"):
            raise InvalidArtifact(f"it is {arg.dtype}, but {given.name} is {given.dtype}")
        return
    is_open = isinstance(given, ScalarArg) or (isinstance(given, Expression) and given.names)
    try:
        arg.dtype.convert(arg.name, 1 if is_open else given.evaluate({}) if isinstance(given, Expression) else given)
    except ArgumentMismatch as error:
        raise InvalidArtifact(f"it is {arg.dtype}, but is given an integer" if is_open else str(error)) from None


def _buffers(stage: tuple[Stage, Contract], written: bool) -> Iterator[str]:
    """The pipeline's that a stage writes, or else reads."""
    for name, given in stage[0].args.items():
        if isinstance(given, View) and (
            stage[1].buffers[name].is_written if written else stage[1].buffers[name].is_read
        ):
            yield given.buffer.name


def _by_dependency(linked: Linked) -> Linked:
    """Of the stages that could come next, always the one listed first."""
    writers = {name: index for index, stage in enumerate(linked) for name in _buffers(stage, written=True)}
    needs = (
        {writers.get(name, index) for name in _buffers(stage, False)} - {index} for index, stage in enumerate(linked)
    )
    sorter, ready, order = TopologicalSorter(dict(enumerate(needs))), list[int](), []
    try:
        sorter.prepare()
    except CycleError as cycle:
        raise InvalidArtifact(
            f"its stages form a cycle: {' -> '.join(str(linked[i][0]) for i in cycle.args[1][:9])}"
        ) from None
    while sorter:
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        order.append(linked[index])
    return order


def _probe(stage: Stage, theirs: Contract, shapes: Mapping[str, Shape], values: Mapping[str, int]) -> None:
    given, integers = {}, {}
    for name, each in stage.args.items():
        if isinstance(each, View):
            if each.buffer.name not in shapes:
                return  # It is declared [*].
            given[name] = each.place(shapes[each.buffer.name], values)[1]
        elif name in theirs.dimensions and isinstance(each, ScalarArg | Expression):
            integers[name] = values[each.name] if isinstance(each, ScalarArg) else each.evaluate(values)
    theirs.resolve_shapes(given, integers)
    if not any(isinstance(each, ScalarArg) or getattr(each, "names", ()) for each in stage.args.values()):
        # Its limits may narrow the pipeline's, but a fixed value that breaks one can never work.
        theirs.check_values({name: value for name, value in integers.items() if name in stage.args})
