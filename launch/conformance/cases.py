"""Which calls to try, from a kernel's contract and launch rules. The same seed gives the same calls."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kerndex.formats.arguments import Bounds
from kerndex.formats.contract import Contract, Shape
from kerndex.formats.errors import ArgumentMismatch
from kerndex.formats.sampling import candidates, shapes_for, solve
from kerndex.formats.trials import Range
from kerndex.formats.variant import Variant

_SMALL = (1, 2, 3, 4, 5, 6, 7, 9)
_EDGES = (0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 511, 513, 1000, 1023, 1025, 4099)
_MIXED = 16
_MIXED_BYTES = 4 << 20


class Case(NamedTuple):
    sizes: dict[str, int]
    """The dimensions, and the integers that a shape, a condition or a launch depends on."""
    size: int
    """Bytes of buffers."""
    seed: int = 0
    is_special: bool = False
    """Whether zeros, extremes, infinities and NaN are among the data."""
    is_loose: bool = False
    """Whether buffers have no more alignment than the variant asks for."""
    omitted: tuple[str, ...] = ()
    in_place: tuple[str, ...] = ()
    """An input and an output that are one array."""
    is_of_primal: bool = False
    """Whether these are the arguments of a derivative's primal."""

    def __str__(self) -> str:
        parts = [f"{name} = {value}" for name, value in self.sizes.items()]
        parts += ["special values" if self.is_special else "random data", *["least alignment"] * self.is_loose]
        parts += [f"without {name}" for name in self.omitted] + [" is ".join(self.in_place)] * bool(self.in_place)
        return ", ".join(parts)


class Cases:
    def __init__(self, variants: Sequence[Variant], most: int, seed: int) -> None:
        """`variants` are of one kernel. No case has more than `most` bytes of buffers."""
        self._contract, self._inputs, self._most = variants[0].contract, variants[0].inputs, most
        self._names = sorted(self._contract.dimensions & set[str]().union(*(each.names for each in variants)))
        self._random = random.Random(f"{seed} {variants[0].key.name}")
        axes = [axis for each in variants for axes in each.rule.parts.values() for axis in axes]
        steps = {n for axis in axes for n in axis.constants} | {n for v in variants for n in v.constants.values()}
        around = (near for n in steps if 1 < n <= 1 << 20 for near in (n - 1, n, n + 1, 2 * n + 1))
        self._edges = sorted({*_EDGES, *around})
        ranges = (each.shape or () for each in self._inputs.values())
        self._names += sorted({name for shape in ranges for axis in shape for name in axis.names} - {*self._names})

    def all(self) -> list[Case]:
        """The smallest first."""
        found = {(*sizes.values(),): sizes for sizes in self._sizes() if sizes is not None}
        optional = [name for name, arg in self._contract.buffers.items() if arg.optional]
        pairs = sorted(
            (*sorted(pair, key=lambda n: self._contract.buffers[n].is_written),) for pair in self._contract.in_place
        )
        cases, toss = [], self._random.random
        for sizes in found.values():
            size, shapes = self._bytes(sizes), self.shapes(sizes)
            # With few sizes to try, each gets more kinds of data.
            for turn in range(1 if size > _MIXED_BYTES else max(2, 16 // len(found))):
                omitted = (*(name for name in optional if toss() < 0.4),)
                usable = [pair for pair in pairs if shapes[pair[0]] == shapes[pair[1]] and not {*pair} & {*omitted}]
                usable = [pair for pair in usable if len({self._contract.buffers[n].dtype for n in pair}) == 1]
                shared = self._random.choice(usable) if usable and toss() < 0.3 and size <= _MIXED_BYTES else ()
                is_loose = toss() < 0.4 and size <= _MIXED_BYTES
                cases.append(Case(sizes, size, self._random.getrandbits(32), turn % 2 == 1, is_loose, omitted, shared))
        return sorted(cases, key=lambda case: (case.size, sum(case.sizes.values())))

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, Shape]:
        return case_shapes(self._contract, self._inputs, sizes)

    def resized(self, case: Case, name: str, value: int) -> Case | None:
        """The same with one size changed, if the contract allows that."""
        choices = {each: [value if each == name else case.sizes[each]] for each in case.sizes}
        sizes = solve(self._contract, choices, self._fits)
        if (
            sizes is None
            or sizes[name] != value
            or (case.in_place and len({self.shapes(sizes)[n] for n in case.in_place}) > 1)
        ):
            return None
        return case._replace(sizes=dict(sorted(sizes.items())), size=self._bytes(sizes))

    def _sizes(self) -> Iterator[dict[str, int] | None]:
        yield self._solve({})
        for name in self._names:
            bounds = self._contract.bounds.get(name, Bounds())
            stated = [value for value in bounds[:3] if value is not None]
            stated += [bounds.min + (bounds.multiple_of or 1) * more for more in (1, 2, 37)] if bounds.min else []
            for value in self._allowed(name, [*self._edges, *stated]):
                yield self._solve({name: [value]})
            yield self._largest([name], min(self._most, 4 * _MIXED_BYTES))
        for _ in range(_MIXED * (len(self._names) > 1)):
            shuffled = {name: self._random.sample(self._edges[1:], len(self._edges) - 1) for name in self._names}
            yield self._solve({name: self._allowed(name, shuffled[name]) for name in shuffled}, _MIXED_BYTES)
        yield from (self._largest(self._names, self._most >> shift) for shift in (8, 6, 4, 2, 0))

    def _largest(self, names: Sequence[str], most: int) -> dict[str, int] | None:
        """With these as large as fits, and alike."""
        best, low, high = None, 1, 1 << 32
        while high > low + low // 16 + 1:
            middle = max(math.isqrt(low * high), low + 1)
            # Odd if it may be, since the remainder after whole tiles or vectors is where bugs are.
            near = [middle | 1, *(middle - middle % step for step in (2, 4, 6, 8, 24, 64) if middle > step), *_SMALL]
            # Only the first choice may decide whether it is too large: the others are for the conditions' sake.
            sizes = self._solve(
                {name: self._allowed(name, near if len(names) > 1 else near[: -len(_SMALL)]) for name in names},
                math.inf,
            )
            if sizes and self._bytes(sizes) <= most:
                best, low = sizes, middle
            else:
                high = middle
        return best

    def _solve(self, chosen: Mapping[str, Sequence[int]], most: float | None = None) -> dict[str, int] | None:
        small = {
            name: self._allowed(name, [*self._random.sample(_SMALL, len(_SMALL)), *self._edges[1:]])
            for name in self._names
        }
        limit = self._most if most is None else most if most == math.inf else min(most, self._most)
        sizes = solve(self._contract, {**small, **chosen}, lambda values: self._fits(values, limit))
        return None if sizes is None else dict(sorted(sizes.items()))

    def _allowed(self, name: str, wanted: Sequence[int]) -> list[int]:
        low, high = self._contract.scalars[name].dtype.limits if name in self._contract.scalars else (0, 2**32 - 1)
        if name in self._inputs:
            with suppress(ArgumentMismatch):  # It depends on other sizes, and `_fits` sees to it.
                ends = self._inputs[name].ends({})
                low, high = (usual if end is None else end for usual, end in zip((low, high), ends, strict=True))
        return candidates(self._contract, name, (min(max(value, low), high) for value in wanted))

    def _fits(self, sizes: Mapping[str, int], most: float | None = None) -> bool:
        for name in sizes.keys() & self._inputs.keys():
            low, high = self._inputs[name].ends(sizes)
            if (low is not None and sizes[name] < low) or (high is not None and sizes[name] > high):
                return False
        return self._bytes(sizes) <= (self._most if most is None else most)

    def _bytes(self, sizes: Mapping[str, int]) -> int:
        shapes = self.shapes(sizes)
        return sum(arg.dtype.size * math.prod(shapes[name]) for name, arg in self._contract.buffers.items())


def case_shapes(contract: Contract, inputs: Mapping[str, Range], sizes: Mapping[str, int]) -> dict[str, Shape]:
    stated = {name: each.shape for name, each in inputs.items() if each.shape is not None}
    shapes = {name: (*(max(axis.evaluate(sizes), 0) for axis in stated[name]),) for name in stated}
    return shapes_for(contract, sizes) | shapes | {name: shapes[like] for name, like in contract.likes.items()}
