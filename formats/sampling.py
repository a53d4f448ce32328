"""Finds values for a contract's dimensions that meet its bounds and conditions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from kerndex.formats.arguments import Bounds
from kerndex.formats.contract import Contract, Shape, needed_shape
from kerndex.formats.errors import ArgumentMismatch
from kerndex.formats.expressions import Expression

_STEPS = 5000
_REACH = 4096


def candidates(contract: Contract, name: str, wanted: Iterable[int]) -> list[int]:
    """The values that are `wanted`, each moved to the nearest within the bounds; then some that conditions suggest."""
    bounds = contract.bounds.get(name, Bounds())
    sides = (side for each in contract.where if name in each.names for side in (each.left, each.right))
    hinted = [near for side in sides for n in side.constants if n > 0 for near in (n, n + 1, 2 * n, n - 1)]
    own = [each for each in contract.where if each.names == {name} and "%" in str(each)]

    def meets(value: int) -> bool:
        with suppress(ArgumentMismatch):
            return all(each.holds({name: value}) for each in own)
        return False

    # A condition on a remainder leaves only some values, so go on to the next of those.
    values, step = dict.fromkeys(_within(bounds, value) for value in (*wanted, *hinted)), bounds.multiple_of or 1
    return [*dict.fromkeys(next(filter(meets, range(n, n + _REACH * step, step)), n) for n in values)]


def solve(
    contract: Contract, choices: Mapping[str, Sequence[int]], accept: Callable[[dict[str, int]], bool]
) -> dict[str, int] | None:
    """The first choice of a value for each name that the contract and `accept` take. The search is bounded."""
    equations = [
        (one.name, other)
        for each in contract.where
        for one, other in ((each.left, each.right), (each.right, each.left))
        if each.comparison == "==" and one.name
    ]
    # Names that no condition has come last, where trying them all again costs nothing.
    tied = {name for each in contract.where for name in each.names}
    names = sorted(choices, key=lambda name: (name not in tied, name in dict(equations)))
    steps = iter(range(_STEPS))

    def extend(values: dict[str, int]) -> Iterator[dict[str, int]]:
        ready = (
            name for name, other in equations if name in choices and name not in values and other.names <= values.keys()
        )
        name = next(ready, None) or next(name for name in names if name not in values)
        forced = [other for solved, other in equations if solved == name and other.names <= values.keys()]
        options: Sequence[int | Expression] = forced[:1] or choices[name]
        for choice, _ in zip(options, steps, strict=False):
            try:
                tried = {**values, name: choice if isinstance(choice, int) else choice.evaluate(values)}
                contract.check_values(tried)
                is_whole = len(tried) == len(names)
                yield from [tried] * accept(tried) if is_whole else extend(tried)
            except ArgumentMismatch:
                pass

    return next(extend({}), None) if names else {} if accept({}) else None


def shapes_for(contract: Contract, values: Mapping[str, int]) -> dict[str, Shape]:
    """Of the buffers that have a declared shape. Raises `argument_mismatch` if an extent would be negative."""
    declared = ((name, arg.shape) for name, arg in contract.buffers.items() if arg.shape is not None)
    return {name: needed_shape(name, axes, values) for name, axes in declared}


def _within(bounds: Bounds, value: int) -> int:
    step = bounds.multiple_of or 1
    value = value if bounds.min is None else max(value, bounds.min)
    value += -value % step
    return value if bounds.max is None or value <= bounds.max else bounds.max - bounds.max % step
